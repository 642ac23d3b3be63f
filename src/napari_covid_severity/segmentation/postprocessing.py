"""Convert per-slice probabilities to masks that are consistent in three dimensions."""

from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..concurrency.threads import run_in_threads
from ..model.preprocessing import BoundingBox, hu_to_grey, resize_volume
from ..model.probability_maps import LUNG, compute_lesion_margin
from ..model.shape import infer_shape
from .map_volumes import CONSOLIDATION_GREY, MapVolumes, smooth_across_slices, stack_maps
from .morphology import (
    dilate_mask,
    downsample_volume,
    flatten_planes,
    label_components,
    open_mask,
    remove_small_components,
)
from .predictions import ScanPredictions
from .tissues import find_airway, find_fat

_SMOOTHING_MM = 2.5
_SEARCH_MARGIN_MM = 200.0  # beyond the predicted lung, where non-aerated lung may have been missed
_COARSE_VOXEL_MM = 3.0
_DEFAULT_BODY_WIDTH_MM = 340.0
_MIN_SLICE_COUNT, _MIN_HEIGHT_MM = 10, 90.0  # for the 3-D network
_AERATED_GREY = hu_to_grey(-600)
# The 3-D network's lung logit below which soft tissue, and air, is removed from the lung.
_MIN_TISSUE_LOGIT, _MIN_AIR_LOGIT = 0.5, -6.0
_CERTAIN_LOGIT, _CONFIDENT_LEVEL = 4.0, 220
# The slice network divides its probability between pleural air and bullae, which look alike.
_MIN_PLEURAL_AIR_LEVEL, _PLEURAL_AIR_GREY = 76, hu_to_grey(-900)
_MIN_INFERRED_THICKNESS_MM = 14.0  # less is chest wall inside the network's coarse outline
# The least dense tenth of a healthy lung is below -800 HU, even in expiration.
_DIFFUSE_OPACITY_GREY, _MIN_WHOLE_LUNG_ML = hu_to_grey(-690), 500.0
_MIN_COMPONENT_FRACTION = 0.03  # of the largest connected component of lung
_MIN_LESION_ML, _MIN_PLEURAL_ML = 0.5, 20.0
_PARTIAL_VOLUME_MM = 4.0


class MaskMaps(NamedTuple):
    """Volumes of 0..255 that are true above 127."""

    lung: NDArray[np.uint8]
    lesion: NDArray[np.uint8]
    left: NDArray[np.uint8]
    inferred: NDArray[np.uint8]  # lung that only the 3-D network predicts
    effusion: NDArray[np.uint8]
    pleural_air: NDArray[np.uint8]


class PostprocessedMasks(NamedTuple):
    """`maps` of the region `box` of the slices from `first_index` on."""

    first_index: int
    box: BoundingBox
    maps: MaskMaps


class _CoarseMasks(NamedTuple):
    allowed: NDArray[np.bool_]  # where the slice network's lung is kept
    inferred: NDArray[np.bool_]
    effusion: NDArray[np.bool_]
    pleural_air: NDArray[np.bool_]
    left: NDArray[np.uint8] | None


def postprocess_masks(
    predictions: ScanPredictions, executor: Executor | None = None
) -> PostprocessedMasks | None:
    """Combine the per-slice probabilities in 3-D, or return None if no lung is predicted.

    Args:
        predictions: Network outputs for every slice.
        executor: Where the 3-D network runs.
    """
    scan, slice_maps, boxes = predictions.scan, predictions.probability_maps, predictions.boxes
    area = np.array([np.count_nonzero(maps[::2, ::2, LUNG] > 127) for maps in slice_maps])
    if not area.any():
        return None
    indices = np.flatnonzero(area > 0.05 * area.max()).tolist()
    margin = round(_SEARCH_MARGIN_MM / scan.spacing[0])
    slab = slice(max(indices[0] - margin, 0), indices[-1] + margin + 1)
    box = BoundingBox.enclose([boxes[index] for index in indices])
    volumes = stack_maps(slice_maps[slab], predictions.pleural_maps[slab], boxes[slab], box)
    if scan.spacing_known:
        sigma = _SMOOTHING_MM / scan.spacing[0]
        run_in_threads(partial(smooth_across_slices, sigma=sigma), volumes)
    shape, threshold = volumes.lung.shape, predictions.model.settings.lesion_threshold
    lesion = compute_lesion_margin(*map(flatten_planes, volumes[:2]), threshold).reshape(shape)
    maps = MaskMaps(volumes.lung, lesion, volumes.left, np.zeros(shape, np.uint8), *volumes[4:])
    if shape[0] == 1:
        return PostprocessedMasks(slab.start, box, maps)

    extent = np.multiply((shape[0], *box.shape), scan.spacing)
    if not scan.spacing_known:
        extent *= _DEFAULT_BODY_WIDTH_MM / extent[2]
    coarse_shape = tuple(np.clip(extent // _COARSE_VOXEL_MM, 1, shape).astype(int).tolist())
    coarse = MapVolumes._make(downsample_volume(volume, coarse_shape) for volume in volumes)
    spacing = extent / coarse_shape
    maps = _apply_coarse_masks(maps, coarse, spacing, executor)
    if scan.spacing_known:
        _remove_partial_volume(maps, max(1, round(_PARTIAL_VOLUME_MM / scan.spacing[0])))
        _remove_small_lesions(maps, coarse_shape, spacing)
    return PostprocessedMasks(slab.start, box, maps)


def _apply_coarse_masks(
    maps: MaskMaps, coarse: MapVolumes, spacing: NDArray, executor: Executor | None
) -> MaskMaps:
    """Add missed lung and diffuse opacity, assign sides, and remove what is not lung."""
    lung, lesion, left, inferred = maps[:4]
    masks = _predict_coarse_masks(coarse, spacing, executor)

    def upsample_mask(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
        if not mask.any():
            return np.zeros(lung.shape, np.uint8)
        return resize_volume(mask * np.uint8(255), lung.shape)

    if (diffuse := _find_diffuse_opacity(coarse, spacing)).any():
        lesion = np.maximum(lesion, upsample_mask(diffuse))
    if masks.left is not None:  # it outweighs the slice network except where the lungs touch
        planes = flatten_planes(left), flatten_planes(resize_volume(masks.left, left.shape))
        left = np.asarray(cv2.addWeighted(planes[0], 1, planes[1], 2, -255), np.uint8)
    if masks.inferred.any():
        added = upsample_mask(masks.inferred)
        inferred = np.minimum(added, ~lung)
        for volume in (lung, lesion):
            np.maximum(volume, added, out=volume)
    np.minimum(lung, upsample_mask(masks.allowed), out=lung)
    pleural = upsample_mask(masks.effusion), upsample_mask(masks.pleural_air)
    return MaskMaps(lung, lesion, left.reshape(lung.shape), inferred, *pleural)


def _predict_coarse_masks(
    volumes: MapVolumes, spacing: NDArray, executor: Executor | None
) -> _CoarseMasks:
    lung, is_dense = volumes.lung > 127, volumes.density > _AERATED_GREY
    is_tissue, effusion = volumes.density > CONSOLIDATION_GREY, volumes.effusion > 127
    allowed, inferred, expected = np.ones_like(lung), np.zeros_like(lung), np.zeros_like(lung)
    left = None
    if len(lung) >= _MIN_SLICE_COUNT and len(lung) * spacing[0] >= _MIN_HEIGHT_MM and lung.any():
        logits = infer_shape(volumes.to_shape_input(), tuple(spacing), executor)
        lung_logits = resize_volume(logits.lung, lung.shape)
        expected = lung_logits > 0
        effusion = np.zeros_like(lung)
        if logits.effusion.max() > 0:  # if it is also predicted as lung, it counts as disease
            effusion = (resize_volume(logits.effusion, lung.shape) > 0) & is_tissue & ~expected
        # Consolidation that still contains some air has the density of fat too.
        is_excluded = find_fat(volumes.density) & (volumes.lung < _CONFIDENT_LEVEL)
        is_excluded |= find_airway(volumes, spacing)
        min_logits = np.where(is_tissue, _MIN_TISSUE_LOGIT, _MIN_AIR_LOGIT)
        allowed = (lung_logits > min_logits) & ~is_excluded
        candidates = expected & allowed & is_dense
        inferred = open_mask(candidates & ~lung, (_MIN_INFERRED_THICKNESS_MM,) * 3, spacing)
        if inferred.any():
            inferred = dilate_mask(inferred, 1) & candidates
        left_logits = logits.lobes[:2].max(axis=0) - logits.lobes[2:].max(axis=0)
        left = np.interp(left_logits, (-_CERTAIN_LOGIT, _CERTAIN_LOGIT), (0, 255)).astype(np.uint8)
    air = (volumes.pleural_air > _MIN_PLEURAL_AIR_LEVEL) & (volumes.density < _PLEURAL_AIR_GREY)
    effusion, air = (
        remove_small_components(mask, _to_voxels(_MIN_PLEURAL_ML, spacing))
        for mask in (effusion, air)
    )
    allowed &= ~effusion & ~air
    labels, count = label_components((lung & allowed) | inferred)
    sizes = np.bincount(labels[labels > 0], minlength=count + 1)
    is_expected = np.bincount(labels[expected], minlength=count + 1) > sizes / 2
    # A small, detached component without air is an abdominal organ.
    is_expected &= np.bincount(labels[lung & ~is_tissue], minlength=count + 1) > sizes / 4
    is_kept = (sizes > 0) & (is_expected | (sizes >= _MIN_COMPONENT_FRACTION * sizes.max()))
    allowed &= dilate_mask(is_kept[labels], 2)
    return _CoarseMasks(allowed, inferred, effusion, air, left)


def _find_diffuse_opacity(volumes: MapVolumes, spacing: NDArray) -> NDArray[np.bool_]:
    """Return each lung that has no aerated part, and so no contrast for the slice network."""
    opacity, is_dense = np.zeros(volumes.lung.shape, bool), volumes.density > _DIFFUSE_OPACITY_GREY
    for side in (volumes.left > 127, volumes.left <= 127):
        lung = (volumes.lung > 127) & side
        voxel_count = np.count_nonzero(lung)
        is_whole_lung = voxel_count > _to_voxels(_MIN_WHOLE_LUNG_ML, spacing)
        if is_whole_lung and np.count_nonzero(lung & is_dense) > 0.9 * voxel_count:
            opacity |= dilate_mask(lung, 1) & side & is_dense
    return opacity


def _remove_partial_volume(maps: MaskMaps, distance: int) -> None:
    """Remove lesion between aerated lung and the dome or apex, `distance` slices either way."""
    lung, lesion = maps.lung, maps.lesion
    for index in range(distance, len(lung) - distance):
        for step in (distance, -distance):
            outer, inner = index + step, index - step
            limit = np.maximum(np.maximum(lung[outer], ~lung[inner]), lesion[inner])
            np.minimum(lesion[index], limit, out=lesion[index])


def _remove_small_lesions(maps: MaskMaps, coarse_shape: tuple[int, ...], spacing: NDArray) -> None:
    lesion = (np.minimum(maps.lesion, maps.lung) > 127) * np.uint8(255)
    fraction = downsample_volume(lesion, coarse_shape)
    labels, count = label_components(occupied := fraction > 0)
    voxel_counts = np.bincount(labels[occupied], fraction[occupied], count + 1) / 255
    is_kept = voxel_counts >= _to_voxels(_MIN_LESION_ML, spacing)
    limit = resize_volume(dilate_mask(is_kept[labels], 1) * np.uint8(255), lesion.shape)
    np.minimum(maps.lesion, limit, out=maps.lesion)


def _to_voxels(volume_ml: float, spacing: NDArray) -> float:
    return float(1000 * volume_ml / np.prod(spacing))
