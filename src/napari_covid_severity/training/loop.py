"""The training loop that every recipe shares."""

import copy
import csv
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from ..filesystem import path_exists, write_atomically
from ..model.runtime.torch_devices import move_to_device
from . import hardware

CHECKPOINT_FILE = "checkpoint.pt"

type Batch = Any  # any NamedTuple of tensors; its first field is the network's input
type Losses = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters of `fit`.

    Attributes:
        steps: Maximum number of optimiser steps.
        checkpoint_interval: Steps between checkpoints, validations and points on the loss curves.
        lr_schedule: Maps a step to the factor on each parameter group's learning rate.
        clip_norm: Maximum gradient norm; None disables clipping.
        ema_interval: Steps between updates of the weights' exponential moving average (EMA);
            None disables the EMA.
        ema_decay: Decay of the EMA per update.
        patience: Validations without a lower loss before early stopping; None disables it.
        seed: Seed of torch's global generator.
        worker_count: DataLoader worker processes; 0 loads batches in the training process.
    """

    steps: int
    checkpoint_interval: int
    lr_schedule: Callable[[int], float] = lambda step: 1.0
    clip_norm: float | None = None
    ema_interval: int | None = None
    ema_decay: float = 0.99
    patience: int | None = None
    seed: int = 0
    worker_count: int = 0


def make_cosine_schedule(steps: int, warmup: int) -> Callable[[int], float]:
    """Return an `lr_schedule` with `warmup` linear steps and a cosine decay to 0.02 at `steps`."""
    return lambda s: min(1, (s + 1) / warmup) * (0.51 + 0.49 * math.cos(math.pi * s / steps))


def fit[Network: nn.Module](
    network: Network,
    objective: Callable[[Any, Batch, float], Losses],
    optimiser: torch.optim.Optimizer,
    get_batch: Callable[[int], Batch],
    config: TrainingConfig,
    directory: Path,
    validate: Callable[[Network], float] | None = None,
) -> Network:
    """Train a network, resuming from a checkpoint if there is one.

    Args:
        network: Network to train in place.
        objective: Maps the network's output, the batch and the progress (0 to 1) to named losses,
            which are summed outside autocast. If it is a module, its state is checkpointed.
        optimiser: Optimiser of the network's parameters.
        get_batch: Maps a batch index to a batch. It must be deterministic for a resumed run to be
            exact, and picklable if `config.worker_count` is above 0.
        config: Hyperparameters.
        directory: Where the checkpoint and the loss curves are written.
        validate: Maps the network to its validation loss.

    Returns:
        The network in evaluation mode: the EMA if enabled, at its lowest validation loss if any.
    """
    trainer = _Trainer(network, objective, optimiser, config)
    trainer.load_checkpoint(directory / CHECKPOINT_FILE)
    batches = iter(_create_loader(get_batch, trainer.step, config))
    is_quiet = hardware.get_rank() > 0 or trainer.is_finished
    with tqdm(
        initial=trainer.step, total=config.steps, unit="step", disable=is_quiet, mininterval=1
    ) as progress_bar:
        while not trainer.is_finished:
            loss_sums: Counter[str] = Counter()
            step_count = min(config.checkpoint_interval, config.steps - trainer.step)
            for batch in islice(batches, step_count):
                loss_sums.update(trainer.train_step(batch))
                progress_bar.update()
            mean_losses = {name: float(total) / step_count for name, total in loss_sums.items()}
            if validate:
                mean_losses["validation"] = trainer.run_validation(validate)
            trainer.history.append({"step": trainer.step} | mean_losses)
            progress_bar.set_postfix(mean_losses, refresh=False)
            if hardware.get_rank() == 0:
                trainer.save_checkpoint(directory / CHECKPOINT_FILE)
                _write_curves(directory, trainer.history, plot=trainer.is_finished)
    if trainer.best_state:
        trainer.final_network.load_state_dict(trainer.best_state)
    return trainer.final_network.eval()


def make_validator(
    objective: Callable[[Any, Batch], Losses], get_batch: Callable[[int], Batch], batch_count: int
) -> Callable[[nn.Module], float]:
    """Return a `validate` for `fit`: the mean `objective` of `batch_count` `get_batch` calls."""

    def compute_loss(network: nn.Module, batch: Batch) -> float:
        batch = batch._make(map(hardware.move_to_device, batch))
        with hardware.autocast():
            output = network(batch[0])
        return float(sum(objective(output, batch).values()))

    return lambda network: fmean(compute_loss(network, get_batch(n)) for n in range(batch_count))


def _seed_torch(seed: int, batch_index: int) -> None:
    torch.manual_seed(seed * 1_000_003 + batch_index)


@dataclass(frozen=True)
class _BatchDataset(Dataset):
    get_batch: Callable[[int], Batch]
    seed: int

    def __getitem__(self, index: int) -> Batch:
        _seed_torch(self.seed, index)  # the batch must not depend on which process loads it
        return self.get_batch(index)


def _create_loader(
    get_batch: Callable[[int], Batch], first_step: int, config: TrainingConfig
) -> DataLoader:
    """Return a loader of this process's batches, from `first_step` on."""
    stride = hardware.get_world_size()
    return DataLoader(
        _BatchDataset(get_batch, config.seed),
        batch_size=None,
        sampler=range(first_step * stride + hardware.get_rank(), config.steps * stride, stride),
        num_workers=config.worker_count,
        pin_memory=hardware.get_device().type == "cuda",
    )


class _Trainer[Network: nn.Module]:
    """The training state that a checkpoint holds."""

    def __init__(
        self,
        network: Network,
        objective: Callable[[Any, Batch, float], Losses],
        optimiser: torch.optim.Optimizer,
        config: TrainingConfig,
    ) -> None:
        device = hardware.get_device()
        move_to_device(network, device)
        self.config, self.objective, self.optimiser = config, objective, optimiser
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, config.lr_schedule)
        self.scaler = torch.GradScaler(
            device.type, enabled=hardware.get_autocast_dtype() == torch.float16
        )
        self.components: dict[str, Any] = {
            "network": network,
            "optimiser": optimiser,
            "schedule": self.scheduler,
            "scaler": self.scaler,
        }
        if isinstance(objective, nn.Module):
            self.components["objective"] = objective.to(device)
        self.network = network
        self.final_network: Network = network
        if config.ema_interval:
            update = get_ema_multi_avg_fn(config.ema_decay)
            average = AveragedModel(network, multi_avg_fn=update, use_buffers=True)
            self.components["average"], self.final_network = average, cast(Network, average.module)
        is_distributed = hardware.get_world_size() > 1
        self.forward = DistributedDataParallel(network) if is_distributed else network
        self.history: list[dict[str, float]] = []
        self.best_state: dict[str, Tensor] = {}

    @property
    def step(self) -> int:
        return self.scheduler.last_epoch

    @property
    def _validation_losses(self) -> list[float]:
        return [row["validation"] for row in self.history if "validation" in row]

    @property
    def is_finished(self) -> bool:
        losses, patience = self._validation_losses, self.config.patience
        has_plateaued = losses and patience and losses[::-1].index(min(losses)) >= patience
        return self.step >= self.config.steps or bool(has_plateaued)

    def train_step(self, batch: Batch) -> Losses:
        config, step = self.config, self.step
        # Seeding each step makes dropout identical after a resume.
        _seed_torch(config.seed, step * hardware.get_world_size() + hardware.get_rank())
        batch = batch._make(map(hardware.move_to_device, batch))
        if not self.network.training:
            self.network.train()
        with hardware.autocast():
            output = self.forward(batch[0])
        losses = self.objective(output, batch, step / config.steps)
        self.optimiser.zero_grad()
        self.scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        if config.clip_norm:
            self.scaler.unscale_(self.optimiser)
            nn.utils.clip_grad_norm_(self.network.parameters(), config.clip_norm, foreach=True)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.scheduler.step()
        if config.ema_interval and self.step % config.ema_interval == 0:
            self.components["average"].update_parameters(self.network)
        return {name: loss.detach() for name, loss in losses.items()}

    def run_validation(self, validate: Callable[[Network], float]) -> float:
        with torch.no_grad():
            loss = hardware.broadcast_scalar(validate(self.final_network.eval()))
        if loss < min(self._validation_losses, default=math.inf):
            self.best_state = copy.deepcopy(self.final_network.state_dict())
        return loss

    def save_checkpoint(self, path: Path) -> None:
        state = {name: component.state_dict() for name, component in self.components.items()}
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            torch.save(state | {"history": self.history, "best": self.best_state}, file)

    def load_checkpoint(self, path: Path) -> None:
        if path_exists(path):
            state = torch.load(path, map_location=hardware.get_device(), weights_only=True)
            self.history, self.best_state = state.pop("history", []), state.pop("best", {})
            for name, component_state in state.items():
                if component_state or name != "scaler":  # a disabled scaler's state is empty
                    self.components[name].load_state_dict(component_state)


def _write_curves(directory: Path, history: list[dict[str, float]], *, plot: bool) -> None:
    with (directory / "curves.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, history[0])
        writer.writeheader()
        writer.writerows(history)
    if not plot:
        return
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss")
    for name in list(history[0])[1:]:
        axes.plot([row["step"] for row in history], [row[name] for row in history], label=name)
    axes.legend()
    figure.savefig(directory / "curves.png")
