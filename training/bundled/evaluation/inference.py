"""Run the product's analysis on validation data, and compare its results."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from napari_covid_severity import Result
from napari_covid_severity.analysis import create_backend, predict_single_slices
from napari_covid_severity.classification.prototypes import Prototypes
from napari_covid_severity.concurrency.threads import CPU_COUNT
from napari_covid_severity.model.loading import Model
from napari_covid_severity.store.support_set import SliceImage

_MAX_PENDING_SLICES = 64


def analyse_slices(
    images: Iterable[NDArray[np.int16]], model: Model, device: str = "cpu"
) -> Iterator[Result]:
    """Analyse each of `images`, in HU, with `model` on `device`.

    Unlike `analyse`, this returns a result for a slice in which no lung is predicted.
    """
    backend, prototypes = create_backend(model, device), Prototypes.from_model(model)

    def analyse_slice(hu: NDArray[np.int16]) -> Result:
        (predictions,) = predict_single_slices([SliceImage(hu)], model, backend)
        return Result(predictions, prototypes)

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        for batch in batched(images, _MAX_PENDING_SLICES, strict=False):
            yield from pool.map(analyse_slice, batch)


def concatenate_grades(results: Iterable[Result]) -> NDArray[np.int_]:
    """Return the grade index of every slice in `results`; -1 for a slice without lung."""
    return np.concatenate([result.model_classes for result in results])


def compute_max_change(before: Result, after: Result) -> float:
    """Return the largest change in involvement from `before` to `after`, in percentage points."""
    return max(
        abs((percent or 0) - (after.involvement_percent[side] or 0))
        for side, percent in before.involvement_percent.items()
    )
