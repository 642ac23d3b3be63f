"""Anatomy, pleural disease and artifacts, simulated on a held-out patient's clear scan."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from napari_covid_severity import Scan, analyse, read_scan
from napari_covid_severity.segmentation.editor import SegmentationEditor

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def healthy(public_data):
    return analyse(read_scan(public_data / "volumes" / "lidc0003_ct.nii.gz"))


def analyse_hu(reference, hu):
    return analyse(Scan(hu, reference.scan.affine))


def fill_region(result, region, hu):
    """Replace `region`, and the pleural partial volume beside it, by `hu` with noise."""
    scan_hu = result.scan.hu
    margin = ndimage.binary_dilation(region, np.ones((1, 5, 5))) & (result.lungs == 0)
    noise = np.random.default_rng(0).normal(hu, 8, scan_hu.shape)
    return np.where(region | (margin & (scan_hu < min(hu, -130))), noise, scan_hu)


def select_top_fraction(mask, score, fraction):
    score = np.broadcast_to(score, mask.shape)
    return mask & (score > np.quantile(score[mask], 1 - fraction))


@pytest.mark.parametrize("side", [-1, 1], ids=["right", "left"])
def test_raised_diaphragm_is_healthy(healthy, side):
    hu, apex = healthy.scan.hu, healthy.slice_has_lung.argmax()
    coordinates = np.indices(hu.shape, np.float32)
    side_weight = 0.5 + 0.5 * np.tanh(side * (coordinates[2] - hu.shape[2] / 2) / 14)
    coordinates[0] += 13 * side_weight * ((coordinates[0] - apex) / 24).clip(0, 1)
    result = analyse_hu(healthy, ndimage.map_coordinates(hu, coordinates, order=1, mode="nearest"))
    assert result.lung_ml["both"] < 0.9 * healthy.lung_ml["both"]
    assert result.grade == "CT-0"


@pytest.mark.parametrize("degrees", [-35, 25])
def test_rotated_body_is_healthy(healthy, degrees):
    hu = ndimage.rotate(healthy.scan.hu, degrees, (1, 2), order=1, cval=-1000)
    result = analyse_hu(healthy, hu)
    assert result.grade == "CT-0"
    assert result.lung_ml == pytest.approx(healthy.lung_ml, rel=0.05)


def test_zero_padding_is_ignored(healthy):
    _, rows, columns = np.indices(healthy.scan.hu.shape, sparse=True)
    is_inside = np.hypot(rows - 127.5, columns - 127.5) < 128
    result = analyse_hu(healthy, np.where(is_inside, healthy.scan.hu, 0))
    assert result.grade == "CT-0"
    assert result.lung_ml == pytest.approx(healthy.lung_ml, rel=0.02)


@pytest.mark.parametrize("scale", [0.22, 0.45])
def test_child_is_not_graded(healthy, scale):
    hu = np.where(healthy.lungs > 0, healthy.scan.hu + 200, healthy.scan.hu)
    result = analyse(Scan(hu, healthy.scan.affine @ np.diag([scale] * 3 + [1])))
    assert result.grade is None
    assert "child" in result.no_grade_reason


def test_pneumothorax_is_not_lung(healthy):
    _, rows, columns = np.indices(healthy.lungs.shape, sparse=True)
    air = select_top_fraction(healthy.lungs == 2, np.hypot(rows - 170, columns - 140), 0.45)
    result = analyse_hu(healthy, fill_region(healthy, air, -1000))
    assert np.mean(result.lungs[air] > 0) < 0.25
    assert any("left pneumothorax" in warning for warning in result.warnings)


class TestEffusion:
    @pytest.fixture(scope="class")
    @classmethod
    def fluid(cls, healthy):
        _, rows, columns = np.indices(healthy.lungs.shape, sparse=True)
        return select_top_fraction(healthy.lungs == 1, rows + (columns - 85) ** 2 / 70, 0.3)

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, healthy, fluid):
        return analyse_hu(healthy, fill_region(healthy, fluid, 5))

    def test_is_not_opacity(self, result):
        assert result.involvement_percent["right"] < 10

    def test_is_segmented_on_its_side(self, result, fluid):
        assert np.mean(result.effusion[fluid] == 1) > 0.4
        assert np.mean(fluid[result.effusion > 0]) > 0.85

    def test_is_reported(self, result):
        assert any("right pleural effusion" in warning for warning in result.warnings)

    def test_painted_lung_replaces_it(self, result):
        effusion = result.predictions.get_effusion()
        index = int(np.count_nonzero(effusion, axis=(1, 2)).argmax())
        masks = result.lungs[index] | effusion[index], effusion[index]
        corrected = SegmentationEditor(result.predictions).correct({index: masks})
        assert not corrected.get_effusion()[index].any()
        assert not corrected.effusion_pixels[index].any()


def test_opacity_beside_metal_is_reported(graded):
    hu, index = graded.scan.hu.copy(), int(graded.slice_percent.argmax())
    box = graded.predictions.boxes[index]
    hu[index, box.top + 5 : box.top + 9, 78:94] = 3071
    result = analyse(replace(graded.scan, hu=hu))
    assert any("metal" in warning for warning in result.warnings)
    assert index in result.slices_to_check
