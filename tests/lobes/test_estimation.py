"""Lobe estimation, fissure detection and the reader's fissure points."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_covid_severity import estimate_lobes
from napari_covid_severity.annotations import FISSURES, FissurePoint
from napari_covid_severity.lobes.estimation import segment_lobes
from napari_covid_severity.scan.sample import generate_chest

SPACING = 5.0, 3.96, 3.39
THIN_SPACING = np.divide(SPACING, (3, 2, 2))
SIDE_BY_LOBE = np.array([0, 2, 2, 1, 1, 1], np.uint8)


@pytest.fixture(scope="module")
def lungs():
    return generate_chest((60, 96, 112), 0, 0, seed=0)[1]


@pytest.fixture(scope="module")
def lobes(lungs):
    return estimate_lobes(lungs, SPACING)


def find_top_slice(lobes, label, row, column):
    return int(np.argmax(lobes[:, row, column] == label))


def test_lobes_partition_lungs(lungs, lobes):
    assert lobes.dtype == np.uint8
    np.testing.assert_array_equal(SIDE_BY_LOBE[lobes], lungs)


def test_lobe_centroids_are_anatomical(lobes):
    centroids = [np.argwhere(lobes == label).mean(axis=0) for label in range(1, 6)]
    inferior, posterior, _ = np.transpose(centroids)
    assert inferior[0] < inferior[1]
    assert inferior[2] < min(inferior[3], inferior[4])
    assert posterior[3] < posterior[4]


def test_invariant_to_array_type(lungs, lobes):
    for converted in (lungs.astype(np.int64), np.asfortranarray(lungs, np.float32)):
        np.testing.assert_array_equal(estimate_lobes(converted, SPACING), lobes)


def test_invariant_to_voxel_size(lungs, lobes):
    finer = estimate_lobes(lungs.repeat(3, 0).repeat(3, 2), np.divide(SPACING, (3, 1, 3)))
    assert np.mean((finer[1::3, :, 1::3] == lobes)[lungs > 0]) > 0.97


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.tuples(*[st.integers(1, 40)] * 3),
    st.sampled_from([0, 0.002, 0.6]),
    st.lists(st.tuples(st.sampled_from(FISSURES), *[st.floats(0, 0.99)] * 3), max_size=6),
)
def test_lobes_partition_arbitrary_masks(shape, fraction, relative_points):
    random = np.random.default_rng(0)
    lungs = (random.integers(1, 3, shape) * (random.random(shape) < fraction)).astype(np.uint8)
    points = [
        FissurePoint(name, *np.multiply(position, shape).astype(int))
        for name, *position in relative_points
    ]
    np.testing.assert_array_equal(SIDE_BY_LOBE[segment_lobes(lungs, (4, 3, 2), points)], lungs)


def test_single_lung(lungs):
    assert set(np.unique(estimate_lobes(lungs * (lungs == 2), SPACING))) == {0, 1, 2}


@pytest.mark.parametrize(
    ("corrupt", "spacing", "message"),
    [
        (lambda lungs: lungs[30], SPACING, "3 dimensions"),
        (lambda lungs: lungs * 2, SPACING, "1 for the right"),
        (lambda lungs: lungs - 1.0, SPACING, "1 for the right"),
        (lambda lungs: lungs / 2, SPACING, "1 for the right"),
        (lambda lungs: lungs > 0, SPACING, "1 for the right"),
        (lambda lungs: lungs.clip(0, 1), SPACING, "covers both lungs"),
        (lambda lungs: lungs[..., ::-1], SPACING, "Swap the labels"),
        *((np.copy, value, "spacing") for value in (2, (2, 2), (0, 2, 2), (np.nan, 2, 2), "2mm")),
    ],
)
def test_invalid_input_is_rejected(lungs, corrupt, spacing, message):
    with pytest.raises(ValueError, match=message):
        estimate_lobes(corrupt(lungs), spacing)


@pytest.fixture(
    scope="module",
    params=[
        ("left oblique", 76, (48, 54), (1,), 2),
        ("right oblique", 30, (52, 58), (3, 4), 5),
        ("right horizontal", 30, (33, 38), (3,), 4),
    ],
    ids=lambda case: case[0],
)
def edit(request, lungs, lobes):
    """One fissure raised by four slices at two points."""
    fissure, column, rows, above, below = request.param
    points = [
        FissurePoint(fissure, find_top_slice(lobes, below, row, column) - 4, row, column)
        for row in rows
    ]
    edited = segment_lobes(lungs, SPACING, points)
    return SimpleNamespace(points=points, lobes=edited, above=above, below=below)


def test_fissure_passes_through_points(edit):
    for _, index, row, column in edit.points:
        assert abs(find_top_slice(edit.lobes, edit.below, row, column) - index) <= 1


def test_fissure_edit_extends_to_neighbours(edit, lobes):
    for _, _, row, column in edit.points:
        before, after = (
            find_top_slice(v, edit.below, row, column + 5) for v in (lobes, edit.lobes)
        )
        assert after <= before - 2


def test_fissure_edit_changes_only_adjacent_lobes(edit, lobes):
    assert set(np.unique(edit.lobes[edit.lobes != lobes])) <= {*edit.above, edit.below}


def test_later_point_supersedes_duplicate(edit, lungs):
    superseded = edit.points[0]._replace(slice=edit.points[0].slice + 1)
    actual = segment_lobes(lungs, SPACING, [superseded, *edit.points])
    np.testing.assert_array_equal(actual, edit.lobes)


@pytest.fixture(scope="module")
def thin(lungs):
    """A thin-slice scan: `noise` shows no fissure, and `hu` shows a displaced left oblique one."""
    lungs = lungs.repeat(3, 0).repeat(2, 1).repeat(2, 2)
    estimate = estimate_lobes(lungs, THIN_SPACING)
    noise = np.where(lungs, np.random.default_rng(0).normal(-850, 30, lungs.shape), 40).astype("i2")
    point = FissurePoint("left oblique", find_top_slice(estimate, 2, 100, 164) + 12, 100, 164)
    truth, hu = segment_lobes(lungs, THIN_SPACING, [point]), noise.copy()
    hu[(truth == 2) & (np.roll(truth, 1, 0) == 1)] += 150
    hu[(truth == 2) & (np.roll(truth, 1, 1) == 1)] = -700
    return SimpleNamespace(lungs=lungs, estimate=estimate, noise=noise, hu=hu, truth=truth)


def test_noise_does_not_move_fissures(thin):
    actual = segment_lobes(thin.lungs, THIN_SPACING, hu=thin.noise)
    np.testing.assert_array_equal(actual, thin.estimate)


def test_only_visible_fissure_is_refined(thin):
    refined = segment_lobes(thin.lungs, THIN_SPACING, hu=thin.hu)
    assert np.sum(refined != thin.truth) < 0.3 * np.sum(thin.estimate != thin.truth)
    np.testing.assert_array_equal(refined[thin.lungs == 1], thin.estimate[thin.lungs == 1])


def test_reader_point_overrides_detection(thin):
    points = [FissurePoint("left oblique", 70, 110, 164)]
    lobes = segment_lobes(thin.lungs, THIN_SPACING, points, thin.hu)
    assert (lobes[68, 110, 164], lobes[72, 110, 164]) == (1, 2)


@pytest.mark.slow
def test_dice_on_validation_patients(public_data):
    from training.public_data import load_lobe_masks

    dice = []
    for truth, spacing in load_lobe_masks(public_data, validation=True):
        lobes = estimate_lobes(SIDE_BY_LOBE[truth], spacing)
        intersection, predicted, expected = (
            np.bincount(labels.ravel())[1:] for labels in (lobes[lobes == truth], lobes, truth)
        )
        dice.append(2 * intersection / (predicted + expected))
    assert np.mean(dice) > 0.88
    assert np.mean(dice, axis=0)[3] > 0.72
