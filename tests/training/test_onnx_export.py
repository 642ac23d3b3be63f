from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import napari_covid_severity
from napari_covid_severity.model.loading import FAST_NETWORK_FILE, load_model
from napari_covid_severity.model.preprocessing import preprocess_slice
from napari_covid_severity.model.runtime.backends import create_onnx_session
from napari_covid_severity.model.runtime.torch_backend import load_network
from napari_covid_severity.training.metrics import compute_dice
from napari_covid_severity.training.onnx_export import export_int8_onnx, export_onnx

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::DeprecationWarning")]
BUNDLED_PATH = load_model().directory / FAST_NETWORK_FILE


@pytest.fixture(scope="module")
def images(sample):
    return np.stack([preprocess_slice(hu)[0] for hu in sample.hu[4:20:2]])


@pytest.fixture(scope="module")
def int8_path(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / FAST_NETWORK_FILE
    export_int8_onnx(load_network(load_model()), path, images[:, None])
    return path


def test_int8_masks_match_bundled_network(int8_path, images):
    actual, expected = (
        create_onnx_session(path).run(["logits", "textures"], {"images": images})[0] > 0
        for path in (int8_path, BUNDLED_PATH)
    )
    assert compute_dice(actual[:, 0], expected[:, 0]) > 0.99
    assert compute_dice(actual[:, :2].all(axis=1), expected[:, :2].all(axis=1)) > 0.95


def test_quantisation_matches_bundled_network(int8_path):
    actual, expected = (
        Counter(node.op_type for node in onnx.load(path).graph.node if node.op_type != "Cast")
        for path in (int8_path, BUNDLED_PATH)
    )
    assert actual == expected


def test_output_heads_stay_float(int8_path):
    data_types = {
        tensor.name: tensor.data_type for tensor in onnx.load(int8_path).graph.initializer
    }
    for name in ("masks.weight", "textures.weight", "textures.bias"):
        assert data_types[name] == onnx.TensorProto.FLOAT


def test_export_holds_no_source_path(int8_path):
    assert bytes(Path(napari_covid_severity.__file__).parent) not in int8_path.read_bytes()


def test_batch_size_is_dynamic(tmp_path):
    network, inputs = nn.Linear(3, 2), torch.rand(5, 3)
    export_onnx(network, tmp_path / "linear.onnx", inputs[:1])
    (logits,) = create_onnx_session(tmp_path / "linear.onnx").run(
        ["logits"], {"images": inputs.numpy()}
    )
    np.testing.assert_allclose(logits, network(inputs).detach(), atol=1e-6)
