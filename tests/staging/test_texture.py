"""Small cases with known answers. A code's bits run clockwise from the top left."""

import numpy as np
import pytest

from napari_covid_severity.staging import texture
from napari_covid_severity.staging.crop import LungCrop


def test_ternary_pattern():
    grey = np.array([[78, 99, 50], [54, 54, 49], [57, 12, 59]], np.uint8)
    # Differences from 54: +24 +45 -4 -5 +5 -42 +3 0.
    assert texture.compute_ternary_patterns(grey, 5)[:, 1, 1].tolist() == [1 + 2 + 16, 8 + 32]


def test_derivative_pattern_on_ridge():
    ridge = np.tile(np.array([1, 2, 3, 2, 1], np.uint8), (5, 1))
    # At the peak the horizontal derivative is positive, as on its right but not on its left.
    left_column, right_column = 1 + 64 + 128, 4 + 8 + 16
    # The vertical derivative is 0, and a product of 0 sets the bit.
    expected = [left_column, left_column, 255, right_column]
    assert texture.compute_derivative_patterns(ridge)[:, 2, 2].tolist() == expected


def test_derivative_pattern_on_ramp():
    ramp = np.add.outer(7 * np.arange(5), np.arange(5)).astype(np.uint8)
    assert texture.compute_derivative_patterns(ramp)[:, 2, 2].tolist() == [0, 0, 0, 0]


def test_glcm_ignores_pairs_outside_mask():
    grey = np.array([[0, 0, 16, 255]], np.uint8)  # levels 0, 0, 2 and 31
    # Symmetric pairs: (0, 0) has probability 1/2; (0, 2) and (2, 0) have 1/4 each.
    actual = dict(
        zip(texture.GLCM_STATISTICS, texture.compute_glcm_statistics(grey, grey < 99), strict=True)
    )
    assert actual == pytest.approx(
        {
            "contrast": 2,
            "correlation": -1 / 3,
            "dissimilarity": 1,
            "energy": 0.375**0.5,
            "entropy": 1.5 * np.log(2),
            "homogeneity": 0.6,
            "mean": 0.5,
            "variance": 0.75,
            "std": 0.75**0.5,
        }
    )


@pytest.mark.parametrize("rows", [0, 2, 8])
def test_lesion_histograms_sum_to_involved_fraction(rows):
    grey = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    row = np.indices(grey.shape)[0]
    features = texture.extract_texture_features(LungCrop(grey, row < 8, row < rows))
    assert features.shape == (158,)
    assert np.isfinite(features).all()
    assert np.square(features[:70]).reshape(7, 10).sum(axis=1) == pytest.approx([rows / 8] * 7)
