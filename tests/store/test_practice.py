"""Only a practice set accepts slices of the synthetic chest."""

import gc

import numpy as np
import pytest
from PIL import Image
from scan.builders import reorient_scan, write_dicom_series, write_nifti

from napari_covid_severity import StorageError, SupportSet, analyse, read_scan
from napari_covid_severity.cli import main
from napari_covid_severity.rendering.display import apply_window
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.scan.watermark import is_synthetic


@pytest.fixture(scope="module")
def chest():
    return synthetic_scan((12, 96, 104))


@pytest.fixture(scope="module")
def result(chest):
    return analyse(chest)


@pytest.fixture
def practice(result):
    practice = SupportSet.practice()
    practice.add_slice(result, 6, "CT-2")
    return practice


def test_watermark_survives_file_formats(chest, tmp_path):
    write_nifti(tmp_path / "a.nii.gz", *reorient_scan(chest, "ASR"))
    write_dicom_series(chest, tmp_path / "series")
    Image.fromarray(apply_window(chest.hu[6])).save(tmp_path / "b.png")
    for path in tmp_path.iterdir():
        assert all(map(is_synthetic, read_scan(path, lung_window=True).hu)), path.name


def test_watermark_survives_reorientation(chest):
    assert is_synthetic(chest.hu[3].T)
    assert is_synthetic(chest.hu[3, ::-1])


def test_unmarked_slices_are_not_synthetic(sample):
    assert not any(map(is_synthetic, (*sample.hu, np.zeros((64, 64)), np.zeros((1, 3)))))


def test_real_slices_are_not_synthetic(public_data):
    assert not any(map(is_synthetic, read_scan(public_data / "dicom" / "ricord").hu))


def test_practice_set_changes_prototypes(practice, result):
    assert analyse(result.scan, practice).prototypes.hash != result.prototypes.hash


def test_api_rejects_synthetic_slices(practice, result, chest, tmp_path):
    default = SupportSet()
    for operation in (
        lambda: default.add(chest.hu[6], "CT-2"),
        lambda: default.add_slice(result, 6, "CT-2"),
        lambda: default.merge(practice),
        lambda: practice.export(tmp_path / "shared.sqlite"),
        lambda: SupportSet(practice.path).add(chest.hu[5], "CT-2"),
    ):
        with pytest.raises(StorageError, match="synthetic chest"):
            operation()
    assert default.examples() == []
    assert not (tmp_path / "shared.sqlite").exists()


def test_cli_rejects_synthetic_slices(practice, chest, tmp_path, capsys):
    write_nifti(tmp_path / "patient.nii", chest.hu, chest.affine)
    for arguments in (
        ("add", tmp_path / "patient.nii", "--slice", 6, "--grade", "CT-2"),
        ("merge", practice.path),
        ("import", practice.path),
    ):
        assert main(["support", *map(str, arguments)]) == 1
        assert "synthetic chest" in capsys.readouterr().err
    assert (SupportSet().examples(), SupportSet.list_names()) == ([], ["default"])


def test_practice_set_is_deleted_with_object():
    practice = SupportSet.practice("a, b")
    directory = practice.path.parent
    assert directory.exists()
    del practice
    gc.collect()
    assert not directory.exists()
