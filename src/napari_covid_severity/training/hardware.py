"""The training device, its mixed precision, and the process group that torchrun starts."""

import atexit
import os
from contextlib import AbstractContextManager
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

from ..model.runtime.torch_devices import create_autocast, select_precision


@cache
def get_device() -> torch.device:
    """Return this process's device. Under torchrun, the first call joins the process group."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if get_world_size() > 1:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    return device


def get_world_size() -> int:
    """Return the number of training processes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def get_rank() -> int:
    """Return this process's rank. Only rank 0 writes files and prints."""
    return int(os.environ.get("RANK", 0))


def broadcast_scalar(value: float) -> float:
    """Return rank 0's `value` in every process, so that all of them branch identically."""
    if get_world_size() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64, device=get_device())
    distributed.broadcast(tensor, 0)
    return float(tensor)


def synchronize_processes() -> None:
    """Block until every process has called this function."""
    get_device()
    if get_world_size() > 1:
        distributed.barrier()


def get_autocast_dtype() -> torch.dtype:
    """Return the fastest floating-point type on the training device."""
    return select_precision(get_device().type)


def autocast() -> AbstractContextManager:
    """Return the mixed-precision context of the training device."""
    return create_autocast(get_device().type)


def move_to_device(tensor: torch.Tensor) -> torch.Tensor:
    """Move `tensor` to the training device; images become channels-last, for fast convolution."""
    memory_format = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
    return tensor.to(get_device(), memory_format=memory_format, non_blocking=True)


def run_inference(
    network: torch.nn.Module, inputs: NDArray, batch_size: int = 8
) -> NDArray[np.float32]:
    """Return the outputs of `network` for each row of `inputs`, `batch_size` rows at a time."""
    batches = torch.from_numpy(inputs).split(batch_size)
    with torch.no_grad(), autocast():
        outputs = [network(move_to_device(batch)) for batch in batches]
    return torch.cat(outputs).float().cpu().numpy()
