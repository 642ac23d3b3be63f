from dataclasses import replace

import numpy as np
import pytest
from export.factories import make_box_chest

from napari_covid_severity import Reading, Scan, StorageError, analyse

LEFT_POINT, RIGHT_POINT = ("left oblique", 12, 20, 45), ("right oblique", 12, 20, 15)


@pytest.fixture
def reading(sample, graded):
    """The default reading of `sample`, with a grade, one label and most lesions erased."""
    reading = Reading(sample)
    reading.overrule("CT-4")
    reading.label({12: "CT-1", 13: "CT-3"})
    reading.label({13: None})
    reading.correct({n: (graded.lungs[n], np.zeros_like(graded.lungs[n])) for n in range(20)})
    return reading


def test_opening_creates_no_file(sample):
    assert not Reading(sample).path.exists()


def test_default_path_depends_only_on_pixels(sample):
    assert Reading(replace(sample, source="renamed")).path == Reading(sample).path


def test_reading_is_applied_to_result(reading, sample):
    result = analyse(sample, reading=reading.path)
    assert (result.grade, result.reader_grade) == ("CT-4", "CT-4")
    assert result.mask_grade in ("CT-0", "CT-1")
    assert (result.slices[12].grade, result.slices[12].model_grade) == ("CT-1", "CT-0")
    assert result.slices[13].reader_grade is None


def test_reading_is_not_applied_implicitly(reading, sample, graded):
    assert analyse(sample).grade == graded.grade


def test_reading_of_other_scan_is_rejected(reading, sample):
    with pytest.raises(StorageError, match="another scan"):
        analyse(Scan(sample.hu[..., ::-1], sample.affine), reading=reading.path)


def test_missing_reading_is_rejected(sample, tmp_path):
    with pytest.raises(StorageError, match="no reading"):
        analyse(sample, reading=tmp_path / "typo.reading")


@pytest.mark.parametrize(
    "point", [("left horizontal", 1, 1, 1), ("left oblique", 24, 1, 1), ("left oblique", 1, 1)]
)
def test_invalid_fissure_point_is_rejected(point):
    reading = Reading(make_box_chest())
    reading.move_fissures([LEFT_POINT])
    with pytest.raises(StorageError, match="Cannot move a fissure"):
        reading.move_fissures([point])
    assert reading.load_annotations().clicks == (LEFT_POINT,)


def test_merge_replaces_points_by_fissure(tmp_path):
    reading, other = (Reading(make_box_chest(), tmp_path / name) for name in "ab")
    reading.move_fissures([LEFT_POINT, RIGHT_POINT])
    other.move_fissures([replacement := ("right oblique", 9, 22, 15)])
    reading.take_in(other)
    assert reading.load_annotations().clicks == (LEFT_POINT, replacement)
