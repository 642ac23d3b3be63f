"""Fallback from a faulty GPU, simulated on the CPU. test_gpu.py covers a real GPU."""

import numpy as np
import pytest

from napari_covid_severity import ModelError, analyse
from napari_covid_severity.concurrency.inline import INLINE_EXECUTOR
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.preprocessing import preprocess_slice
from napari_covid_severity.model.runtime import backends

pytestmark = pytest.mark.slow  # importing torch takes seconds

IMAGES = np.random.default_rng(0).integers(0, 255, (70, 1, 32, 32), np.uint8)


class FakeGpu:
    """A forward hook that applies `corrupt` to every output after `valid_call_count` calls."""

    def __init__(self):
        self.corrupt, self.valid_call_count, self.batch_sizes = lambda output: output, 0, []

    def __call__(self, network, inputs, output):
        self.batch_sizes.append(len(inputs[0]))
        return self.corrupt(output) if len(self.batch_sizes) > self.valid_call_count else output


@pytest.fixture
def gpu(monkeypatch):
    import torch

    from napari_covid_severity.model.runtime import fallback

    gpu, run_forward = FakeGpu(), fallback.run_forward

    def move_to_device(network, device):
        if device == "cuda":
            network.register_forward_hook(gpu)
        return network

    def run_on_cpu(network, images, _):
        return run_forward(network, images, "cpu-float")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backends, "may_have_gpu", lambda: True)
    monkeypatch.setattr(fallback, "move_to_device", move_to_device)
    monkeypatch.setattr(fallback, "run_forward", run_on_cpu)
    backends.load_backend.cache_clear()
    yield gpu
    backends.load_backend.cache_clear()


def create_runner(device):
    import torch

    from napari_covid_severity.model.runtime.fallback import DeviceFallbackRunner

    torch.manual_seed(0)
    network = torch.nn.Conv2d(1, 3, 3)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return DeviceFallbackRunner(network, device, 1, 32)


def assert_matches_cpu(runner):
    expected = create_runner("cpu-float")(IMAGES)[""]
    np.testing.assert_allclose(runner(IMAGES)[""], expected, atol=1e-3)


def raise_kernel_error(_):
    raise RuntimeError("CUDA error: no kernel image is available for execution\nMore.")


for_each_fault = pytest.mark.parametrize(
    ("corrupt", "valid_call_count", "message"),
    [
        (raise_kernel_error, 0, "no kernel image"),
        (lambda output: output.flip(-1) * 1.2, 0, "differ from the CPU's"),
        (raise_kernel_error, 2, "no kernel image"),
        (lambda output: output * np.nan, 2, "NaN or infinite"),
    ],
)


def test_working_gpu_is_used(gpu):
    runner = create_runner("auto")
    runner(IMAGES)
    assert (runner.device, gpu.batch_sizes) == ("cuda", [2, 32, 32, 6])


@for_each_fault
def test_auto_falls_back_to_cpu(gpu, corrupt, valid_call_count, message):
    gpu.corrupt, gpu.valid_call_count = corrupt, valid_call_count
    assert_matches_cpu(runner := create_runner("auto"))
    assert runner.device == "cpu"


@for_each_fault
def test_explicit_device_raises(gpu, corrupt, valid_call_count, message):
    gpu.corrupt, gpu.valid_call_count = corrupt, valid_call_count
    with pytest.raises(ModelError, match=f"cuda device failed: .*{message}"):
        create_runner("cuda")(IMAGES)


@pytest.mark.parametrize("message", ["CUDA out of memory.", "CUBLAS_STATUS_ALLOC_FAILED"])
@pytest.mark.parametrize(("max_batch_size", "device"), [(8, "cuda"), (0, "cpu")])
def test_out_of_memory_halves_batch(gpu, message, max_batch_size, device):
    def limit_memory(output):
        if len(output) > max_batch_size:
            raise RuntimeError(message)
        return output

    gpu.corrupt, gpu.valid_call_count = limit_memory, 1
    assert_matches_cpu(runner := create_runner("cuda"))
    assert (runner.device, runner.batch_size) == (device, 8)


def test_analysis_falls_back_after_nan(gpu, sample, graded):
    gpu.corrupt = lambda output: output._replace(logits=output.logits * np.nan)
    gpu.valid_call_count = 1
    result = analyse(sample, executor=INLINE_EXECUTOR)
    assert len(gpu.batch_sizes) == 2
    assert (result.predictions.device, result.grade) == ("cpu", graded.grade)
    assert result.involvement_percent == pytest.approx(graded.involvement_percent, abs=0.8)


def test_unusable_gpu_falls_back(monkeypatch, sample):
    import torch

    from napari_covid_severity.model.runtime.torch_backend import TorchBackend

    if torch.cuda.is_available():
        pytest.skip("CUDA works on this machine.")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    backend = TorchBackend(load_model(), "auto")
    assert backend.name == "cpu-float"
    assert (backend(preprocess_slice(sample.hu[12])[0][None]).logits[0, 0] > 0).mean() > 0.1


@pytest.mark.parametrize("size", [7, 8, 10, 13])
def test_mps_compatible_pooling_matches_torch(size):
    import torch

    from napari_covid_severity.model.networks.siamese import adaptive_average_pool

    maps = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(size))
    torch.testing.assert_close(adaptive_average_pool(maps, 7), torch.nn.AdaptiveAvgPool2d(7)(maps))
