"""The class score that Grad-CAM differentiates, and the intensity of each slice's heatmap."""

import numpy as np
from numpy.typing import NDArray

from ..model.gradcam import weight_feature_maps
from .prototypes import Prototypes

_MIN_INTENSITY = 0.3


def _compute_reference_weights(prototypes: Prototypes) -> NDArray:
    """Return the weights of each class's reference classes. A zero row means no heatmap."""
    diseased = prototypes.has_examples.copy()
    diseased[0] &= not prototypes.first_class_is_healthy
    references = np.outer(diseased, diseased) * (1.0 - np.eye(len(diseased)))
    if prototypes.first_class_is_healthy and (
        prototypes.is_ordinal or diseased.sum() == 1 or not prototypes.model.settings.embeds_masks
    ):
        mildest = prototypes.has_examples.argmax()
        diseased[mildest] = False
        references = np.outer(diseased, np.eye(len(diseased))[mildest])
    return references / references.sum(axis=1, keepdims=True).clip(1)


def compute_peak_intensities(
    prototypes: Prototypes, distances: NDArray, classes: NDArray[np.int_]
) -> NDArray:
    """Compute the peak of each slice's heatmap, from 0 to 1 on a scale common to all scans.

    The peak increases with the distance from the healthy prototype or, if there is none, with
    the class probability.

    Args:
        prototypes: The classifier.
        distances: Distances to the prototypes, shape (slice_count, class_count).
        classes: Index of the class to explain on each slice, or -1 for none.
    """
    has_heatmap = (classes >= 0) & _compute_reference_weights(prototypes)[classes].any(axis=1)
    if not has_heatmap.any():
        return np.zeros(len(classes))
    if prototypes.first_class_is_healthy and prototypes.has_examples[0]:
        strength = (distances[:, 0] / max(prototypes.diameter, 1e-9)).clip(0, 1)
    else:
        strength = prototypes.compute_probabilities(distances)[np.arange(len(classes)), classes]
    return has_heatmap * (_MIN_INTENSITY + (1 - _MIN_INTENSITY) * strength)


def compute_embedding_gradients(
    prototypes: Prototypes, embeddings: NDArray, classes: NDArray[np.int_]
) -> NDArray:
    """Compute the gradient of each slice's class log-odds, up to a constant factor.

    Args:
        prototypes: The classifier.
        embeddings: Array of shape (slice_count, dimension_count), which the result also has.
        classes: Index of the class to explain on each slice.
    """
    references = _compute_reference_weights(prototypes)[classes]
    target, reference = prototypes.centres[classes], references @ prototypes.centres
    gradients = prototypes.dimension_weights * (target - reference)
    if prototypes.model.settings.embeds_masks:
        # Between two disease classes, a lesion is evidence only beyond their decision threshold.
        # The extent's feature map is the lesion mask, so that dimension carries the bias term.
        between_diseases = ~(prototypes.first_class_is_healthy & (references[:, 0] > 0))
        threshold = (gradients * (target + reference) / 2).sum(axis=1)
        gradients[:, 0] -= between_diseases * threshold / embeddings[:, 0].clip(1e-6)
    return gradients


def compute_output_gradient(
    prototypes: Prototypes, embedding: NDArray, feature_maps: NDArray, label: int
) -> NDArray[np.float32]:
    """Compute one slice's gradient at the network output, for `compute_library_cam`.

    Args:
        prototypes: The classifier.
        embedding: Array of shape (dimension_count,).
        feature_maps: Array of shape (channel_count, size, size).
        label: Index of the class to explain.
    """
    (gradient,) = compute_embedding_gradients(prototypes, embedding[None], np.array([label]))
    if prototypes.model.settings.embeds_masks:
        lesion = feature_maps[0].clip(max(feature_maps[0].max() / 20, 1e-9))
        gradient = weight_feature_maps(feature_maps[None], gradient[None])[0] / lesion
    return gradient.astype(np.float32)
