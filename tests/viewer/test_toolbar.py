"""Slabs, measurements and the 3-D view."""

import numpy as np
import pytest
from qtpy.QtCore import QEvent, QPoint
from scan.builders import write_nifti
from viewer.driver import voxel_to_point
from viewer.view_state import preserve_view

from napari_covid_severity import Reading
from napari_covid_severity.measurement.roi import measure_density, measure_length_mm
from napari_covid_severity.scan.sample import synthetic_scan

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


@pytest.fixture
def driver(shared_driver):
    with preserve_view(shared_driver):
        yield shared_driver


@pytest.fixture
def measurements(driver):
    """Draw an axial ruler and adjust it, then a sagittal ruler and a coronal ellipse."""
    large_plane, (coronal, sagittal) = driver.widget.large_plane, driver.widget.small_planes

    def drag_between(view, start, end):
        target = driver.canvas if view is large_plane else view
        driver.drag(target, voxel_to_point(view, start), voxel_to_point(view, end))

    driver.crosshair.go_to_voxel((12, 80, 60))
    driver.press_keys("M")
    drag_between(large_plane, (12, 50, 40), (12, 80, 80))
    drag_between(large_plane, (12, 80, 80), (12, 50, 120))
    driver.drag(driver.canvas, QPoint(30, 200), QPoint(30, 200))  # a click measures nothing
    drag_between(sagittal, (4, 80, 60), (20, 80, 60))
    driver.click(driver.widget.toolbar.tool_buttons["ellipse"])
    drag_between(coronal, (8, 80, 30), (16, 80, 60))
    return driver.result.opinion.measures


@pytest.fixture
def volume_view(driver):
    """Enter the 3-D view from the coronal plane, whose axis order napari would mirror."""
    view = driver.controller.volume_view
    driver.crosshair.set_main_plane(1)
    driver.viewer.dims.ndisplay = 3
    driver.wait_until(lambda: view.layers)
    yield view
    driver.viewer.dims.ndisplay = 2
    driver.wait_until(lambda: not view.layers)


@pytest.fixture
def small_scan(driver, tmp_path):
    """Open a smaller scan beside the sample, from the 3-D view."""
    driver.click(driver.widget.toolbar.volume_button)
    scan = synthetic_scan((9, 96, 96), marked=False)
    write_nifti(tmp_path / "small.nii", scan.hu, scan.affine * [0.8, 0.8, 0.8, 1])
    driver.open_scan(tmp_path / "small.nii")
    yield
    driver.viewer.layers.remove("small.nii")
    driver.wait_until_idle()


def grab_canvas(driver):
    return driver.viewer.screenshot(canvas_only=True, flash=False)[..., :3].astype(int)


def get_visible_names(driver):
    return [layer.name for layer in driver.viewer.layers if layer.visible]


def load_measurements(driver):
    return Reading(driver.result.scan).load_annotations().measures


class TestSliceTools:
    @pytest.mark.parametrize(
        ("plane", "mode", "reduce"),
        [(0, "MIP", np.max), (1, "MinIP", np.min), (2, "Mean", np.mean)],
    )
    def test_slab_projection(self, driver, plane, mode, reduce):
        crosshair, scan, view = driver.crosshair, driver.result.scan, driver.widget.large_plane
        driver.select_option(driver.widget.toolbar.thickness_menu, "50 mm")
        driver.select_option(driver.widget.toolbar.slab_menu, mode)
        crosshair.set_main_plane(plane)
        count, center = round(50 / scan.spacing[plane]), crosshair.voxel[plane]
        indices = range(center - (count - 1) // 2, center + count // 2 + 1)
        expected = reduce(scan.hu.take(indices, axis=plane), axis=plane)
        np.testing.assert_allclose(crosshair.layer._data_view, expected, rtol=1e-5)
        thickness_mm = round(count * scan.spacing[plane], 1)
        assert f"{mode} {thickness_mm:g} mm" in view.get_corner_text().bottom_left
        point = voxel_to_point(view, crosshair.voxel)
        driver.send_mouse_event(driver.canvas, QEvent.Type.MouseMove, point)
        assert view.readout == f"{round(expected[tuple(np.delete(crosshair.voxel, plane))])} HU"

    def test_slab_redraws_small_plane(self, driver):
        toolbar, view = driver.widget.toolbar, driver.widget.small_planes[0]
        driver.select_option(toolbar.thickness_menu, "50 mm")
        for mode in ("MIP", "MinIP", "Mean"):
            previous_image = view.grab().toImage()
            driver.select_option(toolbar.slab_menu, mode)
            assert mode == "MIP" or view.grab().toImage() != previous_image

    def test_tool_disables_slab(self, driver):
        driver.select_option(driver.widget.toolbar.thickness_menu, "50 mm")
        assert driver.crosshair.get_slab(0).size > 1
        driver.press_keys("M")
        assert driver.crosshair.get_slab(0).size == 1

    def test_measurement_values(self, driver, measurements):
        scan, (axial, sagittal, ellipse) = driver.result.scan, measurements
        assert measure_length_mm(scan, axial) == pytest.approx(80 * scan.spacing[2], abs=2)
        assert measure_length_mm(scan, sagittal) == pytest.approx(16 * scan.spacing[0], abs=4)
        np.testing.assert_allclose(ellipse[2:], [(8, 80, 30), (16, 80, 60)], atol=1)
        caption = driver.widget.toolbar.measurement_menu.current_choice
        assert f"mean {round(measure_density(scan, ellipse).mean)} HU" in caption

    def test_measuring_keeps_view(self, driver, request):
        center = driver.viewer.scene.camera.center
        request.getfixturevalue("measurements")
        assert driver.crosshair.voxel.tolist() == [12, 80, 60]
        assert driver.viewer.scene.camera.center == center

    def test_menu_goes_to_measurement(self, driver, measurements):
        tool = driver.controller.measurement_tool
        driver.press_keys("Escape")
        driver.press_keys("Down")
        assert tool.get_visible_measurements(0) == []
        driver.select_option(driver.widget.toolbar.measurement_menu, "1. ")
        assert tool.get_visible_measurements(0) == [measurements[0]]

    def test_deletion_is_saved(self, driver, measurements):
        toolbar = driver.widget.toolbar
        driver.wait_until(lambda: load_measurements(driver) == measurements)
        driver.select_option(toolbar.measurement_menu, "1. ")
        driver.press_keys("Del")
        assert driver.result.opinion.measures == measurements[1:]
        driver.select_option(toolbar.measurement_menu, "Coronal")
        driver.click(toolbar.delete_button)
        driver.wait_until(lambda: load_measurements(driver) == (measurements[1],))


class TestVolumeView:
    def test_shows_only_surfaces(self, driver, volume_view):
        assert get_visible_names(driver) == ["Lesions in 3-D", "Lungs in 3-D"]
        driver.press_keys("K")
        assert get_visible_names(driver) == ["Lesions in 3-D"]

    def test_markers_match_surfaces(self, driver, volume_view):
        view = driver.widget.large_plane
        markers = view.get_marker_positions()
        assert markers["R"].x() < markers["L"].x()
        assert markers["H"].y() < markers["F"].y()
        lesion_voxels = np.argwhere(driver.result.lesions)  # mostly in the right lung
        for direction in ((0, 1, 0), (0.3, -1, 0.3)):
            driver.viewer.scene.camera.set_view_direction(direction, (-1, 0, 0))
            pixels, markers = grab_canvas(driver), view.get_marker_positions()
            actual = np.argwhere(pixels[..., 0] > pixels[..., 2] + 20)[:, ::-1]
            mean_x = actual[:, 0].mean()
            assert abs(mean_x - markers["R"].x()) < abs(mean_x - markers["L"].x())
            expected = np.insert(lesion_voxels, 3, 1, axis=1) @ view.get_projection().T
            for bound in (np.min, np.max):
                np.testing.assert_allclose(bound(actual, axis=0), bound(expected, axis=0), atol=15)

    def test_leaving_restores_planes(self, driver, request):
        voxel, visible_names = driver.crosshair.voxel.tolist(), get_visible_names(driver)
        volume_view = request.getfixturevalue("volume_view")
        driver.viewer.dims.ndisplay = 2
        driver.wait_until(lambda: not volume_view.layers)
        assert (driver.crosshair.voxel.tolist(), driver.widget.large_plane.plane) == (voxel, 1)
        assert get_visible_names(driver) == visible_names

    def test_smaller_scan_gets_own_view(self, driver, small_scan):
        viewer, view = driver.viewer, driver.widget.large_plane
        assert (viewer.dims.ndisplay, viewer.dims.nsteps) == (2, (9, 96, 96))
        assert get_visible_names(driver)[:2] == ["small.nii", "Grad-CAM"]
        driver.press_keys("Right")
        assert viewer.dims.current_step[0] == driver.crosshair.slice_index == 5
        viewer.reset_view()
        width = voxel_to_point(view, (5, 95, 95)).x() - voxel_to_point(view, (5, 0, 0)).x()
        assert width > 0.9 * min(view.width(), view.height())

    def test_brush_cursor_leaves_no_trace(self, driver, small_scan):
        viewer, view = driver.viewer, driver.widget.large_plane
        lesions = driver.display.overlays.layers["lesions"]
        driver.crosshair.go_to_slice(5)
        for layer in viewer.layers:
            layer.visible = layer in (lesions, driver.session.layer)
        driver.session.layer.contrast_limits = -2500, -2400  # all white
        start, end = voxel_to_point(view, (5, 0, 0)), voxel_to_point(view, (5, 95, 95))
        expected = grab_canvas(driver)
        # The outline's dark halo is visible on white.
        assert expected[start.y() : end.y(), start.x() : end.x()].sum(axis=2).min() < 250
        viewer.layers.selection.active, lesions.mode = lesions, "paint"
        viewer.mouse_over_canvas, point = True, voxel_to_point(view, (5, 8, 48))
        driver.send_mouse_event(driver.canvas, QEvent.Type.MouseMove, point)
        assert (grab_canvas(driver) != expected).any()
        lesions.mode = "pan_zoom"
        np.testing.assert_array_equal(grab_canvas(driver), expected)
