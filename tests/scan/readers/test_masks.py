from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image
from scan.builders import reorient_scan, write_nifti
from scan.itk_files import write_itk

from napari_covid_severity.measurement.lobe_mask import read_lobes
from napari_covid_severity.scan import ScanError, read_scan
from napari_covid_severity.scan.readers.masks import read_labels, read_mask


@pytest.fixture
def write_mask(chest, tmp_path):
    def write(value, shift=0):
        volume, affine = np.zeros(chest.hu.shape, np.float32), chest.affine.copy()
        volume[1, 2, 3], affine[0, 3] = value, affine[0, 3] + shift
        nib.Nifti1Image(volume, affine).to_filename(tmp_path / "mask.nii.gz")
        return tmp_path / "mask.nii.gz"

    return write


@pytest.mark.parametrize("value", [0.4, 0.99, 256])
def test_positive_values_are_foreground(chest, write_mask, value):
    assert np.argwhere(read_mask(write_mask(value), chest)).tolist() == [[1, 2, 3]]


def test_labels_are_rounded(chest, write_mask):
    assert [read_labels(write_mask(value), chest)[1, 2, 3] for value in (0.99, 13.01)] == [1, 13]


@pytest.mark.parametrize(
    ("read", "value"),
    [(read_labels, 0.5), (read_labels, 256), (read_mask, -1000), (read_mask, np.nan)],
)
def test_rejects_non_label_values(chest, write_mask, read, value):
    with pytest.raises(ScanError, match="other values than labels"):
        read(write_mask(value), chest)


def test_rejects_mask_outside_scan(chest, write_mask):
    with pytest.raises(ScanError, match="outside its scan"):
        read_mask(write_mask(1, shift=5000), chest)


def test_rejects_corrupt_mask(chest, write_mask):
    path = write_mask(1)
    for content, message in ((path.read_bytes()[:-30], "damaged"), (b"no mask", "not gzip")):
        path.write_bytes(content)
        with pytest.raises(ScanError, match=f"^The mask .*{message}"):
            read_mask(path, chest)


@pytest.fixture
def marker(chest):
    return (chest.hu > 350).astype(np.uint8)


@pytest.mark.parametrize("name", ["m.nrrd", "m.nhdr", "m.seg.nrrd", "m.mha", "m.mhd"])
def test_cropped_itk_mask_is_aligned(chest, marker, tmp_path, name):
    array, affine = reorient_scan(SimpleNamespace(hu=marker, affine=chest.affine), "RAS")
    crop = nib.Nifti1Image(array, affine).slicer[2:, 5:, 1:]
    write_itk(tmp_path / name, np.asarray(crop.dataobj), crop.affine)
    np.testing.assert_array_equal(read_mask(tmp_path / name, chest), marker)


def test_rejects_mask_without_geometry(chest, marker, tmp_path):
    with pytest.raises(ScanError, match="no geometry of its own"):
        read_mask(write_nifti(tmp_path / "m.nii", marker, np.eye(4)), chest)


def test_mask_without_geometry_follows_scan_without_geometry(chest, marker, tmp_path):
    path = write_nifti(tmp_path / "m.nii", marker, np.eye(4))
    scan = read_scan(write_nifti(tmp_path / "a.nii", chest.hu, np.eye(4)), orientation="IPR")
    np.testing.assert_array_equal(read_mask(path, scan), marker[..., ::-1])


def test_reads_palette_images_as_labels(chest, marker, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", chest.hu)
    scan = read_scan(tmp_path / "a.tif")
    (tmp_path / "m").mkdir()
    for index, plane in enumerate(marker):
        image = Image.fromarray(plane * 3)
        image.putpalette([0, 0, 0, *[200, 0, 0] * 3])
        image.save(tmp_path / "m" / f"{index}.png")
    np.testing.assert_array_equal(read_labels(tmp_path / "m", scan), marker * 3)


def test_rejects_jpeg_mask(chest, marker, tmp_path):
    Image.fromarray(marker[3] * 255).save(tmp_path / "m.jpg")
    tifffile.imwrite(tmp_path / "a.tif", chest.hu[3])
    with pytest.raises(ScanError, match="JPEG blurs"):
        read_mask(tmp_path / "m.jpg", read_scan(tmp_path / "a.tif"))


def test_mask_on_qform_is_aligned(chest, marker, tmp_path):
    image, qform = nib.Nifti1Image(chest.hu, chest.affine), chest.affine.copy()
    qform[2, 3] += 20
    image.set_qform(qform, 1, update_affine=False)
    image.to_filename(tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    np.testing.assert_allclose(scan.source_forms.qform, qform, atol=1e-4)
    np.testing.assert_array_equal(
        read_mask(write_itk(tmp_path / "m.mha", marker, qform), scan), marker
    )


LOBE_NAMES = ["RLL", "left upper lobe", "Middle lobe of right lung", "LLL", "lung_upper_lobe_right"]


@pytest.fixture
def slicer_segmentation(graded, tmp_path):
    """Layer 0 has the lungs. Layer 1 has the lobes, numbered in the order of `LOBE_NAMES`."""
    labels = np.array([0, 2, 4, 5, 3, 1], np.uint8)[graded.lobes]
    metadata = {"Segment5_Name": "Lungs", "Segment5_Layer": "0", "Segment5_LabelValue": "1"}
    for index, name in enumerate(LOBE_NAMES):
        metadata |= {f"Segment{index}_Name": name, f"Segment{index}_Layer": "1"}
        metadata[f"Segment{index}_LabelValue"] = str(index + 1)
    layers = np.stack([labels.clip(0, 1), labels], axis=-1)
    return write_itk(tmp_path / "a.seg.nrrd", layers, graded.scan.affine, **metadata)


def test_lobes_from_segment_names(graded, slicer_segmentation):
    np.testing.assert_array_equal(read_lobes(slicer_segmentation, graded).labels, graded.lobes)


def test_mask_from_layered_segmentation(graded, slicer_segmentation):
    np.testing.assert_array_equal(read_mask(slicer_segmentation, graded.scan), graded.lobes > 0)


def test_lobes_from_file_names(graded, tmp_path):
    for label, name in zip((5, 1, 4, 2, 3), LOBE_NAMES, strict=True):
        mask = (graded.lobes == label).view(np.uint8)
        write_itk(tmp_path / f"{name}.nhdr", mask, graded.scan.affine)
    np.testing.assert_array_equal(read_lobes(tmp_path, graded).labels, graded.lobes)
