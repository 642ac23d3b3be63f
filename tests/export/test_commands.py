"""The export options of the `grade` and `compare` commands."""

import subprocess
import sys
from pathlib import Path

import pytest
from export.factories import (
    capture_cli,
    make_chest,
    make_lobe_labels,
    read_result_record,
    run_cli,
    save_chest_nifti,
    save_nifti,
    use_data_directory,
)
from scan.builders import write_dicom_series

from napari_covid_severity import Reading, analyse, read_scan

DEFAULT_FILES = {"result.json", "lungs.nii.gz", "lesions.nii.gz", "gradcam.nii.gz", "lobes.nii.gz"}


def list_output_names(record):
    return {path.name for path in Path(record["folder"]).iterdir()} - {".checksums"}


@pytest.fixture(scope="module")
def grade_arguments(tmp_path_factory):
    root = tmp_path_factory.mktemp("grade")
    return "grade", write_dicom_series(make_chest(), root / "ct"), "--out", root / "out"


@pytest.fixture(scope="module")
def exported_record(grade_arguments, tmp_path_factory):
    with use_data_directory(tmp_path_factory.mktemp("home")):
        status, (record,), _ = capture_cli(*grade_arguments, "--export", "PDF, dicom")
    assert status == 0
    return record


def test_grade_writes_requested_exports(exported_record):
    dicom_names = {"seg.dcm", "sr.dcm", "report.dcm", *(f"key-{n}.dcm" for n in (1, 2, 3, 4))}
    expected = DEFAULT_FILES | dicom_names | {"report.pdf"}
    assert list_output_names(exported_record) - {"notes.txt"} == expected


def test_printed_record_matches_file(exported_record):
    assert read_result_record(Path(exported_record["folder"])) == exported_record


@pytest.mark.parametrize("identifier", ["Invented", "MADE-UP", "20210304"])
def test_record_omits_patient_identifiers(exported_record, identifier):
    assert identifier not in str(exported_record)


def test_second_run_preserves_files(exported_record, grade_arguments, capsys):
    directory = Path(exported_record["folder"])
    (directory / "notes.txt").write_text("user data")
    expected = {path: path.read_bytes() for path in directory.glob("[!.]*")}
    assert run_cli(capsys, *grade_arguments)[0] == 0
    assert {path: path.read_bytes() for path in directory.glob("[!.]*")} == expected


@pytest.mark.slow
def test_failed_export_preserves_other_output(tmp_path, capsys):
    scans = [save_chest_nifti(tmp_path / name / "ct.nii") for name in "ab"]
    options = "--out", tmp_path, "--export", "dicom,pdf"
    status, records, stderr = run_cli(capsys, "grade", *scans, *options)
    assert (status, stderr.count("not read from one")) == (1, 2)
    assert list(map(list_output_names, records)) == [DEFAULT_FILES | {"report.pdf"}] * 2
    assert records[0]["folder"] != records[1]["folder"]


def test_lobe_scores_use_saved_corrections(tmp_path, capsys):
    path = save_chest_nifti(tmp_path / "ct.nii", right=0.21)
    result = analyse(read_scan(path))
    lobes = save_nifti(tmp_path / "lobes.nii.gz", make_lobe_labels(result), result.scan.affine)
    corrections = {index: (lungs, lungs > 0) for index, lungs in enumerate(result.lungs)}
    Reading(result.scan).correct(corrections)
    _, (automatic,), _ = run_cli(capsys, "grade", path, "--lobes", lobes)
    _, (corrected,), _ = run_cli(capsys, "grade", path, "--lobes", lobes, "--use-readings")
    assert automatic["severity_score"] < corrected["severity_score"] == 25
    assert "The reader corrected the segmentation" in corrected["findings"]


def test_default_grading_imports_no_export_library(tmp_path):
    arguments = ["grade", str(save_chest_nifti(tmp_path / "ct.nii")), "--out", str(tmp_path)]
    script = (
        "import sys; from napari_covid_severity.cli import main\n"
        f"assert main({[*arguments, '--device', 'cpu']}) == 0\n"
        "assert not {'reportlab', 'highdicom', 'dask', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--export pdf", "needs --out"),
        ("--out o --export docx", "expected pdf"),
        ("--out o --anonymous --export pdf,dicom", "names the patient"),
        ("--cohort", "needs --out"),
        ("--scheduler a", "needs --cohort"),
        ("--lobes a --lobes b", "once for each"),
    ],
)
def test_invalid_options_are_rejected(capsys, options, expected):
    with pytest.raises(SystemExit):
        run_cli(capsys, "grade", "ct.nii", *options.split())
    assert expected in capsys.readouterr().err


@pytest.mark.slow
def test_compare_requires_same_patient_flag(tmp_path, capsys):
    first = write_dicom_series(make_chest(), tmp_path / "a")
    last = write_dicom_series(make_chest(0.05), tmp_path / "b", PatientID="B", StudyDate="20210314")
    status, (failure,), _ = run_cli(capsys, "compare", last, first)
    assert status == 1
    assert "--same-patient" in failure["error"]
    _, (record,), _ = run_cli(capsys, "compare", last, first, "--same-patient", "--out", tmp_path)
    assert record["days"] == [0, 10]
    assert record["change"]["right"]["involvement_percent"] < 0
    assert list_output_names(record) == {"report.pdf", "follow-up.json"}


@pytest.mark.slow
def test_compare_on_real_scans(public_data, capsys):
    scans = [public_data / f"volumes/radiopaedia29-{number}_ct.nii.gz" for number in (6, 7)]
    status, (record,), _ = run_cli(capsys, "compare", *scans, "--lung-window")
    first, last = (scan["involvement_percent"]["both"] for scan in record["scans"])
    assert status == 0
    assert record["change"]["both"]["involvement_percent"] == pytest.approx(last - first)
