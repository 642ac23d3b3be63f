import pickle
import tracemalloc
import weakref
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from napari_covid_severity import Result, Scan
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.segmentation.predictions import ScanPredictions


@pytest.fixture
def editor(graded):
    return SegmentationEditor(graded.predictions)


def fill_with_lesion(editor, index):
    lungs = editor.predictions.get_masks(index).lungs
    return editor.correct({index: (lungs, lungs > 0)})


def assert_predictions_equal(actual, expected):
    counts = "lung_pixels", "lesion_pixels", "inferred_pixels", "dense_unlabelled_pixels"
    for name in ("lungs", "lesions", "corrected", "embeddings", "feature_maps", *counts):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


def test_correction_updates_counts(editor, graded):
    predictions = fill_with_lesion(editor, 12)
    assert predictions is editor.predictions
    assert predictions.revision > graded.predictions.revision
    assert np.flatnonzero(predictions.corrected).tolist() == [12]
    np.testing.assert_array_equal(predictions.lesion_pixels[12], predictions.lung_pixels[12])


def test_earlier_result_is_unchanged(editor, graded):
    result = Result(fill_with_lesion(editor, 12), graded.prototypes)
    lesions = result.predictions.lesions
    expected = lesions.copy()
    editor.revert([12])
    assert not np.array_equal(fill_with_lesion(editor, 13).lesions, expected)
    np.testing.assert_array_equal(lesions, expected)
    np.testing.assert_array_equal(result.lesions, expected)
    assert result.slice_percent[12] == 100 > result.slice_percent[13]


def test_correction_copies_input(editor, graded):
    lesions = np.zeros_like(graded.lesions[12])
    predictions = editor.correct({12: (graded.lungs[12], lesions)})
    lesions[:] = 1
    assert not predictions.lesions[12].any()


@pytest.mark.parametrize("is_pickled", [False, True])
def test_arrays_are_read_only(editor, graded, is_pickled):
    predictions = fill_with_lesion(editor, 12)
    if is_pickled:
        predictions = pickle.loads(pickle.dumps(predictions, protocol=5))
        assert_predictions_equal(predictions, editor.predictions)
    result = Result(predictions, graded.prototypes)
    values = [result.lungs, result.lesions, result.lobes, result.slice_classes]
    for value in (predictions.get_masks(12), *vars(predictions).values()):
        values += value if isinstance(value, tuple) else [value]
    assert not any(value.flags.writeable for value in values if isinstance(value, np.ndarray))
    with pytest.raises(FrozenInstanceError):
        predictions.complete = False


def test_revert_restores_automatic_state(graded):
    original = replace(graded.predictions, inferred_pixels=graded.predictions.lung_pixels / 10)
    editor = SegmentationEditor(original)
    assert not fill_with_lesion(editor, 12).inferred_pixels[12].any()
    editor.correct({12: np.zeros((2, *graded.lungs.shape[1:]))})
    np.testing.assert_array_equal(editor.get_automatic_masks(12), original.get_masks(12))
    assert_predictions_equal(editor.revert([12]), original)
    assert editor.predictions.reverted[12]


def test_automatic_masks_do_not_overwrite_corrections(editor, graded):
    expected = fill_with_lesion(editor, 12).get_masks(12)
    empty = np.zeros_like(graded.lungs)
    editor.replace_masks(graded.lungs, empty)
    predictions = editor.restore_masks({12: (empty[12], empty[12])}, {12: (5, 5)})
    np.testing.assert_array_equal(predictions.get_masks(12), expected)
    assert np.flatnonzero(predictions.lesion_pixels.any(axis=1)).tolist() == [12]
    assert not editor.revert([12]).lesions.any()


def test_wrong_shape_is_rejected(editor, graded):
    masks = {11: graded.predictions.get_masks(12), 12: (graded.lungs[12], np.zeros((3, 3)))}
    with pytest.raises(ValueError, match=r"lesions has shape \(3, 3\); expected \(160, 176\)"):
        editor.correct(masks)
    assert editor.predictions is graded.predictions


def test_correction_does_not_copy_volume(graded):
    scan = Scan(graded.scan.hu.repeat(40, axis=0), graded.scan.affine)
    editor = SegmentationEditor(ScanPredictions.create_empty(scan, graded.predictions.model))
    tracemalloc.start()
    editor.correct({500: graded.predictions.get_masks(12)}).get_masks(500)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < scan.hu.size / 10


def test_superseded_volume_is_freed(editor):
    reference = weakref.ref(fill_with_lesion(editor, 12).lesions.base)
    assert reference() is not None
    assert fill_with_lesion(editor, 13).lesions.any()
    assert reference() is None
