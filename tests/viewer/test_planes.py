"""Orientation markers, and mouse and key input in the three planes."""

import numpy as np
import pytest
from qtpy.QtCore import QEvent, QPoint, Qt
from qtpy.QtGui import QKeySequence
from scan.builders import write_nifti
from viewer.driver import RIGHT_BUTTON, voxel_to_point
from viewer.view_state import preserve_view

from napari_covid_severity.rendering.display import WINDOWS
from napari_covid_severity.results.review import find_worst_slice, list_review_items

pytestmark = [pytest.mark.viewer, pytest.mark.slow]
each_plane = pytest.mark.parametrize("plane", range(3), ids=["axial", "coronal", "sagittal"])


@pytest.fixture
def driver(shared_driver):
    with preserve_view(shared_driver):
        yield shared_driver


def get_view(driver, plane):
    """Return the view of `plane`, and the widget that receives its mouse events."""
    view = [driver.widget.large_plane, *driver.widget.small_planes][plane]
    return view, view if plane else driver.canvas


def get_slice_pixels(view):
    """Return a small plane's slice, without annotations, padded to widget coordinates."""
    image = view._get_image()
    height, width = image.height(), image.width()
    data = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
    pixels = data.reshape(height, -1)[:, : 3 * width].reshape(height, width, 3)
    top, left = (view.height() - height) // 2, (view.width() - width) // 2
    return np.pad(pixels, [(top, 0), (left, 0), (0, 0)])


def test_markers_match_rendered_anatomy(empty_driver, sample, tmp_path):
    """A metal block lies superior, anterior and right; it is located in the rendered pixels."""
    driver, hu = empty_driver, sample.hu.copy()
    hu[3:7, 25:45, 30:50] = 3000
    write_nifti(tmp_path / "marked.nii", hu, sample.affine)
    driver.open_scan(tmp_path / "marked.nii")
    viewer, crosshair, large_plane = driver.viewer, driver.crosshair, driver.widget.large_plane
    driver.press_keys("Q")
    driver.press_keys("Shift+Q")
    crosshair.layer.contrast_limits = 2000, 3000

    def check_markers(view, pixels):
        actual = np.median(np.argwhere(pixels[..., :3].min(axis=2) > 200)[:, ::-1], axis=0)
        block_center = np.where(np.arange(3) == view.plane, crosshair.voxel, (4.5, 34.5, 39.5))
        expected = voxel_to_point(view, block_center)
        np.testing.assert_allclose(actual, (expected.x(), expected.y()), atol=5)
        distances = {
            letter: np.hypot(*(actual - (position.x(), position.y())))
            for letter, position in view.get_marker_positions().items()
        }
        assert len(distances) == 4
        for near, far in ("RL", "AP", "HF"):
            assert near not in distances or distances[near] < distances[far]

    def flip_camera():
        viewer.scene.camera.orientation2d = "up", "left"

    def rotate_layers():
        y, x = crosshair.layer.data_to_world((0, 80, 88))[1:]
        rotation = np.array([[1, 0, 0, 0], [0, 0, -1, x + y], [0, 1, 0, x - y], [0, 0, 0, 1]])
        crosshair.set_main_plane(0)
        for layer in viewer.layers:
            layer.affine = rotation

    axis_changes = viewer.dims.transpose, viewer.dims.roll, viewer.dims.roll
    for change_view in (driver.wait_until_idle, *axis_changes, flip_camera, rotate_layers):
        change_view()
        crosshair.go_to_voxel((5, 35, 40))
        viewer.reset_view()
        driver.wait_until_idle()
        check_markers(large_plane, viewer.screenshot(canvas_only=True, flash=False))
        for view in driver.widget.small_planes:
            check_markers(view, get_slice_pixels(view))


class TestPlaneInput:
    def test_radiological_orientation(self, driver):
        markers = driver.widget.large_plane.get_marker_positions()
        assert markers["R"].x() < markers["L"].x()
        assert markers["A"].y() < markers["P"].y()

    @each_plane
    def test_click_moves_crosshair(self, driver, plane):
        (view, target), voxel = get_view(driver, plane), (15, 100, 40)
        driver.crosshair.go_to_voxel(np.where(np.arange(3) == plane, voxel, (7, 60, 120)))
        driver.drag(target, voxel_to_point(view, voxel), voxel_to_point(view, voxel))
        np.testing.assert_allclose(driver.crosshair.voxel, voxel, atol=1)
        assert driver.viewer.dims.current_step[0] == 15

    @each_plane
    def test_wheel_steps_slices(self, driver, plane):
        start = driver.crosshair.voxel.copy()
        driver.scroll(get_view(driver, plane)[1], -2)
        np.testing.assert_array_equal(driver.crosshair.voxel - start, 2 * np.eye(3)[plane])

    @each_plane
    def test_readout_follows_scrolling(self, driver, plane):
        (view, target), crosshair = get_view(driver, plane), driver.crosshair
        driver.send_mouse_event(
            target, QEvent.Type.MouseMove, voxel_to_point(view, crosshair.voxel)
        )
        assert view.readout == f"{crosshair.scan.hu[tuple(crosshair.voxel)]} HU"
        driver.scroll(target, -1)  # the pointer does not move
        assert view.readout == f"{crosshair.scan.hu[tuple(crosshair.voxel)]} HU"

    def test_ctrl_wheel_zooms(self, driver):
        zoom = driver.viewer.scene.camera.zoom
        driver.scroll(driver.canvas, 1, Qt.KeyboardModifier.ControlModifier)
        assert driver.viewer.scene.camera.zoom > zoom

    def test_enlarge_button(self, driver):
        views = [driver.widget.large_plane, *driver.widget.small_planes]
        driver.click(views[2].enlarge_button)
        markers = views[0].get_marker_positions()
        assert [view.plane for view in views] == [2, 0, 1]
        assert markers["H"].y() < markers["F"].y()

    def test_double_click_enlarges(self, driver):
        driver.crosshair.set_main_plane(2)
        axial_view = driver.widget.small_planes[0]
        driver.send_mouse_event(axial_view, QEvent.Type.MouseButtonDblClick, QPoint(90, 90))
        assert driver.widget.large_plane.plane == 0

    def test_label_applies_to_axial_slice(self, driver):
        driver.crosshair.go_to_slice(15)
        driver.crosshair.set_main_plane(2)
        driver.scroll(driver.canvas, -3)
        driver.press_keys("Alt+3")
        assert driver.widget.slice_panel.card.heading == "Axial slice 15: CT-3 (yours)"

    def test_bindings_avoid_napari_viewer_keys(self, driver):
        from napari.components import _viewer_key_bindings
        from napari.utils.shortcuts import default_shortcuts

        napari_keys = {
            QKeySequence(str(key)).toString()
            for action, keys in default_shortcuts.items()
            for key in keys
            if hasattr(_viewer_key_bindings, action.removeprefix("napari:"))  # not a layer's key
        }
        assert {"V", "Left"} <= napari_keys
        assert not napari_keys & set(driver.widget.get_key_bindings())

    def test_window_presets(self, driver):
        layer = driver.session.layer
        for button in driver.widget.toolbar.window_buttons:
            driver.click(button)
            assert tuple(layer.contrast_limits) == WINDOWS[button.text]
        driver.press_keys("W")
        assert tuple(layer.contrast_limits) == WINDOWS["Lung"]

    def test_right_drag_adjusts_window(self, driver):
        driver.drag(driver.canvas, QPoint(200, 200), QPoint(150, 225), RIGHT_BUTTON)
        assert tuple(driver.session.layer.contrast_limits) == (-1150, 150)

    @pytest.mark.parametrize(("key", "name"), [("H", "Grad-CAM"), ("J", "Lesions"), ("K", "Lungs")])
    def test_key_hides_overlay(self, driver, key, name):
        driver.press_keys(key)
        assert not driver.viewer.layers[name].visible

    def test_profile_click_selects_slice(self, driver):
        driver.drag(driver.widget.profile_plot, QPoint(50, 1), QPoint(50, 1))
        assert driver.crosshair.slice_index == 0

    def test_go_to_worst_slice(self, driver):
        driver.crosshair.go_to_slice(0)
        driver.press_keys("G")
        assert driver.crosshair.slice_index == find_worst_slice(driver.result)
        driver.crosshair.go_to_slice(0)
        driver.click(driver.widget.slice_panel.worst_slice_button)
        assert driver.crosshair.slice_index == find_worst_slice(driver.result)

    def test_review_navigation(self, driver):
        lesions, crosshair = driver.viewer.layers["Lesions"], driver.crosshair
        for index in (6, 16):  # 50% is the threshold between CT-2 and CT-3
            lesions.data[index] = 0
            lesions.data[index].flat[np.flatnonzero(driver.result.lungs[index])[::2]] = 1
        lesions.refresh()
        driver.wait_until(lambda: round(driver.result.slice_percent[6]) == 50)
        expected = [item.slice_index for item in list_review_items(driver.result)]
        assert {6, 16} <= set(expected)
        driver.press_keys("N")
        assert crosshair.slice_index == expected[0]
        driver.click(driver.widget.slice_panel.next_uncertain_button)
        assert crosshair.slice_index == expected[1]
        driver.select_tab("Review")
        driver.widget.review_panel.slice_list.setCurrentRow(0)
        assert crosshair.slice_index == expected[0]
