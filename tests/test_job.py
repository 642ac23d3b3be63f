"""The command line, cohorts and the Python API give the same results and directory names."""

import json
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from export.factories import make_chest, run_cli
from scan.builders import write_dicom_series

from napari_covid_severity import Reading, analyse, grade_cohort, read_scan, write_folder

pytestmark = pytest.mark.slow


def test_corrected_result_matches_across_interfaces(sample, tmp_path, capsys):
    source = write_dicom_series(sample, tmp_path / "ct")
    uncorrected = analyse(scan := read_scan(source))
    lungs = uncorrected.lungs.copy()
    lungs[9] = 0  # splits the lungs, so the result depends on correcting after postprocessing
    Reading(scan).correct({n: (lungs[n], lungs[n] > 0) for n in (9, 14)})

    corrected = analyse(scan, reading=Reading(scan))
    assert corrected.involvement_percent != uncorrected.involvement_percent
    _, (cli_record,), _ = run_cli(
        capsys, "grade", source, "--use-readings", "--out", tmp_path / "cli"
    )
    (cohort_record,) = grade_cohort(source, tmp_path / "cohort", use_readings=True).records()
    directory = write_folder(corrected, tmp_path / "python")
    expected = json.loads((directory / "result.json").read_text())
    assert expected["corrected_slices"] == [9, 14]
    del expected["folder"]
    for record in (cli_record, cohort_record):
        assert {key: record[key] for key in expected} == expected
        for name in ("lungs.nii.gz", "lesions.nii.gz"):
            actual = nib.load(Path(record["folder"], name)).dataobj
            np.testing.assert_array_equal(actual, nib.load(directory / name).dataobj)


@pytest.mark.parametrize("anonymous", [False, True])
def test_directory_name_matches_across_interfaces(anonymous, tmp_path, capsys, in_process_worker):
    source, out = write_dicom_series(make_chest(), tmp_path / "study/Ivanov"), tmp_path / "out"
    names = []
    for series in (None, read_scan(source).series_key):
        options = ["--out", out, *["--anonymous"] * anonymous, *["--series", series] * bool(series)]
        _, single, _ = run_cli(capsys, "grade", f"{source}{os.sep}", *options)
        _, cohort, _ = run_cli(capsys, "grade", "--cohort", source.parent, *options)
        directory = write_folder(
            analyse(read_scan(source, series=series)), out, anonymous=anonymous
        )
        assert [Path(record["folder"]).name for record in single + cohort] == [directory.name] * 2
        names.append(directory.name)
    assert names[0] != names[1]


def test_alias_is_independent_of_worker_secret(tmp_path, monkeypatch):
    def change_home(_):  # called after aliases are assigned, before the worker starts
        monkeypatch.setenv("COVID_SEVERITY_HOME", str(tmp_path / "worker"))

    source = write_dicom_series(make_chest(), tmp_path / "ct")
    cohort = grade_cohort(source, tmp_path / "out", anonymous=True, progress=change_home)
    (record,) = cohort.records()
    assert record["source"] == Path(record["folder"]).name
