import json

import pytest
from export.factories import make_chest, read_csv_rows, run_cli, save_chest_nifti
from scan.builders import write_dicom_series

from napari_covid_severity import read_scan
from napari_covid_severity.errors import format_error
from napari_covid_severity.scan import intensity, looks_like_ct
from napari_covid_severity.scan.dicom import headers
from napari_covid_severity.scan.readers import nifti, placement


def patch_to_raise(monkeypatch, module, name, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(module, name, raise_error)


@pytest.mark.parametrize("command", ["grade", "grade --anonymous", "grade --cohort", "compare"])
def test_bug_is_logged_without_values(
    command, tmp_path, home, capsys, monkeypatch, in_process_worker
):
    scans = [save_chest_nifti(tmp_path / f"Ivanov/{n}.nii") for n in (1, 2)]
    patch_to_raise(monkeypatch, nifti, "_read_header", KeyError("Petrov"))
    status, records, error = run_cli(capsys, *command.split(), *scans, "--out", tmp_path / "out")
    assert (status, len(records)) == (1, 1 if command == "compare" else 2)
    assert all(str(home / "bugs.log") in record["error"] for record in records)
    assert all("bug" in record["error"] for record in records)
    log = (home / "bugs.log").read_text()
    assert all(
        word in log
        for word in ("KeyError", "readers.nifti:", "NiftiReader.__init__", "raise_error")
    )
    assert "Ivanov" not in log
    assert "Petrov" not in log + json.dumps(records) + error
    if "--cohort" in command:
        assert "bugs.log" in read_csv_rows(tmp_path / "out/scans.csv")[0]["error"]


@pytest.mark.parametrize(
    ("file_format", "module", "function_name", "error"),
    [
        ("nifti", nifti, "_read_header", ImportError(name="codec")),
        ("nifti", placement, "convert_to_hu", ValueError()),
        ("dicom", headers, "_extract_frames", TypeError()),
        ("dicom", intensity, "convert_to_hu", IndexError()),
    ],
)
def test_bug_is_not_reported_as_corruption(
    file_format, module, function_name, error, tmp_path, monkeypatch
):
    path = tmp_path / "a.nii"
    path = (
        save_chest_nifti(path)
        if file_format == "nifti"
        else write_dicom_series(make_chest(), tmp_path)
    )
    patch_to_raise(monkeypatch, module, function_name, error)
    with pytest.raises(type(error)):
        read_scan(path)
    assert isinstance(looks_like_ct(path), bool)


def test_import_error_names_module():
    assert "(ModuleNotFoundError: codec)" in format_error(ModuleNotFoundError(name="codec"))


def test_unwritable_log_shows_frames(home):
    (home / "bugs.log").mkdir()
    with pytest.raises(KeyError) as raised:
        {}["Petrov"]
    message = format_error(raised.value)
    assert "in test_unwritable_log_shows_frames" in message
    assert "Petrov" not in message
