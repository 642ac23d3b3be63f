"""The lobe overlay, and its correction by clicks on a fissure."""

import numpy as np
import pytest
from scan.builders import write_nifti

from napari_covid_severity import Reading, analyse, measure_regions
from napari_covid_severity.export.text.tables import build_region_rows

pytestmark = [pytest.mark.viewer, pytest.mark.slow]
LAYER_NAME = "Lobes (estimated)"


def wait_for_lobes(driver):
    driver.wait_until(lambda: driver.controller.region_monitor.is_current)
    return driver.viewer.layers[LAYER_NAME].data


def activate_tool(driver):
    driver.select_tab("Results")
    driver.select_option(driver.widget.regions_panel.fissure_menu, "Left oblique")


def move_fissure(driver):
    activate_tool(driver)
    column = driver.crosshair.voxel[2]
    driver.drag_voxels((8, 80, column))
    driver.drag_voxels((14, 58, column))
    return wait_for_lobes(driver)


class TestFissureTool:
    def test_estimated_lobes_are_shown(self, shared_driver, graded):
        shared_driver.select_tab("Results")
        np.testing.assert_array_equal(wait_for_lobes(shared_driver), graded.lobes)
        assert not shared_driver.viewer.layers[LAYER_NAME].editable
        assert "from estimated lobes" in shared_driver.widget.regions_panel.notes_label.value

    def test_activation_shows_sagittal_lung(self, shared_driver, graded):
        activate_tool(shared_driver)
        assert shared_driver.crosshair.main_plane == 2
        assert graded.lungs[..., shared_driver.crosshair.voxel[2]].max() == 2

    def test_escape_deactivates(self, shared_driver):
        activate_tool(shared_driver)
        shared_driver.press_keys("Escape")
        assert shared_driver.controller.fissure_tool.fissure is None
        assert not shared_driver.widget.regions_panel.hint_label.visible

    def test_clicks_move_fissure_only(self, shared_driver, graded):
        activate_tool(shared_driver)
        voxel = shared_driver.crosshair.voxel.tolist()
        assert np.sum(move_fissure(shared_driver) == 2) > 1.1 * np.sum(graded.lobes == 2)
        assert shared_driver.crosshair.voxel.tolist() == voxel

    def test_saved_clicks_match_api(self, shared_driver, sample):
        lobes, column = move_fissure(shared_driver), shared_driver.crosshair.voxel[2]
        shared_driver.wait_until(lambda: len(Reading(sample).load_annotations().clicks) == 2)
        assert Reading(sample).load_annotations().clicks[0] == ("left oblique", 8, 80, column)
        expected = analyse(sample, reading=Reading(sample))
        np.testing.assert_array_equal(lobes, expected.lobes)
        cells = shared_driver.get_cell_texts(shared_driver.widget.regions_panel.table)
        assert cells == build_region_rows(measure_regions(expected))[1:]

    def test_click_outside_lung_is_rejected(self, shared_driver):
        activate_tool(shared_driver)
        shared_driver.crosshair.go_to_voxel((12, 80, 50))
        shared_driver.drag_voxels((12, 80, 50))
        assert "misses the left lung" in shared_driver.pop_messages()[0]
        assert shared_driver.session.annotations.clicks == ()

    def test_undo_restores_lobes(self, shared_driver, graded):
        undo_panel = shared_driver.widget.regions_panel.undo_panel
        move_fissure(shared_driver)
        shared_driver.click(undo_panel.button)
        shared_driver.press_keys("U")
        assert undo_panel.status_label.value == "Undid the click on the left oblique fissure."
        np.testing.assert_array_equal(wait_for_lobes(shared_driver), graded.lobes)

    def test_lobes_follow_lung_edits(self, shared_driver, graded):
        lungs = shared_driver.viewer.layers["Lungs"]
        lungs.paint((12, *np.argwhere(graded.lungs[12])[0]), 0)
        shared_driver.wait_until(lambda: shared_driver.result.predictions.corrected[12])
        np.testing.assert_array_equal(wait_for_lobes(shared_driver) > 0, lungs.data > 0)

    def test_lobes_stay_with_their_scan(self, shared_driver, sample, tmp_path):
        driver, layers = shared_driver, shared_driver.viewer.layers
        write_nifti(tmp_path / "bases.nii", sample.hu[15:], sample.affine)
        driver.open_scan(tmp_path / "bases.nii")
        assert driver.result.incomplete_reason
        assert not wait_for_lobes(driver).any()
        assert not driver.widget.regions_panel.fissure_menu.enabled
        layers.selection.active = layers["chest.nii"]
        driver.wait_until_idle()
        assert wait_for_lobes(driver).max() == 5
        layers.remove("bases.nii")

    def test_clicks_survive_reopening(self, shared_driver, scan_file):
        lobes = move_fissure(shared_driver)
        shared_driver.viewer.layers.clear()
        shared_driver.open_scan(scan_file)
        np.testing.assert_array_equal(wait_for_lobes(shared_driver), lobes)
        shared_driver.session.set_fissure_clicks(())
        shared_driver.controller.undo_stack.remove_session(shared_driver.session)
