"""Assembly of a stack into a volume, with geometry from image position and orientation only."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import intensity
from ..errors import ScanError, make_corruption_error
from ..geometry import FloatArray, Grid, allocate_volume, validate_affine
from ..slice_index_map import SliceIndexMap
from ..volume import Scan
from .pixels import SUBJECT, read_frames
from .records import ImageFrame
from .spacing import compute_uniform_positions, interpolate_planes, is_uniform
from .spectral import check_has_anatomy
from .stacks import Stack

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MIN_METAL_HU = 5000
MAX_METAL_FRACTION = 0.1
PLANE_TOLERANCE = 1e-6  # in planes; interpolation this close to a slice rounds back to its values


class AssembledVolume(NamedTuple):
    """A decoded stack.

    Attributes:
        hu: The volume, in canonical axis order.
        grid: Its geometry in the source's axis order: column, row, plane.
        warnings: Messages about what was filled in or assumed.
        slice_index_map: For uneven spacing, the slice that each plane copies.
        interpolated_fingerprint: For uneven spacing, the fingerprint of the linearly interpolated
            volume, by which saved readings identify the scan.
    """

    hu: NDArray[np.int16]
    grid: Grid
    warnings: list[str]
    slice_index_map: SliceIndexMap | None = None
    interpolated_fingerprint: str | None = None


def assemble_volume(
    stack: Stack, lung_window: bool, intercept: float | None, true_axes: str | None
) -> AssembledVolume:
    """Decode a stack to HU on an evenly spaced grid.

    Args:
        stack: The frames to decode.
        lung_window: Whether 8-bit values span `LUNG_WINDOW`.
        intercept: Offset to add if the files have no rescale intercept.
        true_axes: Orientation correction, which affects only `interpolated_fingerprint`.
    """
    locations = stack.positions @ stack.normal
    uniform, warnings = locations, []
    if not is_uniform(locations):
        uniform, warning = compute_uniform_positions(locations)
        warnings.append(warning)
    grid = _build_grid(stack, locations, len(uniform))
    volume, file_view = allocate_volume(grid)
    planes = file_view.T
    slices = planes[len(uniform) - len(locations) :]
    is_corrupt = _decode_stack(stack, slices)
    warnings += _convert_stack_to_hu(stack, slices, lung_window, intercept)
    if is_corrupt:
        raise make_corruption_error(SUBJECT)
    check_has_anatomy(intensity.sample_voxels(slices))
    if uniform is locations:
        return AssembledVolume(volume, grid, warnings)

    positions = np.interp(locations, uniform, np.arange(len(uniform)))
    # `from_last` makes the result independent of the direction of the normal.
    is_reversed = bool(stack.normal[np.abs(stack.normal).argmax()] < 0)
    index_map = SliceIndexMap(positions, from_last=is_reversed)
    nearest = index_map.plane_to_slice
    offsets = np.abs(positions[nearest] - np.arange(len(nearest)))
    interpolated_indices = np.flatnonzero(offsets > PLANE_TOLERANCE)
    originals = {index: slices[index].copy() for index in set(nearest[interpolated_indices])}
    interpolate_planes(planes, locations, uniform)
    fingerprint = compute_fingerprint(Scan(volume, grid.to_canonical().affine), true_axes)
    for index in interpolated_indices:  # a mix of lung and tissue would be graded as ground glass
        planes[index] = originals[nearest[index]]
    return AssembledVolume(volume, grid, warnings, index_map, fingerprint)


def compute_fingerprint(scan: Scan, true_axes: str | None) -> str:
    """Return the fingerprint that `scan` has once any `true_axes` correction is applied."""
    return (scan.with_true_axes(true_axes) if true_axes else scan).fingerprint


def _build_grid(stack: Stack, locations: FloatArray, plane_count: int) -> Grid:
    frame, positions = stack.frames[0], stack.positions
    assert frame.spacing and frame.cosines
    row_spacing, column_spacing = frame.spacing
    row_direction, column_direction = np.array(frame.cosines[:3]), np.array(frame.cosines[3:])
    slice_step = stack.normal
    if plane_count > 1:
        # From the first position to the last, which differs from the normal by the gantry tilt.
        displacement = positions[-1] - positions[0]
        slice_step = displacement / (plane_count - 1)
        expected = positions[0] + np.outer(locations - locations[0], displacement) / stack.length_mm
        if np.abs(positions - expected).max() > max(row_spacing, column_spacing, 0.5):
            raise ScanError(
                "The slices' positions do not lie along one line, so they cannot be stacked. "
                "Export the series again, or open another."
            )
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [row_direction * column_spacing, column_direction * row_spacing, slice_step, positions[0]]
    )
    row_count, column_count = stack.image.shape
    return Grid((column_count, row_count, plane_count), validate_affine(LPS_TO_RAS @ affine))


def _decode_stack(stack: Stack, slices: NDArray[np.int16]) -> bool:
    """Fill `slices`, and return whether a compressed frame decoded to implausible values.

    JPEG has no checksum, but a corrupt byte makes the subsequent values drift out of range.
    """
    indices = {frame: index for index, frame in enumerate(stack.frames)}
    corrupt_frames = []

    def store_frame(frame: ImageFrame, plane: NDArray[np.int16]) -> None:
        slices[indices[frame]] = plane
        if frame.image.is_encapsulated:
            sample = plane[::4, ::4].astype(np.int32).ravel()
            metal_fraction = np.mean(sample > MIN_METAL_HU)
            if intensity.varies_below_air(sample) or metal_fraction > MAX_METAL_FRACTION:
                corrupt_frames.append(frame)

    read_frames(stack.frames, store_frame)
    return bool(corrupt_frames)


def _convert_stack_to_hu(
    stack: Stack, slices: NDArray[np.int16], lung_window: bool, intercept: float | None
) -> list[str]:
    """Convert `slices` to HU in place, and return warnings."""
    missing_count = sum(frame.intercept is None for frame in stack.frames)
    if 0 < missing_count < len(slices) and any(frame.intercept for frame in stack.frames):
        raise ScanError(
            f"{missing_count} of the {len(slices)} slices have no rescale intercept, so their "
            "values are not Hounsfield units (HU). Export the scan again."
        )
    warnings = intensity.convert_to_hu(slices, lung_window=lung_window, intercept=intercept)
    if missing_count and not warnings:
        return ["The files have no rescale intercept; their values already look like HU."]
    return warnings
