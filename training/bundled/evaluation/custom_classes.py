"""Measure how well two reader-defined classes are learnt from five examples each."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage

from napari_covid_severity import Result
from napari_covid_severity.classification.prototypes import Example, Prototypes
from napari_covid_severity.model.loading import Model

from ...public_data import load_masked_slices
from .inference import analyse_slices
from .segmentation import Case
from .support_updates import SHOT_COUNT, TRIAL_COUNT
from .tables import format_table

# Maps a lung mask to a score per pixel. The lung pixels with the highest scores become lesion.
type _Pattern = Callable[[NDArray[np.bool_], Generator], NDArray[np.floating]]

_SLICES_PER_SCAN = 12
_CLASSES = ("first", "second")


class _Dataset(NamedTuple):
    embeddings: NDArray[np.float32]
    labels: NDArray[np.int_]
    patients: NDArray[np.str_]


def create_table(
    model: Model, data_directory: Path, slices: Sequence[Case], healthy_results: Sequence[Result]
) -> str:
    """Report the balanced accuracy for real and synthetic pairs of classes.

    Args:
        model: The model to evaluate.
        data_directory: Public data, whose training slices supply the real support examples.
        slices: Validation slices with ground-truth consolidation.
        healthy_results: Results of scans to which synthetic lesions are added.
    """
    stacks = load_masked_slices(data_directory, validation=False)
    results = analyse_slices((stack.hu[0] for stack in stacks), model)
    support = _create_real_dataset(zip(stacks, results, strict=True))
    accuracy = _compute_balanced_accuracy(model, support, _create_real_dataset(slices))
    rows = [("Ground glass or consolidation", "real", accuracy)]
    for name, patterns in _PATTERN_PAIRS.items():
        dataset = _create_synthetic_dataset(model, healthy_results, patterns)
        rows.append((name, "synthetic", _compute_balanced_accuracy(model, dataset, dataset)))
    headings = "Classes", "Disease", "Balanced accuracy"
    return format_table("Custom classes, five examples each", headings, rows)


def _compute_balanced_accuracy(model: Model, support: _Dataset, query: _Dataset) -> float:
    """Average over random support sets, none of which shares a patient with its queries."""
    rng, names = np.random.default_rng(0), np.unique(query.patients)
    correct_counts, total_counts = np.zeros(2), np.zeros(2)
    for _ in range(TRIAL_COUNT):
        query_patients = rng.permutation(names)[: (len(names) + 1) // 2]
        is_available = ~np.isin(support.patients, query_patients)
        pools = (np.flatnonzero(is_available & (support.labels == label)) for label in (0, 1))
        indices = np.concatenate([rng.permutation(pool)[:SHOT_COUNT] for pool in pools])
        examples = [Example(str(index), _CLASSES[support.labels[index]]) for index in indices]
        prototypes = Prototypes(model, _CLASSES, examples, support.embeddings[indices])
        is_query = np.isin(query.patients, query_patients)
        labels = query.labels[is_query]
        predicted = prototypes.compute_distances(query.embeddings[is_query]).argmin(axis=1)
        correct_counts += np.bincount(labels, predicted == labels, 2)
        total_counts += np.bincount(labels, minlength=2)
    return float(np.mean(correct_counts / total_counts.clip(1)))


def _create_real_dataset(slices: Iterable[Case]) -> _Dataset:
    """The label is 1 if the ground truth has more consolidation than ground glass."""
    embeddings, labels, patients = [], [], []
    for stack, result in slices:
        if stack.consolidation is not None and stack.lesions is not None and stack.lesions.any():
            embeddings.append(result.predictions.embeddings[0])
            labels.append(int(stack.consolidation.sum() > stack.lesions.sum() / 2))
            patients.append(stack.patient)
    return _Dataset(np.array(embeddings), np.array(labels), np.array(patients))


def _create_synthetic_dataset(
    model: Model, results: Sequence[Result], patterns: Sequence[_Pattern]
) -> _Dataset:
    """Add each pattern to each healthy slice, at the same extent and density."""
    rng, images, labels, patients = np.random.default_rng(0), [], [], []
    for patient, result in enumerate(results):
        area = result.predictions.lung_pixels.sum(axis=1)
        healthy_indices = np.flatnonzero((area > area.max() / 2) & (result.slice_percent < 3))
        for index in rng.permutation(healthy_indices)[:_SLICES_PER_SCAN]:
            hu, lungs = result.scan.hu[index], result.lungs[index] > 0
            lung_fraction, tissue_fraction = rng.uniform((0.15, 0.35), (0.4, 0.8))
            for label, generate_scores in enumerate(patterns):
                scores = generate_scores(lungs, rng)
                lesion = lungs & (scores > np.quantile(scores[lungs], 1 - lung_fraction))
                weight = tissue_fraction * ndimage.gaussian_filter(lesion.astype(np.float32), 0.8)
                images.append((hu + weight * (30 - hu).clip(0)).astype(np.int16))
                labels.append(label)
                patients.append(str(patient))
    embeddings = [result.predictions.embeddings[0] for result in analyse_slices(images, model)]
    return _Dataset(np.array(embeddings), np.array(labels), np.array(patients))


def _generate_noise(
    lungs: NDArray[np.bool_], rng: Generator, grid_shape: tuple[int, int]
) -> NDArray[np.floating]:
    noise = rng.standard_normal(grid_shape, np.float32)
    return np.asarray(cv2.resize(noise, lungs.shape[::-1], interpolation=cv2.INTER_CUBIC), "f4")


def _generate_central_scores(lungs: NDArray[np.bool_], rng: Generator) -> NDArray[np.floating]:
    return ndimage.distance_transform_edt(lungs) + 3 * _generate_noise(lungs, rng, (14, 14))


_PATTERN_PAIRS: dict[str, tuple[_Pattern, _Pattern]] = {
    "Peripheral or central": (
        lambda lungs, rng: -_generate_central_scores(lungs, rng),
        _generate_central_scores,
    ),
    "Rounded or in horizontal bands, which no embedding dimension targets": (
        lambda lungs, rng: _generate_noise(lungs, rng, (20, 20)),
        lambda lungs, rng: _generate_noise(lungs, rng, (44, 7)),
    ),
}
