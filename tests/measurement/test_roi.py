from dataclasses import replace

import numpy as np
import pytest

from napari_covid_severity.annotations import ELLIPSE, RULER, Measurement
from napari_covid_severity.measurement.roi import (
    compute_outline,
    format_measurement,
    measure_area_mm2,
    measure_density,
    measure_length_mm,
)


@pytest.fixture
def scan(sample):
    """A writable scan with voxels of 5 x 2 x 0.5 mm."""
    affine = sample.affine.copy()
    affine[:3, :3] *= np.divide((5, 2, 0.5), sample.spacing)
    return replace(sample, hu=sample.hu.copy(), affine=affine)


@pytest.fixture(params=range(3))
def ellipse(request):
    corners = (14.5, 3.5), (5.5, 20.5)
    start, end = (tuple(np.insert(corner, request.param, 9.0)) for corner in corners)
    return Measurement(ELLIPSE, request.param, start, end)


@pytest.mark.parametrize(
    ("plane", "end"), [(0, (4, 25, 100)), (1, (10, 10, 100)), (2, (12, 25, 20))]
)
def test_anisotropic_spacing(scan, plane, end):
    ruler = Measurement(RULER, plane, (4, 10, 20), end)
    assert format_measurement(scan, ruler) == "50.0 mm"
    assert measure_area_mm2(scan, ruler) == pytest.approx(np.pi * 15 * 20)


def test_ellipse_density(scan, ellipse):
    image = np.moveaxis(scan.hu, ellipse.plane, 0)[9]
    inside = [
        image[row, column]
        for row, column in np.ndindex(24, 24)
        if np.hypot((row - 10) / 4.5, (column - 12) / 8.5) <= 1
    ]
    image[6, 4] = 3000  # inside the bounding box, outside the ellipse
    image[10, 12], inside[len(inside) // 2] = 500, 500
    assert measure_density(scan, ellipse) == pytest.approx((np.mean(inside), np.std(inside)))


def test_ellipse_outline_spans_bounding_box(ellipse):
    outline, expected = compute_outline(ellipse), np.sort([ellipse.start, ellipse.end], axis=0)
    np.testing.assert_allclose([outline.min(axis=0), outline.max(axis=0)], expected)


def test_subvoxel_ellipse_uses_nearest_voxel(scan):
    ellipse = Measurement(ELLIPSE, 0, (12, 80.2, 40.6), (12, 80.2, 40.9))
    assert measure_density(scan, ellipse) == (scan.hu[12, 80, 41], 0)


def test_unknown_spacing_omits_millimetres(scan):
    scan, endpoints = replace(scan, spacing_known=False), ((4, 10, 20), (4, 25, 100))
    assert measure_length_mm(scan, Measurement(RULER, 0, *endpoints)) is None
    assert format_measurement(scan, Measurement(RULER, 0, *endpoints)) == "no scale"
    text = format_measurement(scan, Measurement(ELLIPSE, 0, *endpoints))
    assert "HU" in text
    assert "mm" not in text
