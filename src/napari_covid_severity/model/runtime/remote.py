"""Proxies that run the slice network in another process, and do not import torch in this one."""

from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from ...concurrency.threads import CPU_COUNT
from ..loading import Model
from ..prediction import Backend, Prediction
from .backends import load_backend
from .executors import require_torch


class WorkerBackend:
    """A `Backend` in an executor's process. The constructor blocks until the network is loaded.

    Args:
        model: Model to run.
        device: One of `DEVICES`.
        executor: Executor whose process loads the network.
    """

    def __init__(self, model: Model, device: str, executor: Executor) -> None:
        self._model, self.device, self.executor = model, device, executor
        self.name, self.batch_size = self.executor.submit(_describe_backend, model, device).result()

    def __call__(self, images: NDArray[np.uint8]) -> Prediction:
        future = self.executor.submit(_predict_batch, self._model, self.device, images)
        self.name, prediction = future.result()
        return prediction


def request_library_cam(
    executor: Executor, model: Model, method: str, image: NDArray[np.uint8], gradient: NDArray
) -> NDArray[np.float32]:
    """Run `compute_library_cam(model, method, image, gradient)` in `executor`."""
    require_torch("This method")
    return executor.submit(_compute_library_cam, model, method, image, gradient).result()


def _load_worker_backend(model: Model, device: str) -> Backend:
    return load_backend(model, device, max(1, CPU_COUNT - 1))  # leave one core to the GUI


def _describe_backend(model: Model, device: str) -> tuple[str, int]:
    backend = _load_worker_backend(model, device)
    return backend.name, backend.batch_size


def _predict_batch(model: Model, device: str, images: NDArray[np.uint8]) -> tuple[str, Prediction]:
    backend = _load_worker_backend(model, device)
    prediction = backend(images)
    return backend.name, prediction  # read after the call, which may fall back to the CPU


def _compute_library_cam(
    model: Model, method: str, image: NDArray[np.uint8], gradient: NDArray
) -> NDArray[np.float32]:
    from .library_cam import compute_library_cam

    return compute_library_cam(model, method, image, gradient)
