from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from scan.builders import reorient_scan, write_dicom_series, write_nifti
from scan.itk_files import write_itk

from napari_covid_severity import analyse
from napari_covid_severity.export.nifti import write_nifti as write_mask
from napari_covid_severity.scan import AmbiguousScanError, Scan, ScanError, read_scan
from napari_covid_severity.scan.readers.masks import read_mask


@pytest.fixture(params=["a.nii", "a.nrrd", "a.mha"])
def file_name(request):
    return request.param


@pytest.fixture(params=[(1, "LAS"), (-1, "SPR")], ids=["identity", "ITK"])
def placeholder(request, file_name, chest, tmp_path):
    """A file with a placeholder affine, and its true orientation `code` and `spacing`."""
    sign, code = request.param
    (array, true_affine), affine = reorient_scan(chest, code), np.diag([sign, sign, 1.0, 1])
    path = write_itk(tmp_path / file_name, array, affine)
    spacing = nib.affines.voxel_sizes(true_affine)
    return SimpleNamespace(path=path, array=array, affine=affine, code=code, spacing=spacing)


def test_placeholder_requires_orientation(placeholder):
    with pytest.raises(AmbiguousScanError, match=r"placeholder.*--orientation"):
        read_scan(placeholder.path)


def test_placeholder_accepts_user_orientation(chest, placeholder):
    scan = read_scan(placeholder.path, orientation=placeholder.code)
    np.testing.assert_array_equal(scan.hu, chest.hu)
    assert not scan.spacing_known
    assert "--spacing" in scan.warnings[-1]


def test_placeholder_accepts_user_spacing(chest, placeholder):
    scan = read_scan(placeholder.path, orientation=placeholder.code, spacing=placeholder.spacing)
    assert scan.spacing_known
    assert scan.spacing == pytest.approx(chest.spacing)


def test_exported_mask_repeats_placeholder(placeholder, tmp_path):
    unscaled = read_scan(placeholder.path, orientation=placeholder.code)
    scaled = read_scan(placeholder.path, orientation=placeholder.code, spacing=placeholder.spacing)
    for scan in (unscaled, scaled, unscaled.with_true_axes("SPR")):
        write_mask(tmp_path / "m.nii", scan, (scan.hu > 350).view(np.uint8))
        exported = nib.load(tmp_path / "m.nii")
        np.testing.assert_array_equal(exported.dataobj, placeholder.array > 350)
        np.testing.assert_array_equal(exported.affine, placeholder.affine)
        np.testing.assert_array_equal(read_mask(tmp_path / "m.nii", scan), scan.hu > 350)


def test_user_orientation_is_checked_against_anatomy(sample, tmp_path):
    path = write_nifti(tmp_path / "a.nii", sample.hu, np.eye(4))
    with pytest.raises(AmbiguousScanError, match="upside down"):
        analyse(read_scan(path, orientation="IAR"))


@pytest.mark.parametrize(
    ("file_format", "factors"),
    [("nii", (10, 10, 10)), ("nii", (10, 1, 1)), ("nii", (0.08, 1, 1)), ("dicom", (10, 10, 10))],
)
def test_implausible_spacing_is_estimated(sample, graded, tmp_path, file_format, factors):
    affine = sample.affine @ np.diag([*factors, 1])
    if file_format == "dicom":
        path = write_dicom_series(Scan(sample.hu, affine), tmp_path, intercept=-2048)
    else:
        path = write_nifti(tmp_path / "a.nii", sample.hu, affine)
    result = analyse(scan := read_scan(path))
    assert result.voxel_ml is None and "cannot be a patient's" in scan.warnings[-1]
    assert result.grade == graded.grade
    assert result.involvement_percent == pytest.approx(graded.involvement_percent, abs=2)
    if file_format == "dicom":
        assert scan.image_numbers == list(range(len(sample.hu), 0, -1))
    else:
        np.testing.assert_allclose(scan.to_source_grid(scan.hu)[1], affine, rtol=1e-6)


def test_file_spacing_overrides_user_spacing(sample, tmp_path):
    path = write_nifti(tmp_path / "a.nii", sample.hu, sample.affine)
    assert read_scan(path, spacing=(1, 1, 1)).spacing == pytest.approx(sample.spacing)


@pytest.mark.parametrize("spacing", [(50, 20, 20), (1, 1), (0, 1, 1), (1, 1, np.nan)])
def test_rejects_invalid_user_spacing(sample, tmp_path, spacing):
    path = write_nifti(tmp_path / "a.nii", sample.hu, np.eye(4))
    with pytest.raises(ScanError, match="voxel size"):
        read_scan(path, orientation="IPL", spacing=spacing)
