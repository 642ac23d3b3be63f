"""Run the E2.5D U-Net over a cube. This module imports torch."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from ..loading import SEGMENTER_FILE, Model
from ..networks.unet import UNet
from .fallback import DeviceFallbackRunner
from .torch_backend import load_weights

_BATCH_SIZE = 32


def predict_fused_probabilities(
    model: Model, device: str, cube: NDArray[np.uint8], axes: list[int]
) -> NDArray[np.float32]:
    """Return lung and lesion probabilities of shape (2, *cube.shape), averaged over the passes.

    Args:
        model: Model that has a U-Net.
        device: One of `DEVICES`.
        cube: Windowed volume from `CubeTransform`.
        axes: Axes of `cube` to iterate over, one pass each.
    """
    runner, total = _load_unet(model, device), np.zeros((2, *cube.shape), np.float32)
    for axis in axes:
        planes, sums = np.moveaxis(cube, axis, 0), np.moveaxis(total, axis + 1, 0)
        for start in range(0, len(planes), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            sums[batch] += expit(runner(planes[batch, None])[""])
    total /= len(axes)
    return total


@lru_cache(maxsize=1)
def _load_unet(model: Model, device: str) -> DeviceFallbackRunner:
    network = load_weights(UNet(model.settings.segmenter), model.directory / SEGMENTER_FILE)
    return DeviceFallbackRunner(network, device, 1, model.settings.segmenter_size)
