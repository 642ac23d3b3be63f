import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import nibabel as nib
import numpy as np
import pytest
from export.factories import replace_masks

from napari_covid_severity import ModelError, analyse
from napari_covid_severity.cli import main
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.staging import pipeline
from napari_covid_severity.staging.classifier import BUNDLED_CLASSIFIER, StagingClassifier
from napari_covid_severity.staging.pipeline import Stager, sample_slices
from napari_covid_severity.staging.stages import combine_stages

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="staging requires torch")


@cache
def make_chest(fraction):
    return synthetic_scan(right=fraction, left=fraction)


def save_chest(path, fraction, indices=slice(None)):
    scan = make_chest(fraction)
    nib.save(nib.Nifti1Image(scan.hu[indices], scan.affine), path)
    return str(path)


@pytest.fixture
def run_stage(capsys, densenet):
    """Run the `stage` command, and return its exit status and JSON records."""

    def run(*arguments):
        status = main(["stage", *arguments, "--json", "--densenet", str(densenet)])
        return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((16, 0, 0, 0), 0),
        ((13, 3, 0, 0), 1),
        ((15, 0, 0, 1), 1),
        ((0, 4, 12, 0), 2),
        ((0, 2, 4, 10), 3),
    ],
)
def test_scan_stage_uses_mean_involvement(counts, expected):
    assert combine_stages(np.repeat(range(4), counts)) == expected


def test_sampling_is_proportional_to_lung_area():
    assert np.bincount(sample_slices(np.array([0, 100, 0, 300, 1]))).tolist() == [0, 4, 0, 12]


def test_bundled_classifier_matches_bundled_masks():
    assert StagingClassifier(BUNDLED_CLASSIFIER).masks_hash == load_model().masks_hash


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["format_1_model", "format_2_model"])
def test_released_model_uses_its_classifier(run_stage, fixture_name, request, tmp_path):
    path = save_chest(tmp_path / "a.nii", 0.85, [30])
    status, (record,) = run_stage(path, "--model", str(request.getfixturevalue(fixture_name)))
    assert (status, record["stage"]) == (0, "severe")


@pytest.mark.slow
def test_batch_continues_after_scan_without_lungs(run_stage, tmp_path):
    paths = save_chest(tmp_path / "a.nii", 0), save_chest(tmp_path / "b.nii", 0.85)
    neck = save_chest(tmp_path / "neck.nii", 0, [0, 0, 0])
    status, (healthy, rejected, severe) = run_stage(paths[0], neck, paths[1])
    assert status == 1
    assert "No lungs were found" in rejected["error"]
    assert (healthy["stage"], severe["stage"]) == ("healthy", "severe")
    assert len(severe["slices"]) > 5


@pytest.mark.slow
def test_scan_below_floor_is_healthy(densenet, monkeypatch):
    result = analyse(make_chest(0))
    result = replace_masks(result, result.lungs, np.zeros_like(result.lesions))
    monkeypatch.setattr(pipeline, "extract_fused_features", lambda crops, *_: crops)
    monkeypatch.setattr(StagingClassifier, "__call__", lambda _, rows: np.ones(len(rows), int))
    assert (Stager().stage(result).stage, Stager().stage(result, 30).stage) == ("healthy", "early")


@pytest.mark.slow
def test_stage_single_slice(run_stage, tmp_path):
    status, (record,) = run_stage(save_chest(tmp_path / "a.nii", 0.85), "--slice", "30")
    assert (status, record["stage"]) == (0, "severe")
    assert [item["index"] for item in record["slices"]] == [30]


@pytest.mark.slow
@pytest.mark.parametrize(("index", "message"), [("0", "shows no lung"), ("-1", "from 0 to 59")])
def test_invalid_slice_is_rejected(run_stage, tmp_path, index, message):
    _, (record,) = run_stage(save_chest(tmp_path / "a.nii", 0.85), "--slice", index)
    assert message in record["error"]


def test_offline_error_suggests_densenet_option(tmp_path):
    code = "import sys; from napari_covid_severity.cli import main; sys.exit(main())"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-c", code, "stage", save_chest(tmp_path / "a.nii", 0, [30])]
    process = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert process.returncode == 1
    assert "it may be offline" in process.stderr
    assert "--densenet" in process.stderr
    assert "Traceback" not in process.stderr


def test_missing_weights_are_reported(tmp_path):
    with pytest.raises(ModelError, match="it is not there"):
        Stager(densenet=tmp_path)


def test_corrupt_weights_are_reported(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(ModelError, match="does not hold DenseNet201"):
        Stager(densenet=tmp_path)


def test_corrupt_classifier_is_reported(tmp_path):
    (path := tmp_path / "staging.onnx").write_bytes(b"not weights")
    with pytest.raises(ModelError, match="not a staging classifier"):
        StagingClassifier(path)
