"""The command in a new process: its imports, its output encoding and its exit."""

import os
import subprocess
import sys

import pytest
from scan.builders import reorient_scan, write_nifti

COMMAND = sys.executable, "-m", "napari_covid_severity"


def run_headless(code):
    """Return the output of `code`, followed by a line that lists the imported modules."""
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    command = [sys.executable, "-c", f"import sys\n{code}\nprint(*sys.modules)"]
    return subprocess.check_output(command, env=environment, text=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_headless_view_prints_grading():
    code = "from napari_covid_severity.cli import main; main(['view', '--device', 'cpu'])"
    output = run_headless(code)
    assert "Synthetic" in output
    assert "Scan grade: CT-2" in output
    assert not {"torch", "napari"} & set(output.split())


def test_startup_defers_imports():
    code = """
import npe2
from napari_covid_severity.cli import main
assert npe2.PluginManifest.from_distribution("napari-covid-severity").contributions.widgets
try: main(["--help"])
except SystemExit: pass
"""
    modules = set(run_headless(code).splitlines()[-1].split())
    assert not {"numpy", "torch", "onnxruntime", "cv2", "napari", "qtpy"} & modules


@pytest.mark.slow
def test_unencodable_path_is_escaped(sample, tmp_path):
    write_nifti(path := tmp_path / "грудь 胸.nii", *reorient_scan(sample, "RAS"))
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = subprocess.check_output([*COMMAND, "grade", path], env=environment)
    assert b"\\u80f8.nii" in output
    assert b"Scan grade: CT-2" in output


@pytest.mark.slow
def test_clean_exit_after_torch(nifti_path):
    pytest.importorskip("torch")
    command = [*COMMAND, "grade", nifti_path, "--json", "--device", "cpu-float"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
