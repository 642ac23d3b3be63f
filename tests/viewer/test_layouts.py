"""Corner text, window layouts and the precedence of shortcuts."""

import numpy as np
import pytest
from qtpy.QtCore import QEvent, QPoint
from qtpy.QtWidgets import QDockWidget, QLineEdit
from scan.builders import write_dicom_series
from viewer.driver import LEFT_BUTTON
from viewer.view_state import preserve_view

from napari_covid_severity.viewer.layouts import IMAGE_ONLY, READING

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


@pytest.fixture(scope="class")
def dicom_scan(class_driver, sample, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans") / "series"
    tags = {"PatientAge": "061Y", "PatientSex": "F", "ConvolutionKernel": "B70f"}
    class_driver.open_scan(
        write_dicom_series(sample, directory, SeriesDescription="<b>Chest</b>", **tags)
    )


@pytest.fixture
def driver(dicom_scan, shared_driver):
    with preserve_view(shared_driver):
        yield shared_driver


def get_corner_text(driver):
    corners = driver.widget.large_plane.get_corner_text()
    return " | ".join(line for lines in corners for line in lines)


class TestReadingWindow:
    def test_corner_text_shows_header(self, driver):
        patient = "Invented Ida", "MADE-UP-7", "61 y · F"
        for expected in (*patient, "2021-03-04", "<b>Chest</b>", "B70f"):
            assert expected in get_corner_text(driver)

    def test_corner_text_shows_slice(self, driver):
        text, index = get_corner_text(driver), driver.crosshair.slice_index
        assert "W 1500 L -600" in text
        assert f"Axial image {driver.result.scan.image_numbers[index]}" in text
        for name, distance in driver.result.slices[index].distances.items():
            assert f"{name}: {distance:.2f}" in text

    def test_key_hides_corner_text(self, driver):
        driver.send_mouse_event(driver.canvas, QEvent.Type.MouseMove, QPoint(-500, -500))
        driver.press_keys("T")
        assert not get_corner_text(driver)

    def test_key_hides_napari_panels(self, driver):
        driver.press_keys("F9")
        assert driver.window.findChild(QDockWidget, "layer list").isHidden()
        driver.wait_until(lambda: driver.canvas.width() > 0.48 * driver.window.width())
        driver.press_keys("F9")

    def test_key_cycles_layouts(self, driver):
        views = [driver.widget.large_plane, *driver.widget.small_planes]
        driver.press_keys("L")
        driver.wait_until(lambda: np.ptp([view.width() for view in views]) < 10)
        driver.press_keys("L")
        driver.wait_until(lambda: driver.canvas.width() > 0.98 * driver.window.width())
        assert not driver.dock.isVisible()
        driver.press_keys("L")
        assert driver.widget.layouts.name == READING

    def test_double_click_hides_dock(self, driver):
        event_type, point = QEvent.Type.MouseButtonDblClick, QPoint(300, 300)
        driver.send_mouse_event(driver.canvas, event_type, point, LEFT_BUTTON, LEFT_BUTTON)
        assert not driver.dock.isVisible()

    def test_paging_without_dock(self, driver):
        driver.widget.layouts.set_layout(IMAGE_ONLY)
        expected_indices = {"Home": 0, "PgDown": 10, "Down": 11, "End": 23, "PgUp": 13, "Up": 12}
        for key, expected in expected_indices.items():
            driver.press_keys(key)
            assert driver.crosshair.slice_index == expected

    def test_labelling_without_dock(self, driver):
        driver.widget.layouts.set_layout(IMAGE_ONLY)
        driver.press_keys("Alt+3")
        assert "CT-3 (yours)" in get_corner_text(driver)

    def test_message_reveals_dock(self, driver):
        driver.widget.layouts.set_layout(IMAGE_ONLY)
        driver.controller.tasks.show_message("The disk is full.")
        assert driver.pop_messages() == ["The disk is full."]
        assert driver.widget.open_panel.banner.native.isVisible()

    def test_text_field_keeps_keys(self, driver):
        field = QLineEdit(driver.widget.native)
        field.show()
        field.setFocus()
        for key in ("M", "Down", "Home", "L"):
            driver.press_keys(key, field)
        assert field.text() == "lm"
        assert (driver.crosshair.slice_index, driver.crosshair.active_tool) == (12, None)
        field.hide()

    def test_list_keeps_paging_keys_until_scroll(self, driver):
        driver.select_tab("Review")
        slice_list = driver.widget.review_panel.slice_list
        slice_list.addItems(["one", "two"])
        slice_list.setFocus()
        driver.crosshair.go_to_slice(12)
        driver.press_keys("End", slice_list)
        assert slice_list.currentRow() == slice_list.count() - 1
        assert driver.crosshair.slice_index == 12
        driver.scroll(driver.canvas, -1)
        driver.press_keys("Down")
        assert driver.crosshair.slice_index == 14

    def test_user_layer_keeps_napari_keys(self, driver):
        shapes = driver.viewer.add_shapes(ndim=3)
        driver.press_keys("L")
        assert (shapes.mode, driver.widget.layouts.name) == ("add_line", READING)
        driver.viewer.layers.remove(shapes)
