"""The slices that readers corrected, as training batches and as a test set."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from ...model.loading import Model
from ...model.preprocessing import INPUT_SIZE, resize_image, stack_input_channels
from ...model.probability_maps import DENSITY, LEFT
from ...scan import Scan
from ...segmentation.predictions import ScanPredictions
from ...store.reading import Reading
from ..augmentation import add_opacities, augment_acquisition
from ..comparison import Comparison
from ..data.case import Case
from ..data.slices import CaseReader, sample_evenly
from ..metrics import compute_dice, compute_macro_average
from ..run import TrainingRun

_CORRECTED_PER_BATCH, _UNCORRECTED_PER_BATCH = 4, 4
# An error usually continues into the neighbours of a corrected slice, so they are no targets.
_EXCLUSION_MARGIN_MM = 30.0
_SYNTHETIC_LESION_PROBABILITY = 0.25
_OUTSIDE, _AERATED, _LESION = range(3)


class Sample(NamedTuple):
    """One slice, cropped to the body, with values of 0..255."""

    grey: NDArray
    masks: NDArray  # along the last axis: lung, lesion, left lung, changed by the reader
    is_corrected: bool


class CorrectionBatch(NamedTuple):
    images: Tensor
    masks: Tensor  # (N, 4, size, size), 0..1, with the channels of `Sample.masks`


class CorrectionSampler:
    """Maps a batch index to corrected slices, mixed with slices that keep the base model's masks.

    Args:
        run: Supplies the reader, the base model and the seed.
        cases: Cases to sample from.
    """

    def __init__(self, run: TrainingRun, cases: Sequence[Case]) -> None:
        self._seed = run.options.seed
        self.corrected: list[list[Sample]] = []  # by scan, so that scans have equal weight
        self._uncorrected: list[Sample] = []
        for case in _iter_unique_scans(cases):
            predictions = run.reader.predict_scan(case, run.base)
            if corrections := _load_corrections(case, run.reader):
                samples = [_make_sample(predictions, n, masks) for n, masks in corrections.items()]
                self.corrected.append(samples)
            distant_indices = _find_distant_slices(corrections, predictions.scan)
            indices = sample_evenly(distant_indices, run.options.slices_per_scan)
            self._uncorrected += [_make_sample(predictions, index, None) for index in indices]

    def __call__(self, step: int) -> CorrectionBatch:
        rng = np.random.default_rng([self._seed, step])
        scans = rng.integers(len(self.corrected), size=_CORRECTED_PER_BATCH)
        pools = [self.corrected[n] for n in scans] + [self._uncorrected] * _UNCORRECTED_PER_BATCH
        samples = [_augment_sample(pool[rng.integers(len(pool))], rng) for pool in pools if pool]
        greys, masks, _ = zip(*samples, strict=True)
        return CorrectionBatch(
            torch.from_numpy(np.stack([stack_input_channels(grey) for grey in greys])),
            torch.from_numpy(np.stack(masks)).permute(0, 3, 1, 2) / 255,
        )


def _iter_unique_scans(cases: Sequence[Case]) -> Iterator[Case]:
    scans = {case.path: case for case in cases if not case.support_key}
    yield from tqdm(scans.values(), "loading", unit="scan", leave=False, disable=None)


def _load_corrections(case: Case, reader: CaseReader) -> dict[int, tuple[NDArray, NDArray]]:
    scan, corrections = reader.load_scan(case), {}
    for index, lungs, lesions in Reading(scan, case.reading).masks() if case.corrections else ():
        corrections[index] = lungs, lesions
        if lungs.any():  # slices of air alone can be identical across patients
            reader.register_slice(case, scan.hu[index])
    return corrections


def _find_distant_slices(corrected: Collection[int], scan: Scan) -> list[int]:
    margin = _EXCLUSION_MARGIN_MM / scan.spacing[0]
    return [n for n in range(len(scan.hu)) if all(abs(n - k) > margin for k in corrected)]


def _encode_tissues(lungs: NDArray, lesions: NDArray) -> NDArray[np.uint8]:
    return (lungs > 0) * (np.uint8(_AERATED) + (lesions > 0))


def _make_sample(
    predictions: ScanPredictions, index: int, correction: tuple[NDArray, NDArray] | None
) -> Sample:
    predicted = predictions.get_masks(index)
    lungs, tissues = (correction or predicted)[0], _encode_tissues(*(correction or predicted))
    is_changed = tissues != _encode_tissues(*predicted)
    channels = np.stack([tissues > _OUTSIDE, tissues == _LESION, lungs == LEFT, is_changed], -1)
    masks = channels[predictions.boxes[index].region] * np.uint8(255)
    grey = predictions.probability_maps[index][..., DENSITY].copy()
    return Sample(grey, resize_image(masks, INPUT_SIZE, INPUT_SIZE), correction is not None)


def _augment_sample(sample: Sample, rng: Generator) -> Sample:
    """Augment without mirroring: an error may be specific to one side, as the stomach is."""
    grey: NDArray = sample.grey.astype(np.float32)
    lungs = sample.masks[..., 0] > 127
    # Synthetic opacities prevent forgetting of disease more severe than the site's.
    is_eligible = not sample.is_corrected and lungs.sum() > 500
    if is_eligible and rng.random() < _SYNTHETIC_LESION_PROBABILITY:
        grey = add_opacities(grey, lungs, rng)[0]
    centre = (INPUT_SIZE / 2 + rng.normal(0, 30, 2)).tolist()
    transform = cv2.getRotationMatrix2D(centre, rng.normal(0, 4), rng.uniform(0.92, 1.08))
    grey, masks = (
        cv2.warpAffine(plane, transform, (INPUT_SIZE, INPUT_SIZE), borderMode=cv2.BORDER_REPLICATE)
        for plane in (grey, sample.masks)
    )
    return Sample(augment_acquisition(grey, rng, 0.3), masks, sample.is_corrected)


def compare_masks(run: TrainingRun, tuned: Model) -> Comparison | None:
    """Compare `tuned` with the base model of `run` on the test corrections; None without any."""
    patients, scores, distant_agreements = [], [], []
    for case in _iter_unique_scans(run.split.test):
        pair = [run.reader.predict_scan(case, model) for model in (run.base, tuned)]
        old, new = (_encode_tissues(predictions.lungs, predictions.lesions) for predictions in pair)
        corrections = _load_corrections(case, run.reader)
        distant_indices = _find_distant_slices(corrections, pair[0].scan)
        distant_agreements.append(_compute_agreement(new[distant_indices], old[distant_indices]))
        if corrections:
            truth = np.stack([_encode_tissues(*masks) for masks in corrections.values()])
            scores.append(
                [_compute_scores(tissues[list(corrections)], truth) for tissues in (old, new)]
            )
            patients.append(case.patient)
    if not patients:
        return None
    note = "Scores are means over scans, on their corrected slices."
    if not np.isnan(agreement := compute_macro_average(np.array(distant_agreements))):
        note += f" Away from those, the two models agree on {agreement:.1%} of the lung."
    names = "agreement with the readers", "lung Dice", "lesion Dice"
    before, after = np.array(scores).transpose(1, 0, 2)

    def compute_means(rows: NDArray) -> dict[str, float]:
        return dict(zip(names, map(compute_macro_average, rows.T), strict=True))

    return Comparison.from_predictions(
        "corrected masks", compute_means, patients, before, after, note
    )


def _compute_agreement(first: NDArray, second: NDArray) -> float:
    """Return the fraction of the union of both lung masks on which the tissue classes agree."""
    union_size = np.count_nonzero(first | second)
    return 1 - np.count_nonzero(first != second) / union_size if union_size else np.nan


def _compute_scores(predicted: NDArray, truth: NDArray) -> tuple[float, float, float]:
    # Two empty masks agree completely.
    agreement = float(np.nan_to_num(_compute_agreement(predicted, truth), nan=1))
    lesion_dice = compute_dice(predicted == _LESION, truth == _LESION)
    return agreement, compute_dice(predicted, truth), lesion_dice
