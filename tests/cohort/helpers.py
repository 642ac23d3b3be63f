"""Input files, table readers and subprocess control for the cohort tests."""

import subprocess
from contextlib import contextmanager

from export.factories import make_chest, read_csv_rows, save_chest_nifti
from scan.builders import write_dicom_series


def write_cohort(directory):
    """Write one corrupt file, two NIfTI scans and a DICOM series, in that sort order."""
    save_chest_nifti(directory / "Ivanov/ct.nii")
    save_chest_nifti(directory / "Petrov/ct.nii", right=0.05)
    write_dicom_series(make_chest(), directory / "Sidorov")
    (directory / "Broken.nii").write_text("not a scan")
    return directory


def read_tables(directory):
    return read_csv_rows(directory / "scans.csv"), read_csv_rows(directory / "slices.csv")


@contextmanager
def start_process(*command):
    """Yield a subprocess, and kill it on exit."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()
