"""Mask edits: their effect on the result, and their persistence in the reading."""

import numpy as np
import pytest
from qtpy.QtCore import QPoint
from scan.builders import write_nifti
from viewer.driver import voxel_to_point

from napari_covid_severity import Reading, SupportSet, analyse
from napari_covid_severity.annotations import FissurePoint
from napari_covid_severity.viewer.session.reading_writer import wait_for_writes
from napari_covid_severity.viewer.session.scan_session import ScanSession

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


class TestMaskLayers:
    @pytest.mark.parametrize(
        ("tool", "volume_name", "sign"),
        [("Paint lesion", "involvement_ml", 1), ("Erase lung", "lung_ml", -1)],
    )
    def test_stroke_changes_volume_until_undone(
        self, shared_driver, graded, tool, volume_name, sign
    ):
        driver, before = shared_driver, getattr(graded, volume_name)["left"]
        start = voxel_to_point(driver.widget.large_plane, (12, 60, 135))
        driver.select_option(driver.widget.scan_panel.tool_menu, tool)
        driver.drag(driver.canvas, start, start + QPoint(5, 40))
        driver.wait_until(lambda: sign * (getattr(driver.result, volume_name)["left"] - before) > 0)
        assert driver.result.involvement_percent["right"] == graded.involvement_percent["right"]
        driver.press_keys("Ctrl+Z")
        driver.wait_until(lambda: not driver.result.predictions.corrected.any())
        assert driver.result.involvement_percent == graded.involvement_percent

    def test_replaced_layer_data_is_committed(self, shared_driver, graded):
        lesions, panel = shared_driver.viewer.layers["Lesions"], shared_driver.widget.scan_panel
        lesions.data = np.ones_like(lesions.data)
        shared_driver.wait_until(lambda: panel.grade_label.value == "Scan: CT-4")
        assert "outside the lungs" in panel.warnings_label.value
        assert shared_driver.result.lesions.sum() == np.count_nonzero(graded.lungs)

    def test_painting_leaves_earlier_result_unchanged(self, shared_driver, graded):
        before, lungs = shared_driver.result, shared_driver.viewer.layers["Lungs"]
        lungs.paint((12, 70, 135), 0)
        shared_driver.wait_until(lambda: shared_driver.result.predictions.corrected[12])
        np.testing.assert_array_equal(before.lungs, graded.lungs)
        assert not np.shares_memory(lungs.data, shared_driver.result.lungs)

    def test_redraw_keeps_uncommitted_stroke(self, shared_driver):
        shared_driver.viewer.layers["Lungs"].paint((12, 70, 135), 0)
        shared_driver.display.redraw()
        shared_driver.wait_until(lambda: shared_driver.result.lungs[12, 70, 135] == 0)

    def test_napari_undo_clears_correction(self, shared_driver, sample):
        driver, lungs = shared_driver, shared_driver.viewer.layers["Lungs"]
        driver.press_keys("Alt+1")
        before, examples = driver.result, SupportSet().examples()
        lungs.paint((12, 70, 135), 0)
        driver.wait_until(lambda: list(Reading(sample).masks()))
        driver.wait_until(lambda: SupportSet().examples() != examples)
        assert driver.result.to_dict()["corrected_slices"] == [12]

        lungs.undo()
        driver.wait_until(lambda: not list(Reading(sample).masks()))
        assert (driver.result.to_dict(), SupportSet().examples()) == (before.to_dict(), examples)
        inferred_pixels = driver.result.predictions.inferred_pixels
        np.testing.assert_array_equal(inferred_pixels, before.predictions.inferred_pixels)

        lungs.redo()
        driver.wait_until(lambda: list(Reading(sample).masks()))
        assert driver.result.predictions.corrected[12]


class TestPersistence:
    @pytest.fixture
    def assert_restored(self, shared_driver, sample):
        """Edit the scan, and return a function that checks that the edits are on screen."""
        driver = shared_driver
        driver.select_option(driver.widget.scan_panel.grade_menu, "CT-3")
        driver.press_keys("Alt+0")
        driver.viewer.layers["Lesions"].paint((12, 70, 135), 1)
        driver.wait_until(lambda: driver.result.predictions.corrected[12])
        expected_percent = driver.result.involvement_percent

        def check():
            driver.wait_until_idle()
            grade_text = driver.widget.scan_panel.grade_label.value
            assert grade_text == "Scan: CT-3 (yours), segmentation: CT-2"
            assert driver.result.involvement_percent == expected_percent
            assert driver.result.slices[12].reader_grade == "CT-0"

        check()
        return check  # the edits are idempotent, so they may outlive a test

    def test_edits_stay_with_their_scan(self, shared_driver, assert_restored, sample, tmp_path):
        driver, layers = shared_driver, shared_driver.viewer.layers
        write_nifti(tmp_path / "other.nii", sample.hu[..., ::-1], sample.affine)
        driver.open_scan(tmp_path / "other.nii")
        expected_lesions = driver.result.lesions
        layers["Lesions"].undo()  # must not replay the first scan's stroke
        layers["Lesions"].redo()
        driver.wait_until_idle()
        np.testing.assert_array_equal(driver.result.lesions, expected_lesions)
        assert driver.result.reader_grade is None
        assert not driver.result.predictions.corrected.any()
        layers.selection.active = layers["chest.nii"]
        assert_restored()
        layers.remove("other.nii")

    def test_second_copy_replaces_first(self, shared_driver, assert_restored, scan_file):
        shared_driver.open_scan(scan_file)
        assert_restored()
        assert len(shared_driver.controller.session_manager.sessions) == 1

    def test_edits_survive_closing_widget(self, shared_driver, assert_restored):
        shared_driver.viewer.window.remove_dock_widget(shared_driver.dock)
        assert len(shared_driver.viewer.layers) == 1
        shared_driver.open_widget()
        assert_restored()

    def test_reading_file_round_trip(
        self, shared_driver, assert_restored, sample, scan_file, tmp_path
    ):
        driver, path = shared_driver, tmp_path / "saved.reading"
        driver.stub_file_dialogs(path)
        driver.click(driver.widget.scan_panel.save_button)
        driver.wait_until(path.exists)
        saved = analyse(sample, reading=path)
        assert saved.grade == "CT-3"
        assert saved.involvement_percent == driver.result.involvement_percent

        driver.viewer.layers.clear()
        wait_for_writes()
        Reading(sample).path.unlink()
        driver.open_scan(scan_file)
        assert driver.result.reader_grade is None
        driver.stub_file_dialogs(path)
        driver.click(driver.widget.scan_panel.load_button)
        assert_restored()


class TestTwoViewers:
    @pytest.fixture
    def other_session(self, shared_driver):
        session, controller = shared_driver.session, shared_driver.controller
        other = ScanSession(
            session.layer, session.loaded, session.predictions.model, controller.tasks
        )
        other.start(controller.model_selection.device)
        shared_driver.wait_until(lambda: other.is_editable)
        return other

    def test_strokes_are_merged(self, shared_driver, other_session, sample):
        driver, lungs = shared_driver, shared_driver.viewer.layers["Lungs"]

        def sample_pixels(mask):
            return mask[70, 40], mask[70, 135]

        def sample_saved_pixels():
            return [sample_pixels(mask) for _, mask, _ in Reading(sample).masks()]

        assert sample_pixels(lungs.data[12]) == (1, 2)
        masks = np.stack(other_session.predictions.get_masks(12))
        masks[0, 70, 40] = 0
        other_session.mask_editor.set_masks("the stroke", {12: masks})
        driver.wait_until(lambda: sample_saved_pixels() == [(0, 2)])
        lungs.paint((12, 70, 135), 0)
        driver.wait_until(lambda: sample_saved_pixels() == [(0, 0)])
        driver.wait_until(lambda: sample_pixels(lungs.data[12]) == (0, 0))
        lungs.undo()
        driver.wait_until(lambda: sample_saved_pixels() == [(0, 2)])

    def test_fissure_points_are_merged(self, shared_driver, other_session, sample):
        left = FissurePoint("left oblique", 12, 70, 135)
        right = FissurePoint("right oblique", 12, 70, 40)
        shared_driver.session.set_fissure_clicks((left,))
        other_session.set_fissure_clicks((right,))
        shared_driver.wait_until(lambda: Reading(sample).load_annotations().clicks == (left, right))
        shared_driver.session.set_fissure_clicks(())
        shared_driver.wait_until(lambda: Reading(sample).load_annotations().clicks == (right,))


def test_corrupt_reading_is_left_untouched(empty_driver, sample, scan_file):
    path, content = Reading(sample).path, b"corrupt" * 100
    path.parent.mkdir()
    path.write_bytes(content)
    empty_driver.open_scan(scan_file)
    empty_driver.select_option(empty_driver.widget.scan_panel.grade_menu, "CT-1")
    assert "untouched" in empty_driver.pop_messages()[0]
    assert (empty_driver.result.grade, path.read_bytes()) == ("CT-1", content)
