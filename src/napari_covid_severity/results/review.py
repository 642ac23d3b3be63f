"""Selection of the slices that the reader should review."""

from typing import NamedTuple

import numpy as np

from .result import Result

_MIN_UNCERTAINTY = 0.5
_SUPPRESSION_RADIUS_MM = 10.0  # slices this close together are redundant


class ReviewItem(NamedTuple):
    """A slice to review, and the reason to show to the reader."""

    slice_index: int
    reason: str


def list_review_items(result: Result) -> list[ReviewItem]:
    """List the quality warnings of `result`, then its uncertain unlabelled slices.

    Uncertain slices are ranked by their uncertainty, weighted by their lung area.
    """
    prototypes = result.prototypes
    items = [ReviewItem(item.slices[0], item.text) for item in result.concerns if item.slices]
    if prototypes.has_examples.sum() < 2:
        return items
    top_two = np.argsort(result.distances, axis=1)[:, :2]
    first, second = np.take_along_axis(result.probabilities, top_two, axis=1).T
    ambiguity = 1 - (first - second)
    novelty = (result.distances.min(axis=1) / prototypes.class_spacing - 0.3).clip(0, 1.2)
    uncertainty = np.maximum(ambiguity, novelty)
    lung_pixels = result.predictions.lung_pixels.sum(axis=1)
    priority = uncertainty * np.sqrt(lung_pixels / max(lung_pixels.max(), 1))

    is_candidate = (result.model_classes >= 0) & (uncertainty > _MIN_UNCERTAINTY)
    is_candidate[[*result.opinion.labels, *(item.slice_index for item in items)]] = False
    radius = int(_SUPPRESSION_RADIUS_MM / result.scan.spacing[0] - 1e-6)
    for index in np.argsort(-priority).tolist():
        if is_candidate[index]:
            is_candidate[max(index - radius, 0) : index + radius + 1] = False
            lower, upper = (prototypes.classes[label] for label in sorted(top_two[index]))
            is_novel = novelty[index] > ambiguity[index]
            reason = "far from every prototype" if is_novel else f"between {lower} and {upper}"
            items.append(ReviewItem(index, reason))
    return items


def find_worst_slice(result: Result) -> int | None:
    """Return the slice of `result` with the largest lesion area, or None without lesion.

    Area is used rather than percentage, which would favour slices with very little lung.
    """
    lesion_pixels = result.predictions.lesion_pixels.sum(axis=1) * result.slice_has_lung
    return int(lesion_pixels.argmax()) if lesion_pixels.any() else None
