"""The network predicts only some slices of a thin-slice scan, without affecting the result."""

from dataclasses import replace

import numpy as np
import pytest

from napari_covid_severity import analyse, analysis
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.segmentation.sampling import get_required_slices

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sampled():
    """The result for a chest at 1.25 mm, extended by 75 mm of abdomen."""
    chest = synthetic_scan((240, 96, 104), right=0.45, left=0.08)
    return analyse(replace(chest, hu=np.concatenate([chest.hu, chest.hu[-1:].repeat(60, axis=0)])))


def test_stride_is_finer_near_lung(sampled):
    is_required = get_required_slices(sampled.predictions)
    last_lung_index = np.flatnonzero(sampled.slice_has_lung)[-1]
    assert np.diff(np.flatnonzero(is_required[: last_lung_index + 8])).max() == 2
    assert is_required[-32:].sum() == 5


def test_sampling_matches_full_inference(sampled, monkeypatch):
    slice_count = len(sampled.scan.hu)
    monkeypatch.setattr(analysis, "get_required_slices", lambda _: np.ones(slice_count, bool))
    expected = analyse(sampled.scan)
    assert sampled.involvement_percent == pytest.approx(expected.involvement_percent, abs=0.5)
    assert np.mean(sampled.slice_classes == expected.slice_classes) > 0.95


def test_focus_changes_only_slice_order(sampled):
    model, batches = sampled.predictions.model, []
    predictions = analysis.run_inference(
        analysis.Analysis(sampled.scan, model).editor,
        analysis.create_backend(model, "cpu"),
        get_focus_index=lambda: 101,
        on_batch=batches.append,
        thread_count=1,
    )
    assert batches[0][0] == 101
    assert replace(sampled, predictions=predictions).slices == sampled.slices
    np.testing.assert_array_equal(predictions.lesions, sampled.lesions)
