"""Rewriting an output directory backs up the user's files and leaves no stale ones."""

import pytest
from export.factories import (
    correct_slice,
    make_box_chest,
    make_known_result,
    read_pdf_text,
    read_result_record,
    save_nifti,
)
from scan.builders import write_dicom_series

from napari_covid_severity import FollowUp, read_scan, write_folder, write_follow_up
from napari_covid_severity.annotations import Annotations
from napari_covid_severity.cohort.discovery import find_scans
from napari_covid_severity.export import result_directory


@pytest.fixture
def result(tmp_path):
    return make_known_result(read_scan(save_nifti(tmp_path / "ct.nii", make_box_chest().hu)))


@pytest.fixture
def corrected_result(result):
    return correct_slice(result, 10, result.lungs[10], result.lungs[10] > 0)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("exports", [[], ["pdf"]])
def test_corrected_result_is_backed_up_once(exports, result, corrected_result, tmp_path):
    original_files = read_files(write_folder(corrected_result, tmp_path, exports))
    for _ in range(2):
        directory = write_folder(result, tmp_path)
    assert read_files(directory / "earlier-1") == original_files
    assert read_files(directory)["lesions.nii.gz"] != original_files["lesions.nii.gz"]
    assert not (directory / "report.pdf").exists()
    assert not (directory / "earlier-2").exists()


def test_discovery_ignores_backups(result, corrected_result, tmp_path):
    write_folder(corrected_result, tmp_path, ["pdf"])
    assert (write_folder(result, tmp_path) / "earlier-1").is_dir()
    assert [entry.source.name for entry in find_scans([tmp_path], tmp_path / "x")] == ["ct.nii"]


def test_reproducible_result_needs_no_backup(result, corrected_result, tmp_path):
    write_folder(result, tmp_path)
    for _ in range(2):
        directory = write_folder(corrected_result, tmp_path, ["pdf"])
    assert not list(directory.glob("earlier*"))


@pytest.mark.parametrize("name", ["lungs.nii.gz", "report.pdf", "result.json", ".checksums"])
def test_edited_file_is_backed_up(name, result, tmp_path):
    directory = write_folder(result, tmp_path, ["pdf"])
    (directory / name).write_text("[1]")
    write_folder(result, tmp_path, ["pdf"])
    backup_name = read_result_record(directory)["earlier_files"]
    assert (directory / backup_name / name).read_text() == "[1]"


def test_changed_headers_invalidate_report(tmp_path):
    for name, exports in (("Wrong", ["pdf"]), ("Right", [])):
        source = write_dicom_series(make_box_chest(), tmp_path / "ct", PatientName=name)
        directory = write_folder(make_known_result(read_scan(source)), tmp_path, exports)
    assert "Wrong" in read_pdf_text(directory / "earlier-1/report.pdf")
    assert not (directory / "report.pdf").exists()


def test_failed_write_preserves_backup(result, corrected_result, tmp_path, monkeypatch):
    directory = write_folder(corrected_result, tmp_path)
    original_files = read_files(directory)
    monkeypatch.setattr(result_directory, "_write_volumes", lambda *_: (directory / "a/b").touch())
    with pytest.raises(FileNotFoundError):
        write_folder(result, tmp_path)
    assert (read_files(directory), read_files(directory / "earlier-1")) == ({}, original_files)


def test_legacy_files_leave_anonymous_directory(result, tmp_path, home):
    directory = write_folder(result, tmp_path, anonymous=True)
    (directory / ".checksums").unlink()
    (directory / "seg.dcm").write_text("Ivanov")
    write_folder(result, tmp_path, anonymous=True)
    assert not list(directory.rglob("*.dcm"))
    assert [path.read_text() for path in home.rglob("*.dcm")] == ["Ivanov"]


@pytest.mark.slow
def test_changed_follow_up_is_backed_up(result, tmp_path):
    for annotations in (Annotations("CT-4"), None, None):
        results = [result, make_known_result(result.scan, annotations)]
        directory = write_follow_up(FollowUp(results), tmp_path)
    (backup_path,) = directory.glob("earlier*/report.pdf")
    assert "CT-4, the reader's" in read_pdf_text(backup_path)
