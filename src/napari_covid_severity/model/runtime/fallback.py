"""Run a torch network on a GPU, and fall back to the CPU if the GPU fails or disagrees with it."""

from contextlib import suppress
from copy import deepcopy
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...errors import ModelError
from ...scan.sample import synthetic_scan
from ..prediction import NON_FINITE_MESSAGE
from ..preprocessing import preprocess_slice
from .torch_devices import create_autocast, move_to_device, resolve_device

# Keyed by the fields of the network's named tuple. A single tensor has the key "".
type Outputs = dict[str, NDArray[np.float32]]
# Relative error. Half precision gives about 0.01, and a faulty kernel about 1.
_TOLERANCE = 0.08
_GPU_BATCH_SIZE = 32
# Matched in the message, since few out-of-memory errors have their own class.
_OUT_OF_MEMORY_PATTERNS = ("out of memory", "ALLOC_FAILED", "can't allocate memory")


class DeviceFallbackRunner:
    """Runs a network on (N, channel_count, size, size) uint8 images. Thread-safe.

    A GPU must first agree with the CPU on a synthetic chest. When memory runs out, the batch size
    halves, and at 1 the CPU takes over. After any other GPU error, `auto` continues on the CPU and
    an explicitly requested device raises `ModelError`.

    Args:
        network: Network in evaluation mode.
        device: One of `DEVICES`.
        channel_count: Number of input channels.
        size: Input height and width in pixels.
        cpu_batch_size: Batch size on the CPU.
    """

    def __init__(
        self,
        network: nn.Module,
        device: str,
        channel_count: int,
        size: int,
        cpu_batch_size: int = 8,
    ) -> None:
        # The CPU keeps its own copy: after some errors, GPU memory can no longer be read.
        self._cpu_network = move_to_device(network, "cpu")
        self._gpu_network: nn.Module | None = None
        self._requested_device, self._cpu_batch_size, self._lock = device, cpu_batch_size, Lock()
        self.device, self.batch_size = resolve_device(device), cpu_batch_size
        self._cpu_device = device if self.device == "cpu" else "cpu-float"
        if self.device != "cpu":
            probe = _create_probe(channel_count, size)
            expected = run_forward(self._cpu_network, probe, "cpu-float")
            try:
                self._gpu_network = move_to_device(deepcopy(network), self.device)
                self.batch_size = _GPU_BATCH_SIZE
                _check_agreement(self._run_batch(probe), expected)
            except Exception as error:  # drivers raise many types
                self._fall_back_to_cpu(error)

    def __call__(self, images: NDArray[np.uint8]) -> Outputs:
        outputs, start = [], 0
        with self._lock:
            while start < len(images):
                batch = images[start : start + self.batch_size]
                try:
                    outputs.append(self._run_batch(batch))
                    start += len(batch)
                except Exception as error:
                    if _is_out_of_memory(error) and len(batch) > 1:
                        self.batch_size = len(batch) // 2
                    elif self._gpu_network is None:
                        raise
                    else:
                        self._fall_back_to_cpu(error)
        return {name: np.concatenate([output[name] for output in outputs]) for name in outputs[0]}

    def _run_batch(self, batch: NDArray[np.uint8]) -> Outputs:
        if self._gpu_network is None:
            return run_forward(self._cpu_network, batch, self._cpu_device)
        return run_forward(self._gpu_network, batch, self.device)

    def _fall_back_to_cpu(self, error: Exception) -> None:
        if self._requested_device != "auto" and not _is_out_of_memory(error):
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"The {self.device} device failed: {reason.rstrip('.')}. Use the device 'auto' "
                "or 'cpu'."
            ) from error
        self._gpu_network, self.device, self.batch_size = None, "cpu", self._cpu_batch_size
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def run_forward(network: nn.Module, images: NDArray[np.uint8], device: str) -> Outputs:
    """Run `network` on one batch of `images` on `device`. Non-finite output raises `ModelError`."""
    batch = torch.tensor(images).to(resolve_device(device), memory_format=torch.channels_last)
    # On CUDA, float16 is more precise than bfloat16, and overflow is detected below.
    autocast = torch.autocast("cuda") if batch.is_cuda else create_autocast(device)
    with torch.inference_mode(), autocast:
        output = network(batch)
        tensors = {"": output} if isinstance(output, Tensor) else output._asdict()
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ModelError(NON_FINITE_MESSAGE)
        return {name: tensor.float().cpu().numpy() for name, tensor in tensors.items()}


def _create_probe(channel_count: int, size: int) -> NDArray[np.uint8]:
    slices = synthetic_scan((8, 128, 128), marked=False).hu[3:5]
    images = np.stack([preprocess_slice(hu, size)[0] for hu in slices])
    return images if channel_count == 2 else images[:, 1:].repeat(channel_count, axis=1)


def _check_agreement(actual: Outputs, expected: Outputs) -> None:
    for name, reference in expected.items():
        if np.linalg.norm(actual[name] - reference) > _TOLERANCE * np.linalg.norm(reference):
            raise ModelError(f"Its results differ from the CPU's by more than {_TOLERANCE:.0%}.")


def _is_out_of_memory(error: Exception) -> bool:
    return any(pattern in str(error) for pattern in _OUT_OF_MEMORY_PATTERNS)
