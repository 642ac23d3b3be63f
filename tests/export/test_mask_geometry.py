"""Exported masks align with their source in ITK and dcmqi, and survive a round trip."""

import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from export.factories import find_dicom_errors, make_box_chest, make_known_result
from scan.builders import TILTED_TAGS, make_dicom_slices, reorient_scan, write_datasets

from napari_covid_severity import read_scan, write_folder
from napari_covid_severity.export.nifti import write_nifti
from napari_covid_severity.scan.readers.masks import read_labels

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UNEVEN_INDICES = [*range(11), *range(11, 24, 2)]
SERIES_VARIANTS = {
    "tilted": (range(24), TILTED_TAGS),
    "missing": ([*range(11), *range(12, 24)], {}),
    "uneven": (UNEVEN_INDICES, {}),
    "two to three": ([*range(1, 12, 2), *range(14, 24, 3)], {}),
    "tilted and uneven": (UNEVEN_INDICES, TILTED_TAGS),
}


def write_series(directory, variant):
    indices, tags = SERIES_VARIANTS[variant]
    datasets = make_dicom_slices(make_box_chest(), **tags)
    return write_datasets([datasets[index] for index in indices], directory)


def write_lung_mask(scan, directory):
    write_nifti(path := directory / "lungs.nii.gz", scan, (scan.hu == -850).view(np.uint8))
    return path


def assert_aligned_in_itk(mask_path, ct_image):
    mask = SimpleITK.ReadImage(mask_path)
    assert mask.GetSize() == ct_image.GetSize()
    for corner in ((0, 0, 0), mask.GetSize()):
        points = [image.TransformIndexToPhysicalPoint(corner) for image in (mask, ct_image)]
        np.testing.assert_allclose(*points, atol=0.01)
    hu = SimpleITK.GetArrayFromImage(ct_image)[SimpleITK.GetArrayFromImage(mask) > 0]
    assert np.mean(hu == -850) > 0.99


def assert_round_trips(mask_path, scan):
    resaved_path = mask_path.with_name("resaved.nii.gz")
    SimpleITK.WriteImage(SimpleITK.ReadImage(mask_path), resaved_path)
    labels = read_labels(mask_path, scan)
    assert np.mean(labels[scan.hu == -850] == 1) > 0.95
    np.testing.assert_array_equal(read_labels(resaved_path, scan), labels)


@pytest.mark.parametrize("variant", SERIES_VARIANTS)
def test_mask_geometry_of_irregular_series(tmp_path, variant):
    scan, reader = read_scan(write_series(tmp_path / "ct", variant)), SimpleITK.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(tmp_path / "ct")))
    mask = nib.load(mask_path := write_lung_mask(scan, tmp_path))
    assert_aligned_in_itk(mask_path, reader.Execute())
    assert_round_trips(mask_path, scan)
    expected_position = make_dicom_slices(make_box_chest())[-1].ImagePositionPatient
    position = nib.affines.apply_affine(mask.affine, [0, 0, mask.shape[2] - 1])
    np.testing.assert_allclose(position * [-1, -1, 1], expected_position, atol=0.01)


def test_mask_geometry_when_sform_differs_from_qform(tmp_path):
    hu, qform = reorient_scan(make_box_chest(), "LPS")
    sform = nib.affines.from_matvec(np.eye(3), [0, 0, 60]) @ qform
    image = nib.Nifti1Image(hu, None)
    image.header.set_qform(qform, "scanner")
    image.header.set_sform(sform, "aligned")
    image.to_filename(path := tmp_path / "ct.nii")
    mask_path = write_lung_mask(scan := read_scan(path), tmp_path)
    assert_aligned_in_itk(mask_path, SimpleITK.ReadImage(path))
    assert_round_trips(mask_path, scan)
    np.testing.assert_allclose(nib.load(mask_path).affine, sform)


@pytest.fixture(scope="module", params=[("uneven", "gztar"), ("two to three", "zip")], ids="-".join)
def uneven_export(request, tmp_path_factory):
    """The result of an archived series with uneven spacing, and the path of its SEG."""
    (variant, archive_format), root = request.param, tmp_path_factory.mktemp("uneven")
    archive = shutil.make_archive(root / "ct", archive_format, write_series(root / "ct", variant))
    result = make_known_result(read_scan(archive))
    return result, write_folder(result, root / "out", ["dicom"]) / "seg.dcm"


def test_uneven_seg_preserves_volume_in_dcmqi(uneven_export, tmp_path, require_program):
    result, seg_path = uneven_export
    require_program("segimage2itkimage")
    command = ["segimage2itkimage", "--inputDICOM", seg_path, "--outputDirectory", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    image = SimpleITK.ReadImage(tmp_path / "1.nrrd")
    volume = np.sum(SimpleITK.GetArrayFromImage(image) == 1) * np.prod(image.GetSpacing())
    assert volume == pytest.approx(np.sum(result.lungs == 1) * np.prod(result.scan.spacing))


def test_uneven_seg_passes_validation(uneven_export, require_program):
    require_program("dciodvfy")
    assert find_dicom_errors(uneven_export[1]) == []
