"""Convert logits to uint8 probability maps and masks, and resample maps between bounding boxes."""

import cv2
import numpy as np
from numpy.typing import NDArray

from .preprocessing import BoundingBox, resize_image

RIGHT, LEFT = 1, 2  # labels in a lung mask
# Channels of a slice's probability maps, each 0..255: three probabilities, and the windowed image.
LUNG, LESION, LEFT_SIDE, DENSITY = range(4)
_MIN_LUNG_FRACTION = 0.002  # of the body box; less is noise, or too little to grade
_CONFIDENT_LOGIT = 3.0  # a probability of 95%
_POSSIBLE_LOGIT = -1.0
_MIN_CONFIDENT_RATIO = 1 / 3
_PEAK_KERNEL = np.ones((7, 7), np.uint8)


def has_lung(logits: NDArray) -> bool:
    """Return whether one slice's (channels, rows, columns) `logits` show enough lung to grade."""
    return bool((logits[0] > 0).mean() >= _MIN_LUNG_FRACTION)


def may_contain_lung(logits: NDArray) -> bool:
    """Return whether any pixel of one slice's `logits` could be lung."""
    return bool(logits[0].max() > _POSSIBLE_LOGIT)


def compute_confident_lung_fraction(logits: NDArray) -> NDArray[np.float64]:
    """Return the fraction of each body box that is confidently lung, from a batch of `logits`."""
    confident = (logits[:, 0] > _CONFIDENT_LOGIT).mean(axis=(1, 2))
    predicted = (logits[:, 0] > 0).mean(axis=(1, 2))
    # On an image that is not a CT, most of the predicted lung has low confidence.
    return np.where(confident >= _MIN_CONFIDENT_RATIO * predicted, confident, 0)


def logits_to_uint8(logits: NDArray) -> NDArray[np.uint8]:
    """Return the sigmoid of `logits`, scaled to 0..255."""
    return np.asarray(cv2.convertScaleAbs(np.tanh(logits / 2), alpha=127.5, beta=127.5), np.uint8)


def compute_probability_maps(
    logits: NDArray, windowed: NDArray, min_peak: float
) -> NDArray[np.uint8]:
    """Return one slice's (rows, columns, 4) maps. `LESION` is the joint probability with lung.

    The network is never confident of a small lesion, so lesion probabilities are divided by their
    local peak.

    Args:
        logits: The slice's logits, of shape (channels, rows, columns).
        windowed: uint8 image of the body box in the lung window.
        min_peak: Lower bound of the divisor, in 0..1.
    """
    lung, lesion, left = map(logits_to_uint8, logits[:3])
    peak = cv2.blur(cv2.dilate(lesion * (lung > 127), _PEAK_KERNEL), (3, 3))
    lesion = cv2.divide(lesion, np.maximum(peak, round(255 * min_peak)), scale=255)
    lesion = cv2.multiply(lung, lesion, scale=1 / 255)
    return np.asarray(
        cv2.merge([lung, lesion, left, resize_image(windowed, *lung.shape)]), np.uint8
    )


def compute_lesion_margin(lung: NDArray, lesion: NDArray, threshold: float) -> NDArray[np.uint8]:
    """Return a map that exceeds 127 where the `lesion` map exceeds `threshold` times `lung`."""
    return np.asarray(cv2.addWeighted(lesion, 1, lung, -threshold, 127), np.uint8)


def binarize_masks(
    lung: NDArray, lesion: NDArray, left: NDArray, shape: tuple[int, int]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Resize the `lung`, `lesion` and `left` maps to `shape`, and threshold them at 127.

    Returns:
        The lung mask (1 right, 2 left) and the lesion mask.
    """
    lung, lesion, left = (
        (cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_LINEAR) > 127).view(np.uint8)
        for plane in (lung, lesion, left)
    )
    return lung + (lung & left), lung & lesion


def paste_into_box(
    image: NDArray, box: BoundingBox, slice_shape: tuple[int, ...], out: NDArray
) -> None:
    """Resize an image and write it over its bounding box.

    Args:
        image: Image that covers `box`.
        box: Bounding box in the slice's pixels.
        slice_shape: Rows and columns of the slice.
        out: Output image that covers the whole slice, at any resolution.
    """
    scale = np.divide(out.shape, slice_shape).repeat(2)
    target = BoundingBox(*np.rint(np.array(box) * scale).astype(int).tolist())
    if min(target.shape) > 0:
        out[target.region] = cv2.resize(image, target.shape[::-1], interpolation=cv2.INTER_LINEAR)


def resample_to_box(
    image: NDArray, box: BoundingBox, target_box: BoundingBox, shape: tuple[int, ...]
) -> NDArray:
    """Resample `image`, which covers `box`, to `shape` over `target_box`, padding with 0."""
    step = np.divide(target_box.shape, shape) * image.shape[:2] / box.shape
    offset = np.subtract((target_box.top, target_box.left), (box.top, box.left))
    row, column = offset * image.shape[:2] / box.shape + step / 2 - 0.5
    affine = np.array([[step[1], 0, column], [0, step[0], row]])
    return cv2.warpAffine(image, affine, shape[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def compute_pleural_maps(logits: NDArray[np.float32]) -> NDArray[np.uint8] | None:
    """Return the probabilities of effusion and pleural air, or None if they are negligible.

    Args:
        logits: One slice's logits, of shape (channels, size, size). Model formats before 3 have
            no pleural channels.

    Returns:
        Array of shape (size, size, 2), as 0..255.
    """
    if len(logits) <= 4 or logits[4:].max() < -2:
        return None
    return np.dstack([logits_to_uint8(plane) for plane in logits[4:]])
