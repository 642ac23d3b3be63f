"""Output paths are validated before a run, and no input is overwritten."""

import pytest
from export.factories import make_known_result, read_csv_rows, run_cli, save_chest_nifti

from napari_covid_severity import ExportError, grade_cohort, read_scan, write_folder
from napari_covid_severity.export.nifti import write_nifti
from napari_covid_severity.export.pdf.report import write_report
from napari_covid_severity.job import Job


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch, in_process_worker):
    monkeypatch.chdir(tmp_path)
    save_chest_nifti(tmp_path / "ct.nii")
    (tmp_path / "list.csv").write_text("path\nct.nii")
    (tmp_path / "notes.csv").write_text("user data")


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("grade --cohort list.csv --out out --key list.csv", "being read"),
        ("grade --cohort list.csv --out out --key ct.nii", "being read"),
        ("grade --cohort list.csv --out out --key notes.csv", "no key"),
        ("grade --cohort list.csv --out out --key out/scans.csv", "place of a result"),
        ("grade --cohort list.csv --out out --key out", "place of a result"),
        ("grade --cohort list.csv --out out --key notes.csv/key.csv", "cannot be made"),
        ("grade --cohort list.csv --out notes.csv", "cannot be made"),
        ("grade ct.nii ct.nii --out notes.csv/out", "cannot be made"),
        ("compare ct.nii ct.nii --out ct.nii", "cannot be made"),
    ],
)
def test_invalid_output_rejected_before_reading(command, expected, tmp_path, capsys, monkeypatch):
    snapshot = snapshot_directory(tmp_path)
    monkeypatch.delattr(Job, "read_scan")
    status, (record,), _ = run_cli(capsys, *command.split())
    assert status == 1
    assert expected in record["error"]
    assert snapshot_directory(tmp_path) == snapshot


def test_key_replaces_earlier_key(tmp_path):
    grade_cohort("list.csv", "out", key="keys/key.csv").write_key("keys/key.csv")
    assert read_csv_rows(tmp_path / "keys/key.csv")[0]["source"] == str(tmp_path / "ct.nii")


def test_list_file_is_not_overwritten(tmp_path):
    cohort = grade_cohort("list.csv", "out", key="keys/key.csv")
    snapshot = snapshot_directory(tmp_path)
    for overwrite_list in (
        lambda: cohort.write_key("list.csv"),
        lambda: grade_cohort("keys/key.csv", "out", key="keys/key.csv"),
        lambda: grade_cohort("out/scans.csv", "out"),
    ):
        with pytest.raises(ExportError, match="being read"):
            overwrite_list()
    assert snapshot_directory(tmp_path) == snapshot


def test_lobe_mask_is_not_overwritten(tmp_path, capsys):
    lobes_path = write_folder(make_known_result(read_scan("ct.nii")), "out") / "lobes.nii.gz"
    snapshot = snapshot_directory(tmp_path)
    _, (record,), _ = run_cli(capsys, "grade", "ct.nii", "--out", "out", "--lobes", lobes_path)
    assert "being read" in record["error"]
    assert snapshot_directory(tmp_path) == snapshot


def test_scan_is_not_overwritten(tmp_path):
    result, snapshot = make_known_result(read_scan("ct.nii")), snapshot_directory(tmp_path)
    with pytest.raises(ExportError, match="being read"):
        write_nifti(tmp_path / "ct.nii", result.scan, result.lungs)
    with pytest.raises(ExportError, match="being read"):
        write_report(result, "ct.nii")
    assert snapshot_directory(tmp_path) == snapshot


def test_input_detected_through_symlink(make_symlink, tmp_path, capsys):
    make_symlink(tmp_path / "link.csv", "list.csv")
    options = "--out", "out", "--key", "list.csv"
    _, (record,), _ = run_cli(capsys, "grade", "--cohort", "link.csv", *options)
    assert "being read" in record["error"]
    assert (tmp_path / "list.csv").read_text() == "path\nct.nii"
