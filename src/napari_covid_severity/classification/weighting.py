"""Example weights for the class means: high for a correction, low for an outlier."""

import numpy as np
from numpy.typing import NDArray

# In units of one bundled example: the base weight of a user example, and its increment for each
# example of its class that the bundled prototypes misclassify. Five corrections make up five
# sixths of their prototype; five examples that agree with the model barely move its thresholds.
_USER_WEIGHT, _WEIGHT_PER_CORRECTION = 2.0, 2.5
_MIN_WEIGHT = 0.5


def compute_example_weights(points: NDArray, membership: NDArray, is_user: NDArray) -> NDArray:
    """Compute the weight of each example in each class mean.

    Args:
        points: Embeddings of shape (example_count, dimension_count), scaled so that adjacent
            classes are about 1 apart.
        membership: Base weight of each example in its own class and 0 elsewhere, shape
            (class_count, example_count).
        is_user: Whether the user added each example, shape (example_count,).

    Returns:
        Weights of shape (class_count, example_count). Each non-empty row sums to 1.
    """
    weights = membership * ~is_user
    is_bundled = weights.any(axis=1)
    anchors = weights @ points / weights.sum(axis=1, keepdims=True).clip(1)
    distances = np.where(is_bundled, compute_pairwise_distances(points, anchors), np.inf)
    for label, added in enumerate((membership > 0) & is_user):
        if added.any():
            score = _score_inliers(points[added], anchors[[label] if is_bundled[label] else []])
            is_correction = distances[added].argmin(axis=1) != label
            corrections = (score * membership[label, added])[is_correction].sum()
            weight = score * (_USER_WEIGHT + _WEIGHT_PER_CORRECTION * corrections)
            weights[label, added] = np.maximum(weight, _MIN_WEIGHT) * membership[label, added]
    return weights / weights.sum(axis=1, keepdims=True).clip(1e-9)


def _score_inliers(points: NDArray, anchor: NDArray) -> NDArray:
    """Return scores from 0 to 1 that decrease with the distance from the class medoid."""
    sample = np.vstack([anchor, points[:: max(1, len(points) // 64)]])
    medoid = sample[compute_pairwise_distances(sample, sample).sum(axis=1).round(3).argmin()]
    return 1 / (1 + compute_pairwise_distances(points, medoid[None])[:, 0] ** 4)


def compute_pairwise_distances(points: NDArray, centers: NDArray) -> NDArray[np.float64]:
    """Compute Euclidean distances of shape (N, M).

    Args:
        points: Array of shape (N, dimension_count).
        centers: Array of shape (M, dimension_count).
    """
    points, centers = points.astype(np.float64), centers.astype(np.float64)
    squared_norms = np.square(points).sum(axis=1)[:, None] + np.square(centers).sum(axis=1)
    return np.sqrt((squared_norms - 2 * points @ centers.T).clip(0))
