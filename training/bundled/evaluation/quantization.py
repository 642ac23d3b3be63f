"""Compare the int8 network with the full-precision one."""

from collections.abc import Sequence

import numpy as np

from napari_covid_severity import Result, analyse
from napari_covid_severity.classification.grades import percent_to_grade
from napari_covid_severity.model.loading import Model

from ...public_data import PercentSlice
from .inference import analyse_slices, compute_max_change, concatenate_grades
from .tables import format_table


def create_table(
    model: Model,
    slices: Sequence[PercentSlice],
    slice_results: Sequence[Result],
    volume_results: Sequence[Result],
) -> str:
    """Repeat the analyses at full precision, and report the differences.

    Args:
        model: The model to evaluate.
        slices: Slices with radiologists' percents.
        slice_results: The int8 result of each of `slices`.
        volume_results: The int8 results of whole scans.
    """
    float_slices = analyse_slices((item.hu for item in slices), model, "cpu-float")
    float_volumes = [analyse(r.scan, model=model, device="cpu-float") for r in volume_results]
    int8_grades = concatenate_grades([*slice_results, *volume_results])
    float_grades = np.append(concatenate_grades(float_slices), concatenate_grades(float_volumes))
    agreement = np.mean((int8_grades == float_grades)[(int8_grades >= 0) | (float_grades >= 0)])
    true_grades = np.array([percent_to_grade(item.percent) for item in slices])
    accuracies = (
        f"{np.mean(grades[: len(slices)] == true_grades):.3f}"
        for grades in (int8_grades, float_grades)
    )
    max_change = max(map(compute_max_change, volume_results, float_volumes))
    rows = [
        ("Slices with the same grade", f"{agreement:.1%}"),
        ("Accuracy, int8 and full precision", " and ".join(accuracies)),
        ("Largest change in a lung's involvement", f"{max_change:.2f} percentage points"),
    ]
    return format_table("int8 against full precision", ("Metric", "Value"), rows)
