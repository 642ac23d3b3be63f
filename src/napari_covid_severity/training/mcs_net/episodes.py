"""Sample few-shot support sets, and pairs from them."""

from typing import NamedTuple

import numpy as np
import torch
from imblearn.over_sampling import SMOTE
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ..data.slices import Examples

PAIRS_PER_BATCH = 4


def sample_shots(examples: Examples, shots: int, rng: Generator) -> Examples:
    """Sample up to `shots` of the `examples` of each class with `rng`, from the most patients."""
    selected_rows = []
    for label in np.unique(examples.labels):
        rows = rng.permutation(np.flatnonzero(examples.labels == label))
        patients = examples.patients[rows]
        rank_in_patient = [
            np.count_nonzero(patients[:n] == patient) for n, patient in enumerate(patients)
        ]
        selected_rows += rows[np.argsort(rank_in_patient, kind="stable")[:shots]].tolist()
    return examples.select_rows(np.array(selected_rows))


def oversample_classes(examples: Examples, seed: int) -> tuple[NDArray, NDArray]:
    """Return the inputs and labels of `examples`, balanced by SMOTE with the random `seed`."""
    images, labels = examples.inputs, examples.labels
    counts = np.bincount(labels).tolist()
    shots = max(counts)
    for label, count in enumerate(counts):
        if 1 < count < shots:
            smote = SMOTE(
                sampling_strategy={label: shots}, k_neighbors=min(5, count - 1), random_state=seed
            )
            flat, labels = smote.fit_resample(images.reshape(len(images), -1).astype("f4"), labels)
            flat = np.rint(flat) if images.dtype == np.uint8 else flat
            images = flat.astype(images.dtype).reshape(-1, *images.shape[1:])
    return images, labels


class PairBatch(NamedTuple):
    images: Tensor  # the first of every pair, then the second of every pair
    same: Tensor  # 1 where a pair shares its class


class PairSampler:
    """Maps a batch index to pairs, half of them within a class. Classes are sampled uniformly.

    Args:
        images: Network inputs.
        labels: Class of each input.
        seed: Random seed.
    """

    def __init__(self, images: NDArray, labels: NDArray, seed: int) -> None:
        self._images, self._seed = images, seed
        self._rows_by_class = [np.flatnonzero(labels == label) for label in np.unique(labels)]

    def __call__(self, step: int) -> PairBatch:
        rng, pairs = np.random.default_rng([self._seed, step]), []
        same = np.arange(PAIRS_PER_BATCH) % 2
        for is_same_class in same:
            first_class, second_class = (
                self._rows_by_class[n] for n in rng.permutation(len(self._rows_by_class))[:2]
            )
            if is_same_class:
                pairs.append(rng.choice(first_class, 2, replace=len(first_class) < 2))
            else:
                pairs.append(np.array([rng.choice(first_class), rng.choice(second_class)]))
        rows = np.transpose(pairs).ravel()
        return PairBatch(torch.from_numpy(self._images[rows]), torch.from_numpy(same).float())
