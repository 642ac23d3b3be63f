"""Train an embedding network on pairs, and validate it by its prototypes."""

import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from .. import hardware
from ..data.case import Case, DataError
from ..data.classes import get_class_index, normalize_class_names
from ..data.slices import Examples
from ..loop import TrainingConfig, fit
from ..run import TrainingRun
from .episodes import PAIRS_PER_BATCH, PairBatch, PairSampler, oversample_classes, sample_shots

_VALIDATION_SHOTS = 15
# With few shots an epoch is a few steps, and validating after each would dominate the run time.
_MIN_CHECKPOINT_INTERVAL = 25


def compute_contrastive_loss(
    embeddings: Tensor, batch: PairBatch, _progress: float = 0, *, margin: float
) -> dict[str, Tensor]:
    """Return McS-Net's equations 3 to 6 for the `embeddings` of `batch`, with the `margin`."""
    first, second = embeddings.chunk(2)
    distance = ((first - second).square().sum(1) + 1e-6).sqrt()
    similar = batch.same * distance**2
    dissimilar = (1 - batch.same) * (margin - distance).relu() ** 2
    return {"contrastive": 0.5 * (similar + dissimilar).sum()}


def compute_prototype_loss(
    support: NDArray, support_labels: NDArray, queries: NDArray, labels: NDArray, temperature: float
) -> float:
    """Return McS-Net's equations 7 to 9, with the squared Euclidean distance.

    Args:
        support: Support embeddings, of shape (N, dimension_count).
        support_labels: Their class indices.
        queries: Query embeddings, of shape (M, dimension_count).
        labels: Their class indices.
        temperature: Divisor of the squared distances in the softmax.
    """
    classes = range(support_labels.max() + 1)
    prototypes = np.stack([support[support_labels == label].mean(axis=0) for label in classes])
    squared_distances = np.square(queries[:, None] - prototypes).sum(axis=2)
    return float(
        functional.cross_entropy(
            torch.tensor(-squared_distances / temperature), torch.tensor(labels)
        )
    )


@dataclass(frozen=True)
class Task:
    """A run's classes and the examples of each split; None for an empty split."""

    classes: Sequence[str]
    train: Examples
    validation: Examples | None
    test: Examples | None

    @staticmethod
    def validate_classes(run: TrainingRun) -> list[str]:
        """Return the classes of `run`, after checking its labels against them. No scan is read."""
        classes = normalize_class_names(run.options.classes)
        if len(set(classes)) < max(2, len(classes)):
            raise DataError("Give --classes two or more different names.")
        train, *_ = (
            {get_class_index(case, classes) for case in run.filter_labelled(cases)}
            for cases in vars(run.split).values()
        )
        if missing := [name for n, name in enumerate(classes) if n not in train]:
            raise DataError(
                f"The training patients have no slice of {', '.join(missing)}. Add some, hold "
                "fewer patients out, or list the other classes with --classes."
            )
        return classes

    @classmethod
    def from_run(
        cls,
        run: TrainingRun,
        load_examples: Callable[[Sequence[Case], Sequence[str]], Examples],
        *,
        test: bool = True,
    ) -> "Task":
        """Load the examples of a run.

        Args:
            run: Supplies the splits and the class names.
            load_examples: Maps cases and class names to examples.
            test: Whether to load the test split too.
        """
        classes, split = cls.validate_classes(run), run.split
        parts = split.train, split.validation, split.test if test else []
        train, *others = (load_examples(run.filter_labelled(cases), classes) for cases in parts)
        return cls(classes, train, *(part if len(part.labels) else None for part in others))


@dataclass(frozen=True)
class TrialConfig:
    """Examples per class, contrastive margin, softmax temperature and seed of one trial."""

    shots: int
    margin: float
    temperature: float
    seed: int


def train_on_pairs(
    network: nn.Module, task: Task, trial: TrialConfig, options: Namespace, work_directory: Path
) -> Examples:
    """Sample a support set, train an embedding network on its pairs, and return the support set.

    Args:
        network: Maps the task's inputs to embeddings. It is trained in place.
        task: Training and validation examples.
        trial: Hyperparameters of this trial.
        options: Command-line options: epochs, patience, learning rate and seed.
        work_directory: Where the checkpoint and the loss curves are written.
    """
    support = sample_shots(task.train, trial.shots, np.random.default_rng(trial.seed))
    images, labels = oversample_classes(support, trial.seed)
    # An epoch has as many pairs as there are examples.
    steps_per_epoch = math.ceil(len(labels) / PAIRS_PER_BATCH / hardware.get_world_size())
    interval = steps_per_epoch * math.ceil(_MIN_CHECKPOINT_INTERVAL / steps_per_epoch)
    config = TrainingConfig(
        options.epochs * steps_per_epoch, interval, patience=options.patience, seed=trial.seed
    )
    queries = task.validation and sample_shots(
        task.validation, _VALIDATION_SHOTS, np.random.default_rng(options.seed)
    )

    def validate(trained: nn.Module) -> float:
        assert queries
        support_embeddings, query_embeddings = (
            hardware.run_inference(trained, part.inputs) for part in (support, queries)
        )
        return compute_prototype_loss(
            support_embeddings, support.labels, query_embeddings, queries.labels, trial.temperature
        )

    optimiser = torch.optim.Adam(network.parameters(), options.learning_rate, fused=True)
    pairs = PairSampler(images, labels, trial.seed)
    objective = partial(compute_contrastive_loss, margin=trial.margin)
    fit(network, objective, optimiser, pairs, config, work_directory, validate if queries else None)
    return support
