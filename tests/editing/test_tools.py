import numpy as np
import pytest
from scipy import ndimage

from napari_covid_severity import analyse, read_scan
from napari_covid_severity.editing.brush import (
    LESION,
    LUNG_AND_LESION,
    NO_LESION,
    NO_LUNG,
    BrushStroke,
    NothingToPaintError,
    Patch,
    apply_stroke,
)
from napari_covid_severity.editing.components import select_false_lung, select_lesion
from napari_covid_severity.editing.interpolation import interpolate_strokes
from napari_covid_severity.editing.region_growing import MAX_RADIUS_MM, grow_region
from napari_covid_severity.scan.sample import generate_chest

SHAPE, SPACING = (60, 128, 128), (5.0, 380 / 128, 380 / 128)
FINE_SPACING = (2.0, 2.0, 2.0)  # makes a one-voxel bridge thinner than the threshold


@pytest.fixture(scope="module")
def chest():
    """The HU volume and lung labels of a healthy synthetic chest."""
    return generate_chest(SHAPE, 0, 0, seed=0)[:2]


def make_sphere(center, radius_mm):
    axes = zip(np.indices(SHAPE, sparse=True), center, SPACING, strict=True)
    return sum(((index - origin) * mm) ** 2 for index, origin, mm in axes) <= radius_mm**2


def make_disc(center, radius_mm, plane=0):
    return make_sphere(center, radius_mm) & (np.indices(SHAPE, sparse=True)[plane] == center[plane])


def to_volume(*patches):
    mask = np.zeros(SHAPE, bool)
    for patch in patches:
        mask[patch.bounding_box] |= patch.mask
    return mask


def compute_dice(actual, expected):
    return 2 * np.sum(actual & expected) / (actual.sum() + expected.sum())


def interpolate_masks(shapes, brush=LUNG_AND_LESION, masks=None):
    masks = np.full(SHAPE, not brush.erases) if masks is None else masks
    strokes = [BrushStroke(brush, Patch.from_volume(shape)) for shape in shapes]
    return to_volume(*(patch for _, patch in interpolate_strokes(strokes, masks, masks, SPACING)))


@pytest.mark.parametrize("missing", ["bases", "right", "left", "both"])
@pytest.mark.parametrize("shift", [0, 5])
def test_new_lung_gets_correct_side(chest, missing, shift):
    hu, lungs = (np.roll(volume, shift, axis=2) for volume in chest)
    parts = {"bases": np.arange(60)[:, None, None] > 35, "right": lungs == 1, "left": lungs == 2}
    removed = (lungs > 0) & parts.get(missing, True)
    masks = lungs * ~removed, np.zeros_like(lungs)
    stroke = BrushStroke(LUNG_AND_LESION, Patch.from_volume(removed))
    apply_stroke(stroke, np.where(removed, 30, hu), *masks)
    np.testing.assert_array_equal(masks, [lungs, removed])


def test_lesion_brush_is_clipped_to_lung(chest):
    (hu, truth), covered = chest, make_sphere((30, 64, 20), 30)
    lungs, lesions = truth.copy(), np.zeros_like(truth)
    apply_stroke(BrushStroke(LESION, Patch.from_volume(covered)), hu, lungs, lesions)
    assert 0 < lesions.sum() < covered.sum()
    np.testing.assert_array_equal([lungs, lesions], [truth, covered & (truth > 0)])


def test_erasing_lung_erases_lesion(chest):
    (hu, truth), covered = chest, make_sphere((30, 64, 20), 30)
    lungs, lesions = truth.copy(), (covered & (truth > 0)).astype(np.uint8)
    apply_stroke(BrushStroke(NO_LUNG, Patch.from_volume(covered)), hu, lungs, lesions)
    np.testing.assert_array_equal([lungs, lesions], [truth * ~covered, 0 * truth])


@pytest.mark.parametrize("plane", range(3))
@pytest.mark.parametrize("brush", [LUNG_AND_LESION, NO_LESION])
def test_interpolation_follows_oblique_cone(plane, brush):
    start, direction = np.array([20, 50, 50]), np.where(np.arange(3) == plane, 1, 0.8)
    cone = [make_disc(start + n * direction, 15 + 2 * n, plane) for n in range(11)]
    interpolated = interpolate_masks([cone[0], cone[-1]], brush)
    assert compute_dice(interpolated, np.any(cone[1:-1], axis=0)) > 0.92
    assert not (interpolated & (cone[0] | cone[-1])).any()


def test_interpolation_skips_distant_shapes():
    discs = {index: make_disc((index, 60, 35), 20) for index in (*range(10, 21), 40)}
    interpolated = interpolate_masks([discs[10], make_disc((14, 60, 95), 20), discs[20], discs[40]])
    np.testing.assert_array_equal(interpolated, np.any([discs[n] for n in range(11, 20)], axis=0))


def test_interpolation_skips_erased_shapes():
    remaining, erased = make_disc((10, 60, 35), 20), make_disc((20, 60, 35), 20)
    assert not interpolate_masks([remaining, erased], masks=remaining).any()


@pytest.fixture(scope="module")
def lesions():
    """Two spheres connected by a one-voxel bridge, and a small separate sphere."""
    mask = make_sphere((30, 60, 30), 20) | make_sphere((30, 60, 50), 20)
    mask[30, 60, 30:50] = True
    return mask | make_sphere((10, 60, 90), 6)


def test_select_lesion_stops_at_thin_bridge(lesions):
    selected = to_volume(select_lesion(lesions, FINE_SPACING, np.array([30, 60, 25])))
    assert selected[make_sphere((30, 60, 30), 20)].all()
    assert not selected[make_sphere((30, 60, 50), 20)].any()


def test_select_small_lesion(lesions):
    selected = to_volume(select_lesion(lesions, FINE_SPACING, np.array([10, 60, 90])))
    np.testing.assert_array_equal(selected, make_sphere((10, 60, 90), 6))


def test_select_lesion_rejects_background(lesions):
    with pytest.raises(NothingToPaintError, match="no lesion"):
        select_lesion(lesions, FINE_SPACING, np.array([0, 0, 0]))


@pytest.fixture(scope="module")
def false_lungs(chest):
    """Lung labels that include the stomach and part of the liver, and those two masks."""
    truth = chest[1]
    stomach, liver = make_sphere((57, 60, 85), 15), make_sphere((47, 60, 42), 30) & (truth == 0)
    return truth + 2 * stomach + liver, stomach, liver


def test_select_false_lung(false_lungs):
    lungs, stomach, liver = false_lungs
    for voxel, expected in (((57, 60, 85), stomach), ((49, 60, 42), liver)):
        selected = select_false_lung(lungs, liver, SPACING, np.array(voxel))
        np.testing.assert_array_equal(to_volume(selected), expected)


def test_select_false_lung_rejects_true_lung(false_lungs):
    lungs, _, liver = false_lungs
    for lesions in (liver, lungs):
        with pytest.raises(NothingToPaintError, match="one piece with the lung"):
            select_false_lung(lungs, lesions, SPACING, np.array([30, 64, 35]))


@pytest.mark.parametrize(("density", "is_missed"), [(-550, False), (40, False), (40, True)])
def test_region_stops_at_chest_wall(chest, density, is_missed):
    (hu, lungs), voxel = chest, np.array([30, 80, 32])
    disease = make_sphere(voxel, 45) & (lungs > 0)
    hu = np.where(disease, density, hu)
    region = to_volume(grow_region(hu, lungs * ~(disease & is_missed), SPACING, voxel))
    assert compute_dice(region, disease) > 0.8
    assert not (region & ~ndimage.binary_dilation(lungs, iterations=2)).any()
    assert is_missed or lungs[region].all()


def test_region_radius_is_bounded(chest):
    (hu, lungs), voxel = chest, np.array([30, 64, 35])
    region = to_volume(grow_region(np.where(lungs, 40, hu), lungs, SPACING, voxel))
    assert make_sphere(voxel, MAX_RADIUS_MM + 1)[region].all()
    assert region[make_sphere(voxel, MAX_RADIUS_MM - 10) & (lungs == 1)].mean() > 0.95


@pytest.mark.parametrize("tissue", ["heart", "wall", "liver", "air", "lung"])
def test_region_growing_rejects_normal_tissue(chest, tissue):
    hu, lungs = chest
    seeds = {"heart": (39, 54, 70), "wall": (30, 64, 14), "liver": (52, 60, 42), "air": (0, 0, 0)}
    seeds["lung"] = np.unravel_index((hu * lungs).argmin(), SHAPE)
    with pytest.raises(NothingToPaintError):
        grow_region(hu, lungs, SPACING, np.array(seeds[tissue]))


@pytest.fixture(scope="module")
def consolidated(public_data):
    """A real scan with a consolidated lobe, and lung labels from which it is removed."""
    result = analyse(read_scan(public_data / "volumes" / "lung1-002_ct.nii.gz"))
    return result, result.lungs * (result.lesions == 0)


@pytest.mark.slow
def test_region_growing_recovers_real_consolidation(consolidated):
    result, lungs = consolidated
    patch = grow_region(result.scan.hu, lungs, result.scan.spacing, np.array([36, 139, 89]))
    assert result.lesions[patch.bounding_box][patch.mask].sum() > 0.7 * result.lesions.sum()
    assert np.mean(result.lungs[patch.bounding_box][patch.mask] == 0) < 0.15


@pytest.mark.slow
def test_region_growing_rejects_real_liver(consolidated):
    result, lungs = consolidated
    with pytest.raises(NothingToPaintError, match="not expected"):
        grow_region(result.scan.hu, lungs, result.scan.spacing, np.array([49, 125, 89]))
