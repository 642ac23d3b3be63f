"""Entry points that detect the format at a path and dispatch to its reader."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import log_bug
from .errors import ScanError, translate_parser_errors, translate_system_errors
from .provenance import SeriesInfo
from .readers.base import NotCtError
from .readers.discovery import ScanFiles, open_scan_files
from .readers.placement import build_scan, ensure_plausible_spacing
from .volume import Scan

MAX_INTERCEPT = 32768
MIN_VOXEL_MM, MAX_VOXEL_MM = 0.01, 100


def read_scan(
    path: str | os.PathLike[str],
    *,
    series: str | int | None = None,
    lung_window: bool = False,
    intercept: float | None = None,
    orientation: str | None = None,
    spacing: Sequence[float] | None = None,
    true_axes: str | None = None,
) -> Scan:
    """Read a CT scan from DICOM, NIfTI, NRRD, MetaImage or image files.

    `lung_window`, `intercept`, `orientation` and `spacing` supply what a file lacks, and are
    ignored if it does not need them. Any exception other than those below is a bug.

    Args:
        path: A file, directory, zip or tar.
        series: A key from `list_series`, a series number or a series UID.
        lung_window: Whether 8-bit values span `LUNG_WINDOW`.
        intercept: Offset to add to the stored values to obtain Hounsfield units.
        orientation: Directions of the file's three axes, such as "LPS".
        spacing: Voxel size in millimetres along the file's three axes.
        true_axes: True directions of the slice, row and column axes if the file's orientation is
            wrong, as `analyse` may detect. "IPL" confirms the file's orientation.

    Raises:
        AmbiguousScanError: If one of the options is needed.
        ScanError: If the input is invalid.

    >>> import nibabel
    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> chest = synthetic_scan()
    >>> nibabel.Nifti1Image(chest.hu, chest.affine).to_filename("chest.nii")
    >>> read_scan("chest.nii").hu.shape
    (60, 256, 256)
    """
    if intercept is not None and not abs(intercept) <= MAX_INTERCEPT:
        raise ScanError(f"Expected an intercept such as -1024, got {intercept}.")
    if spacing is not None and [MIN_VOXEL_MM <= mm <= MAX_VOXEL_MM for mm in spacing] != [True] * 3:
        raise ScanError(f"Expected a voxel size in mm, such as 0.7 0.7 5; got {spacing}.")
    series, path = None if series is None else str(series), Path(path)
    with translate_system_errors("The scan"), open_scan_files(path) as scan_files:
        if scan_files:
            reader = scan_files.open()
            scan = build_scan(reader, str(path), lung_window, intercept, orientation, spacing)
        else:
            from .dicom.reader import read_dicom

            scan = read_dicom(path, series, lung_window, intercept, orientation, true_axes)
            scan = ensure_plausible_spacing(scan)
    if true_axes:
        scan = scan.with_true_axes(true_axes)
    return scan if series is None else replace(scan, requested_series=series)


def list_series(path: str | os.PathLike[str]) -> list[SeriesInfo]:
    """Return the CT series at `path`, best first. The list is empty for non-DICOM input."""
    with translate_system_errors("The scan"), open_scan_files(Path(path)) as scan_files:
        if scan_files:
            return []
        from .dicom.reader import list_dicom_series

        return list_dicom_series(Path(path))


def looks_like_ct(path: str | os.PathLike[str]) -> bool:
    """Quickly test whether `path` holds CT, including corrupt or ambiguous CT. Never raises."""
    try:
        with translate_parser_errors("The scan"), open_scan_files(Path(path)) as scan_files:
            if scan_files:
                return _contains_ct(scan_files)
            from .dicom.reader import contains_dicom_ct

            return contains_dicom_ct(Path(path))
    except ScanError:
        return False
    except Exception as error:
        log_bug(error)
        return False


def _contains_ct(scan_files: ScanFiles) -> bool:
    try:
        return scan_files.open().contains_ct()
    except ScanError as error:
        # Claim a corrupt volume: no other plugin can open it, and `read_scan` reports the cause.
        # A corrupt image file need not be CT.
        return bool(scan_files.volumes) and not isinstance(error, NotCtError)
