import os
import subprocess
import sys

import numpy as np
import pytest

from napari_covid_severity import ModelError, analyse
from napari_covid_severity.analysis import create_backend
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.preprocessing import preprocess_slice
from napari_covid_severity.model.runtime.backends import load_backend
from napari_covid_severity.model.runtime.executors import get_model_worker

pytestmark = pytest.mark.slow


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.check_output(command, text=True).splitlines()


def test_int8_matches_float(sample, graded):
    expected = analyse(sample, device="cpu-float")
    assert expected.predictions.device == "cpu-float"
    assert graded.involvement_percent == pytest.approx(expected.involvement_percent, abs=0.8)
    assert np.sum(expected.slice_classes != graded.slice_classes) <= 1


def test_killed_worker_is_restarted(sample):
    images, worker = preprocess_slice(sample.hu[12])[0][None], get_model_worker()
    backend = create_backend(load_model(), "cpu", worker)
    os.kill(worker.call(os.getpid), 9)
    expected = load_backend(load_model(), "cpu")(images)
    np.testing.assert_allclose(backend(images).logits, expected.logits, atol=1e-5)


def test_repeated_worker_crash_raises():
    with pytest.raises(ModelError, match="stopped twice"):
        get_model_worker().call(os._exit, 1)


WITH_EXECUTOR = """
import sys
from napari_covid_severity import analyse
from napari_covid_severity.model.runtime.executors import get_model_worker
from napari_covid_severity.scan.sample import synthetic_scan

print(analyse(synthetic_scan((24, 160, 176)), executor=get_model_worker()).grade)
print(sorted({"onnxruntime", "torch"} & sys.modules.keys()))
"""


def test_all_networks_run_in_executor():
    assert run_script(WITH_EXECUTOR) == ["CT-2", "[]"]


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "timm", "pytorch_grad_cam"]))
from napari_covid_severity import ModelError, analyse, write_folder
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.staging.pipeline import Stager

scan = synthetic_scan((24, 160, 176))
write_folder(result := analyse(scan), sys.argv[1], ["pdf"])
print(result.grade)
for function in (Stager, lambda: analyse(scan, device="cpu-float")):
    try:
        function()
    except ModelError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def output_without_torch(tmp_path_factory):
    return run_script(WITHOUT_TORCH, tmp_path_factory.mktemp("output"))


def test_grading_works_without_torch(output_without_torch):
    assert output_without_torch[0] == "CT-2"


def test_missing_torch_error_names_feature(output_without_torch):
    features = [line.partition(" needs PyTorch")[0] for line in output_without_torch[1:]]
    assert features == ["Staging", "This device"]
