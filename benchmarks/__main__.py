"""Measure the plugin and the baseline in one run, and print the tables of docs/speed.md."""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from .scans import ScanFactory
from .timing import measure_median_seconds, print_table

BENCHMARK_NAMES = (
    *("grade", "memory", "files", "dicom", "formats", "viewer", "worklist", "correcting"),
    *("support", "exports", "priors", "pacs", "recipes", "gpu"),
)


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_NAMES, default=BENCHMARK_NAMES)
    parser.add_argument("--scan", type=Path, help="a real scan to resample (default: synthetic)")
    parser.add_argument("--keep", type=Path, help="directory that caches the generated scans")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        os.environ["COVID_SEVERITY_HOME"] = str(Path(directory, "home"))
        scans = ScanFactory(options.scan, options.keep or Path(directory, "scans"))
        for name in options.only:
            _run_benchmark(name, scans, Path(directory, name))


def _run_benchmark(name: str, scans: ScanFactory, work_directory: Path) -> None:
    work_directory.mkdir()
    if name == "viewer":  # in a separate process, because the baseline imports torch
        paths = [scans.get_path("JPEG Lossless", slice_count) for slice_count in (300, 36, 1000)]
        subprocess.run([sys.executable, "-m", "benchmarks.viewer", *paths], check=True)
    elif name == "worklist":
        arguments = ["--scan", str(scans.source)] if scans.source else []
        subprocess.run([sys.executable, "-m", "benchmarks.worklist", *arguments], check=True)
    elif name in ("dicom", "pacs", "gpu"):
        import_module(f"benchmarks.{name}").run_benchmark(scans, work_directory)
    elif name in ("grade", "memory", "files"):
        getattr(import_module("benchmarks.grading"), f"measure_{name}")(scans, work_directory)
    else:
        from napari_covid_severity import analyse, read_scan

        result = analyse(read_scan(scans.get_path("DICOM", 300)))
        cases = import_module(f"benchmarks.{name}").create_cases(result, work_directory)
        rows = ((case, f"{measure_median_seconds(call):.3f}") for case, call in cases.items())
        print_table((f"{name.capitalize()}, 300 slices", "Seconds"), rows)


if __name__ == "__main__":
    main()
