"""The bundled networks' training, as a list of stages that each continue from earlier weights."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from napari_covid_severity.model.loading import WEIGHTS_FILE, load_model
from napari_covid_severity.model.networks.anatomy import ShapeNetwork
from napari_covid_severity.model.networks.severity import SeverityNetwork
from napari_covid_severity.model.runtime.backends import load_backend
from napari_covid_severity.model.shape import SHAPE_NETWORK_FILE
from napari_covid_severity.training.loop import TrainingConfig, fit, make_cosine_schedule

from .batches import BatchSampler
from .initial_weights import load_shape_network, load_slice_network
from .losses import compute_losses
from .shape_batches import ShapeBatchSampler, compute_shape_losses
from .shape_examples import create_ct_example, load_lobe_examples
from .sources import TrainingSources
from .targets import Target


@dataclass(frozen=True)
class Stage:
    """One training of the slice network and then of the 3-D network.

    Attributes:
        initial_commit: Git commit whose bundled weights the stage starts from.
        slice_steps: Steps at each image size in pixels, in order.
        shape_steps: Steps of the 3-D network.
        shape_example_count: Synthetic scans whose predictions the 3-D network learns to correct.
        batch_scale: The slice network's batch size, in multiples of 16.
        learning_rates: Peak rates of the slice network's backbone and of its other layers.
    """

    initial_commit: str
    slice_steps: dict[int, int]
    shape_steps: int
    shape_example_count: int
    batch_scale: int = 1
    learning_rates: tuple[float, float] = 3e-4, 2e-3


# The weights of the first stage's commit come from ImageNet, by that commit's own recipe.
STAGES = (Stage("fb17554", {128: 1800, 160: 1400}, shape_steps=2000, shape_example_count=336),)


def train_slice_network(
    stage: Stage, sources: TrainingSources, initial_directory: Path, run_directory: Path
) -> SeverityNetwork:
    """Train the slice network, or resume, and return the moving average of its weights.

    Args:
        stage: Hyperparameters.
        sources: Training data.
        initial_directory: Holds the `bundled/` model directory to start from.
        run_directory: For the checkpoint and the loss curves.
    """
    torch.manual_seed(0)
    network = load_slice_network(initial_directory / "bundled" / WEIGHTS_FILE)
    others = [p for name, p in network.named_parameters() if not name.startswith("trunk.")]
    groups = zip((network.trunk.parameters(), others), stage.learning_rates, strict=True)
    optimiser = torch.optim.AdamW(
        [{"params": group, "lr": rate} for group, rate in groups], weight_decay=0.05, fused=True
    )
    sizes = [size for size, count in stage.slice_steps.items() for _ in range(count)]
    sampler = BatchSampler(sources, sizes, stage.batch_scale, seed=1)
    config = _create_config(len(sizes), warmup_fraction=0.01, ema_update_count=1200)
    return fit(network, compute_losses, optimiser, sampler, config, run_directory)


def train_shape_network(
    stage: Stage,
    sources: TrainingSources,
    initial_directory: Path,
    model_directory: Path,
    run_directory: Path,
) -> ShapeNetwork:
    """Train the 3-D network, or resume, and return the moving average of its weights.

    Args:
        stage: Hyperparameters.
        sources: Training data.
        initial_directory: Holds the `anatomy/` networks to start from, and the `bundled/` model.
        model_directory: The new model. The network learns from both models' errors, since it
            serves earlier models too.
        run_directory: For the checkpoint and the loss curves.
    """
    volumes = [volume for volume in sources.volumes.values() if volume.get_mask(Target.LUNG).any()]
    models = load_model(initial_directory / "bundled"), load_model(model_directory)
    examples = []
    for seed in range(stage.shape_example_count):
        model = models[2 * seed // stage.shape_example_count]
        backend = load_backend(model, "cpu")
        examples.append(create_ct_example(volumes, backend, model.settings.input_size, seed))
    sampler = ShapeBatchSampler(load_lobe_examples(sources.data_directory), examples)
    torch.manual_seed(0)
    network = load_shape_network(initial_directory / "anatomy" / SHAPE_NETWORK_FILE)
    optimiser = torch.optim.AdamW(network.parameters(), 6e-4, weight_decay=0.05, fused=True)
    config = _create_config(stage.shape_steps, warmup_fraction=0.04, ema_update_count=800)
    return fit(network, compute_shape_losses, optimiser, sampler, config, run_directory)


def _create_config(steps: int, warmup_fraction: float, ema_update_count: int) -> TrainingConfig:
    # On a CPU the network needs the cores more than the batches do.
    cpu_count = os.process_cpu_count() or 1
    return TrainingConfig(
        steps,
        checkpoint_interval=max(1, min(100 + steps // 50, steps // 2)),
        lr_schedule=make_cosine_schedule(steps, max(1, round(warmup_fraction * steps))),
        clip_norm=5,
        ema_interval=max(1, steps // ema_update_count),
        worker_count=cpu_count - 1 if torch.cuda.is_available() else cpu_count // 8,
    )
