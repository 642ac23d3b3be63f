"""The modified Inception classifier: Inception modules along a feature vector, and four outputs."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from torch import Tensor, nn
from torch.nn import functional

from ...staging.classifier import OUTPUT
from ...staging.stages import STAGES
from ..loop import TrainingConfig, fit, make_cosine_schedule
from ..onnx_export import convert_to_onnx

_STEPS, _BATCH_SIZE, _BRANCH_WIDTH = 200, 32, 4
_FEATURE_NOISE = 0.5  # SD, on standardised features; reduces overfitting


class LabelledBatch(NamedTuple):
    inputs: Tensor
    labels: Tensor


def compute_softmax_loss(
    logits: Tensor, batch: LabelledBatch, _progress: float
) -> dict[str, Tensor]:
    """Return the cross-entropy of `logits` against the labels of `batch` (equation 8)."""
    return {"softmax": functional.cross_entropy(logits.float(), batch.labels)}


class _InceptionModule(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        width = _BRANCH_WIDTH

        def make_branch(size: int) -> nn.Sequential:
            convolution = nn.Conv1d(width, width, size, padding=size // 2)
            return nn.Sequential(nn.Conv1d(channels, width, 1), nn.ReLU(), convolution)

        pooled = nn.Sequential(nn.MaxPool1d(3, 1, 1), nn.Conv1d(channels, width, 1))
        self.branches = nn.ModuleList(
            [nn.Conv1d(channels, width, 1), make_branch(3), make_branch(5), pooled]
        )
        self.norm = nn.BatchNorm1d(4 * width)

    def forward(self, maps: Tensor) -> Tensor:
        return self.norm(torch.cat([branch(maps) for branch in self.branches], 1)).relu()


class _Argmax(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


class InceptionClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier around the network, trained with the random `seed`."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def fit(self, features: NDArray, labels: NDArray) -> Self:
        """Train on `features` of shape (N, feature_count) and their stage `labels`."""
        torch.manual_seed(self.seed)
        self.n_features_in_, channels = features.shape[1], 4 * _BRANCH_WIDTH
        # No global pooling at the end: unlike pixels, features are not translation invariant.
        network = nn.Sequential(
            nn.Unflatten(1, (1, self.n_features_in_)),
            _InceptionModule(1),
            _InceptionModule(channels),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(channels * self.n_features_in_, len(STAGES)),
        )

        def get_batch(step: int) -> LabelledBatch:
            rng = np.random.default_rng([self.seed, step])
            rows = rng.integers(len(labels), size=_BATCH_SIZE)
            noisy = rng.normal(features[rows], _FEATURE_NOISE)
            return LabelledBatch(torch.tensor(noisy).float(), torch.tensor(labels[rows]))

        optimiser = torch.optim.AdamW(network.parameters(), 2e-3, weight_decay=0.1, fused=True)
        config = TrainingConfig(_STEPS, _STEPS, make_cosine_schedule(_STEPS, 10), seed=self.seed)
        with TemporaryDirectory() as directory:  # training takes seconds, so it is never resumed
            self.network_ = fit(
                network, compute_softmax_loss, optimiser, get_batch, config, Path(directory)
            )
        self.network_.cpu()
        return self

    def predict(self, features: NDArray) -> NDArray:
        """Return the stage index of each row of `features`."""
        with torch.no_grad():
            return self.network_(torch.tensor(features).float()).argmax(1).numpy()

    def to_onnx(self, opset: int) -> onnx.ModelProto:
        """Return the fitted network, which outputs stage indices, in the ONNX `opset`."""
        network, example = (
            nn.Sequential(self.network_, _Argmax()),
            torch.zeros(1, self.n_features_in_),
        )
        return convert_to_onnx(network, example, "scaled", [OUTPUT], opset)
