import pytest
from cohort.helpers import write_cohort
from export.factories import save_chest_nifti


@pytest.fixture
def cohort_directory(tmp_path):
    return write_cohort(tmp_path / "study")


@pytest.fixture
def twelve_scans(tmp_path):
    for index in range(12):
        save_chest_nifti(tmp_path / f"scans/{index}.nii", right=(0.05, 0.38)[index % 2])
    return tmp_path / "scans"
