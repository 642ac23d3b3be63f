"""Map device names to torch devices, and select the fastest precision and memory format of each."""

import torch
from torch import nn

from ...errors import ModelError


def resolve_device(device: str) -> str:
    """Return the torch device type for `device`, or raise `ModelError` if it is unavailable."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if device == "auto":
        return next((name for name, is_available in available.items() if is_available), "cpu")
    if not available.get(device, True):
        raise ModelError(f"No {device} device is available to torch. Use the device 'auto'.")
    return device.removesuffix("-float")


def select_precision(device: str) -> torch.dtype:
    """Return the fastest dtype on `device`. Emulated bfloat16 is slower than float32."""
    device_type = resolve_device(device)
    if device_type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bfloat16 else torch.float16
    has_bfloat16 = device_type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if has_bfloat16 and device != "cpu-float" else torch.float32


def create_autocast(device: str) -> torch.autocast:
    """Return a mixed-precision context with the fastest dtype on `device`."""
    dtype = select_precision(device)
    return torch.autocast(resolve_device(device), dtype, enabled=dtype != torch.float32)


def move_to_device[Network: nn.Module](network: Network, device: str | torch.device) -> Network:
    """Move `network` to `device` in channels-last format, where convolutions are fastest."""
    is_3d = any(parameter.ndim == 5 for parameter in network.parameters())
    memory_format = torch.channels_last_3d if is_3d else torch.channels_last
    return network.to(device).to(memory_format=memory_format)
