"""Grade and explain COVID-19 severity on chest CT."""

import lazy_loader

# The public names are in __init__.pyi. They are imported lazily, so that --help starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
