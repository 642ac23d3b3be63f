"""Compatibility with the model directory of the first release."""

from functools import cache

import cv2
import numpy as np
import pytest

from napari_covid_severity import SupportSet, analyse
from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.classification.heatmaps import compute_output_gradient
from napari_covid_severity.model.gradcam import compute_grad_cam
from napari_covid_severity.model.preprocessing import preprocess_slice

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def get_result(format_1_model, sample):
    """Return the result on a device, computing it only once."""
    return cache(lambda device: analyse(sample, model=format_1_model, device=device))


@pytest.mark.parametrize("device", ["cpu", "cpu-float"])
def test_grades_scan(get_result, device):
    result = get_result(device)
    assert (result.grade, result.predictions.embeddings.shape[1]) == ("CT-2", 1024)
    assert result.involvement_percent["right"] == pytest.approx(45, abs=10)
    assert result.heat()[result.lesions > 0].mean() > 50


@pytest.mark.parametrize("device", ["cpu", "cpu-float"])
def test_support_example_moves_prototype(get_result, device, format_1_model, sample, tmp_path):
    before, support = get_result(device), SupportSet(tmp_path / "set.sqlite")
    label = GRADES[before.model_classes[12] + 1]
    support.add(sample.hu[12], label)
    after = analyse(sample, support, model=format_1_model, device=device)
    assert after.slices[12].distances[label] < 0.9 * before.slices[12].distances[label]


def test_grad_cam_matches_library(get_result, sample):
    from napari_covid_severity.model.runtime.library_cam import compute_library_cam

    result = get_result("cpu-float")
    model, maps = result.predictions.model, result.predictions.feature_maps[12]
    embedding = result.predictions.embeddings[12]
    gradient = compute_output_gradient(result.prototypes, embedding, maps, 2)
    (actual,) = compute_grad_cam(maps[None], gradient[None] @ model.feature_weights)
    actual = cv2.resize(actual, (224, 224))
    image, _ = preprocess_slice(sample.hu[12], 224)
    expected = compute_library_cam(model, "GradCAM", image, gradient)
    np.testing.assert_allclose(actual / actual.max(), expected, atol=0.002)
