"""The slice network in torch. Never import this module in a GUI process."""

from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ...concurrency.inline import INLINE_EXECUTOR
from ...errors import ModelError
from ..loading import WEIGHTS_FILE, Model
from ..networks.encoders import ENCODERS
from ..networks.format1 import Format1Network
from ..networks.severity import SeverityNetwork
from ..networks.siamese import PairedNetwork, SubNetwork
from ..prediction import Backend, Prediction
from .fallback import DeviceFallbackRunner
from .torch_devices import resolve_device


def load_weights[Network: nn.Module](network: Network, path: Path) -> Network:
    """Load the safetensors file at `path` into `network`, and return it in evaluation mode."""
    try:
        network.load_state_dict(load_file(path))
    except (RuntimeError, SafetensorError) as error:
        raise ModelError(f"The weights in {path} are damaged, or for another network.") from error
    return network.eval()


def load_network(model: Model) -> SeverityNetwork | Format1Network | PairedNetwork:
    """Build the slice network that the settings of `model` describe, and load its weights."""
    encoder, weights_path = model.settings.encoder, model.directory / WEIGHTS_FILE
    is_format_1 = model.settings.format_version == 1
    mask_network = Format1Network() if is_format_1 else SeverityNetwork(model.settings.mask_count)
    if not encoder:
        return load_weights(mask_network, weights_path)
    if encoder not in ENCODERS:
        raise ModelError(f"{model.directory} names an unknown encoder, {encoder!r}.")
    return load_weights(PairedNetwork(mask_network, SubNetwork(encoder)), weights_path)


class TorchBackend:
    """A `Backend` that runs in torch.

    Args:
        model: Model to run.
        device: One of `DEVICES`.
        cpu_backend: Faster backend to use if the GPU fails.
    """

    executor: Executor = INLINE_EXECUTOR

    def __init__(self, model: Model, device: str, cpu_backend: Backend | None = None) -> None:
        self.device, self._cpu_backend = device, cpu_backend
        if resolve_device(device) == "cpu":
            device = "cpu-float"  # bfloat16 is too coarse for distances between embeddings
        size = model.settings.input_size
        self._runner = DeviceFallbackRunner(load_network(model), device, 2, size)

    @property
    def name(self) -> str:
        device = self._runner.device
        return "cpu-float" if device == "cpu" and not self._cpu_backend else device

    @property
    def batch_size(self) -> int:
        return self._runner.batch_size

    def __call__(self, images: NDArray[np.uint8]) -> Prediction:
        if self._cpu_backend and self._runner.device == "cpu":
            return self._cpu_backend(images)
        return Prediction(**self._runner(images))
