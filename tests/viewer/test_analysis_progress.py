"""The viewer during an analysis, and when a quality or orientation check fails."""

import os
import sys
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from qtpy.QtWidgets import QComboBox
from scan.builders import write_nifti
from segmentation.test_body_orientation import misorient_volume

from napari_covid_severity import Reading, Scan, SupportSet, analyse
from napari_covid_severity.model.runtime.executors import get_model_worker
from napari_covid_severity.results.review import find_worst_slice
from napari_covid_severity.segmentation.editor import SegmentationEditor
from napari_covid_severity.viewer.layers.ct_layer import LoadedScan
from napari_covid_severity.viewer.session.model_selection import DEVICE_NAMES

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


class TestEditsDuringPreview:
    @pytest.fixture(scope="class")
    @staticmethod
    def run(class_driver, sample, graded, scan_file):
        """Label a slice and override the grade while 3-D postprocessing is blocked."""
        driver, postprocess, unblocked = class_driver, SegmentationEditor.postprocess, Event()
        index, layers = find_worst_slice(graded), driver.viewer.layers
        Reading(sample).correct({10: (graded.lungs[10], graded.lungs[10] > 0)})

        def postprocess_when_unblocked(*arguments):
            unblocked.wait()
            return postprocess(*arguments)

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(SegmentationEditor, "postprocess", postprocess_when_unblocked)
            try:
                driver.controller.loader.open_path(scan_file)
                driver.wait_until(lambda: driver.result and driver.display.overlays.is_built)
                driver.wait_until(lambda: driver.controller.labeller.can_label)
                driver.wait_until(
                    lambda: driver.widget.open_panel.progress_bar.native.maximum() == 0
                )
                driver.wait_until(lambda: layers["Grad-CAM"].data[index].any())
                preview, preview_lungs = driver.result, layers["Lungs"].data.copy()
                preview_plot = driver.widget.profile_plot.grab().toImage()
                driver.crosshair.go_to_slice(index)
                driver.press_keys("Alt+2")
                driver.select_option(driver.widget.scan_panel.grade_menu, "CT-3")
            finally:
                unblocked.set()
            driver.wait_until_idle()
        support_set = SupportSet()
        return SimpleNamespace(
            driver=driver,
            index=index,
            preview=preview,
            preview_lungs=preview_lungs,
            preview_plot=preview_plot,
            support_set=support_set,
            final=analyse(sample, support_set, reading=Reading(sample)),
        )

    def test_preview_has_slice_grades_only(self, run):
        assert run.preview.grade is None
        assert run.preview.slices[run.index].grade

    def test_edits_are_kept(self, run):
        assert (run.final.grade, run.final.slices[run.index].reader_grade) == ("CT-3", "CT-2")
        assert run.final.slice_percent[10] == 100
        assert run.driver.result.slices == run.final.slices
        grade_text = run.driver.widget.scan_panel.grade_label.value
        assert grade_text == f"Scan: CT-3 (yours), segmentation: {run.final.mask_grade}"

    def test_overlays_are_redrawn(self, run):
        layers, final = run.driver.viewer.layers, run.final
        assert (run.preview_lungs != final.lungs).any()
        np.testing.assert_array_equal(layers["Lungs"].data, final.lungs)
        np.testing.assert_array_equal(layers["Grad-CAM"].data, final.heat((128, 128)))
        np.testing.assert_array_equal(layers["Slice grades"].data[:, 0, 0], final.slice_classes + 1)
        assert run.driver.widget.profile_plot.grab().toImage() != run.preview_plot

    def test_example_gets_final_masks(self, run):
        (example,) = run.support_set.examples()
        lungs = run.support_set.load_image(example.key).masks[0]
        np.testing.assert_array_equal(lungs, run.final.lungs[run.index])


class TestWithheldGrade:
    @pytest.fixture
    def panel(self, shared_driver):
        """The scan panel, after the left lung has been erased."""
        panel, lungs = shared_driver.widget.scan_panel, shared_driver.viewer.layers["Lungs"]
        assert panel.show_warning_button.visible == bool(shared_driver.result.slices_to_check)
        lungs.data_setitem(np.nonzero(lungs.data == 2), 0)
        shared_driver.wait_until(lambda: panel.grade_label.value == "Scan: no grade")
        return panel

    def test_reason_is_shown(self, panel):
        assert "none of the left lung" in panel.source_label.value
        assert "(see slices" in panel.source_label.value

    def test_navigation_reaches_affected_slice(self, shared_driver, panel):
        driver, expected = shared_driver, shared_driver.result.concerns[0].slices[0]
        for go in (lambda: driver.click(panel.show_warning_button), lambda: driver.press_keys("N")):
            driver.crosshair.go_to_slice(0)
            go()
            assert driver.crosshair.slice_index == expected
        driver.select_tab("Review")
        first_item = driver.widget.review_panel.slice_list.item(0)
        assert first_item.text().startswith(f"Slice {expected}: little or none")

    def test_napari_undo_restores_grade(self, shared_driver, panel, graded):
        shared_driver.viewer.layers["Lungs"].undo()
        shared_driver.wait_until(lambda: panel.grade_label.value == f"Scan: {graded.grade}")


@pytest.mark.parametrize("axis_code", ["IRP", "SPL"])  # detected before and after inference
def test_wrong_orientation_blocks_grading(axis_code, empty_driver, sample, graded, tmp_path):
    driver, panel, dialogs = empty_driver, empty_driver.widget.scan_panel, []
    write_nifti(tmp_path / "misoriented.nii", *misorient_volume(sample, axis_code))
    driver.accept_next_dialog(dialogs.append)  # without selecting an answer
    driver.open_scan(tmp_path / "misoriented.nii")
    driver.wait_until(lambda: dialogs)
    assert panel.source_label.value.endswith("Nothing is graded until you answer.")
    assert {driver.result.grade, *(item.grade for item in driver.result.slices)} == {None}
    for name in ("Lungs", "Grad-CAM", "Slice grades"):
        assert not driver.viewer.layers[name].data.any()

    def select_orientation(dialog):
        answers = dialog.findChild(QComboBox)
        answers.setCurrentIndex([answers.itemText(i)[:3] for i in range(3)].index(axis_code))

    driver.accept_next_dialog(select_orientation)
    driver.click(driver.widget.open_panel.resume_button)
    driver.wait_until(lambda: driver.display.finished_result)
    driver.wait_until_idle()
    assert driver.result.involvement_percent == graded.involvement_percent
    assert len(driver.controller.session_manager.sessions) == 1
    assert axis_code in panel.warnings_label.value
    np.testing.assert_array_equal(driver.viewer.layers["Lesions"].data, graded.lesions)


def test_device_change_reruns_analysis(driver, graded):
    panel = driver.widget.support_set_panel.settings_panel
    driver.select_tab("Support set")
    assert panel.device_label.value == f"Ran on: {DEVICE_NAMES[graded.predictions.device]}"
    driver.select_option(panel.device_menu, "CPU, full precision")
    driver.wait_until(lambda: panel.device_label.value == "Ran on: CPU, full precision")
    driver.wait_until_idle()
    assert driver.result.grade == graded.grade
    assert not {"torch", "onnxruntime"} & sys.modules.keys()


def test_cancelled_analysis_resumes_after_worker_crash(empty_driver, sample):
    driver, panel = empty_driver, empty_driver.widget.open_panel
    scan = Scan(sample.hu.repeat(20, axis=0), sample.affine @ np.diag([0.05, 1, 1, 1]))
    driver.controller.session_manager.add_scan(LoadedScan(scan))
    driver.wait_until(lambda: driver.result and driver.result.predictions.processed[240])
    driver.click(panel.cancel_button)
    driver.wait_until_idle()
    assert driver.widget.scan_panel.source_label.value == "The analysis is not finished."
    assert driver.result.slices[240].grade
    assert 0 < panel.progress_bar.native.value() < 480
    assert not driver.viewer.layers["Lesions"].editable

    worker_pid = get_model_worker().call(os.getpid)
    driver.click(panel.resume_button)
    os.kill(worker_pid, 9)
    driver.wait_until_idle()
    assert driver.result.grade == "CT-2"
