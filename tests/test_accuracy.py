"""Lower bounds just below the model card's metrics, on held-out patients."""

import csv

import numpy as np
import pytest

from napari_covid_severity import ScanError, analyse, read_scan
from napari_covid_severity.classification.grades import GRADES, percent_to_grade
from training.bundled.evaluation.severe_disease import generate_severe_scans

pytestmark = pytest.mark.slow


def test_real_slice_accuracy(public_data):
    with (public_data / "percent" / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["fold"] == "4"][::3]
    scans = (read_scan(public_data / "percent" / row["image"], lung_window=True) for row in rows)
    results = [analyse(scan).slices[0] for scan in scans]
    expected = [float(row["percent"]) for row in rows]
    errors = [
        GRADES.index(result.grade) - percent_to_grade(percent)
        for result, percent in zip(results, expected, strict=True)
    ]
    assert np.mean(np.equal(errors, 0)) > 0.79
    assert np.mean(np.less(errors, -1)) < 0.01
    actual = [result.involvement_percent for result in results]
    assert np.abs(np.subtract(actual, expected)).mean() < 4.6


def test_synthetic_severe_disease_accuracy(public_data):
    healthy, is_close = analyse(read_scan(public_data / "volumes" / "lidc0003_ct.nii.gz")), []
    for name, scan, percents in generate_severe_scans(healthy):
        result = analyse(scan)
        assert GRADES.index(result.grade) >= percent_to_grade(max(percents)) - 1, name
        actual = [result.involvement_percent[side] for side in ("right", "left")]
        is_close.append(np.abs(np.subtract(actual, percents)).max() <= 10)
    assert np.mean(is_close) >= 0.9


@pytest.mark.parametrize("name", ["head-phantom", "sts013"])
def test_real_non_chest_is_rejected(public_data, name):
    with pytest.raises(ScanError, match="No lungs"):
        analyse(read_scan(public_data / "others" / f"{name}_ct.nii.gz"))
