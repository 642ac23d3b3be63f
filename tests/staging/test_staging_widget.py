"""The staging dock widget."""

import sys

import numpy as np
import pytest

from napari_covid_severity import Reading
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.viewer.layers.ct_layer import LoadedScan, create_layer_data
from napari_covid_severity.viewer.reader import PLUGIN_NAME, WIDGET_NAME

pytestmark = [pytest.mark.viewer, pytest.mark.slow]
TIMEOUT_MS = 600_000  # reached only by a hang
EMPTY_MASKS = np.zeros((2, 256, 256), np.uint8)


@pytest.fixture
def viewer(qtbot):
    import napari

    viewer = napari.Viewer(show=False)
    yield viewer
    viewer.close()


@pytest.fixture
def widget(viewer):
    return viewer.window.add_plugin_dock_widget(PLUGIN_NAME, "COVID-19 staging")[1]


@pytest.fixture
def run_staging(qtbot, widget):
    def click_button(button):
        button.native.click()
        qtbot.waitUntil(button.native.isEnabled, timeout=TIMEOUT_MS)
        return widget.output.value

    return click_button


def add_scan(viewer, involved_fraction):
    scan = synthetic_scan((12, 256, 256), involved_fraction, involved_fraction)
    data, attributes, _ = create_layer_data(LoadedScan(scan))
    viewer.add_image(data, **attributes)
    return scan


def test_stages_without_importing_torch(viewer, widget, run_staging, densenet):
    scan = add_scan(viewer, 0.85)
    assert "Stage of the scan: severe" in run_staging(widget.scan_button)
    viewer.dims.set_current_step(0, 0)
    assert "Slice 0 shows no lung" in run_staging(widget.slice_button)
    viewer.dims.set_current_step(0, 5)
    assert "Stage of slice 5: severe" in run_staging(widget.slice_button)
    Reading(scan).correct({5: EMPTY_MASKS})
    assert "Slice 5 shows no lung" in run_staging(widget.slice_button)
    assert "torch" not in sys.modules


def test_uses_severity_widget_masks(qtbot, viewer, widget, run_staging, densenet):
    add_scan(viewer, 0.85)
    display = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, WIDGET_NAME)[1].controller.display
    qtbot.waitUntil(
        lambda: bool(display.session and display.session.is_editable), timeout=TIMEOUT_MS
    )
    display.session.editor.correct({5: EMPTY_MASKS})  # bypasses the saved reading
    viewer.dims.set_current_step(0, 5)
    assert "Slice 5 shows no lung" in run_staging(widget.slice_button)


def test_reports_missing_inputs(viewer, widget, run_staging, tmp_path):
    assert "Open a CT first" in run_staging(widget.scan_button)
    add_scan(viewer, 0)
    widget.densenet_field.value = tmp_path
    assert "model.safetensors" in run_staging(widget.scan_button)


def test_scan_change_clears_output(qtbot, viewer, widget, run_staging, tmp_path):
    widget.densenet_field.value = tmp_path  # missing weights are the fastest output
    idle_text = widget.output.value
    add_scan(viewer, 0)
    assert run_staging(widget.scan_button) != idle_text
    add_scan(viewer, 0.5)
    assert widget.output.value == idle_text
    widget.scan_button.native.click()
    viewer.layers.pop()  # while the task runs
    qtbot.waitUntil(widget.scan_button.native.isEnabled, timeout=TIMEOUT_MS)
    assert widget.output.value == idle_text
