"""The recipes run from a built wheel, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

from napari_covid_severity.cli import train as command

# Python would also find an editable install, so the script prints which package it imported.
SCRIPT = """
import sys
from importlib import import_module
from importlib.metadata import distribution

main = distribution("napari-covid-severity").entry_points["covid-severity"].load()
for name in ("fine_tune.recipe", "evaluate", "unet.recipe", "staging.recipe"):
    import_module(f"napari_covid_severity.training.{name}")
import_module("napari_covid_severity.export.pdf.layout")  # which opens the fonts
status = main()
print(sys.modules["napari_covid_severity.training.mcs_net.recipe"].__file__)
sys.exit(status)
"""


@pytest.mark.slow
def test_recipe_runs_from_wheel(slice_table, tmp_path):
    builder, site = WheelBuilder(str(Path(__file__).parents[2])), tmp_path / "site-packages"
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    options = (
        "--lung-window --test fold=3 --classes CT-0 CT-4 --weights random --encoder squeezenet "
        "--shots 2 --epochs 1 --out model"
    )
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, "train", "mcs-net", slice_table, *options.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert Path(process.stdout.splitlines()[-1]).is_relative_to(site)
    confusion = json.loads((tmp_path / "model/report.json").read_text())["confusion"]
    assert list(map(sum, confusion)) == [4, 4]


def test_missing_extra_is_reported(train, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None if name == "onnx" else name)
    assert train("fine-tune", "data", "--out", tmp_path) == 1
    assert "needs onnx. Install the training extra" in capsys.readouterr().err
