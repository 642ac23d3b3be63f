from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
from export.factories import AFFINE, make_box_chest, make_known_result, replace_masks
from followup.simulation import simulate_deeper_inspiration, simulate_progression, simulate_scaling

from napari_covid_severity import FollowUp, Scan, analyse, read_scan
from napari_covid_severity.followup.change import NEW, PERSISTENT, RESOLVED, VOLUME_KEYS
from napari_covid_severity.scan.sample import generate_chest, synthetic_scan

pytestmark = pytest.mark.slow

SHAPE = (40, 128, 128)


def make_result(scan, lungs, lesions):
    return replace_masks(make_known_result(scan), lungs, lesions)


@cache
def make_ground_truth(right=0.3, left=0.1, seed=0):
    """Return a synthetic chest with its true masks. Each `seed` is a different patient."""
    hu, lungs, lesions = generate_chest(SHAPE, right, left, seed)
    return make_result(Scan(hu, synthetic_scan((4, 32, 32)).affine / [10, 4, 4, 1]), lungs, lesions)


def deform_result(result, deform=simulate_deeper_inspiration):
    """Apply the same deformation to the scan and to its masks."""

    def deform_mask(mask):
        return deform(Scan(np.where(mask, -1000, 0), result.scan.affine)).hu < -520

    lungs = deform_mask(result.lungs == 1) + 2 * deform_mask(result.lungs == 2).astype(np.uint8)
    return make_result(deform(result.scan), lungs.clip(0, 2), deform_mask(result.lesions))


def crop_result(result, slices):
    scan = Scan(result.scan.hu[slices], result.scan.affine)
    return make_result(scan, result.lungs[slices], result.lesions[slices])


def get_volumes(follow_up):
    return [follow_up.volume(key) for key in VOLUME_KEYS]


def test_identical_scans_are_persistent():
    result = make_ground_truth()
    follow_up = FollowUp([result, result])
    assert get_volumes(follow_up) == [0, 0, result.involvement_ml["both"]]
    assert np.array_equal(follow_up.map.labels[1], PERSISTENT * result.lesions)


def test_registration_uses_given_executor():
    result = make_known_result(make_box_chest())
    with ThreadPoolExecutor(1) as pool:
        executor = Mock(wraps=pool)
        assert FollowUp([result, result], executor=executor).failure is None
    executor.submit.assert_called_once()


@pytest.fixture(scope="module", params=[simulate_scaling, simulate_deeper_inspiration])
def unchanged(request):
    return FollowUp([make_ground_truth(), deform_result(make_ground_truth(), request.param)])


def test_deformation_is_not_change(unchanged):
    new, resolved, persistent = get_volumes(unchanged)
    assert max(new, resolved) < 0.1 * persistent


def test_registration_is_invertible(unchanged):
    points = np.argwhere(unchanged.results[1].lungs)[::99] * make_ground_truth().scan.spacing
    registration = unchanged.map.registration
    assert np.abs(registration.map_to_last(registration.map_to_first(points)) - points).max() < 1


@pytest.fixture(scope="module")
def mixed():
    """Progression on the right and resolution on the left, at a deeper inspiration."""
    return FollowUp([make_ground_truth(0.15, 0.3), deform_result(make_ground_truth(0.3, 0.15))])


def test_progression_is_measured(mixed):
    before, after = make_ground_truth(0.15, 0.3), make_ground_truth(0.3, 0.15)
    increase = after.involvement_ml["right"] - before.involvement_ml["right"]
    expansion = mixed.results[1].involvement_ml["right"] / after.involvement_ml["right"]
    assert mixed.volume("new_ml", "right") == pytest.approx(increase * expansion, rel=0.2)
    assert mixed.volume("resolved_ml", "right") < 0.1 * increase


def test_resolution_is_measured(mixed):
    before, after = make_ground_truth(0.15, 0.3), make_ground_truth(0.3, 0.15)
    decrease = before.involvement_ml["left"] - after.involvement_ml["left"]
    assert mixed.volume("resolved_ml", "left") == pytest.approx(decrease, rel=0.2)
    assert mixed.volume("new_ml", "left") < 0.1 * decrease


def test_change_is_labelled_on_its_own_scan(mixed):
    assert NEW not in mixed.map.labels[0]
    assert RESOLVED not in mixed.map.labels[1]


def test_change_volumes_sum_to_involvement(mixed):
    for key in mixed.keys:
        total = mixed.volume("new_ml", key) + mixed.volume("persistent_ml", key)
        assert total == pytest.approx(mixed.regions[1][key].involvement_ml, abs=0.2), key


def test_lobe_volumes_sum_to_total(mixed):
    volumes = [mixed.volume("resolved_ml", key) for key in mixed.keys if key.endswith("lobe")]
    assert len(volumes) == 5
    assert sum(volumes) == pytest.approx(mixed.volume("resolved_ml"), abs=0.3)


def test_all_disease_is_new_after_normal_scan():
    follow_up = FollowUp([make_ground_truth(0, 0), make_ground_truth()])
    assert get_volumes(follow_up) == [make_ground_truth().involvement_ml["both"], 0, 0]


def test_different_patients_fail_registration():
    follow_up = FollowUp([make_ground_truth(), make_ground_truth(seed=1)])
    assert "Registration failed: the vessels" in follow_up.warnings[1]
    assert get_volumes(follow_up) == [None] * 3
    assert not any(labels.any() for labels in follow_up.map.labels)
    assert follow_up.change("both") is not None


def test_missing_lung_fails_registration():
    complete = make_known_result(make_box_chest())
    stripes = np.indices(complete.lungs.shape).sum(0) % 6 < 3
    partial = make_result(complete.scan, (complete.lungs == 1) & stripes, complete.lesions)
    assert "outlines" in FollowUp([complete, partial]).map.quality.failure


def test_disease_outside_prior_is_not_new():
    result = make_ground_truth()
    follow_up = FollowUp([crop_result(result, np.s_[:20]), result])
    outside_ml = result.predictions.lesion_pixels[20:].sum() * result.voxel_ml
    assert follow_up.volume("new_ml") < 0.02 * outside_ml
    assert follow_up.map.not_compared_ml == pytest.approx(outside_ml, rel=0.05)
    assert "where the other scan does not reach" in " ".join(follow_up.warnings)


@pytest.mark.parametrize("slices", [np.s_[:15], np.s_[12:14]])
def test_disjoint_scans_fail_registration(slices):
    apices, bases = (crop_result(make_ground_truth(), part) for part in (slices, np.s_[22:]))
    assert FollowUp([apices, bases]).map.quality.failure


def test_unknown_spacing_gives_map_without_volumes():
    result = make_known_result(Scan(make_box_chest().hu, AFFINE, spacing_known=False))
    follow_up = FollowUp([result, result])
    assert follow_up.map.labels[1].any()
    assert get_volumes(follow_up) == [None] * 3


@pytest.fixture(scope="module")
def real_pair(public_data):
    first = analyse(read_scan(public_data / "volumes/corona002_ct.nii.gz"))
    return first, analyse(simulate_deeper_inspiration(first.scan))


def test_real_scan_deformation_is_not_change(real_pair):
    new, resolved, persistent = get_volumes(FollowUp(real_pair))
    assert max(new, resolved) < persistent / 4


def test_real_scan_progression_is_measured(real_pair):
    first, second = real_pair
    progressed = analyse(simulate_progression(second)[0])
    increase = progressed.involvement_ml["both"] - second.involvement_ml["both"]
    assert FollowUp([first, progressed]).volume("new_ml") == pytest.approx(increase, rel=0.25)
