"""Grad-CAM in closed form, so that a new prototype needs no further pass through the network.

The score is the log-odds of a class against a reference class: the difference of their squared
distances. With unsquared distances the gradient vanishes for a slice beyond its prototype. The
embedding is linear in the pooled feature maps, so the gradient is a matrix product.
"""

import numpy as np
from numpy.typing import NDArray

# Display names, and the class names in pytorch-grad-cam.
CAM_METHODS = {
    "Grad-CAM": "GradCAM",
    "Grad-CAM++": "GradCAMPlusPlus",
    "HiResCAM": "HiResCAM",
    "LayerCAM": "LayerCAM",
}


def weight_feature_maps(feature_maps: NDArray, gradients: NDArray) -> NDArray[np.float32]:
    """Return each location's contribution to the score, of shape (N, rows, columns).

    Args:
        feature_maps: Array of shape (N, channels, rows, columns).
        gradients: Gradient of the score for each channel, of shape (N, channels).
    """
    return np.einsum("nc,ncij->nij", gradients.astype(np.float32), feature_maps)


def compute_grad_cam(feature_maps: NDArray, gradients: NDArray) -> NDArray[np.float32]:
    """Rectify `weight_feature_maps(feature_maps, gradients)`, and scale each map's peak to 1."""
    heatmaps = weight_feature_maps(feature_maps, gradients).clip(0)
    return heatmaps / heatmaps.max(axis=(1, 2), keepdims=True).clip(1e-30)
