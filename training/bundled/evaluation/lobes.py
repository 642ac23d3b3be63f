"""Compare estimated lobes, and the involvement and scores derived from them, with ground truth."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity import estimate_lobes
from napari_covid_severity.annotations import HORIZONTAL, FissurePoint
from napari_covid_severity.lobes.estimation import (
    LOBE_BELOW_FISSURE,
    LOBE_LABELS,
    LOBE_NAMES,
    compute_lobe_score,
    segment_lobes,
)
from napari_covid_severity.model.preprocessing import resize_volume
from napari_covid_severity.training.metrics import compute_dice

from ...public_data import load_lobe_masks
from .tables import format_mean, format_table

_LOBE_TO_LUNG = np.array([0, 2, 2, 1, 1, 1], np.uint8)
_LABELS = list(LOBE_LABELS.values())
_LESION_COUNT = 25  # per lesion type and patient
_CLICK_COUNT = 3  # per fissure
_SUBSAMPLE = np.s_[::2, ::2, ::2]


def create_tables(data_directory: Path) -> list[str]:
    """Evaluate on the ground-truth lungs of `lobes/` in `data_directory`."""
    dice_scores, percent_pairs = defaultdict(list), defaultdict(list)
    patients = load_lobe_masks(data_directory, validation=True)
    for seed, (truth, spacing) in enumerate(patients):
        lungs = _LOBE_TO_LUNG[truth]
        estimates = {
            "Estimated": estimate_lobes(lungs, spacing),
            "After the clicks": segment_lobes(lungs, spacing, _simulate_clicks(truth)),
        }
        for name, lobes in estimates.items():
            dice_scores[name].append([compute_dice(lobes == n, truth == n) for n in _LABELS])
        rng = np.random.default_rng(seed)
        for lesion_type, lesion in _generate_lesions(truth[_SUBSAMPLE], rng):
            true_percents = _compute_percents(truth[_SUBSAMPLE], lesion)
            for name, lobes in estimates.items():
                percents = _compute_percents(lobes[_SUBSAMPLE], lesion)
                percent_pairs[lesion_type, name].append((true_percents, percents))
    lobe_names = [name.removesuffix(" lobe") for name in LOBE_NAMES.values()]
    dice_rows = [
        (name, *np.mean(rows, axis=0), format_mean(np.mean(rows, axis=1), range(len(rows)), ".3f"))
        for name, rows in dice_scores.items()
    ]
    return [
        format_table(
            f"Lobe Dice on the ground-truth lungs of {len(patients)} patients, at 2 mm",
            ("Lobes", *lobe_names, "Mean"),
            dice_rows,
        ),
        "The clicks are simulated: three on each ground-truth fissure, in one sagittal plane.",
        format_table(
            "Synthetic lesions: mean absolute error in each lobe's percent, and in the score",
            ("Lesion", "Lobes", *lobe_names, "Score", "Score bias", "Within 1", "Within 2"),
            [(*key, *_format_errors(np.array(pairs))) for key, pairs in percent_pairs.items()],
        ),
    ]


def _simulate_clicks(lobes: NDArray[np.uint8]) -> list[FissurePoint]:
    """Return evenly spaced points on each fissure, in its median sagittal plane."""
    clicks = []
    for name, (side, label) in LOBE_BELOW_FISSURE.items():
        normal_axis = 0 if name == HORIZONTAL else 1
        above = (_LOBE_TO_LUNG[lobes] == side) & (lobes < label)
        voxels = np.argwhere((lobes == label) & np.roll(above, 1, normal_axis))
        line = voxels[voxels[:, 2] == np.sort(voxels[:, 2])[len(voxels) // 2]]
        line = line[np.argsort(line[:, 1 - normal_axis])]
        indices = ((np.arange(_CLICK_COUNT) + 0.5) * len(line) / _CLICK_COUNT).astype(int)
        clicks += [FissurePoint(name, *voxel) for voxel in line[indices].tolist()]
    return clicks


def _generate_lesions(
    lobes: NDArray[np.uint8], rng: Generator
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Yield patchy, mostly posterior lesions: in both lungs, or confined to one to three lobes."""
    posterior_bias = np.linspace(0, 3, lobes.shape[1], dtype=np.float32)[:, None]
    for _ in range(_LESION_COUNT):
        noise = rng.standard_normal((int(rng.integers(6, 16)),) * 3, np.float32)
        score = resize_volume(noise, lobes.shape) + posterior_bias
        selected_labels = rng.choice(_LABELS, rng.integers(1, 4), replace=False)
        for lesion_type, region, fraction_range in (
            ("Crosses fissures", lobes > 0, (0.03, 0.7)),
            ("Stops at fissures", np.isin(lobes, selected_labels), (0.3, 1)),
        ):
            threshold = np.quantile(score[region], 1 - rng.uniform(*fraction_range))
            yield lesion_type, region & (score >= threshold)


def _compute_percents(lobes: NDArray[np.uint8], lesion: NDArray[np.bool_]) -> NDArray[np.float64]:
    involved, total = (np.bincount(lobes[m], minlength=6)[_LABELS] for m in (lesion, lobes > 0))
    return np.round(100 * involved / total.clip(1), 2)


def _format_errors(percents: NDArray[np.float64]) -> list[str]:
    """`percents` has shape (lesion_count, 2, lobe_count): ground truth, then estimate."""
    lobe_errors = np.abs(percents[:, 1] - percents[:, 0]).mean(axis=0)
    score_errors = np.diff(np.vectorize(compute_lobe_score)(percents).sum(axis=2))
    return [
        *(f"{error:.1f}" for error in (*lobe_errors, np.abs(score_errors).mean())),
        f"{score_errors.mean():+.1f}",
        *(f"{np.mean(np.abs(score_errors) <= tolerance):.0%}" for tolerance in (1, 2)),
    ]
