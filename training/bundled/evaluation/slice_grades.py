"""Compare the grades of single slices with radiologists' percents and with diagnoses."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from napari_covid_severity import Result
from napari_covid_severity.classification.grades import GRADES, percent_to_grade
from napari_covid_severity.model.loading import Model
from napari_covid_severity.training import metrics

from ...public_data import PercentSlice, load_class_slices
from .inference import analyse_slices, concatenate_grades
from .tables import format_mean, format_table

_DIAGNOSES = {"Healthy": ["normal"], "COVID-19 or other pneumonia": ["covid", "pneumonia"]}


def create_tables(slices: Sequence[PercentSlice], results: Sequence[Result]) -> list[str]:
    """Score the `results` of `slices`, overall and by grade."""
    patients = np.array([item.patient for item in slices])
    true_percents = np.array([item.percent for item in slices])
    true_grades = np.array([percent_to_grade(item.percent) for item in slices])
    grades = concatenate_grades(results)
    is_rejected = grades < 0
    grades = np.where(is_rejected, true_grades == 0, grades)  # a rejection counts as a wrong grade
    percents = np.array([result.slice_percent[0] for result in results])
    is_correct, errors = grades == true_grades, np.abs(percents - true_percents)
    probabilities = np.concatenate([result.probabilities for result in results])
    kappa = metrics.bootstrap_score(metrics.compute_kappa, patients, true_grades, grades)
    calibration_error = metrics.bootstrap_score(
        metrics.compute_calibration_error, patients, true_grades, probabilities
    )
    overall_rows = [
        ("Accuracy, nearest prototype", format_mean(is_correct, patients, ".3f")),
        ("Quadratic kappa", kappa),
        ("Mean absolute error, percentage points", format_mean(errors, patients, ".3f")),
        ("Expected calibration error, 10 bins", calibration_error),
        ("Slices rejected as showing no lung", is_rejected.sum()),
        *_create_patient_rows(patients, true_percents, percents),
    ]
    grade_rows = []
    for grade, counts in enumerate(
        metrics.compute_confusion_matrix(true_grades, grades, len(GRADES)).tolist()
    ):
        rows = true_grades == grade
        means = (
            format_mean(column[rows], patients[rows], ".2f") for column in (is_correct, errors)
        )
        grade_rows.append((GRADES[grade], *counts, *means))
    title = f"{len(slices)} slices of {len(set(patients))} patients"
    headings = "Radiologists", *GRADES, "Recall", "Mean absolute error, percentage points"
    return [
        format_table(title, ("Metric", "Value"), overall_rows),
        format_table("By grade", headings, grade_rows),
    ]


def create_diagnosis_table(model: Model, data_directory: Path) -> str:
    """Report how often `model` grades the slices of `classes/` in `data_directory` above CT-0."""
    rows = []
    for diagnosis, classes in _DIAGNOSES.items():
        if not (slices := load_class_slices(data_directory, classes, validation=True)):
            continue
        grades = concatenate_grades(analyse_slices((item.hu for item in slices), model))
        has_lung = grades >= 0
        patients = np.array([item.patient for item in slices])[has_lung]
        positive_rate = format_mean(grades[has_lung] > 0, patients, ".1%")
        rows.append((diagnosis, len(set(patients)), len(slices), has_lung.sum(), positive_rate))
    headings = "Diagnosis", "Patients", "Slices", "Slices with lung", "Of those, CT-1 or worse"
    return format_table("Slice grades by diagnosis", headings, rows)


def _create_patient_rows(
    patients: NDArray[np.str_], true_percents: NDArray[np.float64], percents: NDArray[np.float64]
) -> list[tuple[str, str]]:
    """Compare each patient's mean percent with the radiologists'."""
    names = np.unique(patients)
    truth, predicted = (
        np.array([column[patients == name].mean() for name in names])
        for column in (true_percents, percents)
    )
    is_same_grade = [
        percent_to_grade(a) == percent_to_grade(b) for a, b in zip(truth, predicted, strict=True)
    ]
    errors = predicted - truth
    correlation = metrics.bootstrap_score(
        lambda a, b: np.corrcoef(a, b)[0, 1], names, predicted, truth
    )
    return [
        ("Patient means: absolute error", format_mean(np.abs(errors), names, ".2f")),
        ("Patient means: bias, model minus radiologists", format_mean(errors, names, ".2f")),
        ("Patient means: correlation", f"{correlation:.2f}"),
        ("Patient means: same grade", format_mean(is_same_grade, names, ".2f")),
    ]
