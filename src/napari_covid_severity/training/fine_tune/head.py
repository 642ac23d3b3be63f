"""Train the embedding head of a format 1 model on pairs, as McS-Net is trained."""

from dataclasses import replace
from typing import Self

import numpy as np
from torch import Tensor, nn

from ...classification.prototypes import Prototypes
from ...model.loading import WEIGHTS_FILE, Model, load_model
from ...model.networks.format1 import Format1Network
from ...model.runtime.torch_backend import load_weights
from .. import hardware
from ..mcs_net import pair_training
from ..mcs_net.pair_training import Task, TrialConfig
from ..model_writer import write_examples, write_network, write_settings
from ..run import WORK_DIRECTORY, TrainingRun

_CALIBRATION_SLICES = 64


class _EmbeddingLayers(nn.Module):
    """The network with every layer frozen on which the masks depend."""

    def __init__(self, network: Format1Network) -> None:
        super().__init__()
        self.network = network.requires_grad_(False)
        network.gates.requires_grad_(True)
        network.head.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()  # updating the batch norm statistics would change the masks
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images).embedding


def train_embedding_head(run: TrainingRun, model: Model) -> str:
    """Write `model` with its head trained on the data of `run`, and return a description."""
    options, directory = run.options, run.output_directory
    network = load_weights(Format1Network(), model.directory / WEIGHTS_FILE)
    task = Task.from_run(run, run.reader.load_preprocessed, test=False)
    embedder = _EmbeddingLayers(network)
    margin = Prototypes.from_model(model).class_spacing
    trial = TrialConfig(options.shots, margin, model.settings.temperature, options.seed)
    support = pair_training.train_on_pairs(
        embedder, task, trial, options, directory / WORK_DIRECTORY
    )
    if run.is_main_process:
        embeddings = hardware.run_inference(embedder, support.inputs)
        settings = run.copy_base_model(directory, classes=list(task.classes))
        calibration_images = np.random.default_rng(options.seed).permutation(support.inputs)
        write_network(directory, network, calibration_images[:_CALIBRATION_SLICES, None])
        write_examples(directory, settings, embeddings, support.labels)
        # The contrastive loss changes the class spacing, so the temperature is rescaled.
        tuned = load_model(directory)
        temperature = trial.temperature * (Prototypes.from_model(tuned).class_spacing / margin) ** 2
        write_settings(directory, replace(tuned.settings, temperature=temperature))
    return "The base model's embedding was fitted to this data, and its examples are from it."
