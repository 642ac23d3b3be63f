"""On a real GPU, each network matches the CPU. Run: pytest -m gpu"""

import numpy as np
import pytest

from napari_covid_severity import analyse, read_scan

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    from napari_covid_severity.model.runtime.torch_devices import resolve_device

    if (device := resolve_device("auto")) == "cpu":
        pytest.skip("There is no GPU.")
    return device


def assert_matches_cpu(scan, gpu, model=None):
    actual, expected = (analyse(scan, model=model, device=name) for name in ("auto", "cpu-float"))
    assert actual.predictions.device == gpu
    assert actual.involvement_percent == pytest.approx(expected.involvement_percent, abs=0.5)
    assert np.mean(actual.slice_classes != expected.slice_classes) <= 0.05


def test_gpu_matches_cpu(gpu, sample):
    assert_matches_cpu(sample, gpu)


def test_gpu_matches_cpu_with_format_1_model(gpu, sample, format_1_model):
    assert_matches_cpu(sample, gpu, format_1_model)


def test_gpu_matches_cpu_on_dicom_series(gpu, public_data):
    assert_matches_cpu(read_scan(public_data / "dicom/ricord"), gpu)


def test_paper_networks_pass_probe(gpu):
    import torch

    from napari_covid_severity.model.networks.encoders import ENCODERS
    from napari_covid_severity.model.networks.siamese import SubNetwork
    from napari_covid_severity.model.networks.unet import UNet
    from napari_covid_severity.model.runtime.fallback import DeviceFallbackRunner
    from napari_covid_severity.staging.densenet import DenseNet201

    torch.manual_seed(0)
    networks = {name: (SubNetwork(name), 2) for name in ENCODERS}
    networks |= {"U-Net": (UNet("resnet18"), 1), "DenseNet201": (DenseNet201(), 3)}
    for name, (network, channels) in networks.items():
        with torch.no_grad():  # without batch-norm statistics, untrained activations vanish
            for _ in range(20):
                network(torch.rand(2, channels, 224, 224) * 255)
        assert DeviceFallbackRunner(network.eval(), "auto", channels, 224).device == gpu, name
