"""Classification of lesion pixels as consolidation or ground glass."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.probability_maps import LESION
from ..segmentation.predictions import ScanPredictions

CONSOLIDATION_HU = -300


def predicts_consolidation(predictions: ScanPredictions) -> bool:
    """Return whether `predictions` has consolidation maps. Format 1 and the papers' have none."""
    return predictions.model.settings.embeds_masks


def classify_consolidation(predictions: ScanPredictions, index: int) -> NDArray[np.bool_]:
    """Return the pixels of slice `index` at which a lesion in `predictions` is consolidation."""
    classify = classify_by_network if predicts_consolidation(predictions) else classify_by_density
    return classify(predictions, index)


def classify_by_density(predictions: ScanPredictions, index: int) -> NDArray[np.bool_]:
    """Threshold slice `index` of the scan of `predictions` at `CONSOLIDATION_HU`."""
    return predictions.scan.hu[index] >= CONSOLIDATION_HU


def classify_by_network(predictions: ScanPredictions, index: int) -> NDArray[np.bool_]:
    """Classify slice `index` by the network's `predictions`, where it predicted lesion.

    Density classifies the rest: lesion added by the reader or by the shape prior.
    """
    mask, box = classify_by_density(predictions, index), predictions.boxes[index]
    lesion_map = np.ascontiguousarray(predictions.probability_maps[index][..., LESION])
    lesion = cv2.resize(lesion_map, box.shape[::-1])
    consolidation = cv2.resize(predictions.consolidation_maps[index], box.shape[::-1])
    # The threshold is low because smoothing across slices displaces lesion boundaries.
    mask[box.region] = np.where(lesion > 63, consolidation > 127, mask[box.region])
    return mask
