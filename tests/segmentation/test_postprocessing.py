"""3-D postprocessing of probability maps with the errors that a slice network makes."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from napari_covid_severity import Result, Scan, analyse, read_scan
from napari_covid_severity.model.probability_maps import DENSITY, LEFT_SIDE, LESION, LUNG
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.segmentation.editor import SegmentationEditor


@pytest.fixture(scope="module")
def clear():
    return analyse(synthetic_scan((150, 128, 128), right=0, left=0))


@pytest.fixture(scope="module")
def healthy(public_data):
    return analyse(read_scan(public_data / "volumes" / "lidc0003_ct.nii.gz"))


def copy_maps(result):
    return np.stack(result.predictions.probability_maps)


def postprocess_maps(result, maps):
    editor = SegmentationEditor(replace(result.predictions, probability_maps=tuple(maps)))
    return Result(editor.postprocess(), result.prototypes)


def add_lesion(result, slices):
    maps = copy_maps(result)
    maps[slices, 80:110, 30:50, LESION] = maps[slices, 80:110, 30:50, LUNG]
    return postprocess_maps(result, maps)


def test_removes_single_slice_lesion(clear):
    assert add_lesion(clear, 50).slice_percent[50] < 0.5


def test_keeps_multi_slice_lesion(clear):
    assert add_lesion(clear, slice(70, 80)).slice_percent[71:79].min() > 4


def test_removes_disconnected_lung(clear):
    maps = copy_maps(clear)
    maps[139:149, 62:78, 44:60, LUNG] = 255
    np.testing.assert_array_equal(postprocess_maps(clear, maps).lungs[132:], clear.lungs[132:])


@pytest.mark.parametrize(("added_hu", "percent"), [(100, 0), (250, 100)])
def test_diffuse_density_is_ground_glass(clear, added_hu, percent):
    maps = copy_maps(clear)
    right = (maps[..., LUNG] > 127) & (maps[..., LEFT_SIDE] < 128)
    maps[..., DENSITY][right] = (maps[..., DENSITY] + added_hu / 1500 * 255).clip(0, 255)[right]
    actual = postprocess_maps(clear, maps).involvement_percent
    assert (actual["right"], actual["left"]) == pytest.approx((percent, 0), abs=4)


def test_removes_partial_volume_at_dome(clear):
    maps = copy_maps(clear)
    maps[100:-2, ..., LESION] = np.minimum(maps[100:-2, ..., LUNG], ~maps[102:, ..., LUNG])
    assert postprocess_maps(clear, maps).involvement_percent["both"] < 0.3


def test_removes_consolidation_below_diaphragm(healthy):
    maps = copy_maps(healthy)
    lung = maps[..., LUNG] > 127
    below = np.roll(lung, 5, axis=0) & ~lung & (maps[..., DENSITY] > 200)
    below[: len(lung) // 2] = False
    maps[below, :2] = 255
    added_percent = 100 * below.sum() / (below.sum() + lung.sum())
    assert added_percent > 9
    assert postprocess_maps(healthy, maps).involvement_percent["both"] < 0.6 * added_percent


def test_removes_trachea_from_lung(healthy):
    maps = copy_maps(healthy)
    index = np.flatnonzero(healthy.slice_has_lung)[8]
    centre = maps[index, 40:110, 70:90]
    trachea = ndimage.binary_opening((centre[..., DENSITY] < 80) & (centre[..., LUNG] < 128))
    assert trachea.sum() > 20
    centre[trachea, LUNG] = 255
    added = postprocess_maps(healthy, maps).lungs[index] > healthy.lungs[index]
    assert added.sum() < 0.2 * trachea.sum()


class TestConsolidatedBase:
    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, healthy):
        right = healthy.lungs == 1
        first = np.searchsorted(right.sum(axis=(1, 2)).cumsum(), right.sum() * 0.6)
        base = right & (np.arange(len(right)) >= first)[:, None, None]
        result = analyse(Scan(np.where(base, 30, healthy.scan.hu), healthy.scan.affine))
        return result, first, 100 * base.sum() / right.sum()

    @pytest.fixture(scope="class")
    @classmethod
    def inferred(cls, case):
        """The result if the slice network misses 25 mm of the base."""
        result, first, _ = case
        maps = copy_maps(result)
        slab = maps[first + 1 : first + 6]
        slab[..., :2][slab[..., LEFT_SIDE] < 128] = 0
        return postprocess_maps(result, maps)

    def test_is_measured(self, case):
        result, _, percent = case
        assert result.involvement_percent["right"] == pytest.approx(percent, abs=5)

    def test_is_inferred_when_missed(self, case, inferred):
        _, first, percent = case
        assert 0.6 * percent < inferred.involvement_percent["right"] < percent + 10
        assert inferred.involvement_percent["left"] < 2
        assert inferred.grade == "CT-2"
        assert inferred.slices[first + 2].grade in ("CT-1", "CT-2")

    def test_inference_is_reported(self, inferred):
        assert any("inferred from the lungs' shape" in warning for warning in inferred.warnings)
