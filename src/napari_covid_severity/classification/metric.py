"""A diagonal distance metric that weights embedding dimensions by their relevance."""

import numpy as np
from numpy.typing import NDArray

from ..model.embedding import DIMENSIONS

# With five examples per class, many dimensions differ by chance. Each dimension therefore has
# prior odds of being discriminative, which the examples update.
_PRIORS = {"solid": 0.2, "dense share": 0.08, "extent": 0.03, "depth": 0.02, "outwardness": 0.02}
_ODDS = np.array([_PRIORS.get(name, 0.004 if "early" in name else 0.01) for name in DIMENSIONS])
_EFFECT_SIZE = 2.0  # of a discriminative dimension, in within-class standard deviations
_PRIOR_VARIANCE, _PRIOR_COUNT = 0.4, 3.0  # within-class variance and its pseudo-count
_MIN_RELEVANCE = 0.002


def fit_dimension_weights(embeddings: NDArray, labels: NDArray, weights: NDArray) -> NDArray:
    """Weight each dimension by its relevance divided by its within-class variance.

    Args:
        embeddings: Array of shape (example_count, dimension_count).
        labels: Class index of each example.
        weights: Weight of each example.

    Returns:
        Weights of the squared differences, shape (dimension_count,).
    """
    membership = (labels == np.unique(labels)[:, None]) * weights
    if len(membership) < 2:
        return np.ones(embeddings.shape[1])
    sizes = membership.sum(axis=1)
    means = membership @ embeddings / sizes[:, None]
    scatter = weights @ (embeddings - means[membership.argmax(axis=0)]) ** 2
    degrees_of_freedom = max(sizes.sum() - len(sizes), 0)
    variance = (scatter + _PRIOR_VARIANCE * _PRIOR_COUNT) / (degrees_of_freedom + _PRIOR_COUNT)
    first, second = np.triu_indices(len(sizes), 1)
    # Variance of the standardized mean difference under the null and alternative hypotheses.
    null = (1 / sizes[first] + 1 / sizes[second])[:, None]
    alternative = null + _EFFECT_SIZE**2
    separation = (means[first] - means[second]) ** 2 / variance
    log_ratio = (separation * (1 / null - 1 / alternative) + np.log(null / alternative)) / 2
    posterior = 1 / (1 + np.exp(-log_ratio) / _ODDS)
    # Every pair of classes must be separable, so its best dimension has relevance 1.
    relevance = (posterior / posterior.max(axis=1, keepdims=True)).max(axis=0)
    return relevance.clip(_MIN_RELEVANCE) / variance
