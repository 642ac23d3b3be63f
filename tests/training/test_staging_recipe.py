import json

import numpy as np
import pytest
import torch

from napari_covid_severity import ModelError, analyse, read_scan
from napari_covid_severity.cli.train import STAGING_CLASSIFIERS
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.staging.classifier import StagingClassifier, compute_densenet_fingerprint
from napari_covid_severity.staging.densenet import DenseNet201
from napari_covid_severity.staging.pipeline import Stager
from napari_covid_severity.training.data.case import normalize_label
from napari_covid_severity.training.model_writer import write_weights
from napari_covid_severity.training.staging.classifiers import (
    build_classifiers,
    build_pipeline,
    write_classifier,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", build_classifiers(0))
def test_classifier_onnx_round_trip(name, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(240) % 4
    features = rng.normal(3 * np.eye(4)[labels].repeat(20, axis=1))
    features = np.hstack([rng.normal(size=(240, 1000)), features]).astype(np.float32)
    pipeline = build_pipeline(build_classifiers(0)[name], 1080, 200, seed=0)
    pipeline.fit(features[:200], labels[:200])
    write_classifier(tmp_path / "stored.onnx", pipeline, {"name": name, "densenet": ""})
    predicted = StagingClassifier(tmp_path / "stored.onnx")(features[200:])
    assert predicted.tolist() == pipeline.predict(features[200:]).tolist()
    assert np.mean(predicted == labels[200:]) > 0.9


@pytest.fixture(scope="module")
def untrained_weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("densenet") / "model.safetensors"
    write_weights(path, DenseNet201())
    return path


@pytest.fixture(scope="module")
def model_directory(train, slice_table, untrained_weights, tmp_path_factory):
    directory = tmp_path_factory.mktemp("staging") / "site"
    options = ["--lung-window", "--test", "fold=3", "--densenet", untrained_weights.parent]
    options += ["--fine-tune", 1, "--cases-per-patient", 3, "--classifier", "linear-svm", "lda"]
    assert train("staging", slice_table, *options, "--out", directory) == 0
    return directory


@pytest.fixture(scope="module")
def severe_slice(slice_table):
    return read_scan(slice_table.parent / "15_8.png", lung_window=True)


@pytest.mark.slow
def test_recipe_compares_classifiers(model_directory):
    *compared, baseline = json.loads((model_directory / "classifiers.json").read_text())
    assert (len(compared), baseline["Classifier"]) == (4, "thresholds")
    assert baseline["Test accuracy"] > 0.5


@pytest.mark.slow
def test_recipe_learns_stages(model_directory):
    assert "from 36 slices of 12 patients" in (model_directory / "README.md").read_text()
    report = json.loads((model_directory / "report.json").read_text())
    assert report["overall"]["quadratic kappa"]["value"] > 0.7


@pytest.mark.slow
def test_fine_tuning_changes_densenet(model_directory, untrained_weights):
    tuned = compute_densenet_fingerprint(model_directory / "densenet.safetensors")
    assert tuned != compute_densenet_fingerprint(untrained_weights)


@pytest.mark.slow
def test_trained_model_stages_slice(model_directory, severe_slice):
    result = analyse(severe_slice, model=model_directory)
    assert Stager(model_directory).stage(result).stage == "severe"
    assert StagingClassifier(model_directory / "staging.onnx").masks_hash == load_model().masks_hash


@pytest.mark.slow
def test_stager_rejects_other_masks(model_directory, severe_slice, format_1_model):
    with pytest.raises(ModelError, match="not made for the masks"):
        Stager(model_directory).stage(analyse(severe_slice, model=format_1_model))


@pytest.mark.slow
def test_stager_rejects_other_densenet(format_1_model, untrained_weights):
    with pytest.raises(ModelError, match="not the DenseNet201"):
        Stager(format_1_model, densenet=untrained_weights.parent)


def test_cli_lists_every_classifier():
    expected = [normalize_label(name) for name in build_classifiers(0)]
    assert [normalize_label(name) for name in STAGING_CLASSIFIERS] == expected
