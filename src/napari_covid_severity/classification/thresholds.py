"""Bayesian estimate of a reader's decision thresholds between grades, from labelled slices.

A class mean would shift both thresholds of a grade towards its examples. Here each threshold
moves only as far as the labels on either side of it support.
"""

import numpy as np
from numpy.typing import NDArray

from ..model.embedding import extent_to_percent, percent_to_extent

# Thresholds are modelled in sqrt(percent), where label noise is roughly homoscedastic.
_GRID = np.linspace(0.1, 9.9, 197)
_LABEL_NOISE = np.array([0.3, 0.6, 0.6, 0.6])  # logistic scale at each threshold
# Mixture prior over reader types: (weight, standard deviation of each threshold).
_STANDARD_READER = 0.9, (0.08, 0.08, 0.08, 0.08)
_BIASED_READER = 0.08, (0.1, 0.2, 0.2, 0.2)  # uniformly offset by one of _BIASES
_BIASES = np.array([-2.5, -2, -1.5, -1, 1, 1.5, 2])
_CUSTOM_READER = 0.02, (0.5, 1.6, 1.6, 1.6)
_LABEL_ERROR_RATE = 0.03
_MIN_EXTENT_GAP = 0.05


def fit_prototype_extents(
    defaults: NDArray, grades: NDArray[np.int_], extents: NDArray, labels: NDArray, weights: NDArray
) -> NDArray:
    """Fit prototype extents whose midpoints are the reader's posterior mean thresholds.

    Args:
        defaults: Increasing extents of the bundled prototypes, shape (class_count,).
        grades: Index into `GRADES` of each prototype, shape (class_count,).
        extents: Extent of each user example, shape (example_count,).
        labels: Index into `GRADES` of each user example, shape (example_count,).
        weights: Weight of each user example, shape (example_count,).

    Returns:
        Extents of shape (1 + example_count, class_count): the fit to all examples, followed by
        the leave-one-out fits.
    """
    midpoints = np.sqrt(extent_to_percent((defaults[1:] + defaults[:-1]) / 2))
    indices = grades[1:] - 1
    sign = np.where(labels[:, None] >= grades[1:], 1, -1)[..., None]
    offsets = np.sqrt(extent_to_percent(extents))[:, None, None] - _GRID
    margins = sign * offsets / _LABEL_NOISE[indices, None]
    probabilities = _LABEL_ERROR_RATE + (1 - 2 * _LABEL_ERROR_RATE) / (1 + np.exp(-margins))
    terms = weights[:, None, None] * np.log(probabilities)  # (examples, thresholds, grid)
    fits = terms.sum(axis=0) - np.concatenate([np.zeros((1, *terms.shape[1:])), terms])

    mixture, priors = _build_priors(midpoints, indices)
    likelihoods = np.exp(fits - fits.max(axis=2, keepdims=True)).swapaxes(0, 1) + 1e-100
    evidence = likelihoods @ priors  # (thresholds, fits, reader types)
    means = likelihoods @ (priors * _GRID[:, None]) / evidence
    log_joint = np.log(mixture) + np.log(evidence).sum(axis=0)
    posterior = np.exp(log_joint - np.logaddexp.reduce(log_joint, axis=1, keepdims=True))
    # Subtracting the prior mean makes the shift zero when there are no labels.
    shifts = (means * posterior).sum(axis=2).T - _GRID @ priors @ mixture
    roots = (midpoints + shifts).clip(_GRID[0])
    return _solve_extents(np.maximum.accumulate(percent_to_extent(roots**2), axis=1), defaults)


def _build_priors(midpoints: NDArray, indices: NDArray) -> tuple[NDArray, NDArray]:
    """Return the mixture weights, and priors of shape (thresholds, grid, reader types)."""
    biased = [(_BIASED_READER[0] / len(_BIASES), _BIASED_READER[1])] * len(_BIASES)
    mixture, deviations = zip(_STANDARD_READER, _CUSTOM_READER, *biased, strict=True)
    sigmas = np.transpose(deviations)[indices]
    centers = midpoints[:, None] + np.outer(indices > 0, [0, 0, *_BIASES])
    priors = np.exp(-0.5 * ((_GRID[:, None] - centers[:, None]) / sigmas[:, None]) ** 2) + 1e-30
    return np.array(mixture), priors / priors.sum(axis=1, keepdims=True)


def _solve_extents(thresholds: NDArray, defaults: NDArray) -> NDArray:
    """Return increasing extents whose midpoints approximate `thresholds`."""
    count = len(defaults)
    averaging = (np.eye(count)[1:] + np.eye(count)[:-1]) / 2
    shifts = thresholds - averaging @ defaults
    # The initial estimate moves each prototype by the mean shift of its adjacent thresholds.
    initial = defaults + shifts @ (averaging / averaging.sum(axis=0))
    inverse = np.linalg.inv(averaging @ averaging.T + 1e-3 * np.eye(count - 1))
    extents = initial + (thresholds - initial @ averaging.T) @ inverse @ averaging
    # Increasing extents cannot give every set of midpoints. The lowest thresholds are kept exact,
    # so that a slice with disease never becomes CT-0, and the highest absorb the error.
    margin = _MIN_EXTENT_GAP / 2
    upper_bound = thresholds[:, 1] - margin if count > 2 else np.inf
    extents[:, 1] = np.maximum(np.minimum(extents[:, 1], upper_bound), thresholds[:, 0] + margin)
    extents[:, 0] = 2 * thresholds[:, 0] - extents[:, 1]
    for index in range(2, count):
        previous = extents[:, index - 1]
        mirrored = 2 * thresholds[:, index - 1] - previous
        extents[:, index] = np.maximum(mirrored, previous + _MIN_EXTENT_GAP)
    return extents
