"""Metrics for grades and masks.

`truth` and `predicted` hold class indices, and `probabilities` has shape (N, class_count).
An undefined metric is NaN.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.metrics import (
    cohen_kappa_score,
    confusion_matrix,
    matthews_corrcoef,
    precision_recall_fscore_support,
    roc_auc_score,
)

CONFIDENCE_BINS = 10


class Estimate(NamedTuple):
    """A score and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self, ".3f")


def compute_confusion_matrix(
    truth: ArrayLike, predicted: ArrayLike, class_count: int
) -> NDArray[np.int_]:
    """Count `truth` (rows) against `predicted` (columns), over `class_count` classes."""
    return confusion_matrix(truth, predicted, labels=np.arange(class_count))


def compute_one_vs_rest_scores(
    truth: NDArray, predicted: NDArray, class_count: int
) -> dict[str, NDArray]:
    """Score `predicted` for each of `class_count` classes, by McS-Net's equations 15 to 20.

    A class that is absent from `truth` scores NaN.
    """
    labels = np.arange(class_count)
    # A class that is never predicted scores 0; omitting it would inflate the mean.
    precision, sensitivity, f1, class_sizes = precision_recall_fscore_support(
        truth, predicted, labels=labels, zero_division=0
    )
    is_actual, is_predicted = truth == labels[:, None], predicted == labels[:, None]
    pairs = zip(is_actual, is_predicted, strict=True)
    scores = {
        "accuracy": np.mean(is_actual == is_predicted, axis=1),
        "sensitivity": sensitivity,
        "specificity": _divide_or_nan(
            np.sum(~is_actual & ~is_predicted, axis=1), len(truth) - class_sizes
        ),
        "precision": precision,
        "f1": f1,
        "mcc": [matthews_corrcoef(a, c) if a.any() and not a.all() else 0 for a, c in pairs],
    }
    return {name: np.where(class_sizes > 0, values, np.nan) for name, values in scores.items()}


def compute_auc(truth: ArrayLike, probabilities: NDArray) -> NDArray:
    """Return each class's one-vs-rest ROC AUC of `probabilities` against `truth`."""
    memberships = np.asarray(truth) == np.arange(probabilities.shape[1])[:, None]
    return np.array(
        [
            roc_auc_score(is_member, class_probabilities)
            if is_member.any() and not is_member.all()
            else np.nan
            for is_member, class_probabilities in zip(memberships, probabilities.T, strict=True)
        ]
    )


def compute_macro_average(scores: NDArray) -> float:
    """Return the mean of the `scores` that are not NaN."""
    defined = scores[~np.isnan(scores)]
    return float(_divide_or_nan(defined.sum(), len(defined)))


def compute_kappa(truth: ArrayLike, predicted: ArrayLike, *, quadratic: bool = True) -> float:
    """Return Cohen's kappa of `truth` and `predicted`, with `quadratic` weights or none.

    A grade that occurs in neither still counts as a step between its neighbours.
    """
    if len(labels := np.union1d(truth, predicted)) < 2:
        return np.nan
    all_labels, weights = np.arange(labels.max() + 1), "quadratic" if quadratic else None
    return float(cohen_kappa_score(truth, predicted, labels=all_labels, weights=weights))


def compute_calibration_error(truth: ArrayLike, probabilities: NDArray) -> float:
    """Return the expected calibration error of the top class of `probabilities`, given `truth`."""
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    gaps, _ = np.histogram(confidence, CONFIDENCE_BINS, (0, 1), weights=confidence - is_correct)
    return float(np.abs(gaps).sum() / len(is_correct))


def compute_dice(predicted: NDArray, truth: NDArray) -> float:
    """Return the Dice of the nonzero voxels of `predicted` and `truth`; NaN if both are empty.

    It equals scikit-learn's F1, which would sort a volume's hundred million voxels.
    """
    total_size = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(_divide_or_nan(2 * np.count_nonzero(np.logical_and(predicted, truth)), total_size))


def bootstrap_score(
    compute_score: Callable[..., float],
    patients: ArrayLike,
    *columns: ArrayLike,
    resample_count: int = 1000,
) -> Estimate:
    """Estimate a score with a cluster bootstrap over patients, whose slices are correlated.

    For example `bootstrap_score(compute_kappa, patients, truth, predicted)`.

    Args:
        compute_score: Maps `columns` to the score.
        patients: Patient of each row.
        *columns: Arrays with one row for each entry of `patients`.
        resample_count: Number of bootstrap resamples.
    """
    return bootstrap_scores(
        lambda *resampled: {"": compute_score(*resampled)},
        patients,
        *columns,
        resample_count=resample_count,
    )[""]


def bootstrap_scores(
    compute_scores: Callable[..., dict[str, float]],
    patients: ArrayLike,
    *columns: ArrayLike,
    resample_count: int = 1000,
) -> dict[str, Estimate]:
    """Estimate several scores on the same resamples, as `bootstrap_score` does for one.

    Args:
        compute_scores: Maps `columns` to named scores.
        patients: Patient of each row.
        *columns: Arrays with one row for each entry of `patients`.
        resample_count: Number of bootstrap resamples.
    """
    arrays = [np.asarray(column) for column in columns]
    patient_names, patient_indices = np.unique(patients, return_inverse=True)
    rows_by_patient = [np.flatnonzero(patient_indices == n) for n in range(len(patient_names))]
    resamples = np.random.default_rng(0).choice(
        len(patient_names), (resample_count, len(patient_names))
    )
    # With few patients most resamples are duplicates, which are scored once.
    distinct, repeats = np.unique(np.sort(resamples), axis=0, return_counts=True)
    samples = (
        np.concatenate([rows_by_patient[patient] for patient in resample]) for resample in distinct
    )
    resampled_scores = [compute_scores(*(array[rows] for array in arrays)) for rows in samples]

    def make_estimate(name: str, value: float) -> Estimate:
        values = np.repeat([row[name] for row in resampled_scores], repeats)
        # Resampling a single patient would give an interval of zero width.
        if len(patient_names) < 2 or np.isnan(values).all():
            return Estimate(float(value), np.nan, np.nan)
        return Estimate(float(value), *np.nanpercentile(values, (2.5, 97.5)).tolist())

    return {name: make_estimate(name, value) for name, value in compute_scores(*arrays).items()}


def _divide_or_nan(
    numerator: NDArray | np.number, denominator: NDArray | np.number | int
) -> NDArray:
    return np.divide(numerator, np.where(np.equal(denominator, 0), np.nan, denominator))
