"""The Results tab, and saving layers through napari."""

import sys

import nibabel as nib
import numpy as np
import pytest
from export.factories import (
    make_chest,
    make_lobe_labels,
    read_csv_rows,
    read_pdf_text,
    read_result_record,
    save_chest_nifti,
    save_nifti,
    write_identifying_study,
)
from qtpy.QtCore import QLocale
from qtpy.QtWidgets import QApplication
from scan.builders import write_dicom_series

from napari_covid_severity import ExportError, findings_paragraph, measure_regions, read_lobes
from napari_covid_severity.export.result_directory import list_dicom_files
from napari_covid_severity.export.text.tables import build_region_rows
from napari_covid_severity.viewer.layers.writers import write_layer

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


@pytest.fixture
def driver(shared_driver):
    shared_driver.select_tab("Results")
    return shared_driver


@pytest.fixture
def panel(driver):
    panel = driver.widget.export_panel
    yield panel
    panel.anonymous_checkbox.value = False


@pytest.fixture
def mask_regions(driver, panel, graded, tmp_path):
    """Load a lobe mask in the viewer, and return the regions measured with it."""
    path = save_nifti(tmp_path / "lobes.nii", make_lobe_labels(graded), graded.scan.affine)
    driver.run_export(panel.lobe_mask_button, path)
    regions = measure_regions(graded, read_lobes(path, graded))
    driver.wait_until(lambda: table_matches(driver, regions))
    yield regions
    driver.session.set_lobe_mask(None)


@pytest.fixture
def cohort_panel(driver, panel):
    form = driver.open_form(panel.cohort_button)
    yield form
    form.fields.update(scans="", out="", use_support=False, dicom=False, anonymous=False)
    form.native.window().reject()


@pytest.fixture(scope="class")
def dicom_source(class_driver, tmp_path_factory):
    source = write_identifying_study(tmp_path_factory.mktemp("scans") / "ct")
    class_driver.open_scan(source)
    return source


@pytest.fixture(scope="class")
def output_directory(class_driver, dicom_source, tmp_path_factory):
    """Export the DICOM scan, with its writer blocked here: it would stall the GUI process."""
    directory = tmp_path_factory.mktemp("output")
    class_driver.select_tab("Results")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "napari_covid_severity.export.dicom.writer", None)
        class_driver.run_export(class_driver.widget.export_panel.save_all_button, directory)
    return directory


def table_matches(driver, regions):
    expected = [list(row) for row in build_region_rows(regions)[1:]]
    return driver.get_cell_texts(driver.widget.regions_panel.table) == expected


class TestResultsTab:
    def test_table_follows_brush(self, driver, graded):
        regions = measure_regions(graded)
        driver.wait_until(lambda: table_matches(driver, regions))
        driver.viewer.layers["Lesions"].paint((12, 70, 135), 1)
        driver.wait_until(lambda: not table_matches(driver, regions))
        assert table_matches(driver, measure_regions(driver.result))

    def test_table_keeps_number_format(self, driver):
        delegate = driver.widget.regions_panel.table.native.itemDelegate()
        assert delegate.displayText("35.5", QLocale()) == "35.5"

    def test_closing_scan_clears_tab(self, driver, panel, scan_file):
        driver.wait_until(lambda: driver.widget.regions_panel.table.shape[0])
        driver.viewer.layers.clear()
        driver.wait_until_idle()
        assert driver.widget.regions_panel.table.shape[0] == 0
        assert not panel.save_all_button.enabled
        driver.open_scan(scan_file)

    def test_rejects_incomplete_lobe_mask(self, driver, panel, graded, tmp_path):
        path = save_nifti(tmp_path / "lungs.nii", graded.lungs, graded.scan.affine)
        driver.run_export(panel.lobe_mask_button, path)
        assert "2 of the 5 lobes" in driver.pop_messages()[0]

    def test_lobe_mask_replaces_estimate(self, driver, mask_regions):
        layer = driver.viewer.layers["Lobes (from your mask)"]
        np.testing.assert_array_equal(layer.data, mask_regions.lobes)
        assert not driver.widget.regions_panel.fissure_menu.enabled

    def test_clipboard_uses_lobe_mask(self, driver, panel, graded, mask_regions):
        driver.run_export(panel.copy_button)
        assert QApplication.clipboard().text() == findings_paragraph(graded, mask_regions)

    def test_anonymous_reports_use_lobe_mask(self, driver, panel, mask_regions, tmp_path):
        driver.click(panel.anonymous_checkbox)
        driver.run_export(panel.save_all_button, tmp_path)
        driver.run_export(panel.save_pdf_button, tmp_path / "single.pdf")
        for path in (next(tmp_path.glob("scan-*/report.pdf")), tmp_path / "single.pdf"):
            assert " of 25" in read_pdf_text(path)
            assert "Patient: withheld" in read_pdf_text(path)

    def test_mask_removal_backs_up_export(self, driver, panel, graded, mask_regions, tmp_path):
        driver.run_export(panel.save_all_button, tmp_path)
        driver.click(panel.lobe_mask_button)
        regions = measure_regions(graded)
        driver.wait_until(lambda: table_matches(driver, regions))
        driver.run_export(panel.save_all_button, tmp_path)
        assert "moved to earlier-1" in panel.status_label.value

    def test_cohort_requires_paths(self, driver, cohort_panel):
        assert "Choose the scans" in driver.run_cohort(cohort_panel)

    def test_cohort_support_set_is_opt_in(self, driver, cohort_panel, graded, tmp_path):
        driver.press_keys("Alt+4")
        scans = save_chest_nifti(tmp_path / "study/ct.nii").parent
        cohort_panel.fields.update(scans=scans, out=tmp_path / "out")
        hashes = []
        for use_support in (False, True):
            assert "Graded 1 of 1" in driver.run_cohort(cohort_panel, use_support=use_support)
            hashes.append(read_csv_rows(tmp_path / "out/scans.csv")[0]["support_set"])
        assert hashes == [graded.prototypes.hash, driver.result.prototypes.hash]
        assert hashes[0] != hashes[1]

    def test_cohort_writes_dicom(self, driver, cohort_panel, tmp_path):
        write_dicom_series(make_chest(), tmp_path / "dicom/ct")
        cohort_panel.fields.update(scans=tmp_path / "dicom", out=tmp_path / "out", dicom=True)
        assert "Graded 1 of 1" in driver.run_cohort(cohort_panel)
        (report_path,) = tmp_path.glob("out/results/*/sr.dcm")
        assert read_result_record(report_path.parent)["grade"]
        assert "cannot be anonymous" in driver.run_cohort(cohort_panel, anonymous=True)

    def test_layers_save_on_source_grid(self, driver, graded, tmp_path):
        volumes = {"Lungs": graded.lungs, "Lesions": graded.lesions}
        volumes |= {"Grad-CAM": graded.heat() / 255, "Lobes (estimated)": graded.lobes}
        driver.wait_until(lambda: "Lobes (estimated)" in driver.viewer.layers)
        path = str(tmp_path / "layer.nii.gz")
        for name, volume in volumes.items():
            driver.viewer.layers[name].save(path, plugin="napari-covid-severity")
            expected = volume[::-1, ::-1, ::-1].T
            np.testing.assert_allclose(nib.load(path).get_fdata(), expected, atol=1.1 / 255)

    def test_writer_rejects_other_layers(self, driver, graded, tmp_path):
        with pytest.raises(ExportError, match="Only the Lungs"):
            write_layer(str(tmp_path / "layer.nii"), graded.lungs, {})

    def test_writer_rejects_implicit_overwrite(self, driver, tmp_path):
        (tmp_path / "layer.nii.gz").touch()
        with pytest.raises(ExportError, match="that whole name"):
            write_layer(str(tmp_path / "layer"), driver.viewer.layers["Lungs"].data, {})


@pytest.mark.usefixtures("dicom_source")
class TestDicomExport:
    def test_writes_dicom_objects(self, output_directory):
        assert len(list_dicom_files(next(output_directory.glob("ct-*")))) == 7

    def test_moved_source_is_reported(self, driver, panel, dicom_source, output_directory):
        moved_source = dicom_source.rename(dicom_source.with_name("moved"))
        driver.run_export(panel.save_all_button, output_directory)
        moved_source.rename(dicom_source)
        assert "moved or changed" in driver.pop_messages()[0]
        assert len(list(output_directory.glob("ct-*/**/seg.dcm"))) == 1

    def test_anonymous_omits_description(self, driver, panel, tmp_path):
        driver.click(panel.anonymous_checkbox)
        driver.run_export(panel.copy_button)
        driver.run_export(panel.save_pdf_button, tmp_path / "report.pdf")
        for text in (QApplication.clipboard().text(), read_pdf_text(tmp_path / "report.pdf")):
            assert "Opened: Series 1" in text
            assert "Zebedee" not in text
