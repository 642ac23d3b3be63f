import nibabel as nib
import numpy as np
import pytest
from scan.builders import assert_scans_equal, reorient_scan, write_nifti

from napari_covid_severity.scan import (
    LUNG_WINDOW,
    AmbiguousScanError,
    ScanError,
    list_series,
    looks_like_ct,
    read_scan,
)
from napari_covid_severity.scan.readers import nifti


def get_ambiguity_error(path):
    with pytest.raises(AmbiguousScanError) as raised:
        read_scan(path)
    assert looks_like_ct(path)
    return raised.value


@pytest.mark.parametrize("code", ["RAS", "LPS", "LAI", "IRP", "ASL"])
def test_geometry_round_trip(chest, tmp_path, code, monkeypatch):
    monkeypatch.setattr(nifti, "SLAB_VOXEL_COUNT", 10_000)
    array, affine = reorient_scan(chest, code)
    path = write_nifti(tmp_path / "a.b.nii.gz", array, affine)
    scan = read_scan(path)
    assert_scans_equal(scan, chest)
    exported, exported_affine = scan.to_source_grid(scan.hu)
    np.testing.assert_array_equal(exported, array)
    np.testing.assert_array_equal(exported_affine, nib.load(path).affine)
    assert (scan.warnings, scan.dicom, list_series(path)) == ((), None, [])


@pytest.mark.parametrize(
    ("image_class", "name", "byte_order"),
    [
        (nib.Nifti2Image, "a.nii", "<"),
        (nib.Nifti1Image, "A.NII", ">"),
        (nib.Nifti1Pair, "a.hdr", "<"),
        (nib.Nifti1Pair, "a.img.gz", "<"),
    ],
)
def test_reads_file_variants(chest, tmp_path, image_class, name, byte_order):
    header = image_class.header_class(endianness=byte_order)
    image_class(chest.hu[..., np.newaxis], chest.affine, header).to_filename(tmp_path / name)
    assert_scans_equal(read_scan(tmp_path / name), chest)


def test_applies_scl_slope(chest, tmp_path):
    stored = (chest.hu + 1100).astype("u2") * 4
    path = write_nifti(tmp_path / "a.nii", stored, chest.affine, scl_slope=0.25, scl_inter=-1100)
    assert_scans_equal(read_scan(path), chest)
    assert_scans_equal(read_scan(write_nifti(path, chest.hu, chest.affine, scl_slope=0)), chest)


def test_metre_unit_round_trip(chest, tmp_path):
    in_metres = np.diag([0.001, 0.001, 0.001, 1]) @ chest.affine
    scan = read_scan(write_nifti(tmp_path / "a.nii", chest.hu, in_metres, xyzt_units=1))
    assert_scans_equal(scan, chest)
    np.testing.assert_allclose(scan.to_source_grid(scan.hu)[1], in_metres, atol=1e-7)
    np.testing.assert_array_equal(scan.from_source_grid(chest.hu, in_metres), chest.hu)


def test_undeclared_metre_unit_is_implausible(chest, tmp_path):
    in_metres = np.diag([0.001, 0.001, 0.001, 1]) @ chest.affine
    assert not read_scan(write_nifti(tmp_path / "a.nii", chest.hu, in_metres)).spacing_known


def test_reads_2d_file_with_only_qform(chest, tmp_path):
    array, affine = reorient_scan(chest, "LAI")
    path = write_nifti(tmp_path / "a.nii", array[..., 0], affine, sform_code=0, qform_code=1)
    scan = read_scan(path)
    assert scan.is_single_slice
    np.testing.assert_array_equal(scan.hu[0], chest.hu[0])


@pytest.fixture
def unoriented_path(chest, tmp_path):
    return write_nifti(tmp_path / "a.nii", *reorient_scan(chest, "LAS"), sform_code=0)


def test_missing_orientation_requires_option(unoriented_path):
    error = get_ambiguity_error(unoriented_path)
    assert "--orientation" in str(error)
    assert {"orientation": "LAS"} in [choice.options for choice in error.choices]


def test_applies_user_orientation(chest, unoriented_path):
    scan = read_scan(unoriented_path, orientation="las")
    np.testing.assert_array_equal(scan.hu, chest.hu)
    assert scan.spacing == chest.spacing
    assert "left and right" in scan.warnings[0]


def test_rejects_invalid_orientation(unoriented_path):
    with pytest.raises(ScanError, match="Expected an orientation"):
        read_scan(unoriented_path, orientation="LRS")


def test_conflicting_forms_require_orientation(chest, tmp_path):
    image = nib.Nifti1Image(*reorient_scan(chest, "LAS"))
    image.set_qform(reorient_scan(chest, "RAS")[1], 1, update_affine=False)
    image.to_filename(path := tmp_path / "a.nii")
    by_sform, by_qform = (
        read_scan(path, **choice.options) for choice in get_ambiguity_error(path).choices
    )
    assert_scans_equal(by_sform, chest)
    np.testing.assert_array_equal(by_qform.hu, chest.hu[..., ::-1])


def test_8_bit_requires_lung_window(chest, tmp_path):
    grey = np.interp(chest.hu, LUNG_WINDOW, [0, 255]).round().astype(np.uint8)
    error = get_ambiguity_error(path := write_nifti(tmp_path / "a.nii", grey, chest.affine))
    assert "--lung-window" in str(error)
    scan = read_scan(path, **error.choices[0].options)
    np.testing.assert_allclose(scan.hu, chest.hu.clip(*LUNG_WINDOW), atol=3)


def test_offset_values_require_intercept(chest, tmp_path):
    error = get_ambiguity_error(
        path := write_nifti(tmp_path / "a.nii", chest.hu + 1024, chest.affine)
    )
    assert "--intercept" in str(error)
    assert_scans_equal(read_scan(path, **error.choices[0].options), chest)


@pytest.mark.parametrize("intercept", [1024, -500, -32768, float("nan")])
def test_rejects_wrong_intercept(chest, tmp_path, intercept):
    path = write_nifti(tmp_path / "a.nii", chest.hu + 1024, chest.affine)
    with pytest.raises(ScanError, match="intercept"):
        read_scan(path, intercept=intercept)


def test_unneeded_options_are_ignored(chest, tmp_path):
    path = write_nifti(tmp_path / "a.nii", chest.hu, chest.affine)
    assert_scans_equal(read_scan(path, lung_window=True, intercept=-1024, orientation="RAS"), chest)


@pytest.mark.parametrize(
    "transform", [lambda hu: (hu > 0).astype("u1") * 255, lambda hu: np.abs(hu + 990) * 0.5]
)
def test_rejects_non_ct_despite_options(chest, tmp_path, transform):
    path = write_nifti(tmp_path / "a.nii", transform(chest.hu), chest.affine)
    assert not looks_like_ct(path)
    with pytest.raises(ScanError, match="not Hounsfield"):
        read_scan(path, lung_window=True, intercept=-1024)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [4, 12, 40, 24, 2, 1, 1, 1]}, "4-D"),
        ({"dim": [3, 20000, 20000, 20000, 1, 1, 1, 1]}, "too large"),
        ({"dim": [3, 1024, 1024, 2000, 1, 1, 1, 1]}, "truncated"),
        ({"srow_z": [0, 0, 0, 5]}, "no spacing"),
        ({"sizeof_hdr": 7}, "not a NIfTI"),
    ],
)
def test_rejects_invalid_header(chest, tmp_path, fields, message):
    with pytest.raises(ScanError, match=message):
        read_scan(write_nifti(tmp_path / "a.nii", chest.hu, chest.affine, **fields))


def test_rejects_uncompressed_gz(chest, tmp_path):
    path = write_nifti(tmp_path / "a.nii", chest.hu, chest.affine)
    with pytest.raises(ScanError, match="gzip"):
        read_scan(path.rename(tmp_path / "a.nii.gz"))


def test_rejects_pair_without_data_file(chest, tmp_path):
    nib.Nifti1Pair(chest.hu, chest.affine).to_filename(tmp_path / "b.hdr")
    (tmp_path / "b.img").unlink()
    with pytest.raises(ScanError, match=r"\.img file"):
        read_scan(tmp_path / "b.hdr")
