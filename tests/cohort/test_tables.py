"""The content of a cohort's tables."""

from types import SimpleNamespace

import pytest
from cohort.helpers import read_tables, write_cohort
from export.factories import capture_cli, read_csv_rows, run_cli, use_data_directory

from napari_covid_severity import ExportError, grade_cohort
from napari_covid_severity.cohort.tables import open_table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finished `grade --cohort` whose output directory is inside its input directory."""
    source = write_cohort(tmp_path_factory.mktemp("study"))
    with use_data_directory(tmp_path_factory.mktemp("home")):
        status, records, stderr = capture_cli("grade", "--cohort", source, "--out", source / "out")
    scans, slices = read_tables(source / "out")
    output = {"status": status, "records": records, "stderr": stderr}
    return SimpleNamespace(source=source, scans=scans, slices=slices, **output)


def test_corrupt_scan_is_one_error_row(run):
    assert run.status == 1
    assert [row["status"] for row in run.scans] == ["error"] + ["graded"] * 3
    assert "not a NIfTI" in run.scans[0]["error"]


def test_progress_is_printed(run):
    assert "4 of 4 scans, 0:00:00 left" in run.stderr


def test_rows_match_single_scan_run(run, capsys):
    _, (expected,), _ = run_cli(capsys, "grade", run.source / "Petrov/ct.nii")
    assert run.records[2]["slices"] == expected["slices"]
    percent = float(run.scans[2]["right_involvement_percent"])
    assert percent == expected["involvement_percent"]["right"]
    grades = [row["grade"] or None for row in run.slices if row["number"] == "3"]
    assert grades == [slice_record["grade"] for slice_record in expected["slices"]]


def test_rows_point_to_result_directories(run):
    for row in run.scans[1:]:
        assert (run.source / "out" / row["folder"] / "lesions.nii.gz").exists()


def test_rows_omit_patient_id(run):
    assert "MADE-UP" not in str(run.scans)


@pytest.mark.usefixtures("in_process_worker")
def test_rerun_ignores_own_output(run):
    assert grade_cohort(run.source, run.source / "out").resumed == 3
    assert read_tables(run.source / "out") == (run.scans, run.slices)


def test_formulas_are_escaped(tmp_path):
    with open_table(tmp_path / "table.csv", list("abcdef")) as add_row:
        add_row(dict(zip("abcdef", ["=1+1", "+1", "-x", "@a", "\t=1", -2.5], strict=True)))
    (row,) = read_csv_rows(tmp_path / "table.csv")
    assert list(row.values()) == ["'=1+1", "'+1", "'-x", "'@a", "'\t=1", "-2.5"]


def test_user_table_is_not_overwritten(cohort_directory):
    (path := cohort_directory / "scans.csv").write_text("Ivanov/ct.nii")
    with pytest.raises(ExportError, match="of your own"):
        grade_cohort(path, cohort_directory)
    assert path.read_text() == "Ivanov/ct.nii"
