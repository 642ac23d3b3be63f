"""Write the files of a model directory, which the viewer and `--model` load."""

import json
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save
from torch import nn

from ..model import loading as files
from ..model.loading import Settings
from ..model.runtime.torch_backend import load_weights
from .onnx_export import export_int8_onnx


def write_weights(path: Path, network: nn.Module) -> None:
    """Write the state of `network` to the safetensors file `path`, mostly in half precision."""
    # 1-D tensors stay float32: a batch norm's variance can underflow in float16.
    weights = {
        name: (tensor.half() if tensor.ndim > 1 else tensor).cpu().contiguous().numpy()
        for name, tensor in network.state_dict().items()
    }
    path.write_bytes(save(weights))


def write_network(
    directory: Path, network: nn.Module, calibration_batches: Iterable[NDArray]
) -> None:
    """Write a slice network in half precision, and as int8 ONNX for the CPU.

    Args:
        directory: Model directory.
        network: Trained network.
        calibration_batches: Batches of preprocessed slices, which set the int8 ranges.
    """
    directory.mkdir(parents=True, exist_ok=True)
    write_weights(directory / files.WEIGHTS_FILE, network)
    stored_network = load_weights(deepcopy(network).cpu(), directory / files.WEIGHTS_FILE)
    export_int8_onnx(stored_network, directory / files.FAST_NETWORK_FILE, calibration_batches)


def replace_layer(directory: Path, name: str, layer: nn.Module) -> None:
    """Replace the submodule `name` of the network in `directory` by `layer`.

    It must be an output head, which is not quantised. The int8 layers stay unchanged.
    """
    import onnx

    weights = load_file(directory / files.WEIGHTS_FILE)
    updates = {f"{name}.{key}": tensor.cpu().numpy() for key, tensor in layer.state_dict().items()}
    updates = {key: tensor.astype(weights[key].dtype) for key, tensor in updates.items()}
    (directory / files.WEIGHTS_FILE).write_bytes(save(weights | updates))
    if (path := directory / files.FAST_NETWORK_FILE).exists():
        int8_model = onnx.load(path)
        initializers = {
            initializer.name: initializer for initializer in int8_model.graph.initializer
        }
        for key, tensor in updates.items():
            initializers[key].CopyFrom(onnx.numpy_helper.from_array(tensor.astype(np.float32), key))
        onnx.save(int8_model, path)


def write_examples(
    directory: Path,
    settings: Settings,
    embeddings: NDArray,
    classes: NDArray,
    **extra_arrays: NDArray,
) -> None:
    """Write the model's settings and its own support set.

    Args:
        directory: Model directory.
        settings: Settings; the hash of the weights behind the int8 network is filled in.
        embeddings: Array of shape (example_count, dimension_count).
        classes: Each example's index into `settings.classes`.
        **extra_arrays: Optionally the examples' `percents` and `schematics`.
    """
    examples: dict[str, NDArray] = {
        "embeddings": embeddings.astype(np.float32),
        "classes": classes.astype(np.int64),
        **extra_arrays,
    }
    (directory / files.EXAMPLES_FILE).write_bytes(save(examples))
    if (directory / files.FAST_NETWORK_FILE).exists():
        settings = replace(
            settings, fast_network_of=files.hash_file(directory / files.WEIGHTS_FILE)
        )
    write_settings(directory, settings)


def write_settings(directory: Path, settings: Settings) -> None:
    """Write `settings` to the model directory `directory`."""
    (directory / files.SETTINGS_FILE).write_text(json.dumps(asdict(settings), indent=2) + "\n")
