import pickle
import subprocess
import sys
from dataclasses import replace
from itertools import permutations, product
from types import SimpleNamespace

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from nibabel.eulerangles import euler2mat
from scan.builders import assert_scans_equal, get_marker_position, make_phantom, reorient_scan
from scipy.ndimage import affine_transform

from napari_covid_severity.scan import AmbiguousScanError, Choice, Scan, ScanError

ORIENTATION_CODES = [
    "".join(code) for axes in permutations(["RL", "AP", "SI"]) for code in product(*axes)
]


@pytest.mark.parametrize("code", ORIENTATION_CODES)
def test_axis_order_round_trip(code):
    rng = np.random.default_rng(ORIENTATION_CODES.index(code))
    expected = make_phantom(spacing=rng.uniform(0.4, 6, 3))
    array, affine = reorient_scan(expected, code)
    scan = Scan(array.astype(rng.choice(["f4", ">f8", "i4", ">i2"])), affine)
    assert_scans_equal(scan, expected)
    assert scan.hu.dtype == np.int16 and scan.hu.flags.c_contiguous
    assert scan.fingerprint == expected.fingerprint
    exported, exported_affine = scan.to_source_grid(scan.hu)
    np.testing.assert_array_equal(exported, array)
    np.testing.assert_allclose(exported_affine, affine)
    np.testing.assert_array_equal(scan.from_source_grid(array > 350, affine), scan.hu > 350)


def test_canonical_input_is_not_copied(chest):
    assert Scan(chest.hu, chest.affine).hu is chest.hu


def test_geometry_properties(chest):
    assert chest.spacing == (5, 4, 3.5)
    assert chest.positions_mm[:2].tolist() == [-110, -115]
    assert not chest.is_single_slice


def test_fingerprint_depends_on_pixels(chest):
    changed = chest.hu.copy()
    changed[3, 4, 5] += 1
    assert Scan(changed, chest.affine).fingerprint != chest.fingerprint


def test_fingerprint_depends_on_shape(chest):
    assert Scan(chest.hu.reshape(24, 20, 48), chest.affine).fingerprint != chest.fingerprint


@pytest.mark.parametrize(("padding", "dtype"), [(np.nan, "f4"), (-3024, "i2"), (-32768, "i2")])
def test_padding_becomes_air_in_copy(chest, padding, dtype):
    array = chest.hu.astype(dtype)
    array[:, :3] = padding
    before = array.copy()
    assert (Scan(array, chest.affine).hu[:, :3] == -1024).all()
    np.testing.assert_array_equal(array, before)


@pytest.fixture(scope="module", params=range(4))
def oblique(request):
    """A `scan` built from the `array` of `upright`, with `rotation` applied to its affine."""
    upright = make_phantom(shape=(30, 40, 48))
    rotation = from_matvec(euler2mat(*np.random.default_rng(request.param).uniform(-0.3, 0.3, 3)))
    array, affine = reorient_scan(upright, "RAS")
    scan = Scan(array, affine := rotation @ affine)
    return SimpleNamespace(
        scan=scan, upright=upright, rotation=rotation, array=array, affine=affine
    )


def test_oblique_scan_is_resampled(oblique):
    scan, upright = oblique.scan, oblique.upright
    assert "resampled" in scan.warnings[0]
    np.testing.assert_allclose(scan.affine[:3, :3], upright.affine[:3, :3], atol=1e-9)
    expected = apply_affine(oblique.rotation, get_marker_position(upright))
    np.testing.assert_allclose(get_marker_position(scan), expected, atol=1)


def test_mask_maps_to_oblique_grid(oblique):
    mask, affine = oblique.scan.to_source_grid((oblique.scan.hu > 0).astype(np.uint8) * 2)
    np.testing.assert_allclose(affine, oblique.affine)
    assert set(np.unique(mask)) == {0, 2}
    assert np.mean((mask == 2) == (oblique.array > 0)) > 0.9


def test_heatmap_is_interpolated_to_oblique_grid(oblique):
    heatmap, _ = oblique.scan.to_source_grid((oblique.scan.hu > 0).astype(np.float16), smooth=True)
    assert heatmap.shape == oblique.array.shape
    assert ((heatmap > 0.1) & (heatmap < 0.9)).any()


def test_replace_preserves_source_grid(oblique):
    copy = replace(oblique.scan, source="x")
    assert copy.to_source_grid(copy.hu)[0].shape == oblique.array.shape


def test_resamples_coarse_cropped_labels(chest):
    labels = np.arange(1, 4, dtype=np.uint8).reshape(3, 1, 1) * np.ones((1, 40, 48), np.uint8)
    affine = chest.affine @ from_matvec(np.diag([3, 1, 1]), [2, 0, 0])
    resampled = chest.from_source_grid(labels, affine)
    assert resampled[:, 5, 5].tolist() == [0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda hu, affine: (hu[0], affine), "3 dimensions"),
        (lambda hu, affine: (hu[:0], affine), "3 dimensions"),
        (lambda hu, affine: (hu.astype(complex), affine), "real number"),
        (lambda hu, affine: (hu, affine[:3]), "4 x 4"),
        (lambda hu, affine: (hu, affine * [0, 1, 1, 1]), "no spacing"),
        (lambda hu, affine: (hu, affine[:, [0, 0, 2, 3]]), "no direction"),
        (lambda hu, affine: (hu, affine * np.nan), "geometry"),
        (lambda hu, affine: (hu[:, 20:21], affine), "coronal"),
    ],
)
def test_rejects_invalid_input(chest, change, message):
    with pytest.raises(ScanError, match=message):
        Scan(*change(chest.hu, chest.affine))


def test_errors_are_picklable():
    choices = [Choice("Yes", {"lung_window": True})]
    error = pickle.loads(pickle.dumps(AmbiguousScanError("Add it.", "Is it?", choices)))
    assert (str(error), error.question, error.choices) == ("Add it.", "Is it?", choices)
    assert str(pickle.loads(pickle.dumps(ScanError("No.")))) == "No."


def test_scan_is_picklable(chest):
    assert_scans_equal(pickle.loads(pickle.dumps(chest)), chest)


def test_import_loads_no_format_library():
    code = "import sys, napari_covid_severity.scan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"pydicom", "nibabel", "scipy", "PIL", "imagecodecs", "torch", "napari", "qtpy"}
    assert not heavy.intersection(loaded)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("code", ["LPS", "RAS", "SPL"])
def test_row_sampler_matches_voxel_sampler(code, smooth, sample):
    values, affine = reorient_scan(sample, code)
    affine[2] += 0.25 * affine[1]
    scan = Scan(values, affine)
    heatmap = np.random.default_rng(0).integers(0, 256, scan.hu.shape, np.uint8)
    by_rows, by_voxels = (
        scan.to_source_grid(v, smooth=smooth)[0] for v in (heatmap, heatmap.astype(int))
    )
    np.testing.assert_allclose(by_rows, by_voxels, atol=smooth)


@pytest.mark.parametrize("shear", [0.25, 0.5, -0.194380309])
def test_tilted_scan_rounds_like_scipy(shear, sample):
    hu, affine = sample.hu.copy(), sample.affine.copy()
    hu[2:5, 20:30, 20:30] = np.random.default_rng(0).integers(0, 2**15, (3, 10, 10))  # metal
    affine[2] += shear * affine[1]
    scan = Scan(hu, affine)
    to_volume, compared_count = (np.linalg.inv(affine) @ scan.affine)[:3], 0
    for index, plane in enumerate(scan.hu):
        origin, expected = to_volume @ [index, 0, 0, 1], np.empty_like(plane[None])
        affine_transform(hu, to_volume[:, :3], origin, output=expected, order=1, mode="nearest")
        is_inside = (plane != -1024).any(axis=1)
        np.testing.assert_array_equal(plane[is_inside], expected[0, is_inside])
        compared_count += plane[is_inside].size
    assert compared_count > 0.8 * hu.size
