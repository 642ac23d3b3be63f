"""Derive training targets where the public data has no masks. Never evaluate against these."""

from enum import IntEnum

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import label, regionprops
from skimage.morphology import convex_hull_image
from skimage.segmentation import watershed

from napari_covid_severity.training.lung_masks import (
    AIR_MAX_HU,
    apply_slicewise_morphology,
    derive_lung_mask,
    fill_vessel_holes,
    find_midline,
)

from ..public_data import MaskedStack

_UNLABELLED_LEFT_DISEASE = {"4dlung113"}


class Target(IntEnum):
    """Target channels. A `*_WEIGHT` channel is the loss weight, and 0 where there is no label."""

    LUNG = 0
    LESION = 1
    LEFT = 2
    CONSOLIDATION = 3
    EFFUSION = 4
    PLEURAL_AIR = 5
    LUNG_WEIGHT = 6
    LESION_WEIGHT = 7
    CONSOLIDATION_WEIGHT = 8
    EFFUSION_WEIGHT = 9


_BITS = np.arange(1 << len(Target))[:, None] >> np.arange(len(Target)) & 1
_BITS_TO_CHANNELS = (255 * _BITS).astype(np.uint8)


def unpack_targets(bits: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Expand `bits`, one bit per `Target`, to a trailing channel axis of 0 or 255."""
    return _BITS_TO_CHANNELS.take(bits, axis=0)


def _pack_targets(shape: tuple[int, ...], **masks: NDArray | bool) -> NDArray[np.uint16]:
    bits = np.zeros(shape, np.uint16)
    for name, mask in masks.items():
        bits |= np.asarray(mask, np.uint16) << np.uint16(Target[name.upper()])
    return bits


def compute_stack_targets(stack: MaskedStack) -> NDArray[np.uint16]:
    """Return packed targets of the shape of `stack.hu`."""
    shape = stack.hu.shape
    if stack.lungs_shown == "none":
        return _pack_targets(shape, lung_weight=True, lesion_weight=True, effusion_weight=True)
    empty = np.zeros(shape, bool)
    lesion = next(mask for mask in (stack.lesions, stack.tumour, empty) if mask is not None)
    if stack.lungs is None:
        lung = derive_lung_mask(stack.hu, lesion, stack.spacing)
        # Annotators disagree on how much of the hilum is lung.
        hilum = apply_slicewise_morphology(cv2.MORPH_CLOSE, lung, 5) & ~lung
    else:
        lung, hilum = (stack.lungs > 0) | lesion, empty
    left = _compute_left_mask(lung)
    unlabelled = _find_unlabelled_disease(stack, lung, left) & ~lesion
    consolidation = next(m for m in (stack.consolidation, stack.tumour, empty) if m is not None)
    return _pack_targets(
        shape,
        lung=lung,
        lesion=lesion,
        left=left,
        consolidation=consolidation,
        effusion=empty if stack.effusion is None else stack.effusion,
        lung_weight=~hilum & ~unlabelled,
        lesion_weight=~unlabelled,
        consolidation_weight=consolidation if stack.consolidation is None else lesion,
        effusion_weight=~unlabelled,
    )


def compute_percent_targets(hu: NDArray, percent: float) -> NDArray[np.uint16]:
    """Label the air of a lung pair as lung, and tissue that cannot be diseased lung as background.

    Args:
        hu: Square slice, cropped to the lungs or the body.
        percent: Involved percent of its lung, which bounds the extent of non-aerated lung.
    """
    lung, uncertain = _find_lung_pair(hu)
    if not lung.any():
        return _pack_targets(hu.shape)
    left = _compute_left_mask(lung[None])[0]
    if percent == 0:
        uncertain |= apply_slicewise_morphology(cv2.MORPH_CLOSE, lung[None], 8)[0] & ~lung
        # At low resolution the trachea and the bronchi merge with the lung that they touch.
        is_central = np.abs(np.arange(hu.shape[1]) - find_midline(lung)) < 0.12 * hu.shape[1]
        uncertain |= (
            is_central & lung & ~apply_slicewise_morphology(cv2.MORPH_OPEN, lung[None], 10)[0]
        )
        lung &= ~uncertain
        weights = {"lung_weight": ~uncertain, "lesion_weight": True, "effusion_weight": True}
        return _pack_targets(hu.shape, lung=lung, left=left, **weights)
    hulls = convex_hull_image(lung & left) | convex_hull_image(lung & ~left) | uncertain
    near = apply_slicewise_morphology(cv2.MORPH_DILATE, hulls[None], 2 + round(percent * 0.6))[0]
    known = apply_slicewise_morphology(cv2.MORPH_OPEN, lung[None], 7)[0] | (~near & (percent <= 50))
    return _pack_targets(hu.shape, lung=lung, left=left, lung_weight=known)


def compute_healthy_targets(hu: NDArray) -> NDArray[np.uint16]:
    """Return packed targets for `hu`, a healthy patient's square slice at any level.

    Without a lung pair, only thick soft tissue has a lung label.
    """
    if (bits := compute_percent_targets(hu, 0)).any():
        return bits
    tissue = apply_slicewise_morphology(cv2.MORPH_OPEN, hu[None] > -250, 5)[0]
    return _pack_targets(hu.shape, lung_weight=tissue, lesion_weight=True, effusion_weight=True)


def _find_lung_pair(hu: NDArray) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the aerated lungs, empty unless they are a balanced pair, and ambiguous air."""
    size = hu.shape[1]
    air = cv2.GaussianBlur(hu, (0, 0), 1) < AIR_MAX_HU + 70
    air = apply_slicewise_morphology(cv2.MORPH_OPEN, air[None], 1)[0]
    lung, uncertain = np.zeros((2, *hu.shape), bool)
    for region in regionprops(label(air, connectivity=1)):
        edge_count = np.count_nonzero((region.coords == 0) | (region.coords == size - 1))
        area_fraction = region.area / hu.size
        is_airway = abs(region.centroid[1] - size / 2) < 0.1 * size and area_fraction < 0.025
        is_exterior = edge_count > 0.28 * region.perimeter and area_fraction < 0.12
        if not (is_airway or is_exterior):
            is_lung = area_fraction > 0.025 and edge_count < 0.15 * region.perimeter
            (lung if is_lung else uncertain)[tuple(region.coords.T)] = True
    if lung.any() and uncertain.sum() < 0.1 * lung.sum():
        areas = np.bincount(_compute_left_mask(lung[None])[0][lung], minlength=2)
        if areas.min() > 0.3 * areas.max():
            return fill_vessel_holes(lung[None], 200)[0], uncertain
    return np.zeros_like(lung), uncertain


def _find_unlabelled_disease(stack: MaskedStack, lung: NDArray, left: NDArray) -> NDArray[np.bool_]:
    """Return where a cancer cohort's scan may hold unlabelled nodules, masses or atelectasis."""
    if stack.lesions is not None and stack.lesions.any():
        return np.zeros_like(lung)
    slice_mm, _, column_mm = stack.spacing
    dense = ndimage.gaussian_filter(stack.hu, (0, 1, 1)) > -600
    if stack.tumour is not None:
        return dense & (ndimage.distance_transform_edt(~stack.tumour, stack.spacing) < 30)
    if stack.name in _UNLABELLED_LEFT_DISEASE:
        return dense & apply_slicewise_morphology(
            cv2.MORPH_DILATE, lung & left, round(25 / column_mm)
        )
    enclosed = ndimage.binary_closing(lung, np.ones((round(50 / slice_mm), 1, 1))) | lung
    lateral = np.abs(np.arange(lung.shape[2]) - find_midline(lung)) * column_mm > 55
    posterior = np.arange(lung.shape[1])[:, None] > ndimage.center_of_mass(lung)[1] + 35 / column_mm
    candidates = dense & enclosed & (lateral | posterior)
    masses = apply_slicewise_morphology(cv2.MORPH_OPEN, candidates, round(6 / column_mm))
    return apply_slicewise_morphology(cv2.MORPH_DILATE, ndimage.binary_dilation(masses), 3)


def _compute_left_mask(lungs: NDArray) -> NDArray[np.bool_]:
    """Return the patient's left half, split at the narrowest point where the lungs touch."""
    width = np.ptp(np.flatnonzero(lungs.any(axis=(0, 1))))
    offset = np.arange(lungs.shape[2]) - find_midline(lungs)
    left = np.broadcast_to(offset > 0, lungs.shape).copy()
    for index, plane in enumerate(lungs.astype(bool)):
        seeds = plane * np.select([offset < -0.17 * width, offset > 0.17 * width], [1, 2])
        depth = cv2.distanceTransform(plane.view(np.uint8), cv2.DIST_L2, 3)
        sides = watershed(-depth, seeds, mask=plane)
        if sides.any():  # pixels adjacent to a lung take its side
            distance, nearest = ndimage.distance_transform_edt(sides == 0, return_indices=True)
            left[index, distance < 5] = (sides[tuple(nearest)] == 2)[distance < 5]
    return left
