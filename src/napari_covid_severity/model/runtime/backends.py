"""Select and load an inference backend: int8 ONNX Runtime on a CPU, torch on a GPU."""

import ctypes
import os
import platform
import sys
from concurrent.futures import Executor
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...concurrency.inline import INLINE_EXECUTOR
from ...concurrency.threads import CPU_COUNT
from ...errors import ModelError
from ..devices import DEVICES
from ..loading import ANATOMY_DIRECTORY, FAST_NETWORK_FILE, Model, list_anatomy_networks
from ..prediction import NON_FINITE_MESSAGE, Backend, Prediction
from .executors import get_default_executor, require_torch

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def create_onnx_session(
    path: Path, thread_count: int = 1, error_reason: str = "is damaged"
) -> "InferenceSession":
    """Open an ONNX file on the CPU, with telemetry disabled.

    Args:
        path: ONNX file.
        thread_count: Number of intra-op threads.
        error_reason: Text that follows `path` in the `ModelError` if loading fails.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        raise ModelError(f"{path} {error_reason}: {error}") from error


class OnnxBackend:
    """The int8 network in ONNX Runtime.

    Args:
        model: Model whose `has_fast_network` is true.
        thread_count: Threads per call. Concurrent single-threaded calls have the best throughput.
    """

    device: str = "cpu"
    executor: Executor = INLINE_EXECUTOR
    name, batch_size = "cpu", 2

    def __init__(self, model: Model, thread_count: int = 1) -> None:
        self._session = create_onnx_session(model.directory / FAST_NETWORK_FILE, thread_count)
        self._output_names = [output.name for output in self._session.get_outputs()]

    def __call__(self, images: NDArray[np.uint8]) -> Prediction:
        outputs = _run_session(self._session, images)
        if not all(np.isfinite(output.sum()) for output in outputs):
            raise ModelError(NON_FINITE_MESSAGE)
        return Prediction(**dict(zip(self._output_names, outputs, strict=True)))


def _run_session(session: "InferenceSession", images: NDArray) -> list[NDArray[np.float32]]:
    return [np.asarray(output) for output in session.run(None, {"images": images})]


def run_anatomy_network(
    file_name: str, batch: NDArray[np.float32], executor: Executor | None = None
) -> list[NDArray[np.float32]]:
    """Run one of the small networks that all models share, on the CPU, and return its outputs.

    Args:
        file_name: ONNX file in `ANATOMY_DIRECTORY`.
        batch: The network's input.
        executor: Where to run it. Defaults to `get_default_executor()`.
    """
    executor = executor or get_default_executor()
    return executor.submit(_run_anatomy_session, file_name, batch).result()


def _run_anatomy_session(file_name: str, batch: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    return _run_session(_load_anatomy_session(ANATOMY_DIRECTORY / file_name), batch)


@cache
def _load_anatomy_session(path: Path) -> "InferenceSession":
    return create_onnx_session(path, min(CPU_COUNT, 4))  # the slice network is idle meanwhile


def may_have_gpu() -> bool:
    """Return False if a GPU can be ruled out without importing torch, which takes seconds."""
    if not find_spec("torch"):
        return False
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def needs_torch(model: Model, device: str) -> bool:
    """Return whether running `model` on `device` imports torch. An unknown `device` is an error."""
    if device not in DEVICES:
        raise ModelError(f"Expected one of the devices {', '.join(DEVICES)}; got {device!r}.")
    return not (
        model.has_fast_network and (device == "cpu" or (device == "auto" and not may_have_gpu()))
    )


@lru_cache(maxsize=4)
def load_backend(model: Model, device: str = "auto", thread_count: int = 1) -> Backend:
    """Load the slice network into this process. The backend is cached.

    Args:
        model: Model to load.
        device: One of `DEVICES`.
        thread_count: Threads per call in ONNX Runtime.
    """
    if not needs_torch(model, device):
        return OnnxBackend(model, thread_count)
    require_torch("This device" if model.has_fast_network else "This model")
    from .torch_backend import TorchBackend
    from .torch_devices import resolve_device

    if device == "cpu-float" or not model.has_fast_network:
        return TorchBackend(model, device)
    int8 = OnnxBackend(model, thread_count)
    return int8 if resolve_device(device) == "cpu" else TorchBackend(model, device, int8)


def preload_onnx_networks(model: Model, device: str) -> None:
    """Load the ONNX sessions that `model` needs on `device`. Loading releases the GIL."""
    if not needs_torch(model, device):
        load_backend(model, device)
    for path in list_anatomy_networks():
        _load_anatomy_session(path)
