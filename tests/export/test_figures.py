"""The orientation and proportions of rendered slices."""

import numpy as np
import pytest
from export.factories import replace_masks

from napari_covid_severity.export.figures.slices import SliceRenderer


def find_yellow_pixels(image):
    return np.nonzero(image[..., 0].astype(int) - image[..., 2] > 30)


def test_axial_image_has_radiological_orientation(result):
    image = SliceRenderer(result).render_with_masks(7)
    _, columns = find_yellow_pixels(image)
    assert columns.max() < image.shape[1] / 2


def test_axial_image_has_square_pixels(result):
    rows, columns = find_yellow_pixels(SliceRenderer(result).render_with_masks(7))
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=3)


@pytest.fixture(params=[(1, 15), (2, 10)], ids=["coronal", "sagittal"])
def reformatted_image(request, result):
    """A section through one lesion, 60 mm high and 50 mm wide, at the right lung's apex."""
    (plane, index), lesions = request.param, result.lesions.copy()
    lesions[9:] = 0
    result = replace_masks(result, result.lungs, lesions)
    return SliceRenderer(result, plane=plane).render_with_masks(index)


def test_reformatted_image_orientation(reformatted_image):
    rows, columns = find_yellow_pixels(reformatted_image)
    assert rows.max() < reformatted_image.shape[0] / 2
    assert columns.mean() < reformatted_image.shape[1] / 2


def test_reformatted_image_has_square_pixels(reformatted_image):
    rows, columns = find_yellow_pixels(reformatted_image)
    assert np.ptp(rows) / np.ptp(columns) == pytest.approx(60 / 50, rel=0.05)
