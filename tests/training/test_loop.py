import csv
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from torch import nn

from napari_covid_severity.training.loop import TrainingConfig, fit, make_cosine_schedule

CONFIG = TrainingConfig(
    80, 20, make_cosine_schedule(80, 5), clip_norm=5, ema_interval=2, ema_decay=0.5
)


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor


class StatefulObjective(nn.Module):
    """A loss that depends on its own state, which a resumed run must restore."""

    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, output, batch, progress):
        self.call_count += 1
        error = (output.float() - batch.targets).square().mean()
        return {"error": error * (1 + self.call_count / 50)}


def get_batch(index):
    """Uses torch's global generator, which `fit` seeds from the batch index."""
    inputs = torch.randn(16, 3)
    return Batch(inputs, inputs.sum(1, keepdim=True))


def train_weights(directory, config, get_batch=get_batch, validate=None):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Dropout(0.05), nn.Linear(3, 1))
    optimiser = torch.optim.Adam(network.parameters(), 0.1)
    network = fit(network, StatefulObjective(), optimiser, get_batch, config, directory, validate)
    return network[1].weight


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    return train_weights(tmp_path_factory.mktemp("uninterrupted"), CONFIG)


def test_training_converges(expected_weights):
    assert torch.allclose(expected_weights, torch.ones(1, 3), atol=0.15)


def test_resume_is_exact(expected_weights, tmp_path):
    indices = []

    def interrupt_once(index):
        indices.append(index)
        if len(indices) == 51:
            raise KeyboardInterrupt
        return get_batch(index)

    with pytest.raises(KeyboardInterrupt):
        train_weights(tmp_path, CONFIG, interrupt_once)
    assert torch.equal(train_weights(tmp_path, CONFIG, interrupt_once), expected_weights)
    assert indices[51:] == list(range(40, 80))
    assert (tmp_path / "curves.png").exists()


@pytest.mark.slow
def test_loader_worker_gives_identical_weights(expected_weights, tmp_path):
    assert torch.equal(train_weights(tmp_path, replace(CONFIG, worker_count=1)), expected_weights)


def test_early_stopping_restores_best_weights(tmp_path):
    losses, validated_weights = iter([3, 1, 2, 1.5]), []

    def validate(network):
        validated_weights.append(network[1].weight.clone())
        return next(losses)

    config = TrainingConfig(100, 5, patience=2)
    for _ in range(2):  # a stopped run stays stopped
        assert torch.equal(train_weights(tmp_path, config, validate=validate), validated_weights[1])
    with (tmp_path / "curves.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["5", "10", "15", "20"]


def test_cpu_checkpoint_resumes_with_loss_scaling(tmp_path, monkeypatch):
    initial_weights = train_weights(tmp_path, TrainingConfig(5, 5)).clone()
    scaler_class = torch.GradScaler
    monkeypatch.setattr(torch, "GradScaler", lambda device, enabled: scaler_class(device, 4.0))
    assert not torch.equal(train_weights(tmp_path, TrainingConfig(10, 5)), initial_weights)
    assert torch.load(tmp_path / "checkpoint.pt")["scaler"]["scale"] == 4
