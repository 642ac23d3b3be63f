"""Device names. This module has no imports, so that --help can list them quickly."""

DEVICES = ("auto", "cpu", "cpu-float", "cuda", "mps")
