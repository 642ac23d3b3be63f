"""Plausibility checks on the masks of a complete chest, independent of any network."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .predictions import ScanPredictions


class _Limits(NamedTuple):
    """The fractions at which a check warns, and at which it withholds the grade."""

    warn: float
    withhold: float


_SIDES = "right", "left"
_VOLUME_RATIO = _Limits(0.45, 0.25)  # smaller lung to larger lung
_INFERRED_FRACTION = _Limits(0.1, 0.9)  # of one lung
_DENSE_FRACTION = _Limits(0.05, 0.15)  # of one lung
_PLEURAL_FRACTION = _Limits(0.02, 0.75)  # of one hemithorax
_MIN_STREAK_FRACTION = 0.005  # of the lung on the slices with metal
_MAX_TOTAL_INFERRED_FRACTION = 0.7
_MIN_HEIGHT_RATIO = 0.5  # shorter lung to taller lung
_OPAQUE_LUNG_FRACTION = 0.95
_LOW_VOLUME_HU = -750  # full inspiration gives about -850
_RESECTION_NOTE = "a lung that was removed cannot be told from one that is white or collapsed"


class QualityWarning(NamedTuple):
    """A failed check. `str` gives its text, followed by the range of slices to review.

    Attributes:
        text: Description, as a clause.
        slices: Indices of the slices to review, the most affected first.
        withholds_grade: Whether the scan gets no grade from its masks.
        image_numbers: The scan's image numbers, to show in place of slice indices.
    """

    text: str
    slices: list[int]
    withholds_grade: bool
    image_numbers: list[int] | None = None

    def __str__(self) -> str:
        if not self.slices:
            return self.text
        numbers = self.image_numbers
        names = [numbers[index] for index in self.slices] if numbers else self.slices
        noun, first, last = "image" if numbers else "slice", min(names), max(names)
        location = f"{noun}s {first} to {last}" if last > first else f"{noun} {first}"
        return f"{self.text} (see {location})"


def check_mask_quality(predictions: ScanPredictions) -> Iterator[QualityWarning]:
    """Yield a warning for each check that `predictions`, which must contain lung, fail."""
    lung_pixels, inferred = predictions.lung_pixels, predictions.inferred_pixels
    yield from _check_pleural_space(predictions)
    yield from _check_symmetry(_count_hemithorax_pixels(predictions))
    totals = lung_pixels.sum(axis=0).clip(1)
    involved = predictions.lesion_pixels.sum(axis=0) / totals
    for column, side in enumerate(_SIDES):
        if totals[column] < _VOLUME_RATIO.withhold * totals.max():
            continue
        if (fraction := inferred[:, column].sum() / totals[column]) > _INFERRED_FRACTION.warn:
            text = (
                f"{fraction:.0%} of the {side} lung is hidden, "
                "and was inferred from the lungs' shape"
            )
            withholds = inferred.sum() > _MAX_TOTAL_INFERRED_FRACTION * totals.sum()
            if fraction > _INFERRED_FRACTION.withhold:
                text, withholds = f"{text}; {_RESECTION_NOTE}", True
            yield QualityWarning(text, _rank_slices(inferred[:, column]), bool(withholds))
        elif involved[column] > _OPAQUE_LUNG_FRACTION and involved[1 - column] < 0.5:
            text = f"all of the {side} lung is counted as involved, but {_RESECTION_NOTE}"
            yield QualityWarning(text, _rank_slices(lung_pixels[:, column]), False)
        dense = predictions.dense_unlabelled_pixels[:, column] * ~predictions.corrected
        if (fraction := dense.sum() / totals[column]) > _DENSE_FRACTION.warn:
            text = f"{fraction:.0%} of the {side} lung is as dense as disease, but was not counted"
            yield QualityWarning(
                text, _rank_slices(dense), bool(fraction > _DENSE_FRACTION.withhold)
            )
    yield from _check_inspiration(predictions)
    yield from _check_metal(predictions)


def _count_hemithorax_pixels(predictions: ScanPredictions) -> NDArray[np.float64]:
    return predictions.lung_pixels + predictions.effusion_pixels + predictions.pleural_air_pixels


def _check_pleural_space(predictions: ScanPredictions) -> Iterator[QualityWarning]:
    totals = _count_hemithorax_pixels(predictions).sum(axis=0).clip(1)
    for finding, pixels, mimic in (
        ("pneumothorax", predictions.pleural_air_pixels, "a large bulla"),
        ("pleural effusion", predictions.effusion_pixels, "dependent consolidation"),
    ):
        for column, side in enumerate(_SIDES):
            if (fraction := pixels[:, column].sum() / totals[column]) > _PLEURAL_FRACTION.warn:
                text = (
                    f"a {side} {finding} is suspected in {fraction:.0%} of the hemithorax, and is "
                    f"not counted as lung; {mimic} can look the same"
                )
                withholds = bool(fraction > _PLEURAL_FRACTION.withhold)
                yield QualityWarning(text, _rank_slices(pixels[:, column]), withholds)


def _check_metal(predictions: ScanPredictions) -> Iterator[QualityWarning]:
    lesion_pixels = predictions.lesion_pixels.sum(axis=1) * predictions.has_metal
    lung_pixels = predictions.lung_pixels[predictions.has_metal].sum()
    if lesion_pixels.sum() > _MIN_STREAK_FRACTION * lung_pixels:
        text = "some opacities lie at the level of metal, whose streak artifact can mimic them"
        yield QualityWarning(text, _rank_slices(lesion_pixels), False)


def _check_symmetry(lung_pixels: NDArray) -> Iterator[QualityWarning]:
    totals = lung_pixels.sum(axis=0)
    smaller = int(totals.argmin())
    ratio = totals[smaller] / totals.max()
    slices = _rank_slices(lung_pixels[:, 1 - smaller] - lung_pixels[:, smaller])
    heights = np.count_nonzero(lung_pixels > 0.05 * lung_pixels.max(axis=0), axis=0)
    if ratio < _VOLUME_RATIO.withhold:
        text = f"little or none of the {_SIDES[smaller]} lung was found, and {_RESECTION_NOTE}"
        yield QualityWarning(text, slices, True)
    elif heights.min() < _MIN_HEIGHT_RATIO * heights.max():
        text = (
            "the outline is not a plausible pair of lungs: one is under half as tall as the other"
        )
        yield QualityWarning(text, slices, True)
    elif ratio < _VOLUME_RATIO.warn:
        text = f"the {_SIDES[smaller]} lung is small: part of it may be collapsed, or was removed"
        yield QualityWarning(text, slices, False)


def _check_inspiration(predictions: ScanPredictions) -> Iterator[QualityWarning]:
    aerated = (predictions.lung_pixels - predictions.lesion_pixels).sum(axis=1)
    if aerated.sum() <= predictions.lesion_pixels.sum():
        return  # in severe disease the remaining lung is dense too
    if (density := np.average(predictions.aerated_lung_hu, weights=aerated)) > _LOW_VOLUME_HU:
        text = (
            f"the aerated lung is dense ({density:.0f} HU), as with low lung volumes, which "
            "can mimic or obscure ground glass"
        )
        yield QualityWarning(text, [], False)


def _rank_slices(values: NDArray) -> list[int]:
    """Return the indices of `values` that reach a third of the maximum, in descending order."""
    order = np.argsort(-values, kind="stable")
    return order[values[order] >= values.max() / 3].tolist()
