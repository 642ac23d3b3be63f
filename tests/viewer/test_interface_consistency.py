"""The viewer, cohort runs, the command line and Python agree on a corrected scan."""

import json

import nibabel as nib
import numpy as np
import pytest
from export.factories import run_cli

from napari_covid_severity import analyse, read_scan

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


def get_metrics(record):
    keys = "grade", "mask_grade", "involvement_percent", "lung_ml", "corrected_slices"
    slices = [(item["grade"], item["involvement_percent"]) for item in record["slices"]]
    return [record[key] for key in keys], slices


def test_interfaces_agree_on_corrected_scan(driver, graded, scan_file, tmp_path, capsys):
    """Erasing one slice disconnects the apex, which must not be dropped as a small component."""
    lungs, lesions = driver.viewer.layers["Lungs"], driver.viewer.layers["Lesions"]
    erased_index = np.flatnonzero(graded.slice_has_lung)[2]
    lungs.data_setitem(np.nonzero(lungs.data * (np.arange(24) == erased_index)[:, None, None]), 0)
    lesions.paint((12, 70, 135), 1)
    driver.wait_until(lambda: driver.result.predictions.corrected[[erased_index, 12]].all())
    driver.select_option(driver.widget.scan_panel.grade_menu, "CT-3")
    expected_record, expected_lungs = driver.result.to_dict(), driver.result.lungs
    assert expected_record["involvement_percent"] != graded.involvement_percent

    reading_path = tmp_path / "saved.reading"
    driver.stub_file_dialogs(reading_path)
    driver.click(driver.widget.scan_panel.save_button)
    driver.wait_until(reading_path.exists)
    driver.viewer.layers.clear()
    driver.open_scan(scan_file)
    driver.select_tab("Results")
    driver.run_export(driver.widget.export_panel.save_all_button, tmp_path / "viewer")
    form = driver.open_form(driver.widget.export_panel.cohort_button)
    driver.run_cohort(form, scans=scan_file.parent, out=tmp_path / "cohort", use_readings=True)
    options = "--reading", reading_path, "--out", tmp_path / "cli"
    _, (printed_record,), _ = run_cli(capsys, "grade", scan_file, *options)

    records = {
        "reopened": driver.result.to_dict(),
        "python": analyse(read_scan(scan_file), reading=reading_path).to_dict(),
        "stdout": printed_record,
    }
    directories = [path.parent for path in tmp_path.rglob("result.json")]
    assert (len(directories), len({directory.name for directory in directories})) == (3, 1)
    for directory in directories:
        records[directory] = json.loads((directory / "result.json").read_text())
        saved_lungs = nib.load(directory / "lungs.nii.gz").get_fdata()
        np.testing.assert_array_equal(saved_lungs, expected_lungs[::-1, ::-1, ::-1].T)
    for interface, record in records.items():
        assert get_metrics(record) == get_metrics(expected_record), interface
