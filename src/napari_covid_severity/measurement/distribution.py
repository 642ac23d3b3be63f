"""Peripheral and posterior lesion fractions. A uniform distribution gives 50% of each."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.probability_maps import LEFT, RIGHT
from ..segmentation.predictions import ScanPredictions

_MAX_SLICE_COUNT, _SIZE = 80, 128  # sampling error is about 2 percentage points at most


def measure_distribution(predictions: ScanPredictions) -> NDArray[np.float64]:
    """Measure the lesion in the peripheral and posterior halves of each lung's volume.

    The peripheral half is nearest the chest wall, so perihilar and paracardiac lung is central.

    Args:
        predictions: Supplies the masks and the pixel spacing.

    Returns:
        Sampled pixel counts of shape (2, 3). Rows are the right and left lung; columns are total,
        peripheral and posterior lesion.
    """
    indices = np.flatnonzero(predictions.lung_pixels.any(axis=1))
    extent = np.multiply(predictions.scan.hu.shape[1:], predictions.scan.spacing[1:])
    size = np.rint(_SIZE * extent[::-1] / extent.max()).clip(1).astype(int).tolist()
    # Axes: side; binned by depth or by distance from the back; lung or lesion; bin.
    histograms, from_back = np.zeros((2, 2, 2, _SIZE)), _SIZE - 1 - np.indices(size[::-1])[0]
    for index in indices[:: len(indices) // _MAX_SLICE_COUNT + 1].tolist():
        lungs, lesions = (
            cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
            for mask in predictions.get_masks(index)
        )
        depth = _compute_depth((lungs == RIGHT) | (lungs == LEFT))
        for side_histograms, side in zip(histograms, (RIGHT, LEFT), strict=True):
            lung = lungs == side
            is_lesion = lesions[lung] > 0
            for counts, bins in zip(side_histograms, (depth[lung], from_back[lung]), strict=True):
                counts += np.bincount(bins, minlength=_SIZE), np.bincount(bins, is_lesion, _SIZE)
    lung, lesion = histograms[:, :, 0], histograms[:, :, 1]
    until_median = lung.sum(axis=-1, keepdims=True) / 2 - (lung.cumsum(axis=-1) - lung)
    in_first_half = (lesion * (until_median / lung.clip(1)).clip(0, 1)).sum(axis=-1)
    return np.column_stack([lesion[:, 0].sum(axis=-1), in_first_half])


def _compute_depth(lungs: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return each pixel's distance from the chest wall: the lungs' convex hull, and the spine."""
    thorax = np.pad(lungs, 1).view(np.uint8)
    contours, _ = cv2.findContours(thorax, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if contours:
        hull = cv2.convexHull(np.vstack(contours))
        _, top, _, height = cv2.boundingRect(hull)
        cv2.fillPoly(thorax, contours, 1)
        cv2.fillConvexPoly(thorax[: top + height * 2 // 3], hull, 1)  # spine: the posterior third
    return cv2.distanceTransform(thorax, cv2.DIST_L2, 3)[1:-1, 1:-1].astype(np.uint8)
