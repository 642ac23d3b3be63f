"""Detection of DICOM files by their "DICM" prefix. It imports no DICOM library."""

from pathlib import Path

PREFIX_BYTES = 132  # the 128-byte preamble and "DICM"


def has_dicom_prefix(prefix: bytes) -> bool:
    """Return whether `prefix`, the first bytes of a file, has "DICM" after the preamble."""
    return prefix[128:PREFIX_BYTES] == b"DICM"


def read_prefix(path: Path) -> bytes:
    """Return the first `PREFIX_BYTES` bytes of the file at `path`."""
    with path.open("rb") as file:
        return file.read(PREFIX_BYTES)
