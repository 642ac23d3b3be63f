"""Measure the density of the lung outside the lesions, from the CT rather than the network."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.preprocessing import hu_to_grey
from ..model.probability_maps import LEFT, RIGHT
from ..scan import LUNG_WINDOW

_GRID_SIZE = 80, 80  # pixels of about 4 mm
_DENSE_GREY = hu_to_grey(-500)
_OPENING_KERNEL = np.ones((3, 3), np.uint8)  # removes vessels and partial volume at the pleura


def measure_aerated_lung(
    lungs: NDArray, lesions: NDArray, windowed: NDArray
) -> tuple[float, NDArray[np.float64]]:
    """Measure the lung that is not labelled as lesion on one slice.

    Args:
        lungs: Lung mask (1 right, 2 left), cropped to the body box.
        lesions: Lesion mask, cropped to the body box.
        windowed: uint8 image of the body box in the lung window, at any resolution.

    Returns:
        Its median HU, and the fractions of the right and left lung that are dense yet unlabelled.
    """
    lungs, lesions = (
        cv2.resize(mask, _GRID_SIZE, interpolation=cv2.INTER_NEAREST) for mask in (lungs, lesions)
    )
    grey = cv2.resize(windowed, _GRID_SIZE)
    is_aerated = (lungs > 0) & (lesions == 0)
    if not is_aerated.any():
        return LUNG_WINDOW[0], np.zeros(2)
    dense = (is_aerated & (grey > _DENSE_GREY)).view(np.uint8)
    dense_sides = lungs[cv2.morphologyEx(dense, cv2.MORPH_OPEN, _OPENING_KERNEL) > 0]
    fractions = [
        np.count_nonzero(dense_sides == side) / (np.count_nonzero(lungs == side) or 1)
        for side in (RIGHT, LEFT)
    ]
    values = np.sort(grey[is_aerated], kind="stable")
    return float(np.interp(values[len(values) // 2], (0, 255), LUNG_WINDOW)), np.array(fractions)
