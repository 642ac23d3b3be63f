"""Executors for code that loads torch, ONNX Runtime or SimpleITK, which can crash or stall a GUI.

Such code is submitted to an `Executor` that the caller supplies. Submit a module-level function
that imports the library in its body, so that pickling the function does not load the library.
"""

import atexit
import sys
from concurrent.futures import Executor
from functools import cache
from importlib.util import find_spec
from threading import Lock
from typing import TYPE_CHECKING

from ...concurrency.inline import INLINE_EXECUTOR
from ...errors import ModelError

if TYPE_CHECKING:
    from ...concurrency.worker import WorkerProcess

_worker_lock = Lock()


def is_gui_process() -> bool:
    """Return whether napari's Qt interface is loaded in this process."""
    return "napari._qt" in sys.modules


def get_default_executor() -> Executor:
    """Return the model worker in a GUI process, and an inline executor in any other.

    This is the default of the public API, which users also call from napari's console.
    """
    return get_model_worker() if is_gui_process() else INLINE_EXECUTOR


def get_model_worker() -> "WorkerProcess":
    """Return the shared worker process that runs the networks."""
    with _worker_lock:
        return _create_model_worker()


@cache
def _create_model_worker() -> "WorkerProcess":
    from ...concurrency.worker import WorkerProcess  # loky would slow the command line's start

    worker = WorkerProcess(ModelError, "model")
    atexit.register(worker.shutdown)  # otherwise a running call would block the exit
    return worker


def require_torch(feature: str) -> None:
    """Raise `ModelError` if torch is not installed. `feature` is the subject of the message."""
    if not find_spec("torch"):
        raise ModelError(
            f"{feature} needs PyTorch, which this installation lacks. Add the plugin's `torch` "
            "extra; there is none for Intel Macs or Windows on Arm."
        )
