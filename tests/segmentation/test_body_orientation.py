"""Anatomy that contradicts the file's orientation raises an error whose choices correct it."""

import json

import nibabel as nib
import numpy as np
import pytest
from export.factories import misorient_volume
from scan.builders import write_nifti

from napari_covid_severity import AmbiguousScanError, Scan, analyse, read_scan
from napari_covid_severity.cli import main
from training.public_data import create_scan


@pytest.mark.parametrize("code", ["IRP", "ILA", "IAR", "IAL", "SPL", "SPR", "PIL", "LIP", "LPS"])
def test_offered_axes_correct_orientation(code, sample, graded):
    scan = Scan(*misorient_volume(sample, code))
    with pytest.raises(AmbiguousScanError, match="--true-axes") as raised:
        analyse(scan)
    assert {"true_axes": code} in [choice.options for choice in raised.value.choices]
    corrected = analyse(scan.with_true_axes(code))
    assert corrected.involvement_percent == graded.involvement_percent
    assert any(code in warning for warning in corrected.warnings)


def test_rotated_scan_exports_on_source_grid(sample, graded, tmp_path, capsys):
    write_nifti(path := tmp_path / "rotated.nii", *misorient_volume(sample, "IRP"))
    assert main(["grade", str(path)]) == 1
    assert "lies on its side" in capsys.readouterr().err
    assert main(["grade", str(path), "--true-axes", "irp", "--json", "--out", str(tmp_path)]) == 0
    mask = nib.load(f"{json.loads(capsys.readouterr().out)['folder']}/lungs.nii.gz")
    np.testing.assert_allclose(mask.affine, nib.load(path).affine)
    np.testing.assert_array_equal(np.rot90(np.asarray(mask.dataobj), -1, (1, 2)), graded.lungs)
    scan = read_scan(path, true_axes="IRP")
    np.testing.assert_array_equal(scan.from_source_grid(mask.dataobj, mask.affine), graded.lungs)


def test_non_axial_images_are_rejected(public_data):
    scan = read_scan(public_data / "volumes" / "corona002_ct.nii.gz")
    for image in (scan.hu[:, 140], scan.hu[:, :, 85], scan.hu[:, :, 175]):
        with pytest.raises(AmbiguousScanError, match="from the front or the side"):
            analyse(Scan(image.repeat(2, axis=0)[None], scan.affine, spacing_known=False))


def test_small_field_of_view_is_axial(public_data):
    scan = read_scan(public_data / "volumes" / "lidc0003_ct.nii.gz")
    heart = analyse(Scan(scan.hu[:, 64:179, 77:192], scan.affine))
    assert (heart.grade, heart.slice_has_lung.any()) == (None, True)


def test_transposed_whole_body_is_ambiguous(public_data):
    scan = read_scan(public_data / "others" / "interobs05_ct.nii.gz")
    spacing = np.take(scan.spacing, (2, 0, 1))
    with pytest.raises(AmbiguousScanError, match="from the front or the side"):
        analyse(create_scan(scan.hu.transpose(2, 0, 1), tuple(spacing)))
