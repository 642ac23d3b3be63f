"""Train the texture head on a site's custom classes, with the contrastive loss.

The head is linear and is pooled inside the lesion, so each slice needs only one forward pass.
"""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...analysis import create_backend, predict_single_slices
from ...classification.metric import fit_dimension_weights
from ...model.embedding import (
    DIMENSIONS,
    EARLY_TEXTURE_COUNT,
    TRAINED_TEXTURE_COUNT,
    compute_feature_maps,
)
from ...model.loading import WEIGHTS_FILE, Model
from ...model.networks.severity import SeverityNetwork
from ...model.preprocessing import preprocess_slice
from ...model.probability_maps import DENSITY
from ...model.runtime.torch_backend import load_weights
from ...segmentation.predictions import ScanPredictions
from ...store.support_set import SliceImage
from .. import hardware
from ..data.slices import Examples
from ..mcs_net import pair_training
from ..mcs_net.pair_training import Task, TrialConfig, compute_prototype_loss
from ..model_writer import replace_layer, write_examples
from ..run import WORK_DIRECTORY, TrainingRun

_DIMENSION_COUNT = len(DIMENSIONS)
_TRAINED_DIMENSIONS = slice(-EARLY_TEXTURE_COUNT - TRAINED_TEXTURE_COUNT, -EARLY_TEXTURE_COUNT)
_MARGIN = 5.0  # in within-class standard deviations


class TextureHeadDelta(nn.Module):
    """A trainable update to the texture head. Its inputs are rows from `_extract_features`.

    Args:
        train: Training examples, which set the standardisation.
    """

    means: Tensor
    spreads: Tensor
    scales: Tensor

    def __init__(self, train: Examples) -> None:
        super().__init__()
        rows = torch.from_numpy(train.inputs)
        features, ones = rows[:, _DIMENSION_COUNT:-1], rows[:, -1:]
        self.register_buffer("means", features.sum(0) / ones.sum().clamp(min=1e-3))
        self.register_buffer("spreads", (features - ones * self.means).std(0) + 0.05)
        # Pairs that other dimensions already separate give the textures no gradient.
        scales = _compute_scales(train._replace(inputs=train.inputs[:, :_DIMENSION_COUNT]))
        scales[_TRAINED_DIMENSIONS] = 1
        self.register_buffer("scales", torch.from_numpy(scales).float())
        self.weight = nn.Parameter(torch.zeros(TRAINED_TEXTURE_COUNT, features.shape[1]))

    def _compute_coefficients(self) -> Tensor:
        """Return the weight update, with the bias update as its last column."""
        slopes = self.weight / self.spreads
        return torch.cat([slopes, -(slopes * self.means).sum(1, keepdim=True)], 1)

    def compute_embeddings(self, rows: Tensor) -> Tensor:
        """Return the embeddings of the feature `rows` under the updated head."""
        embeddings = rows[:, :_DIMENSION_COUNT].clone()
        terms = rows[:, None, _DIMENSION_COUNT:] * self._compute_coefficients()
        embeddings[:, _TRAINED_DIMENSIONS] += terms.sum(2)
        return embeddings

    def forward(self, rows: Tensor) -> Tensor:
        return self.compute_embeddings(rows) * self.scales

    @torch.no_grad()
    def embed_examples(self, examples: Examples) -> Examples:
        """Return `examples` with embeddings in place of their feature rows."""
        embeddings = self.compute_embeddings(torch.from_numpy(examples.inputs))
        return examples._replace(inputs=embeddings.numpy())

    @torch.no_grad()
    def add_to(self, head: nn.Module) -> None:
        """Add the update to the 1 x 1 convolution `head`, in place."""
        head.get_parameter("weight").add_(self._compute_coefficients()[:, :-1, None, None])
        head.get_parameter("bias").add_(self._compute_coefficients()[:, -1])


def train_texture_head(run: TrainingRun, model: Model) -> str:
    """Write `model` with its texture head trained on the data of `run`; return a description."""
    options, reader, directory = run.options, run.reader, run.output_directory
    network = load_weights(
        SeverityNetwork(model.settings.mask_count), model.directory / WEIGHTS_FILE
    )
    head, headless = network.textures, network.to(hardware.get_device())
    headless.add_module("textures", nn.Identity())  # exposes the head's inputs
    load_examples = partial(
        reader.extract_features, extract=partial(_extract_features, model, headless), model=model
    )
    task = Task.from_run(run, load_examples, test=False)
    delta = TextureHeadDelta(task.train)
    untrained, trial = copy.deepcopy(delta), TrialConfig(options.shots, _MARGIN, 2.0, options.seed)
    support = pair_training.train_on_pairs(delta, task, trial, options, directory / WORK_DIRECTORY)
    delta.cpu()
    method = "The texture head was trained on pairs of this data, and the examples are from it."
    if queries := task.validation:
        before, after = (
            _compute_validation_loss(*map(candidate.embed_examples, (support, queries)))
            for candidate in (untrained, delta)
        )
        if after >= before:
            delta = untrained
            method = (
                "The examples are from this data. Training the texture head did not help on the "
                "validation patients, so it was left as it was."
            )
    if run.is_main_process:
        settings = run.copy_base_model(directory, model, classes=list(task.classes))
        delta.add_to(head.cpu())
        replace_layer(directory, "textures", head)
        write_examples(directory, settings, delta.embed_examples(support).inputs, support.labels)
    return method


def _extract_features(
    model: Model, headless: SeverityNetwork, images: Sequence[SliceImage]
) -> NDArray:
    """Return each slice's embedding, then its lesion-pooled head inputs and map of ones."""
    predictions = predict_single_slices(images, model, create_backend(model))
    inputs = torch.from_numpy(np.stack([preprocess_slice(image.hu)[0] for image in images]))
    with torch.no_grad():
        maps = headless(hardware.move_to_device(inputs)).textures[:, :-EARLY_TEXTURE_COUNT]
    maps = torch.cat([maps, torch.ones_like(maps[:, :1])], 1).cpu().numpy()
    pooled = [_pool_feature_maps(*pair) for pair in zip(predictions, maps, strict=True)]
    return np.hstack([[prediction.embeddings[0] for prediction in predictions], pooled])


def _pool_feature_maps(predictions: ScanPredictions, maps: NDArray) -> NDArray[np.float32]:
    if not predictions.lesion_pixels.any():
        return np.zeros(len(maps), np.float32)
    region = predictions.boxes[0].region
    windowed = predictions.probability_maps[0][..., DENSITY].copy()
    masks = predictions.lungs[0][region], predictions.lesions[0][region]
    return compute_feature_maps(*masks, 0, windowed, maps)[-len(maps) :].sum(axis=(1, 2))


def _compute_scales(examples: Examples) -> NDArray:
    sample_weights = np.ones(len(examples.labels))
    return np.sqrt(fit_dimension_weights(examples.inputs, examples.labels, sample_weights))


def _compute_validation_loss(support: Examples, queries: Examples) -> float:
    """Return the loss on `queries` of the production classifier built from `support`."""
    scales = _compute_scales(support)
    return compute_prototype_loss(
        support.inputs * scales, support.labels, queries.inputs * scales, queries.labels, 2
    )
