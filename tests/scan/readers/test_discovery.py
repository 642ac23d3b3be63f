import shutil

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from scan.builders import assert_scans_equal, write_dicom_series, write_nifti
from scan.itk_files import write_itk

from napari_covid_severity.scan import ScanError, list_series, looks_like_ct, read_scan


@pytest.mark.parametrize("container", ["", "zip", "gztar"])
@pytest.mark.parametrize("name", ["ct.nii.gz", "ct.hdr", "ct.nrrd", "ct.mhd"])
def test_finds_only_volume_in_container(chest, tmp_path, container, name):
    (inner := tmp_path / "case" / "inner").mkdir(parents=True)
    write_itk(inner / name, chest.hu, chest.affine, compressed="mhd" in name)
    write_nifti(inner / "a_mask.nii", (chest.hu > 0).astype("u1"), chest.affine)
    Image.new("L", (8, 8)).save(inner / "preview.png")
    path = (
        shutil.make_archive(tmp_path / "a", container, inner.parent) if container else inner.parent
    )
    assert_scans_equal(read_scan(path), chest)
    assert looks_like_ct(path) and list_series(path) == []


def test_rejects_multiple_volumes(chest, tmp_path):
    first = write_nifti(tmp_path / "a.nii", chest.hu, chest.affine)
    write_itk(tmp_path / "b.mha", chest.hu, chest.affine)
    for content in (first.read_bytes(), b"a damaged scan"):
        first.write_bytes(content)
        with pytest.raises(ScanError, match=r"2 volumes.*--cohort"):
            read_scan(tmp_path)


def test_dicom_takes_precedence(chest, tmp_path):
    write_nifti(tmp_path / "a.nii", chest.hu[:3], chest.affine)
    assert_scans_equal(read_scan(write_dicom_series(chest, tmp_path)), chest)


@pytest.mark.parametrize(
    ("name", "prefix", "message"),
    [
        ("a.npy", b"", "NumPy array"),
        ("a.npz", b"PK\3\4", "NumPy array"),
        ("a.MNC", b"", "MINC"),
        ("a.mp4", b"", "video"),
        ("a.pdf", b"", "PDF"),
        ("a.7z", b"", "7z archive"),
        ("a.zip", b"Rar!\x1a\x07", "RAR archive"),
        ("a.raw", b"", "raw voxels"),
        ("a.xlsx", b"PK\3\4", "--cohort"),
    ],
)
def test_unsupported_format_is_named(tmp_path, name, prefix, message):
    (tmp_path / name).write_bytes(prefix + bytes(200))
    for path in [tmp_path / name] + [tmp_path] * (name != "a.zip"):
        assert not looks_like_ct(path)
        with pytest.raises(ScanError, match=message):
            read_scan(path)


def test_analyze_requires_orientation(chest, tmp_path):
    nib.AnalyzeImage(chest.hu, chest.affine).to_filename(tmp_path / "a.img")
    with pytest.raises(ScanError, match="Analyze file has no orientation"):
        read_scan(tmp_path / "a.img")
    np.testing.assert_array_equal(read_scan(tmp_path / "a.hdr", orientation="IPL").hu, chest.hu)
