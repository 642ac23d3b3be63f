"""DenseNet201 as a feature extractor. This module imports torch, so run it in an executor."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models import DenseNet

from ..model.networks.encoders import normalize_imagenet
from ..model.preprocessing import IMAGENET_SIZE
from ..model.runtime.fallback import DeviceFallbackRunner
from ..model.runtime.torch_backend import load_weights


class DenseNet201(DenseNet):
    """Maps images of shape (N, 3, 224, 224), with values from 0 to 255, to 1000 logits."""

    def __init__(self) -> None:
        super().__init__(growth_rate=32, block_config=(6, 12, 48, 32), num_init_features=64)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(normalize_imagenet(x))


def extract_deep_features(weights: Path, device: str, images: NDArray) -> NDArray[np.float32]:
    """Return DenseNet201's logits, with shape (N, 1000).

    Args:
        weights: A safetensors file.
        device: Name of the torch device, or "auto".
        images: uint8 array of shape (N, 3, 224, 224).
    """
    return _load_runner(weights, weights.stat().st_mtime_ns, device)(images)[""]


@lru_cache(maxsize=1)
def _load_runner(weights: Path, _mtime_ns: int, device: str) -> DeviceFallbackRunner:
    network = load_weights(DenseNet201(), weights)
    return DeviceFallbackRunner(network, device, 3, IMAGENET_SIZE, cpu_batch_size=4)
