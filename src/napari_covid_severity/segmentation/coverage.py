"""Determine whether a scan contains lungs, and whether it covers them completely."""

import cv2
import numpy as np
from numpy.typing import NDArray

from .predictions import ScanPredictions

# Both apply to the slice with the most lung. A pair of sinuses has about 15 square centimetres.
_MIN_LUNG_CM2, _MIN_CONFIDENT_FRACTION = 20.0, 0.015
_CHEST_FRACTION = 0.15  # of the body box; a chest of any size exceeds it, and sinuses do not
_MIN_ADULT_WIDTH_MM = 200.0  # of the body
# Lung on an end slice, relative to the maximum. Typically 6 to 9% of the lung then lies beyond it.
_MAX_END_FRACTION = 0.6
_MIN_LUNG_HEIGHT_MM = 90.0
_MAX_EDGE_CONTACT_MM = 70.0  # mean per slice


def contains_lungs(predictions: ScanPredictions) -> bool:
    """Return whether `predictions` hold enough confident lung for the scan to be a chest."""
    scan, lung_pixels = predictions.scan, predictions.lung_pixels.sum(axis=1)
    if predictions.confident_lung_fraction.max() < _MIN_CONFIDENT_FRACTION or not lung_pixels.any():
        return False
    if not scan.spacing_known or predictions.confident_lung_fraction.max() > _CHEST_FRACTION:
        return True
    return bool(lung_pixels.max() * scan.spacing[1] * scan.spacing[2] / 100 >= _MIN_LUNG_CM2)


def describe_missing_part(predictions: ScanPredictions, *, check_width: bool = True) -> str | None:
    """Return a clause naming the part of the lungs that is cut off, or None.

    Args:
        predictions: Predictions that contain lung.
        check_width: Whether to also reject a chest that is narrower than an adult's.
    """
    scan, lung_pixels = predictions.scan, predictions.lung_pixels.sum(axis=1)
    truncated_ends = [
        end
        for end, pixels in (("upper", lung_pixels[0]), ("lower", lung_pixels[-1]))
        if pixels > _MAX_END_FRACTION * lung_pixels.max()
    ]
    if truncated_ends:
        return f"the {' and '.join(truncated_ends)} part of the lungs lies outside the scan"
    width = max(predictions.boxes[int(lung_pixels.argmax())].shape * np.array(scan.spacing[1:]))
    if (
        check_width
        and scan.spacing_known
        and width < _MIN_ADULT_WIDTH_MM
        and not _is_truncated_laterally(predictions)
    ):
        return (
            f"the chest is {width:.0f} mm wide, so it looks like a child's, whose denser lungs the "
            "model cannot grade, or the pixel spacing is wrong"
        )
    indices = np.flatnonzero(lung_pixels)
    if scan.spacing_known and (height := len(indices) * scan.spacing[0]) < _MIN_LUNG_HEIGHT_MM:
        return f"the scan holds only {height:.0f} mm of the lungs' height"
    if _is_truncated_laterally(predictions):
        return "the outer part of the lungs lies outside the field of view"
    return None


def _is_truncated_laterally(predictions: ScanPredictions) -> bool:
    scan, indices = predictions.scan, np.flatnonzero(predictions.lung_pixels.any(axis=1))
    edge = _find_field_edge(scan.hu[indices[len(indices) // 2]])
    sampled = indices[:: max(1, len(indices) // 24)].tolist()
    contact = np.mean([np.count_nonzero(predictions.get_masks(n).lungs[edge]) for n in sampled])
    return bool(contact * scan.spacing[2] > _MAX_EDGE_CONTACT_MM)


def _find_field_edge(hu: NDArray) -> tuple[NDArray, ...]:
    """Return the rows and columns of a contour just inside the field of view, round or square."""
    rows, columns = hu.shape
    inset = max(1, min(rows, columns) // 80)
    edge = np.zeros(hu.shape, np.uint8)
    outside = np.ones(hu.shape, np.uint8)
    centre = columns // 2, rows // 2
    cv2.ellipse(outside, centre, (centre[0] + inset, centre[1] + inset), 0, 0, 360, 0, -1)
    if outside.any() and np.ptp(hu[outside > 0]) == 0:
        radii = max(centre[0] - inset, 0), max(centre[1] - inset, 0)
        cv2.ellipse(edge, centre, radii, 0, 0, 360, 1)
    else:
        cv2.rectangle(edge, (inset, inset), (columns - 1 - inset, rows - 1 - inset), 1)
    return np.nonzero(edge)
