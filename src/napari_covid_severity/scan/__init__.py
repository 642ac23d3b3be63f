"""Read files into a `Scan`. This import loads only NumPy; each format loads its library lazily."""

from .errors import AmbiguousScanError, Choice, ScanError
from .exam import Exam
from .intensity import LUNG_WINDOW
from .loading import list_series, looks_like_ct, read_scan
from .provenance import DicomSource, SeriesInfo, SourceFrame
from .volume import Scan

__all__ = [
    "LUNG_WINDOW",
    "AmbiguousScanError",
    "Choice",
    "DicomSource",
    "Exam",
    "Scan",
    "ScanError",
    "SeriesInfo",
    "SourceFrame",
    "list_series",
    "looks_like_ct",
    "read_scan",
]
