import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scan.builders import write_dicom_series

from napari_covid_severity import SupportSet
from napari_covid_severity.model.loading import BUNDLED_DIRECTORY, SETTINGS_FILE


@pytest.fixture(scope="module", autouse=True)
def _isolate_home(tmp_path_factory):
    """Module-scoped fixtures run before the per-test `home`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COVID_SEVERITY_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="module")
def batch_records(run_json, nifti_path, png_path, sample, tmp_path_factory):
    """The records of a NIfTI file, a PNG file that fails, and a DICOM series."""
    write_dicom_series(sample, dicom_directory := tmp_path_factory.mktemp("series"))
    return run_json("grade", nifti_path, png_path, dicom_directory, status=1)


@pytest.fixture(scope="module")
def written_record(run_json, nifti_path, tmp_path_factory):
    (record,) = run_json("grade", nifti_path, "--out", tmp_path_factory.mktemp("out"))
    return record


def load_volume(record, name):
    return nib.load(Path(record["folder"], f"{name}.nii.gz"))


@pytest.mark.slow
def test_batch_continues_after_error(batch_records, nifti_path):
    nifti_record, png_record, _ = batch_records
    assert nifti_record["source"] == str(nifti_path)
    assert "--lung-window" in png_record["error"]


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 2], ids=["nifti", "dicom"])
def test_record_matches_analyse(batch_records, graded, index):
    record = batch_records[index]
    assert record["grade"] == graded.grade
    assert record["involvement_percent"] == graded.involvement_percent
    assert [item["grade"] for item in record["slices"]] == [item.grade for item in graded.slices]
    assert record["model"]["hash"] == graded.predictions.model.hash


def test_single_slice_has_no_scan_grade(run_json, png_path, graded):
    (record,) = run_json("grade", png_path, "--lung-window")
    assert (record["grade"], record["slices"][0]["grade"]) == (None, graded.slices[12].grade)
    assert "involvement_ml" not in record


def test_result_file_matches_output(written_record):
    stored_record = json.loads(Path(written_record["folder"], "result.json").read_text())
    assert stored_record["grade"] == written_record["grade"]


@pytest.mark.parametrize("name", ["lungs", "lesions", "gradcam"])
def test_volumes_use_source_grid(written_record, nifti_path, name):
    volume, source = load_volume(written_record, name), nib.load(nifti_path)
    assert volume.shape == source.shape
    np.testing.assert_allclose(volume.affine, source.affine, atol=1e-4)


def test_volumes_align_with_scan(written_record, nifti_path):
    right_lung = load_volume(written_record, "lungs").get_fdata() == 1
    lesions = load_volume(written_record, "lesions").get_fdata() > 0
    expected_percent = written_record["involvement_percent"]["right"]
    assert 100 * lesions[right_lung].mean() == pytest.approx(expected_percent, abs=0.01)
    assert np.median(nib.load(nifti_path).get_fdata()[right_lung & ~lesions]) < -750
    assert 0.2 < load_volume(written_record, "gradcam").get_fdata()[lesions].mean() <= 1


@pytest.mark.slow
def test_custom_class_model_ignores_default_set(run_json, nifti_path, tmp_path):
    model_directory = shutil.copytree(BUNDLED_DIRECTORY, tmp_path / "model")
    settings_path = model_directory / SETTINGS_FILE
    settings_path.write_text(settings_path.read_text().replace('"CT-', '"band '))
    run_json("support", "add", nifti_path, "--slice", 12, "--grade", "CT-2")
    model_option = "--model", model_directory
    (record,) = run_json("grade", nifti_path, *model_option, "--support-set", SupportSet().path)
    assert record["slices"][12]["grade"].startswith("band ")
    assert "classes of its own" in run_json("support", "list", *model_option)[-1]["set_aside"]
