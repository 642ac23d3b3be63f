"""Compare the split into consolidation and ground glass with the radiologists'."""

from collections.abc import Sequence

import numpy as np

from napari_covid_severity.measurement.consolidation import (
    CONSOLIDATION_HU,
    classify_by_density,
    classify_by_network,
)

from .segmentation import Case
from .tables import format_mean, format_table

_CLASSIFIERS = {f"{CONSOLIDATION_HU} HU": classify_by_density, "Network": classify_by_network}


def create_table(slices: Sequence[Case]) -> str:
    """Score `slices` where the predicted and true lesions overlap, to isolate the split."""
    scores: dict[str, list[tuple[float, float, float]]] = {name: [] for name in _CLASSIFIERS}
    patients = []
    for stack, result in slices:
        assert stack.lesions is not None and stack.consolidation is not None
        if (overlap := stack.lesions[0] & (result.lesions[0] > 0)).any():
            patients.append(stack.patient)
            truth = stack.consolidation[0][overlap]
            for name, classify in _CLASSIFIERS.items():
                predicted = classify(result.predictions, 0)[overlap]
                error = 100 * (predicted.mean() - truth.mean())
                scores[name].append((error, abs(error), (predicted == truth).mean()))
    rows = []
    for name, values in scores.items():
        columns = zip(np.transpose(values), (".1f", ".1f", ".2f"), strict=True)
        rows.append((name, *(format_mean(column, patients, spec) for column, spec in columns)))
    return format_table(
        f"Consolidation as a fraction of the lesion: {len(patients)} slices of "
        f"{len(set(patients))} patients, against the radiologists",
        ("Classifier", "Bias, percentage points", "Mean absolute error", "Pixel accuracy"),
        rows,
    )
