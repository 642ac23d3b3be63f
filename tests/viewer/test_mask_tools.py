"""The mask tools, driven by real mouse and key events."""

from types import SimpleNamespace

import numpy as np
import pytest
from qtpy.QtCore import QEvent
from qtpy.QtTest import QTest
from scan.builders import reorient_scan, write_nifti
from scipy import ndimage
from skimage.measure import find_contours
from viewer.driver import LEFT_BUTTON, voxel_to_point

from napari_covid_severity import Reading, SupportSet, analyse
from napari_covid_severity.scan.sample import synthetic_scan

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


def wait_for_status(driver):
    driver.wait_until(lambda: driver.controller.mask_tools.status_text != "Working…")
    return driver.widget.scan_panel.mask_tools_panel.hint_label.value


def get_masks(driver):
    return np.stack([driver.result.predictions.lungs, driver.result.predictions.lesions])


def list_saved_slices(scan):
    return sorted(index for index, _, _ in Reading(scan).masks())


class TestMissedLobe:
    SLICES = range(22, 42)

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, class_driver, tmp_path_factory):
        """Restore a lobe that is missing from 20 slices, by outlining it on three of them."""
        driver, path = class_driver, tmp_path_factory.mktemp("scan") / "missed.nii"
        scan = synthetic_scan((60, 160, 176), right=0, left=0.05, marked=False)
        automatic = analyse(scan)
        slices, rows, _ = np.indices(scan.hu.shape, sparse=True)
        lobe = (automatic.lungs == 1) & np.isin(slices, cls.SLICES) & (rows > 112 - slices)
        Reading(scan).correct(
            {
                i: (automatic.lungs[i] * ~lobe[i], automatic.lesions[i] * ~lobe[i])
                for i in cls.SLICES
            }
        )
        write_nifti(path, *reorient_scan(scan, "RAS"))
        driver.open_scan(path)
        before, coronal_plane = get_masks(driver), driver.widget.small_planes[0]

        # Nine actions in all: three keys, and a click and a drag for each of three slices.
        driver.press_keys("B")
        for index in (22, 31, 41):
            point = voxel_to_point(coronal_plane, (index, 88, 50))
            driver.drag(coronal_plane, point, point)
            assert driver.crosshair.slice_index == index
            depth_mm = ndimage.distance_transform_edt(lobe[index], scan.spacing[1:])
            outline = max(find_contours(depth_mm, 7), key=len)  # one brush radius inside the edge
            driver.drag_voxels(*((index, *point) for point in (*outline[::8], outline[0])))
        driver.press_keys("I")
        status = wait_for_status(driver)
        driver.press_keys("Escape")
        after = get_masks(driver)
        return SimpleNamespace(
            scan=scan,
            path=path,
            automatic=automatic,
            lobe=lobe,
            before=before,
            after=after,
            added=(after[0] > 0) & (before[0] == 0),
            status=status,
            result=driver.result,
            has_brush_layer="Brush" in driver.viewer.layers,
        )

    def test_status_names_interpolated_slices(self, run):
        assert run.status.startswith("Changed slices 23 to 40: lung +")

    def test_every_slice_matches_lobe(self, run):
        for added, lobe in zip(run.added[self.SLICES], run.lobe[self.SLICES], strict=True):
            assert 2 * np.sum(added & lobe) / (added.sum() + lobe.sum()) > 0.88

    def test_added_voxels_are_right_lung_lesion(self, run):
        assert [set(mask[run.added]) for mask in run.after] == [{1}, {1}]

    def test_other_slices_are_unchanged(self, run):
        is_changed = (run.after != run.before).any(axis=(0, 2, 3))
        assert np.flatnonzero(is_changed).tolist() == list(self.SLICES)

    def test_involvement_includes_lobe(self, run):
        right_lung = run.automatic.lungs == 1
        expected = 100 * np.sum((run.lobe | run.automatic.lesions) & right_lung) / right_lung.sum()
        assert run.result.involvement_percent["right"] == pytest.approx(expected, abs=3)

    def test_escape_removes_brush_layer(self, run):
        assert not run.has_brush_layer

    def test_reset_works_after_reopening(self, run, shared_driver):
        driver, scan = shared_driver, run.scan
        driver.viewer.layers.clear()
        driver.open_scan(run.path)
        np.testing.assert_array_equal(get_masks(driver), run.after)
        driver.crosshair.go_to_slice(22)
        driver.press_keys("R")
        driver.wait_until(lambda: list_saved_slices(scan) == list(self.SLICES[1:]))
        driver.select_option(driver.widget.scan_panel.mask_tools_panel.reset_menu, "All slices")
        driver.wait_until(lambda: not list_saved_slices(scan))
        expected = analyse(scan, SupportSet()).to_dict()
        assert driver.result.to_dict() | {"source": scan.source} == expected
        driver.press_keys("U")
        driver.press_keys("U")
        driver.wait_until(lambda: list_saved_slices(scan) == list(self.SLICES))
        np.testing.assert_array_equal(analyse(scan, reading=Reading(scan)).lungs, run.after[0])


class TestTools:
    @pytest.fixture
    def lesion_voxel(self, shared_driver, graded, sample):
        """The deepest lesion voxel, with its slice on screen."""
        depth_mm = ndimage.distance_transform_edt(graded.lesions, sample.spacing)
        voxel = tuple(map(int, np.unravel_index(depth_mm.argmax(), depth_mm.shape)))
        shared_driver.crosshair.go_to_slice(voxel[0])
        return voxel

    @staticmethod
    def click_with_tool(driver, shortcut, voxel):
        driver.press_keys(shortcut)
        driver.drag_voxels(voxel)
        return wait_for_status(driver)

    def test_true_lung_is_not_removed(self, shared_driver, lesion_voxel):
        status = self.click_with_tool(shared_driver, "Shift+D", (lesion_voxel[0], 70, 135))
        assert "one piece with the lung" in status
        assert not shared_driver.widget.slice_panel.undo_panel.button.enabled

    def test_click_removes_lesion_in_3d(self, shared_driver, lesion_voxel, graded):
        assert "lung +0 mL, opacities -" in self.click_with_tool(shared_driver, "D", lesion_voxel)
        removed = graded.lesions > get_masks(shared_driver)[1]
        assert removed[lesion_voxel]
        assert removed.any(axis=(1, 2)).sum() > 3

    def test_click_regrows_removed_lesion(self, shared_driver, lesion_voxel, graded):
        driver, crosshair_voxel = shared_driver, shared_driver.crosshair.voxel.tolist()
        self.click_with_tool(driver, "D", lesion_voxel)
        removed = graded.lesions > get_masks(driver)[1]
        assert "lung +0 mL, opacities +" in self.click_with_tool(driver, "C", lesion_voxel)
        assert get_masks(driver)[1][removed].mean() > 0.5
        assert driver.crosshair.voxel.tolist() == crosshair_voxel
        for _ in range(2):
            driver.press_keys("U")
        np.testing.assert_array_equal(get_masks(driver), [graded.lungs, graded.lesions])

    @pytest.mark.parametrize("shortcut", ["C", "D"])
    def test_undo_cancels_running_tool(self, shared_driver, lesion_voxel, graded, shortcut):
        shared_driver.press_keys(shortcut)
        shared_driver.drag_voxels(lesion_voxel)
        shared_driver.controller.undo_controller.undo()
        QTest.qWait(500)
        np.testing.assert_array_equal(get_masks(shared_driver), [graded.lungs, graded.lesions])

    def test_erasures_are_interpolated_once(self, shared_driver, graded, sample):
        driver, panel = shared_driver, shared_driver.widget.scan_panel.mask_tools_panel
        driver.select_option(panel.tool_menu, "Erase lung")
        panel.width_slider.value = 30
        driver.press_keys("]")
        assert panel.width_slider.value > 30
        for index in (10, 14):
            driver.crosshair.go_to_slice(index)
            driver.drag_voxels((index, 70, 130))
        driver.press_keys("I")
        assert wait_for_status(driver).startswith("Changed slices 11 to 13: lung -")
        erased = graded.lungs[12] > get_masks(driver)[0, 12]
        assert erased.sum() * np.prod(sample.spacing[1:]) == pytest.approx(np.pi * 16**2, rel=0.25)
        driver.press_keys("I")
        assert "two slices first" in wait_for_status(driver)
        panel.width_slider.value = 12

    def test_selecting_layer_deactivates_brush(self, shared_driver):
        shared_driver.press_keys("B")
        assert shared_driver.crosshair.active_tool
        shared_driver.viewer.layers.selection.active = shared_driver.viewer.layers["Lesions"]
        shared_driver.wait_until(lambda: shared_driver.crosshair.active_tool is None)

    def test_napari_strokes_are_interpolated(self, shared_driver):
        driver = shared_driver
        driver.viewer.layers.selection.active = lesions = driver.viewer.layers["Lesions"]
        for index in (6, 8):
            lesions.paint((index, 90, 120), 1)
            driver.wait_until(lambda index=index: driver.result.predictions.corrected[index])
        assert not lesions.data[7, 90, 120]
        driver.press_keys("I")
        wait_for_status(driver)
        assert lesions.data[7, 90, 120]

    def test_stroke_reaches_release_point(self, shared_driver):
        driver, canvas = shared_driver, shared_driver.canvas
        driver.press_keys("B")
        start, end = (voxel_to_point(driver.widget.large_plane, (12, 10, x)) for x in (40, 130))
        # No move events, as when napari drops them.
        driver.send_mouse_event(
            canvas, QEvent.Type.MouseButtonPress, start, LEFT_BUTTON, LEFT_BUTTON
        )
        driver.send_mouse_event(canvas, QEvent.Type.MouseButtonRelease, end, LEFT_BUTTON)
        driver.wait_until(lambda: driver.result.predictions.corrected[12])
        assert driver.result.lesions[12, 10, 41:130].all()

    def test_3d_view_opens_with_brush_active(self, shared_driver):
        shared_driver.press_keys("B")
        shared_driver.drag_voxels((12, 10, 40))
        shared_driver.press_keys("Y")
        assert shared_driver.controller.volume_view.is_active
