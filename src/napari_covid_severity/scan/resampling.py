"""Resampling of a volume onto another grid."""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray

from ..concurrency.threads import run_in_threads
from .geometry import Array, FloatArray, Grid, get_view_on_grid

# The column displacement, in voxels, that the row sampler may ignore: for masks, and for HU.
_COLUMN_TOLERANCE = {"uint8": 0.05, "int16": 1e-8}
_FLOAT32_ERROR = 4e-7  # relative to the largest value in a plane

# Takes (volume, origin, matrix, plane, smooth), fills `plane`, and returns an out-of-bounds mask.
type _Sampler = Callable[[Array, FloatArray, FloatArray, Array, bool], NDArray[np.bool_]]


def resample(
    volume: Array, affine: FloatArray, target: Grid, *, smooth: bool, fill: int = 0
) -> Array:
    """Resample a volume onto a grid, returning a view if only the axis order differs.

    Args:
        volume: 3-D array.
        affine: 4 x 4 matrix from the indices of `volume` to RAS millimetres.
        target: Output grid.
        smooth: Interpolate linearly instead of by nearest neighbour.
        fill: Value outside `volume`. It is never interpolated with the edge voxels, since a mix
            of tissue and air would resemble ground glass.
    """
    if (view := get_view_on_grid(volume, affine, target)) is not None:
        return view
    if volume.dtype == np.float16:  # unsupported by SciPy
        volume = volume.astype(np.float32)
    grid = target.to_canonical() if volume.dtype == np.uint8 else target
    if not _preserves_rows(volume, affine, grid):
        return _resample_planes(volume, affine, target, _sample_voxels, smooth, fill)
    resampled = _resample_planes(volume, affine, grid, _sample_rows, smooth, fill)
    view = get_view_on_grid(resampled, grid.affine, target)
    assert view is not None
    return view


def _preserves_rows(volume: Array, affine: FloatArray, grid: Grid) -> bool:
    """Return whether the transform leaves the last axis unchanged, as a gantry tilt does."""
    grid_to_volume = (np.linalg.inv(affine) @ grid.affine)[:3]
    deviation = np.abs([*(grid_to_volume[2] - [0, 0, 1, 0]), *grid_to_volume[:2, 2]]).max()
    tolerance = _COLUMN_TOLERANCE.get(volume.dtype.name, -1)
    return bool(deviation * max(grid.shape) <= tolerance) and grid.shape[2] == volume.shape[2]


def _resample_planes(
    volume: Array, affine: FloatArray, grid: Grid, sampler: _Sampler, smooth: bool, fill: int
) -> Array:
    grid_to_volume = (np.linalg.inv(affine) @ grid.affine)[:3]
    result = np.empty(grid.shape, volume.dtype)

    def fill_plane(index: int) -> None:
        origin = grid_to_volume @ [index, 0, 0, 1]
        is_outside = sampler(volume, origin, grid_to_volume[:, :3], result[index], smooth)
        result[index, is_outside] = fill

    run_in_threads(fill_plane, range(len(result)))
    return result


def _sample_voxels(
    volume: Array, origin: FloatArray, matrix: FloatArray, plane: Array, smooth: bool
) -> NDArray[np.bool_]:
    from scipy.ndimage import affine_transform

    affine_transform(volume, matrix, origin, output=plane[None], order=int(smooth), mode="nearest")
    rows, columns = np.ogrid[: plane.shape[0], : plane.shape[1]]
    is_outside = np.zeros(plane.shape, bool)
    for axis, size in enumerate(volume.shape):
        coordinates = origin[axis] + rows * matrix[axis, 1] + columns * matrix[axis, 2]
        is_outside |= (coordinates < -0.5) | (coordinates > size - 0.5)
    return is_outside


# SciPy computes coordinates and weights per voxel, where a gantry tilt needs them only per row.
# On 512 x 512 planes `_sample_voxels` takes 6 times the CPU time for HU, 13 times for a heatmap
# and 30 times for a mask, which adds seconds to each load and export of a tilted scan.
def _sample_rows(
    volume: Array, origin: FloatArray, matrix: FloatArray, plane: Array, smooth: bool
) -> NDArray[np.bool_]:
    coordinates = origin[:2, None] + matrix[:2, 1:2] * np.arange(len(plane))
    max_index = np.array(volume.shape[:2])[:, None] - 1
    is_outside = ((coordinates < -0.5) | (coordinates > max_index + 0.5)).any(axis=0)
    rows = np.flatnonzero(~is_outside)
    coordinates = coordinates[:, rows].clip(0, max_index)
    if not smooth:
        plane[rows] = volume[tuple((coordinates + 0.5).astype(int))]
        return is_outside
    interpolated = np.zeros((len(rows), plane.shape[1]), np.float32)
    for corner in product((0, 1), repeat=2):
        indices = coordinates.astype(int) + np.array(corner)[:, None]
        weights = (1 - np.abs(coordinates - indices)).prod(axis=0).astype(np.float32)
        interpolated += weights[:, None] * volume[tuple(np.minimum(indices, max_index))]
    plane[rows] = rounded = np.rint(interpolated)
    if volume.dtype == np.int16:
        # Saved readings are keyed by a hash of the HU, so near-ties must round exactly as in SciPy.
        from scipy.ndimage import map_coordinates

        max_error = _FLOAT32_ERROR * (np.abs(rounded).max(initial=0) + 2**12)
        ties, columns = np.nonzero(np.abs(interpolated - rounded) > 0.5 - max_error)
        points = origin[:, None] + matrix[:, 1:2] * rows[ties] + matrix[:, 2:] * columns
        plane[rows[ties], columns] = map_coordinates(volume, points, order=1, mode="nearest")
    return is_outside
