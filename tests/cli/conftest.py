import io
import json
from contextlib import redirect_stdout

import pytest
from PIL import Image
from scan.builders import reorient_scan, write_nifti

from napari_covid_severity.cli import main
from napari_covid_severity.rendering.display import apply_window


@pytest.fixture(scope="session")
def run_json():
    """Run a command with --json, check its exit status, and return its records."""

    def run_command(*arguments, status=0):
        with redirect_stdout(io.StringIO()) as stdout:
            assert main([*map(str, arguments), "--json"]) == status
        return [json.loads(line) for line in stdout.getvalue().splitlines()]

    return run_command


@pytest.fixture(scope="session")
def nifti_path(sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("nifti") / "scan.nii.gz"
    write_nifti(path, *reorient_scan(sample, "ASL"))
    return path


@pytest.fixture(scope="session")
def png_path(sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("png") / "slice.png"
    Image.fromarray(apply_window(sample.hu[12])).save(path)
    return path
