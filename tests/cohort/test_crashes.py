"""A scan that crashes its process, or exhausts memory, becomes one error in the results."""

import os

import pytest
from export.factories import make_chest, read_csv_rows, run_cli, save_chest_nifti
from scan.builders import make_dicom_slices, write_datasets

from napari_covid_severity import grade_cohort

pytestmark = pytest.mark.slow
# Every new interpreter imports this. It simulates a decoder that fails on particular files.
SITECUSTOMIZE = """
import os, sys

def inject_fault(event, arguments):
    if event == "open" and "loky" in " ".join(sys.orig_argv):
        if str(arguments[0]).endswith(("crash.nii", "crash000.dcm")):
            os.kill(os.getpid(), 9)
        if str(arguments[0]).endswith("huge.nii"):
            raise MemoryError

sys.addaudithook(inject_fault)
"""


@pytest.fixture(autouse=True)
def fault_injection(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize("options", [[], ["--cohort"]])
def test_batch_continues_after_crash(options, tmp_path, capsys):
    names = "a", "crash", "huge", "z"
    scans = [save_chest_nifti(tmp_path / f"study/{name}.nii") for name in names]
    arguments = "grade", *options, *scans, "--out", tmp_path / "out"
    status, (first, crashed, out_of_memory, last), _ = run_cli(capsys, *arguments)
    assert (status, first["slices"]) == (1, last["slices"])
    assert "process stopped" in crashed["error"]
    assert "free memory" in out_of_memory["error"]
    if options:
        assert "2 from an earlier run); 2 failed" in run_cli(capsys, *arguments)[2]
        statuses = [row["status"] for row in read_csv_rows(tmp_path / "out/scans.csv")]
        assert statuses == ["graded", "error", "error", "graded"]


def test_crash_during_discovery_is_one_error(tmp_path):
    for name in ("crash", "other"):
        datasets = make_dicom_slices(make_chest(), PatientID=name)
        write_datasets(datasets, tmp_path / "cohort/mixed", name)
    save_chest_nifti(tmp_path / "cohort/z.nii")
    mixed, last = grade_cohort(tmp_path / "cohort", tmp_path / "out").records()
    assert "process stopped" in mixed["error"]
    assert "error" not in last
