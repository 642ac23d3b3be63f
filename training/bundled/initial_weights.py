"""Load the networks that a training stage continues from."""

import subprocess
from itertools import chain
from pathlib import Path

import onnx
import torch
from safetensors.torch import load_file

from napari_covid_severity.model.networks.anatomy import ShapeNetwork
from napari_covid_severity.model.networks.severity import SeverityNetwork

_MODEL_PATH = "src/napari_covid_severity/model"
_MASK_COUNT = 6
_ABSENT_LOGIT = -6.0  # an output that the initial weights lack starts as background


def extract_model_files(commit: str, output_directory: Path) -> Path:
    """Write `bundled/` and `anatomy/` of a git `commit` to `output_directory`, and return that."""
    git = "git", "-C", str(Path(__file__).parents[2])
    listing = [
        *git,
        "ls-tree",
        "-r",
        "--name-only",
        f"{commit}:{_MODEL_PATH}",
        "bundled",
        "anatomy",
    ]
    for name in subprocess.check_output(listing, text=True).splitlines():
        contents = subprocess.check_output([*git, "show", f"{commit}:{_MODEL_PATH}/{name}"])
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_bytes(contents)
    return output_directory


def load_slice_network(weights_path: Path) -> SeverityNetwork:
    """Load the safetensors file at `weights_path`, adding the mask outputs that it lacks."""
    network, weights = SeverityNetwork(_MASK_COUNT), load_file(weights_path)
    for name, fill_value in (("masks.weight", 0), ("masks.bias", _ABSENT_LOGIT)):
        extended = torch.full_like(network.get_parameter(name), fill_value)
        extended[: len(weights[name])] = weights[name]
        weights[name] = extended
    network.load_state_dict(weights)
    return network


@torch.no_grad()
def load_shape_network(onnx_path: Path) -> ShapeNetwork:
    """Load the convolutions of the file at `onnx_path`, adding the channels that it lacks."""
    network, graph = ShapeNetwork(), onnx.load(onnx_path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for parameter in (network.stem.weight, *network.detail.parameters()):
        parameter.zero_()
    network.get_parameter("upsample.weight")[:, 1] = network.skip.weight[:2] = 0
    network.get_parameter("upsample.bias")[1] = _ABSENT_LOGIT
    network.skip.weight[1, 4] = 2  # the slice network's effusion
    layers_in_call_order = [
        *(network.stem, network.entry),
        *chain(*zip(network.downsample, network.encode, strict=True)),
        *chain(*zip(network.project, network.decode, strict=True)),
        *(network.upsample, network.skip, network.lobes, network.detail),
    ]
    nodes = [node for node in graph.node if node.op_type.startswith("Conv")]
    for node, layer in zip(nodes, layers_in_call_order, strict=False):
        for name, parameter in zip(node.input[1:], layer.parameters(), strict=False):
            parameter[tuple(map(slice, arrays[name].shape))] = torch.tensor(arrays[name])
    return network
