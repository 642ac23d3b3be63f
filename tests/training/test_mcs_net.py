import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.models import squeezenet1_1

from napari_covid_severity import ModelError, analyse, read_scan
from napari_covid_severity.cli.train import MCS_NET_ENCODERS
from napari_covid_severity.model.gradcam import compute_grad_cam
from napari_covid_severity.model.networks.encoders import ENCODERS
from napari_covid_severity.model.networks.siamese import SubNetwork
from napari_covid_severity.model.preprocessing import preprocess_slice
from napari_covid_severity.model.runtime.library_cam import compute_library_cam
from napari_covid_severity.training.data.slices import Examples
from napari_covid_severity.training.mcs_net.episodes import (
    PairBatch,
    PairSampler,
    oversample_classes,
    sample_shots,
)
from napari_covid_severity.training.mcs_net.pair_training import (
    compute_contrastive_loss,
    compute_prototype_loss,
)
from napari_covid_severity.training.pretrained import apply_encoder_weights, load_initial_weights

BASE_OPTIONS = [
    "--lung-window",
    "--test",
    "fold=3",
    "--classes",
    "CT-0",
    "CT-4",
    "--weights",
    "random",
]
FAST_OPTIONS = [*BASE_OPTIONS, "--shots", 8, "--learning-rate", 5e-4]


def test_contrastive_loss_matches_formula():
    embeddings = torch.tensor([[0.0, 0]] * 3 + [[3, 4], [0, 1], [6, 8]])
    batch = PairBatch(embeddings, torch.tensor([1.0, 0, 0]))
    loss = compute_contrastive_loss(embeddings, batch, margin=3)["contrastive"]
    assert float(loss) == pytest.approx(0.5 * (5**2 + (3 - 1) ** 2 + 0))


def test_prototype_loss_matches_formula():
    support, labels = np.array([[-1.0], [1], [3]]), np.array([0, 0, 1])
    loss = compute_prototype_loss(support, labels, np.array([[1.0]]), np.array([0]), temperature=1)
    assert loss == pytest.approx(-np.log(np.exp(-1) / (np.exp(-1) + np.exp(-4))))


def test_pairs_are_class_balanced():
    labels = np.array([0] * 50 + [1] * 2)
    batches = [PairSampler(labels, labels, seed=0)(step) for step in range(200)]
    for images, same in batches:
        assert (images[:4] == images[4:]).tolist() == same.bool().tolist()
        assert same.sum() == 2
    assert np.mean([images.numpy() for images, _ in batches]) == pytest.approx(0.5, abs=0.05)


@pytest.fixture
def support():
    images = np.array([0] * 12 + [100, 200], np.uint8).reshape(-1, 1, 1, 1)
    patients = np.array(list("aaaaaaaaabcdee"))
    pool = Examples(images, np.array([0] * 12 + [1] * 2), patients)
    return sample_shots(pool, 4, np.random.default_rng(0))


def test_shots_maximise_patient_count(support):
    assert sorted(support.patients) == list("abcdee")


def test_smote_fills_minority_class(support):
    images, labels = oversample_classes(support, seed=0)
    assert np.bincount(labels).tolist() == [4, 4]
    assert all(100 < value < 200 for value in images[6:].ravel())


@pytest.mark.parametrize("encoder", MCS_NET_ENCODERS)
def test_encoder_output_shapes(encoder):
    with torch.device("meta"):  # computes shapes only
        network = SubNetwork(encoder).eval()
        maps = network.extract_features(torch.zeros(2, 2, 224, 224))
        assert maps.shape[1] == ENCODERS[encoder].channels
        assert 7 <= maps.shape[2] <= 14
        assert network.head(maps)[0].shape == (2, 1024)


@pytest.fixture(scope="module")
def squeezenet_weights():
    return squeezenet1_1().state_dict()


def test_weights_load_from_safetensors(squeezenet_weights, tmp_path):
    network = SubNetwork("squeezenet").encoder
    save_file(squeezenet_weights, tmp_path / "w.safetensors")
    weights = load_initial_weights("squeezenet", str(tmp_path / "w.safetensors"))
    apply_encoder_weights(network, weights)
    assert torch.equal(network.features[0].weight, squeezenet_weights["features.0.weight"])


def test_other_encoder_weights_are_rejected(squeezenet_weights):
    with pytest.raises(ModelError, match="another encoder"):
        apply_encoder_weights(SubNetwork("resnet18").encoder, squeezenet_weights)


def test_pickled_weights_are_rejected(squeezenet_weights, tmp_path):
    torch.save(squeezenet_weights, tmp_path / "w.pth")
    with pytest.raises(ModelError, match="not a safetensors file"):
        load_initial_weights("squeezenet", str(tmp_path / "w.pth"))


def test_missing_imagenet_weights():
    with pytest.raises(ModelError, match="No ImageNet weights"):
        load_initial_weights("darknet19", "imagenet")


@pytest.fixture(scope="module")
def model_directory(train, slice_table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mcs") / "site"
    assert train("mcs-net", slice_table, *FAST_OPTIONS, "--epochs", 14, "--out", directory) == 0
    return directory


@pytest.mark.slow
def test_loss_decreases(model_directory):
    with (model_directory / "run" / "curves.csv").open() as file:
        first, last = (float(row["contrastive"]) for row in csv.DictReader(file))
    assert last < first / 2


@pytest.mark.slow
def test_evaluate_matches_training_report(model_directory, train, slice_table, tmp_path):
    assert (
        train(
            "evaluate",
            slice_table,
            *BASE_OPTIONS[:3],
            "--model",
            model_directory,
            "--out",
            tmp_path,
        )
        == 0
    )
    for directory in (model_directory, tmp_path):
        assert json.loads((directory / "report.json").read_text())["confusion"] == [[4, 0], [0, 4]]
        assert (directory / "report.png").exists()


@pytest.mark.slow
def test_model_card_names_method(model_directory):
    assert "8-shot 2-way" in (model_directory / "README.md").read_text()


@pytest.fixture(scope="module")
def result(model_directory, slice_table):
    return analyse(
        read_scan(slice_table.parent / "15_8.png", lung_window=True), model=model_directory
    )


@pytest.mark.slow
def test_trained_model_grades_slice(result):
    assert result.slices[0].grade == "CT-4"
    assert result.lesions.any()


@pytest.mark.slow
def test_grad_cam_matches_library(result):
    predictions, (healthy, severe) = result.predictions, result.prototypes.centres
    (actual,) = compute_grad_cam(
        predictions.feature_maps, [severe - healthy] @ predictions.model.feature_weights
    )
    image = preprocess_slice(result.scan.hu[0], 224)[0]
    expected = compute_library_cam(predictions.model, "GradCAM", image, severe - healthy)
    assert np.corrcoef(actual.ravel(), expected[16::32, 16::32].ravel())[0, 1] > 0.99


@pytest.mark.slow
def test_evaluate_rejects_training_patients(model_directory, train, slice_table, tmp_path, capsys):
    assert train("evaluate", slice_table, "--model", model_directory, "--out", tmp_path) == 1
    assert "was trained on the patients" in capsys.readouterr().err


@pytest.mark.slow
def test_resume_rejects_changed_options(model_directory, train, slice_table, capsys):
    assert (
        train("mcs-net", slice_table, *FAST_OPTIONS, "--epochs", 9, "--out", model_directory) == 1
    )
    assert "differs in: epochs" in capsys.readouterr().err


def test_non_empty_output_is_rejected(train, slice_table, capsys):
    assert train("mcs-net", slice_table, *BASE_OPTIONS, "--out", slice_table.parent) == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.slow
def test_distributed_study(slice_table, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    study = "--encoder squeezenet --shots 8 --epochs 2 --trials 2"
    command = [
        *launch.split(),
        "-m",
        "training",
        "mcs-net",
        slice_table,
        *BASE_OPTIONS,
        *study.split(),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    process = subprocess.run(
        [sys.executable, *command, "--out", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("| mean |") == 1  # only rank 0 reports
    for trial in (1, 2):
        with (tmp_path / f"squeezenet-8-shot-trial-{trial}" / "run" / "curves.csv").open() as file:
            # One process would take 8 steps for 2 epochs of 16 pairs.
            assert [row["step"] for row in csv.DictReader(file)] == ["4"]


@pytest.mark.slow
def test_format_1_base_model(format_1_model, train, slice_table, tmp_path):
    options = ["--encoder", "squeezenet", "--shots", 2, "--epochs", 1, "--base", format_1_model]
    assert train("mcs-net", slice_table, *BASE_OPTIONS, *options, "--out", tmp_path) == 0
    scan = read_scan(slice_table.parent / "15_8.png", lung_window=True)
    before, after = (
        analyse(scan, model=model, device="cpu-float") for model in (format_1_model, tmp_path)
    )
    assert after.slices[0].grade in ("CT-0", "CT-4")
    assert before.lesions.any()
    assert np.array_equal(before.lesions, after.lesions)
