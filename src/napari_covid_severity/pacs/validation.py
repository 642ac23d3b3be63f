"""Checks on a received DICOM object before it is written."""

import errno
import io
import shutil
from pathlib import Path

from pydicom import Dataset

from ..errors import PacsError
from ..scan.dicom.parsing import PIXEL_DATA_TAG, parse_dataset
from ..scan.dicom.tags import get_string
from ..scan.errors import ScanError, is_corruption_error
from . import limits
from .privacy import compute_digest


def parse_header(data: bytes) -> Dataset:
    """Parse the DICOM file in `data` up to its pixel data.

    Raises:
        PacsError: If it is corrupt, inflates beyond the size limit, or lacks a UID.
    """
    try:
        header = parse_dataset(
            io.BytesIO(data),
            lambda tag, _: tag >= PIXEL_DATA_TAG,
            max_inflated_bytes=limits.MAX_OBJECT_BYTES,
        )
    except ScanError:
        raise PacsError("A received object is too large when inflated.") from None
    except Exception as error:
        if not is_corruption_error(error):
            raise
        raise PacsError("A received object is damaged.") from None
    if header.preamble is None:
        raise PacsError("A received object has no DICOM preamble.")
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        if not get_string(header, keyword):
            raise PacsError(f"A received object has no {keyword}.")
    return header


def compute_instance_name(header: Dataset) -> str:
    """Derive a file name from `header` that is the same when the instance is sent again."""
    # InstanceNumber is included because some tools give every slice the same UID.
    keywords = "SeriesInstanceUID", "SOPInstanceUID", "InstanceNumber"
    return compute_digest(*(get_string(header, keyword) for keyword in keywords))


def check_free_space(directory: Path, byte_count: int) -> None:
    """Raise `OSError` if writing `byte_count` bytes in `directory` would use reserved space."""
    if shutil.disk_usage(directory).free - byte_count < limits.MIN_FREE_BYTES:
        raise OSError(errno.ENOSPC, f"The disk has under {limits.MIN_FREE_BYTES // 10**6} MB free")
