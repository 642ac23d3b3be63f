"""One scan of a cohort, and detection of changes to its files."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..concurrency.lock import LOCK_FILE
from ..scan import ScanError
from ..scan.dicom.preamble import PREFIX_BYTES, has_dicom_prefix, read_prefix
from ..scan.files import SourceFile, open_files
from ..scan.formats import get_stem
from ..scan.readers.discovery import SCAN_EXTENSIONS, find_data_files


@dataclass(frozen=True)
class CohortEntry:
    """One scan of a cohort. Paths are absolute, because a worker has its own working directory.

    Attributes:
        source: File or directory to read.
        series: Series to select from `source`, if the list names one.
        lobes: Lobe mask, if the list names one.
    """

    source: Path
    series: str | None = None
    lobes: Path | None = None


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a readable file with the DICOM prefix, possibly compressed."""
    with suppress(OSError, ScanError), SourceFile(path).open_decompressed() as stream:
        return has_dicom_prefix(stream.read(PREFIX_BYTES))
    return False


def is_standalone_scan(path: Path) -> bool:
    """Return whether `path` has a scan's extension and is not DICOM, which may be named .img."""
    return path.name.lower().endswith(SCAN_EXTENSIONS) and not is_dicom(path)


def compute_change_token(path: Path, excluded_directory: Path) -> str:
    """Hash the path, size and timestamps of every file that loading a scan may read.

    Args:
        path: Source of the scan.
        excluded_directory: Directory whose files are skipped, such as the run's own output.
    """
    digest = hashlib.sha256()
    with suppress(OSError, ValueError, ScanError):  # grading the scan reports the error
        for file in _list_source_files(path):
            is_output = file.suffix == ".csv" or file.name == LOCK_FILE
            if not is_output and excluded_directory not in file.parents:
                stat = file.stat()
                times = stat.st_mtime_ns, stat.st_ctime_ns
                digest.update(os.fsencode(f"{file} {stat.st_size} {times}\n"))
    return digest.hexdigest()


def is_readable(path: Path) -> bool:
    """Return whether `path` has files, all readable. An unmounted drive may look empty."""
    with suppress(OSError, ValueError, ScanError):
        return bool([read_prefix(file) for file in _list_source_files(path)])
    return False


def _list_source_files(path: Path) -> list[Path]:
    if path.is_file() and is_standalone_scan(path):
        if path.name.lower().removesuffix(".gz").endswith((".hdr", ".img")):
            prefix = f"{get_stem(path.name)}."
            return sorted(file for file in path.parent.iterdir() if file.name.startswith(prefix))
        return [path, *find_data_files(path)]
    with open_files(path) as (files, _):
        return [file.path for file in files]
