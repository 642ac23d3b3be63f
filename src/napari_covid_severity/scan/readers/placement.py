"""Placement of a volume in patient coordinates, handling missing or implausible geometry."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ScanError
from ..geometry import FloatArray, Grid, make_scaling, validate_affine
from ..heuristics import find_enclosed
from ..intensity import convert_to_hu
from ..orientation import (
    format_orientation_warning,
    get_direction_matrix,
    get_orientation_code,
    make_orientation_error,
)
from ..volume import Scan
from .base import VolumeReader

IMAGE_STACK_ORIENTATION = "LPI"  # columns, rows, and images from head to foot
NO_VOLUMES = "so no volumes are reported, and the chest is taken to have an adult's proportions"
# Well beyond the widest field of view, the longest table, and the air of the largest chest.
MAX_FIELD_OF_VIEW_MM, MAX_LENGTH_MM, MAX_AIR_LITRES = 1200.0, 2300.0, 25.0
MIN_FIELD_OF_VIEW_MM = 10.0
MIN_LUNG_ASPECT_RATIO = 0.2  # lung height / body width
MIN_CHEST_AIR_FRACTION = 0.11  # air area / body width squared; bowel gas is far below this
ADULT_WIDTH_MM, ADULT_LUNG_HEIGHT_MM = 360.0, 205.0  # as `_measure_body` measures them
DEFAULT_FIELD_OF_VIEW_MM, MAX_SLICE_SPACING_MM = 350.0, 10.0
_MIN_TISSUE_HU = -400
_LUNG_END_FRACTION = 0.4  # of the largest air area in a slice


@dataclass(frozen=True, eq=False)
class PlacedScan(Scan):
    """A scan whose geometry differs from its file's. Mask import and export use the file's.

    Attributes:
        to_file: 4 x 4 matrix from the scan's world coordinates to the file's.
        lacks_geometry: Whether the file has no orientation, or only a placeholder.
    """

    to_file: FloatArray = field(default_factory=lambda: np.eye(4), repr=False)
    lacks_geometry: bool = False

    @property
    def _file_affine(self) -> FloatArray:
        return self.to_file @ super()._file_affine


def is_placeholder_affine(affine: FloatArray) -> bool:
    """Return whether `affine` is the identity in RAS or LPS, as written for a bare array."""
    return any(np.allclose(affine, np.diag([sign, sign, 1, 1])) for sign in (1, -1))


def build_scan(
    reader: VolumeReader,
    source: str,
    lung_window: bool,
    intercept: float | None,
    orientation: str | None,
    spacing: Sequence[float] | None,
) -> Scan:
    """Read a volume, convert it to HU and resolve its geometry.

    Args:
        reader: The opened file.
        source: Path to record in the scan.
        lung_window: Whether 8-bit values span `LUNG_WINDOW`.
        intercept: Offset to add if the values lack their rescale intercept.
        orientation: Directions of the file's axes, if it has none or conflicting ones.
        spacing: Voxel size in mm along the file's axes, if its own is missing or implausible.
    """
    affine, warnings = _resolve_orientation(reader, orientation)
    to_mm = make_scaling(reader.unit_mm)
    grid = file_grid = Grid(reader.shape, to_mm @ affine)
    hu, shift = reader.read_voxels(grid)
    warnings += convert_to_hu(hu, lung_window=lung_window, intercept=intercept, shift=shift)
    lacks_geometry = all(map(is_placeholder_affine, reader.affines))
    if reader.affines and lacks_geometry:
        file_grid = Grid(reader.shape, to_mm @ reader.affines[0])
    keeps_forms = reader.affines and (lacks_geometry or np.array_equal(affine, reader.affines[0]))
    scan = Scan(
        hu,
        grid.to_canonical().affine,
        source=source,
        warnings=tuple(warnings),
        source_grid=file_grid,
        source_unit_mm=reader.unit_mm,
        source_forms=reader.nifti_forms if keeps_forms else None,
    )
    if lacks_geometry:
        to_file = file_grid.affine @ np.linalg.inv(grid.affine)
        scan = _to_placed_scan(scan, lacks_geometry=True, to_file=to_file)
    scan = _resolve_spacing(scan, reader, grid, spacing)
    if reader.affines:
        return scan
    # The file has no geometry for exported masks to repeat, so they use the scan's.
    file_grid = Grid(reader.shape, np.linalg.inv(_get_file_transform(scan)) @ grid.affine)
    return _to_placed_scan(scan, source_grid=file_grid, to_file=np.eye(4))


def ensure_plausible_spacing(scan: Scan) -> Scan:
    """Return `scan` or, if its voxel size is implausible, a copy with an estimated one."""
    if not scan.spacing_known or _has_plausible_spacing(scan):
        return scan
    return _apply_estimated_spacing(scan, f"The voxel size cannot be a patient's, {NO_VOLUMES}.")


def _resolve_spacing(
    scan: Scan, reader: VolumeReader, grid: Grid, spacing: Sequence[float] | None
) -> Scan:
    is_missing = np.allclose(grid.spacing, reader.unit_mm) and not grid.affine[:3, 3].any()
    if not is_missing and _has_plausible_spacing(scan):
        return scan
    if spacing is not None:
        return _apply_user_spacing(scan, grid, spacing)
    if reader.is_image_stack and scan.is_single_slice:
        return _apply_estimated_spacing(scan)
    problem = "is missing, or a placeholder of 1 mm" if is_missing else "cannot be a patient's"
    advice = "Give it with --spacing X Y Z"
    return _apply_estimated_spacing(scan, f"The voxel size {problem}, {NO_VOLUMES}. {advice}.")


def _resolve_orientation(reader: VolumeReader, code: str | None) -> tuple[FloatArray, list[str]]:
    """Return the index-to-RAS affine, in the file's length unit, and any warnings."""
    affines = [validate_affine(affine) for affine in reader.affines]
    lacks_geometry = all(map(is_placeholder_affine, affines))
    affine_by_code = {} if lacks_geometry else {get_orientation_code(a): a for a in affines}
    if len(affine_by_code) == 1:
        return affines[0], []
    is_single_slice = reader.shape[2] == 1
    if reader.is_image_stack and (is_single_slice or code is None):
        code = IMAGE_STACK_ORIENTATION
        warning = (
            "A picture has no orientation or scale; the patient's right was taken to be on its left"
        ) + ("." if is_single_slice else ", and the first picture to be nearest the head.")
    elif code is None:
        raise _make_ambiguity_error(reader, list(affine_by_code))
    else:
        warning = format_orientation_warning(code)
    spacing = 1 if affines and lacks_geometry else np.array(reader.spacing)
    affine = np.eye(4)
    affine[:3, :3] = get_direction_matrix(code) * spacing
    return validate_affine(affine_by_code.get(code.upper(), affine)), [warning]


def _make_ambiguity_error(reader: VolumeReader, conflicting_codes: list[str]) -> ScanError:
    if conflicting_codes:
        form_names = " (sform and qform)" if reader.nifti_forms else ""
        problem = f"'s two orientations{form_names} disagree, so left and right are unsure."
        return make_orientation_error(reader.subject + problem, conflicting_codes)
    placeholder = "only a placeholder for a geometry (1 mm, no origin)"
    problem = f"{reader.subject} has {placeholder if reader.affines else 'no orientation'}"
    codes = ["LPS", "LPI", "LAS", "RAS", "PLS", "PLI"]
    if reader.shape[0] != reader.shape[1] == reader.shape[2]:  # the slice axis is probably first
        codes = ["SPL", "IPL", "SAL", "SAR"]
    return make_orientation_error(f"{problem}, so left and right are unknown.", codes)


def _apply_user_spacing(scan: Scan, grid: Grid, spacing: Sequence[float]) -> Scan:
    scaling = np.diag([*np.divide(spacing, grid.spacing), 1])
    warning = f"The voxel size {' x '.join(f'{mm:g}' for mm in spacing)} mm was given, not read."
    scan = _rescale_scan(scan, grid.affine @ scaling @ np.linalg.inv(grid.affine), True, warning)
    if not _has_plausible_spacing(scan):
        raise ScanError(
            "The voxel size given cannot be this patient's. Expected millimetres along the file's "
            f"three axes, as in --spacing 0.7 0.7 5; got {' '.join(f'{mm:g}' for mm in spacing)}."
        )
    return scan


def _apply_estimated_spacing(scan: Scan, *warnings: str) -> Scan:
    scaling = np.diag([*np.divide(_estimate_spacing(scan.hu), scan.spacing), 1])
    return _rescale_scan(scan, scan.affine @ scaling @ np.linalg.inv(scan.affine), False, *warnings)


def _rescale_scan(scan: Scan, transform: FloatArray, spacing_known: bool, *warnings: str) -> Scan:
    return _to_placed_scan(
        scan,
        affine=transform @ scan.affine,
        to_file=_get_file_transform(scan) @ np.linalg.inv(transform),
        spacing_known=spacing_known,
        warnings=scan.warnings + warnings,
    )


def _get_file_transform(scan: Scan) -> FloatArray:
    return scan.to_file if isinstance(scan, PlacedScan) else np.eye(4)


def _to_placed_scan(scan: Scan, **changes: Any) -> PlacedScan:
    return PlacedScan(**{item.name: getattr(scan, item.name) for item in fields(scan)} | changes)


class _BodySize(NamedTuple):
    air_voxel_count: float  # with tissue on all four sides in the plane
    width: float  # in columns
    lung_height: float  # in slices; 0 unless the scan contains a chest with both ends of the lungs


def _has_plausible_spacing(scan: Scan) -> bool:
    """Return whether the spacing of `scan` gives the body a humanly possible size."""
    length_mm, *field_of_view_mm = np.multiply(scan.hu.shape, scan.spacing)
    if not MIN_FIELD_OF_VIEW_MM < max(field_of_view_mm) < MAX_FIELD_OF_VIEW_MM:
        return False
    if scan.is_single_slice:
        return True
    body = _measure_body(scan.hu)
    height_mm, width_mm = body.lung_height * scan.spacing[0], body.width * scan.spacing[2]
    return bool(
        length_mm < MAX_LENGTH_MM
        and body.air_voxel_count * np.prod(scan.spacing) / 1e6 < MAX_AIR_LITRES
        and not 0 < height_mm < MIN_LUNG_ASPECT_RATIO * width_mm
    )


def _estimate_spacing(hu: NDArray[np.int16]) -> tuple[float, float, float]:
    """Return the spacing in mm that gives a chest the adult proportions that postprocessing needs.

    Args:
        hu: Volume of shape (slice_count, row_count, column_count), in canonical orientation.
    """
    pixel_mm = DEFAULT_FIELD_OF_VIEW_MM / hu.shape[2]
    if len(hu) == 1:
        return pixel_mm, pixel_mm, pixel_mm
    if (body := _measure_body(hu)).lung_height:
        pixel_mm = ADULT_WIDTH_MM / body.width
    slice_mm = ADULT_LUNG_HEIGHT_MM / (body.lung_height or 0.7 * len(hu))
    return min(slice_mm, MAX_SLICE_SPACING_MM), pixel_mm, pixel_mm


def _measure_body(hu: NDArray[np.int16]) -> _BodySize:
    steps = np.maximum(np.floor_divide(hu.shape, 64), 1)
    tissue = hu[tuple(slice(None, None, step) for step in steps)] > _MIN_TISSUE_HU
    air_areas = (~tissue & find_enclosed(tissue)).sum(axis=(1, 2))
    peak_index = int(air_areas.argmax())
    width = np.count_nonzero(tissue[peak_index].any(axis=0))
    non_lung = np.flatnonzero(air_areas < _LUNG_END_FRACTION * air_areas[peak_index])
    above, below = non_lung[non_lung < peak_index], non_lung[non_lung > peak_index]
    is_chest = air_areas[peak_index] * steps[1] > MIN_CHEST_AIR_FRACTION * width**2 * steps[2]
    height = below[0] - above[-1] - 1 if is_chest and above.size and below.size else 0
    return _BodySize(air_areas.sum() * steps.prod(), width * steps[2], height * steps[0])
