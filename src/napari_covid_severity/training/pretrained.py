"""Initialise an encoder with the weights that --weights names."""

from pathlib import Path
from urllib.error import URLError

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import get_model_weights

from ..errors import ModelError
from ..model.hub import fetch_imagenet_weights
from ..model.networks.encoders import ENCODERS, normalize_layer_name

_WEIGHTS_HINT = "name the file with --weights"


def load_initial_weights(encoder: str, source: str) -> dict[str, Tensor]:
    """Return an encoder's initial state dict.

    Args:
        encoder: Key of `ENCODERS`.
        source: "imagenet", the path of a safetensors file, or "random" for an empty state dict.

    Raises:
        ModelError: If the weights cannot be read or downloaded.
    """
    if source == "random":
        return {}
    if source != "imagenet":
        try:
            return load_file(source)
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{source} is not a safetensors file: {error}") from error
    architecture, tag, *_ = ENCODERS[encoder]
    if tag:
        return load_file(Path(fetch_imagenet_weights(f"{architecture}.{tag}", _WEIGHTS_HINT)))
    try:
        imagenet_weights = get_model_weights(architecture)["IMAGENET1K_V1"]
        return dict(imagenet_weights.get_state_dict(check_hash=True, weights_only=True))
    except (ValueError, URLError) as error:
        raise ModelError(
            f"No ImageNet weights are available for {encoder}. If you have them as safetensors, "
            f"{_WEIGHTS_HINT}; or train it with --weights random."
        ) from error


def apply_encoder_weights(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load `weights` into `network`, ignoring layers that it lacks, such as the classifier."""
    weights_by_key = {normalize_layer_name(name): tensor for name, tensor in weights.items()}
    state = network.state_dict()
    for name in state if weights else ():
        tensor = weights_by_key.get(normalize_layer_name(name))
        if tensor is not None and tensor.shape == state[name].shape:
            state[name] = tensor
        elif not name.endswith("num_batches_tracked"):
            raise ModelError(f"The weights are for another encoder: no tensor matches {name}.")
    network.load_state_dict(state)
