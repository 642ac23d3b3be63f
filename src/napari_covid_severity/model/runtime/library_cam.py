"""Heatmaps by the methods of pytorch-grad-cam. This module imports torch."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ..loading import Model
from .torch_backend import load_network


class _ScoreInput(nn.Module):
    """Outputs what the class score is linear in: the embedding, or pooled lesion probabilities."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = load_network(model)
        self._embeds_masks = model.settings.embeds_masks

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if not self._embeds_masks:
            return output.embedding
        return functional.avg_pool2d(output.logits[:, :2].sigmoid().prod(1), 4)


_load_score_input = lru_cache(maxsize=1)(_ScoreInput)


def compute_library_cam(
    model: Model, method: str, image: NDArray[np.uint8], gradient: NDArray
) -> NDArray[np.float32]:
    """Return one slice's (size, size) heatmap, in 0..1.

    Args:
        model: Model to explain.
        method: Class name in pytorch-grad-cam: one of the values of `CAM_METHODS`.
        image: Preprocessed slice of shape (2, size, size).
        gradient: Gradient of the score at the network's output, from `compute_output_gradient`.
    """
    import pytorch_grad_cam

    module = _load_score_input(model)
    # The gradient at `head.evidence` is spatially constant, so all methods would agree there.
    # McS-Net's embedding does not pass through the decoder, so it has no other layer to offer.
    if model.settings.embeds_masks:
        layer_name = "to_quarter"
    elif method == "GradCAM" or model.settings.encoder:
        layer_name = "head.evidence"
    else:
        layer_name = "to_56"
    layer = module.network.get_submodule(layer_name)
    with getattr(pytorch_grad_cam, method)(module, [layer]) as cam:
        targets = [lambda output: (output * torch.tensor(gradient)).sum()]
        return cam(torch.from_numpy(image[None]).float(), targets)[0]
