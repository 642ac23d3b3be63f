"""3-D seeded region growing for disease that the segmentation missed.

Density alone cannot bound the region, because consolidation is as dense as the chest wall, heart
and liver. Growth is restricted to the lung mask or, for a seed outside it, to the shape prior.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from ..model.preprocessing import apply_lung_window
from ..model.probability_maps import LEFT, RIGHT
from ..model.shape import ShapeInput, infer_shape
from .brush import NothingToPaintError, Patch
from .components import compute_kernel_shape

MAX_RADIUS_MM = 70.0
# (minimum thickness, growth radius). Vessels and pleural partial volume are thin, so thin
# structures are followed for only a short distance.
_THICKNESS_AND_RADIUS_MM = (7.5, MAX_RADIUS_MM), (4.5, 20.0)
_GROWTH_SPACING_MM, _PRIOR_SPACING_MM = 1.5, 3.0  # finest resolution of each step
_SMOOTHING_MM = 1.5
_SEED_RADIUS_MM = 20.0  # dense tissue this close to the seed is lung in the prior's input
_MIN_SCAN_LENGTH_MM = 90.0  # the shape prior is undefined for shorter scans
_AERATED_HU, _CONSOLIDATION_HU, _BONE_HU = -400, -250, 200
_NORMAL_LUNG_HU = -950, -750
_MIN_CONTRAST_HU, _MAX_THRESHOLD_OFFSET_HU = 100, 150  # both relative to normal lung
# Minimum shape prior logit of a partly aerated voxel, a dense voxel and a dense seed.
_AERATED_LOGIT, _DENSE_LOGIT, _DENSE_SEED_LOGIT = -1.5, -0.5, 1.5
_CAUDAL_MM_PER_LOGIT = 40.0  # the diaphragm has no contrast, so the threshold rises towards it


def grow_region(hu: NDArray, lungs: NDArray, spacing: Sequence[float], voxel: NDArray) -> Patch:
    """Select the dense lung connected to a seed voxel, within `MAX_RADIUS_MM` of it.

    Args:
        hu: CT volume in HU.
        lungs: Lung labels with the shape of `hu`.
        spacing: Voxel spacing in millimetres.
        voxel: Index of the seed voxel.

    Raises:
        NothingToPaintError: The seed is in normal lung, in a thin structure, or outside the
            plausible lung shape.
    """
    radius = (MAX_RADIUS_MM // np.array(spacing)).astype(int)
    stride = _compute_stride(_GROWTH_SPACING_MM, spacing)
    corner = voxel - np.minimum(radius, voxel) // stride * stride
    box = tuple(map(slice, corner, voxel + radius + 1))
    grid = tuple(map(slice, corner, voxel + radius + 1, stride))
    grid_spacing, seed = stride * spacing, tuple((voxel - corner) // stride)

    smoothed = hu[box].clip(max=2 * _BONE_HU).astype(np.float32)
    sigma = _SMOOTHING_MM / np.array(spacing)
    ndimage.gaussian_filter(smoothed, sigma, output=smoothed, truncate=2)
    density, allowed = smoothed[tuple(slice(None, None, n) for n in stride)], lungs[grid] > 0
    threshold = _select_threshold(density[allowed], density[seed])
    if is_outside_lung := not allowed[seed]:
        logits = _predict_lung_logits(hu, lungs, spacing, voxel, grid)
        min_logit = _DENSE_SEED_LOGIT if density[seed] > _CONSOLIDATION_HU else _AERATED_LOGIT
        if logits[seed] < min_logit:
            raise NothingToPaintError(
                "Lung is not expected there. If it is lung, use Paint lung and lesion."
            )
        caudal_mm = ((np.arange(len(allowed)) - seed[0]) * grid_spacing[0]).clip(0)[:, None, None]
        likely = ~allowed & (logits > _DENSE_LOGIT + caudal_mm / _CAUDAL_MM_PER_LOGIT)
        barriers = (density > _BONE_HU) | (allowed & (density < _AERATED_HU))
        aerated = ~allowed & (logits > _AERATED_LOGIT) & (density < _CONSOLIDATION_HU)
        allowed |= _flood_fill(_find_visible(likely, seed, barriers) | aerated, grid_spacing, seed)
    region = _flood_fill(allowed & (density > threshold), grid_spacing, seed)

    for axis, (size, step) in enumerate(zip(smoothed.shape, stride, strict=True)):
        region = region.take((np.arange(size) + step // 2) // step, axis, mode="clip")
    region &= (smoothed > threshold) & (is_outside_lung | (lungs[box] > 0))
    patch = Patch.from_volume(region, corner)
    assert patch
    return patch


def _select_threshold(lung_hu: NDArray, seed_hu: float) -> float:
    normal = np.clip(np.percentile(lung_hu, 25) if lung_hu.size else -np.inf, *_NORMAL_LUNG_HU)
    if seed_hu < normal + _MIN_CONTRAST_HU:
        raise NothingToPaintError("That is hardly denser than aerated lung. Use a brush for it.")
    return float(min((normal + seed_hu) / 2, normal + _MAX_THRESHOLD_OFFSET_HU))


def _find_visible(mask: NDArray, seed: tuple[int, ...], barriers: NDArray) -> NDArray[np.bool_]:
    """Keep voxels with a line of sight to `seed`, which excludes the heart behind aerated lung."""
    points = np.argwhere(mask)
    for fraction in np.linspace(0, 1, max(mask.shape) // 3):
        ray_samples = np.rint(points + fraction * (seed - points)).astype(int)
        points = points[~barriers[tuple(ray_samples.T)]]
    visible = np.zeros_like(mask)
    visible[tuple(points.T)] = True
    return visible


def _flood_fill(mask: NDArray, spacing: NDArray, seed: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return the seed's component of the opened `mask`, dilated by one voxel within `mask`."""
    distances = _compute_distance_map(mask.shape, spacing, seed)
    for thickness, radius in _THICKNESS_AND_RADIUS_MM:
        nearby, width = mask & (distances <= radius), compute_kernel_shape(thickness, spacing)
        labels, _ = ndimage.label(ndimage.grey_opening(nearby, width))
        if labels[seed]:
            return nearby & ndimage.maximum_filter(labels == labels[seed], width.clip(max=3))
    raise NothingToPaintError("That is too thin to grow from. Click its middle, or use a brush.")


def _predict_lung_logits(
    hu: NDArray, lungs: NDArray, spacing: Sequence[float], voxel: NDArray, grid: tuple[slice, ...]
) -> NDArray:
    """Return the shape network's lung logits on `grid`, conditioned on lung around `voxel`."""
    stride = _compute_stride(_PRIOR_SPACING_MM, spacing)
    coarse = tuple(slice(step // 2, None, step) for step in stride)
    sides, is_dense = lungs[coarse], hu[coarse] > _CONSOLIDATION_HU
    if len(hu) * spacing[0] < _MIN_SCAN_LENGTH_MM or not sides.any():
        return np.full(hu[grid].shape, -np.inf)
    nearby = _compute_distance_map(sides.shape, stride * spacing, voxel / stride) < _SEED_RADIUS_MM
    dense_lung = np.where(sides > 0, is_dense, nearby & (hu[coarse] > _NORMAL_LUNG_HU[1]))
    masks = (sides == RIGHT) & ~is_dense, (sides == LEFT) & ~is_dense, dense_lung
    right, left, dense = (mask * np.uint8(255) for mask in masks)
    density = apply_lung_window(hu[coarse]).astype(np.uint8)
    volumes = ShapeInput(right, left, dense, density=density)
    logits = infer_shape(volumes, tuple(stride * spacing)).lung
    scale = np.divide(logits.shape, hu.shape)
    start, step = np.array([(axis.start, axis.step) for axis in grid]).T
    offset, shape = (start + 0.5) * scale - 0.5, hu[grid].shape
    return ndimage.affine_transform(logits, scale * step, offset, shape, order=1, mode="nearest")


def _compute_stride(size_mm: float, spacing: Sequence[float]) -> NDArray[np.int_]:
    return np.rint(np.divide(size_mm, spacing)).clip(1).astype(int)


def _compute_distance_map(shape: tuple[int, ...], spacing: NDArray, center: ArrayLike) -> NDArray:
    indices = np.indices(shape, np.float32, sparse=True)
    axes = zip(indices, np.asarray(center, float).tolist(), spacing.tolist(), strict=True)
    return np.sqrt(sum(((index - origin) * step) ** 2 for index, origin, step in axes))
