"""Import of masks from other tools, in any supported format and on any grid."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...filesystem import path_exists
from ..errors import ScanError, translate_parser_errors, translate_system_errors
from ..geometry import Array, FloatArray, Grid, make_scaling
from ..volume import Scan
from .base import NotCtError, VolumeReader
from .discovery import open_scan_files
from .placement import PlacedScan, is_placeholder_affine

_TOLERANCE = 0.02  # a file's scale factor can turn a label of 1 into 0.996


def read_mask(path: Path, scan: Scan, subject: str = "The mask") -> NDArray[np.uint8]:
    """Read a binary mask.

    Args:
        path: Mask file, directory or archive.
        scan: Scan whose grid the mask is resampled to.
        subject: Start of any error message.

    Returns:
        An array with the shape of `scan.hu` that is 1 wherever the file is positive.
    """
    with _open_mask(path, subject) as reader:
        affine = _get_mask_affine(reader, scan, subject)
        source_mask = _read_voxels(reader, subject, lambda slab: slab > 0)
    mask = scan.from_source_grid(source_mask, affine)
    if source_mask.any() and not mask.any():
        raise ScanError(f"{subject} lies outside its scan. Check that their headers agree.")
    return mask


def read_labels(
    path: Path, scan: Scan, subject: str = "The mask", get_label: Callable[[str], int] = lambda _: 0
) -> NDArray[np.uint8]:
    """Read a label map.

    Args:
        path: Label file, directory or archive.
        scan: Scan whose grid the labels are resampled to.
        subject: Start of any error message.
        get_label: Maps a segment name to its label, or to 0 if unknown. If it recognises any of
            the file's segments, their names determine the labels instead of the stored values.

    Returns:
        Labels 0..255, with the shape of `scan.hu`.
    """

    def round_labels(slab: Array) -> Array:
        rounded = np.rint(slab) if slab.dtype.kind == "f" else slab
        if rounded.max() > 255 or (rounded is not slab and abs(slab - rounded).max() > _TOLERANCE):
            raise _make_non_label_error(subject)
        return rounded

    with _open_mask(path, subject) as reader:
        affine = _get_mask_affine(reader, scan, subject)
        if segments := [segment for segment in reader.segments if get_label(segment.name)]:
            labels = np.zeros(reader.shape, np.uint8, order="F")
            for segment in segments:
                labels[segment.read_mask()] = get_label(segment.name)
        else:
            labels = _read_voxels(reader, subject, round_labels)
    return scan.from_source_grid(labels, affine)


@contextmanager
def _open_mask(path: Path, subject: str) -> Generator[VolumeReader]:
    with translate_system_errors(subject):
        if not path_exists(path):
            raise ScanError(f"{subject} is not at the path given. Check its name.")
    try:
        with translate_parser_errors("It"), open_scan_files(path) as scan_files:
            if not scan_files:
                raise ScanError("Expected NIfTI, NRRD, MetaImage, TIFF or PNG, and not DICOM.")
            yield scan_files.open(as_mask=True)
    except NotCtError as error:
        raise ScanError(f"{subject} is not one label map. Save it as one NIfTI volume.") from error
    except ScanError as error:
        if str(error).startswith(subject):
            raise
        raise ScanError(f"{subject} cannot be read. {error}") from error


def _read_voxels(
    reader: VolumeReader, subject: str, convert: Callable[[Array], Array]
) -> NDArray[np.uint8]:
    slabs = []
    with translate_parser_errors(subject):
        for slab in reader.iter_slabs():
            if not slab.min() > -_TOLERANCE:  # also rejects NaN
                raise _make_non_label_error(subject)
            slabs.append(convert(slab).astype(np.uint8).T)
    return np.concatenate(slabs).T


def _get_mask_affine(reader: VolumeReader, scan: Scan, subject: str) -> FloatArray:
    """Return the mask's affine in the world coordinates of the scan's file."""
    if not all(map(is_placeholder_affine, reader.affines)):
        return reader.affines[0]
    grid = scan.source_grid or Grid(scan.hu.shape, scan.affine)
    scan_lacks_geometry = isinstance(scan, PlacedScan) and scan.lacks_geometry
    if reader.shape == grid.shape and (scan_lacks_geometry or scan.is_single_slice):
        return make_scaling(1 / scan.source_unit_mm) @ grid.affine
    raise ScanError(
        f"{subject} has no geometry of its own, so it could lie mirrored on this scan. Save it "
        "with the scan's affine or, for a scan that has none either, in the scan's shape."
    )


def _make_non_label_error(subject: str) -> ScanError:
    return ScanError(f"{subject} holds other values than labels. Is it the CT itself?")
