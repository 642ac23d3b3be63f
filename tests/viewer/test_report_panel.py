"""Writing and signing a report."""

from pathlib import Path

import pytest
from export.factories import (
    make_chest,
    make_lobe_labels,
    read_pdf_text,
    read_result_record,
    run_cli,
    save_nifti,
)
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication
from scan.builders import write_dicom_series

from napari_covid_severity import Reading
from napari_covid_severity.annotations import Report
from napari_covid_severity.store.reading import read_status
from napari_covid_severity.viewer.widgets.dialogs import Dialog

pytestmark = [pytest.mark.viewer, pytest.mark.slow]
IMPRESSION = "Ground glass, Q waves. No effusion."  # most of these keys are also shortcuts


@pytest.fixture(scope="class")
def dicom_scan(class_driver, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans") / "ct"
    class_driver.open_scan(write_dicom_series(make_chest(), directory))


@pytest.fixture
def driver(dicom_scan, shared_driver):
    shared_driver.select_tab("Results")
    yield shared_driver
    for dialog in shared_driver.widget.export_panel.native.findChildren(Dialog):
        dialog.reject()
    shared_driver.session.set_report(Report())
    shared_driver.session.set_lobe_mask(None)


@pytest.fixture
def panel(driver):
    panel = open_report(driver)
    panel.signer_field.clear()
    return panel


@pytest.fixture
def signed_panel(driver, panel):
    type_text(IMPRESSION)
    driver.select_option(panel.co_rads_menu, "CO-RADS 4")
    driver.click(panel.key_image_button)
    QTest.keyClicks(panel.signer_field, "Roe, Ann")
    sign_report(driver, panel)
    return panel


def open_report(driver):
    driver.press_keys("Shift+R")
    dialogs = driver.widget.export_panel.native.findChildren(Dialog)
    (panel,) = next(dialog for dialog in dialogs if dialog.isVisible()).widgets
    driver.wait_until(panel.impression_field.hasFocus)
    return panel


def type_text(text):
    QTest.keyClicks(QApplication.focusWidget() or QApplication.activeWindow(), text)


def get_saved_status(driver):
    return read_status(Reading(driver.session.scan).path).status


def sign_report(driver, panel):
    driver.click(panel.sign_button)
    driver.wait_until(lambda: panel.signature_label.value.startswith("Signed by Roe, Ann on "))
    driver.wait_until(lambda: get_saved_status(driver) == "signed")


def load_lobe_mask(driver, directory):
    labels, affine = make_lobe_labels(driver.result), driver.session.scan.affine
    path = save_nifti(directory / "lobes.nii", labels, affine)
    driver.run_export(driver.widget.export_panel.lobe_mask_button, path)


class TestReport:
    def test_key_images_toggle(self, driver, panel):
        scan, image_list = driver.session.scan, panel.key_image_list
        for index in (5, 7, 8, 7):
            driver.crosshair.go_to_slice(index)
            driver.click(panel.key_image_button)
        captions = [image_list.item(row).text() for row in range(image_list.count())]
        assert captions == [f"Axial {scan.slice_name(index)}" for index in (5, 8)]
        position = image_list.visualItemRect(image_list.item(0)).center()
        QTest.mouseClick(image_list.viewport(), Qt.MouseButton.LeftButton, pos=position)
        assert panel.key_image_button.text == f"Remove axial {scan.slice_name(5)}"

    def test_signing_requires_name(self, panel):
        assert not panel.sign_button.enabled
        assert panel.signature_label.value.startswith("Preliminary")

    def test_rejects_long_impression(self, driver, panel):
        type_text("Bob is")
        QApplication.clipboard().setText("x" * 10_000)
        panel.impression_field.paste()
        assert "up to 10,000 characters" in driver.pop_messages()[0]
        type_text(" very")
        assert driver.session.annotations.report == Report("Bob is very")

    def test_pdf_matches_command_line(self, driver, signed_panel, tmp_path, capsys):
        scan, viewer_pdf = driver.session.scan, tmp_path / "viewer.pdf"
        driver.run_export(signed_panel.save_pdf_button, viewer_pdf)
        assert signed_panel.status_label.value == "Saved viewer.pdf."
        options = "--reading", Reading(scan).path, "--out", tmp_path, "--export", "pdf"
        _, (record,), _ = run_cli(capsys, "grade", scan.source, *options)
        assert record["report"]["impression"] == IMPRESSION
        assert read_pdf_text(f"{record['folder']}/report.pdf") == read_pdf_text(viewer_pdf)

    @pytest.mark.parametrize("changed_part", ["segmentation", "lobes", "impression"])
    def test_change_invalidates_signature(self, driver, signed_panel, tmp_path, changed_part):
        match changed_part:
            case "segmentation":
                driver.viewer.layers["Lesions"].paint((6, 45, 70), 1)
            case "lobes":
                load_lobe_mask(driver, tmp_path)
            case "impression":
                QTest.keyClicks(signed_panel.impression_field, "!")
        driver.wait_until(lambda: get_saved_status(driver) == "read")
        assert signed_panel.signature_label.value.startswith("Preliminary")
        assert driver.widget.export_panel.report_button.text == "Report…"
        sign_report(driver, signed_panel)

    def test_anonymous_export_stays_signed(self, driver, signed_panel, tmp_path):
        export_panel = driver.widget.export_panel
        load_lobe_mask(driver, tmp_path)
        sign_report(driver, signed_panel)
        driver.click(export_panel.anonymous_checkbox)
        driver.run_export(export_panel.save_all_button, tmp_path)
        driver.click(export_panel.anonymous_checkbox)
        record = read_result_record(next(tmp_path.glob("scan-*")))
        assert (record["report"]["status"], record["lobe_source"]) == ("signed", "mask")

    def test_signature_survives_reopening(self, driver, signed_panel):
        source = Path(driver.session.scan.source)
        driver.viewer.layers.clear()
        driver.wait_until_idle()
        driver.reopen_widget()
        driver.open_scan(source.rename(source.with_name("renamed")))
        panel, button = open_report(driver), driver.widget.export_panel.report_button
        driver.wait_until(lambda: button.text == "Report: signed")
        assert (panel.signer_field.text(), panel.co_rads_menu.value) == ("Roe, Ann", 4)
        assert not panel.sign_button.enabled


def test_report_state_stays_with_patient(empty_driver, tmp_path):
    driver, export_panel = empty_driver, empty_driver.widget.export_panel
    driver.select_tab("Results")
    for name, fraction in (("Ann", 0.2), ("Bob", 0.6)):
        driver.open_scan(
            write_dicom_series(make_chest(fraction), tmp_path / name, PatientName=name)
        )
    ann, bob = driver.controller.session_manager.sessions
    driver.run_export(export_panel.copy_button)
    panel = open_report(driver)
    type_text("Bob is very")
    driver.stub_file_dialogs(tmp_path / "bob.pdf")
    driver.click(export_panel.save_pdf_button)
    driver.controller.session_manager.activate(ann)
    type_text(" ill")
    driver.wait_until(lambda: export_panel.save_pdf_button.enabled)
    assert (panel.patient_label.value[:3], panel.impression_field.toPlainText()) == ("Ann", "")
    assert (export_panel.status_label.value, panel.status_label.value) == ("", "")
    assert "Bob is very" in read_pdf_text(tmp_path / "bob.pdf")
    driver.viewer.layers.remove(bob.layer)
    driver.wait_until(lambda: Reading(bob.scan).load_annotations().report == Report("Bob is very"))
    assert ann.annotations.report == Report()
