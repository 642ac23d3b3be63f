"""Fissure detection on thin slices, as a faint ridge near and roughly parallel to the estimate."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from ..scan import Scan
from .fissures import Fissure

_MAX_SPACING_MM = 3.05
_SEARCH_RADIUS_MM = 22  # on either side of the estimate, in steps of 1 mm
_FLANK_MM = 3  # a fissure is denser than the lung at this distance on both sides
_STEP_MM = 2.0  # sample spacing along the surface
_PATCH_SIZE, _STRIDE = 16, 12  # in samples
_SLOPES = np.linspace(-1.2, 1.2, 17)  # mm per sample: up to 31 degrees
_LUNG_HU, _MAX_CONTRAST_HU = (-1000, -500), 40  # clipping keeps vessels from dominating
_MIN_Z_SCORE = 5.0  # of the best plane among a patch's candidate planes
_MIN_PATCH_COUNT, _MAX_RESIDUAL_MM = 4, 5.0


def can_resolve_fissures(scan: Scan) -> bool:
    """Return whether the voxel spacing of `scan` is known and fine enough to show fissures."""
    return scan.spacing_known and max(scan.spacing) <= _MAX_SPACING_MM


def detect_fissure_points(fissure: Fissure, hu: NDArray, lungs: NDArray, side: int) -> NDArray:
    """Locate the visible fissure in patches around its estimate.

    Args:
        fissure: The estimated surface.
        hu: CT volume in HU.
        lungs: Lung labels with the shape of `hu`.
        side: Label of the lung that contains the fissure.

    Returns:
        Points of shape (N, 3) in the fissure's local coordinates. N is 0 unless several patches
        are consistent with one smooth surface.
    """
    if not len(fissure.points):
        return np.zeros((0, 3))
    # A fixed lattice keeps the patches stable under small mask edits.
    cells = fissure.points[:, 1:] // (_STEP_MM * _STRIDE)
    u, v = (
        _STEP_MM * np.arange(first * _STRIDE, last * _STRIDE + _PATCH_SIZE)
        for first, last in zip(cells.min(axis=0), cells.max(axis=0), strict=True)
    )
    heights = fissure.compute_heights(u, v)
    offsets = np.arange(-_SEARCH_RADIUS_MM - _FLANK_MM, _SEARCH_RADIUS_MM + _FLANK_MM + 1)
    voxels = fissure.map_to_voxels(heights + offsets[:, None, None], u[:, None], v, hu.shape)
    max_index = np.subtract(hu.shape, 1)[:, None, None, None]
    in_lung = np.logical_and.reduce((voxels >= 0) & (voxels <= max_index))
    in_lung[in_lung] = lungs[tuple((voxels[:, in_lung] + 0.5).astype(int))] == side
    density = np.zeros(in_lung.shape, np.float32)
    density[in_lung] = _interpolate_trilinear(hu, voxels[:, in_lung])
    ridge, valid = _filter_ridges(density.clip(*_LUNG_HU), in_lung & (density < _LUNG_HU[1]))

    points, half = [], _PATCH_SIZE // 2
    for row, column in product(*(range(0, n - _PATCH_SIZE + 1, _STRIDE) for n in heights.shape)):
        patch = np.s_[:, row : row + _PATCH_SIZE, column : column + _PATCH_SIZE]
        is_covered = valid[patch][_SEARCH_RADIUS_MM].mean() > 0.4
        if is_covered and (offset := _find_plane_offset(ridge[patch])) is not None:
            center = row + half, column + half
            points.append((heights[center] + offset, u[center[0]], v[center[1]]))
    return _reject_outliers(fissure, np.reshape(points, (-1, 3)))


def _interpolate_trilinear(hu: NDArray[np.int16], voxels: NDArray) -> NDArray:
    """Sample `hu` without SciPy, whose import takes longer than the whole search."""
    floor = voxels.astype(int)
    ends = floor, np.minimum(floor + 1, np.subtract(hu.shape, 1)[:, None])
    weight = 1 - (voxels - floor), voxels - floor
    values = np.zeros(voxels.shape[1])
    for a, b, c in product((0, 1), repeat=3):
        corner = hu[ends[a][0], ends[b][1], ends[c][2]]
        values += corner * weight[a][0] * weight[b][1] * weight[c][2]
    return values


def _filter_ridges(density: NDArray, valid: NDArray) -> tuple[NDArray, NDArray]:
    """Return the ridge contrast along axis 0, and the mask of samples where it is defined."""
    above, center, below = np.s_[: -2 * _FLANK_MM, _FLANK_MM:-_FLANK_MM, 2 * _FLANK_MM :]
    valid = valid[above] & valid[center] & valid[below]
    contrast = density[center] - np.maximum(density[above], density[below])
    return contrast.clip(-_MAX_CONTRAST_HU, _MAX_CONTRAST_HU) * valid, valid


def _find_plane_offset(ridge: NDArray) -> int | None:
    """Return the strongest plane's offset in mm at the patch center, if it is significant."""
    shifts = np.rint(np.outer(_SLOPES, np.arange(_PATCH_SIZE) - _PATCH_SIZE // 2)).astype(int)
    # Shape (offsets, slopes, samples). Planes are clamped to the search band.
    lines = (np.arange(len(ridge))[:, None, None] + shifts).clip(0, len(ridge) - 1)
    sums = ridge
    for _ in range(2):  # sum along the sloped lines of each axis in turn
        sums = np.ascontiguousarray(sums[lines, np.arange(_PATCH_SIZE)].sum(axis=2).swapaxes(1, 2))
    if sums.max() - sums.mean() <= _MIN_Z_SCORE * sums.std():
        return None
    return int(sums.max(axis=(1, 2)).argmax()) - _SEARCH_RADIUS_MM


def _reject_outliers(fissure: Fissure, points: NDArray) -> NDArray:
    """Drop the point with the largest leave-one-out residual until all are within tolerance."""
    while len(points) >= _MIN_PATCH_COUNT:
        if (residuals := fissure.compute_residuals(points)).max() <= _MAX_RESIDUAL_MM:
            return points
        points = np.delete(points, residuals.argmax(), axis=0)
    return points[:0]
