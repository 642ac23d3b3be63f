"""Measurements of lungs, zones and lobes, on masks with known volumes."""

from dataclasses import replace

import numpy as np
import pytest
from export.factories import (
    AFFINE,
    VOXEL_ML,
    correct_slice,
    make_box_chest,
    make_known_result,
    make_lobe_labels,
    replace_masks,
    replace_predictions,
    save_nifti,
)

from napari_covid_severity import Scan, ScanError, measure_regions, read_lobes
from napari_covid_severity.annotations import Annotations
from napari_covid_severity.lobes.estimation import LOBE_NAMES, compute_lobe_score
from napari_covid_severity.measurement.regions import compute_zone_weights
from napari_covid_severity.model.probability_maps import LESION


@pytest.fixture(scope="module")
def result():
    return make_known_result(make_box_chest())


@pytest.fixture(scope="module")
def regions(result):
    return measure_regions(result)


@pytest.fixture(scope="module")
def bases_result():
    """A result for a scan that covers only the lung bases."""
    return make_known_result(Scan(make_box_chest().hu[16:], AFFINE))


def measure_with_lobe_mask(result, labels, directory):
    return measure_regions(result, read_lobes(save_nifti(directory / "lobes.nii", labels), result))


def sum_right_lobes(regions):
    lobes = [regions[key] for key in LOBE_NAMES if key.startswith("right")]
    return np.sum([(lobe.lung_ml, lobe.involvement_ml) for lobe in lobes], axis=0)


def test_zone_involvement(regions):
    zones = [regions[f"right_{zone}_third"] for zone in ("upper", "middle", "lower")]
    assert [zone.involvement_percent for zone in zones] == [25, 0, 12.5]
    assert regions["left_lower_third"].involvement_percent == 2.5


def test_zones_divide_each_lung_separately(regions):
    for zone in ("upper", "middle", "lower"):
        assert regions[f"right_{zone}_third"].lung_ml == 2400 * VOXEL_ML
    assert regions["left_upper_third"].lung_ml == 2000 * VOXEL_ML


def test_lesion_composition(regions):
    assert regions["right"].ground_glass_ml == 600 * VOXEL_ML
    assert regions["right"].consolidation_percent == 33.33
    assert regions["right"].consolidation_of_lung_percent == round(100 * 300 / 7200, 2)


def test_mean_densities(regions, result):
    assert regions["right"].lesion_mean_hu == -300.7
    assert regions["right"].lung_mean_hu == round(result.scan.hu[result.lungs == 1].mean(), 1)


def test_lung_regions_match_result(regions, result):
    for side, percent in result.involvement_percent.items():
        assert regions[side].involvement_percent == percent
        assert regions[side].involvement_ml == result.involvement_ml[side]


def test_zone_weights_ignore_small_components():
    weights = compute_zone_weights(np.array([1, 0, 500, 500, 500, 500, 0]))
    np.testing.assert_allclose(weights.sum(axis=0), 1)
    np.testing.assert_allclose(weights[:, 2:6].sum(axis=1), 4 / 3)


def test_lesions_outside_lungs_are_ignored(result):
    corrected = correct_slice(result, 12, result.lungs[12], np.ones_like(result.lungs[12]))
    zone = measure_regions(corrected)["right_middle_third"]
    assert (zone.involvement_ml, zone.consolidation_ml) == (400 * VOXEL_ML, 0)


def test_unknown_spacing_has_no_volumes():
    regions = measure_regions(make_known_result(make_box_chest(spacing_known=False)))
    assert "_ml" not in str(regions.to_dict())
    assert regions["right"].involvement_percent == 12.5


def test_single_slice_has_no_zones():
    regions = measure_regions(make_known_result(Scan(make_box_chest().hu[7:8], AFFINE)))
    assert list(regions.by_key) == ["right", "left", "both"]


def test_lobe_score_thresholds():
    percents = [0, 0.01, 4.99, 5, 25, 25.01, 49.99, 50, 75, 75.01]
    assert list(map(compute_lobe_score, percents)) == [0, 1, 1, 2, 2, 3, 3, 4, 4, 5]


@pytest.mark.parametrize(
    "variant", ["lungmask", "total2", "total1", "directory", "flipped", "holes"]
)
def test_lobe_mask_formats(result, tmp_path, variant):
    labels = make_lobe_labels(result, {"total2": 10, "total1": 13}.get(variant, 1))
    path, affine = tmp_path / "lobes.nii.gz", AFFINE
    if variant.startswith("total"):
        labels[labels == 0] = 5  # TotalSegmentator's liver
    if variant == "holes":
        labels[result.lesions > 0] = 0
    if variant == "flipped":
        labels, affine = labels[::-1].astype("f4"), AFFINE @ np.diag([-1, 1, 1, 1])
        affine[2, 3] = -230
    save_nifti(path, labels, affine)
    if variant == "directory":
        path, names = tmp_path, ["upper_lobe_left", "lower_lobe_left"]
        names += ["upper_lobe_right", "middle_lobe_right", "lower_lobe_right"]
        for label, name in enumerate(names, start=1):
            save_nifti(path / f"lung_{name}.nii.gz", (labels == label).astype(np.uint8))
    regions = measure_regions(result, read_lobes(path, result))
    assert [regions[key].involvement_percent for key in LOBE_NAMES] == [25, 0, 12.5, 0, 2.08]
    assert regions.severity_score == 2 + 0 + 2 + 0 + 1


def test_in_plane_fissure_is_preserved(result, tmp_path):
    labels = make_lobe_labels(result)
    labels[3:9, 20:30, 5:25] = 4
    labels[3:9, 10:13, 5:10] = 0
    regions = measure_with_lobe_mask(result, labels, tmp_path)
    assert regions["right_upper_lobe"].involvement_percent == 50


def test_missing_lobe_has_no_severity_score(result, tmp_path):
    labels = make_lobe_labels(result)
    labels[labels == 4] = 5
    regions = measure_with_lobe_mask(result, labels, tmp_path)
    assert (regions["right_middle_lobe"].score, regions.severity_score) == (None, None)


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (lambda labels, result: result.lungs, "2 of the 5 lobes"),
        (lambda labels, result: labels[:, :, ::-1], "wrong lung"),
        (lambda labels, result: labels[::-1], "upside down"),
        (lambda labels, result: np.roll(labels, 14, axis=1), "another scan"),
        (lambda labels, result: result.scan.hu, "CT itself"),
        (lambda labels, result: np.stack([labels] * 2, -1), "one NIfTI volume"),
    ],
)
def test_invalid_lobe_mask_is_rejected(result, tmp_path, corrupt, expected):
    path = save_nifti(tmp_path / "lobes.nii", corrupt(make_lobe_labels(result), result))
    with pytest.raises(ScanError, match=expected):
        read_lobes(path, result)


@pytest.mark.parametrize(
    ("lesion_box", "peripheral", "posterior"),
    [
        (np.s_[:, :, :], 50, 50),
        (np.s_[:, 28:30, 5:25], 100, 100),
        (np.s_[:, 11:20, 5:6], 100, 0),
        (np.s_[6:, 25:27, 23:25], 100, 100),  # paravertebral
        (np.s_[6:, 16:19, 22:25], 0, 0),  # on the lung surface, but next to the heart
    ],
)
def test_lesion_distribution(result, lesion_box, peripheral, posterior):
    lesions = np.zeros_like(result.lesions)
    lesions[lesion_box] = 1
    right = measure_regions(replace_masks(result, result.lungs, lesions))["right"]
    actual = right.peripheral_percent, right.posterior_percent
    assert actual == pytest.approx((peripheral, posterior), abs=7)


@pytest.mark.parametrize(
    ("version", "split", "voxel_count"), [(2, "network", 900), (1, "density", 300)]
)
def test_network_split_applies_only_to_predicted_lesions(result, version, split, voxel_count):
    predictions, model = result.predictions, result.predictions.model
    probability_maps = np.stack(predictions.probability_maps)
    probability_maps[:12, ..., LESION] = 255  # covers the right lung's ground glass
    result = replace_predictions(
        result,
        model=replace(model, settings=replace(model.settings, format_version=version)),
        probability_maps=tuple(probability_maps),
        consolidation_maps=tuple(np.full_like(predictions.consolidation_maps, 255)),
    )
    regions = measure_regions(result)
    assert regions["both"].consolidation_ml == voxel_count * VOXEL_ML
    assert regions.consolidation_split == split


def test_estimated_lobes_sum_to_lung(regions):
    np.testing.assert_allclose(sum_right_lobes(regions), (1800, 225), atol=0.2)


def test_estimated_lobes_reflect_corrections(result):
    regions = measure_regions(correct_slice(result, 21, result.lungs[20], result.lungs[20]))
    np.testing.assert_allclose(sum_right_lobes(regions), (1900, 325), atol=0.2)
    percents = [regions[key].involvement_percent for key in LOBE_NAMES]
    assert regions.severity_score == sum(map(compute_lobe_score, percents))


def test_reader_grade_ct_0_scores_zero(result, regions):
    assert regions.severity_score > 0
    assert measure_regions(replace(result, opinion=Annotations("CT-0"))).severity_score == 0


def test_measured_grade_ct_0_scores_zero(result):
    lesions = np.zeros_like(result.lesions)
    lesions[4, 12, 7] = lesions[19, 28, 50] = 1
    result = replace_masks(result, result.lungs, lesions)
    regions = measure_regions(result)
    assert (result.grade, regions.severity_score) == ("CT-0", 0)
    assert [regions[key].score for key in LOBE_NAMES] == [0] * 5
    assert regions["both"].involvement_percent > 0


def test_partial_chest_has_no_estimated_lobes(bases_result):
    assert bases_result.lobes is None
    assert not measure_regions(bases_result).has_lobes


@pytest.mark.parametrize("has_lingula", [False, True])
def test_partial_chest_accepts_lobe_mask(bases_result, tmp_path, has_lingula):
    labels = np.array([0, 14, 11], np.uint8)[bases_result.lungs]
    if has_lingula:
        labels[:2, 10:14, 5:25], labels[3:5, 10:14, 35:55] = 13, 10
    regions = measure_with_lobe_mask(bases_result, labels, tmp_path)
    assert regions["left_upper_lobe"].lung_ml == 160 * VOXEL_ML * has_lingula
    assert regions["right_lower_lobe"].involvement_ml == 300 * VOXEL_ML
    assert {regions.severity_score, *(regions[key].score for key in LOBE_NAMES)} == {None}


def test_partial_chest_rejects_lung_mask(bases_result, tmp_path):
    with pytest.raises(ScanError, match="wrong lung"):
        measure_with_lobe_mask(bases_result, bases_result.lungs, tmp_path)
