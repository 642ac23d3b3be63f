"""Quality checks on masks with known errors."""

from dataclasses import replace

import pytest

from napari_covid_severity import analyse, read_scan
from napari_covid_severity.results.review import list_review_items
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.segmentation.editor import SegmentationEditor


def replace_masks(result, lungs, lesions):
    editor = SegmentationEditor(result.predictions)
    return replace(result, predictions=editor.replace_masks(lungs, lesions))


def test_valid_masks_pass(graded):
    assert (graded.warnings, graded.slices_to_check) == ([], [])


def test_tiny_lung_withholds_grade(graded):
    lungs, lesions = graded.lungs * (graded.lungs == 1), graded.lesions.copy()
    lungs[12, 80:82, 130:132], lesions[12, 80:82, 130:132] = 2, 1
    result = replace_masks(graded, lungs, lesions)
    assert (result.involvement_percent["left"], result.grade) == (100, None)
    assert "left lung" in result.no_grade_reason
    assert "removed cannot be told from one that is white" in result.no_grade_reason


@pytest.fixture(scope="module")
def short_lung_result(graded):
    lungs = graded.lungs.copy()
    for slab in (lungs[:8], lungs[15:]):
        slab[slab == 1] = 0
    return replace_masks(graded, lungs, graded.lesions)


def test_short_lung_withholds_grade(short_lung_result):
    assert "not a plausible pair" in short_lung_result.no_grade_reason


def test_short_lung_flags_missing_slices(short_lung_result):
    flagged = short_lung_result.slices_to_check
    assert {7, 15} <= set(short_lung_result.to_dict()["slices_to_check"])
    assert not set(flagged) & set(range(8, 15))
    assert list_review_items(short_lung_result)[0].slice_index in flagged


def test_unlabelled_dense_lung_withholds_grade_until_corrected():
    expected = analyse(synthetic_scan((24, 160, 176), right=0.7, left=0.1))
    result = replace_masks(expected, expected.lungs, expected.lesions * (expected.lungs == 2))
    assert result.grade is None
    assert "right lung is as dense as disease, but was not counted" in result.no_grade_reason
    masks = {index: expected.predictions.get_masks(index) for index in range(24)}
    corrected = SegmentationEditor(result.predictions).correct(masks)
    assert replace(result, predictions=corrected).grade == expected.grade


@pytest.mark.parametrize(("fraction", "is_withheld"), [(0.3, False), (0.95, True)])
def test_inferred_lung_is_reported(graded, fraction, is_withheld):
    inferred_pixels = graded.predictions.lung_pixels * (fraction, 0)
    predictions = replace(graded.predictions, inferred_pixels=inferred_pixels)
    result = replace(graded, predictions=predictions)
    assert (result.grade is None) == is_withheld
    expected = f"{fraction:.0%} of the right lung is hidden"
    assert sum(expected in warning for warning in result.warnings) == 1


@pytest.mark.parametrize(("name", "expected"), [("lung1-003", True), ("lidc0003", False)])
def test_low_lung_volumes_warning(public_data, name, expected):
    result = analyse(read_scan(public_data / "volumes" / f"{name}_ct.nii.gz"))
    assert any("low lung volumes" in warning for warning in result.warnings) == expected
