"""Measure the viewer's latency in a real window. Usage: python -m benchmarks.viewer SCAN..."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory

import napari
import numpy as np
from napari.layers import Labels, Layer
from qtpy.QtCore import QEventLoop, QTimer
from qtpy.QtWidgets import QApplication

from napari_covid_severity.analysis import create_backend
from napari_covid_severity.model.runtime.executors import get_model_worker
from napari_covid_severity.viewer.reader import PLUGIN_NAME, WIDGET_NAME
from napari_covid_severity.viewer.session.display import ResultDisplay
from napari_covid_severity.viewer.widget import SeverityWidget

from .timing import measure_seconds, print_table


def open_viewer() -> tuple[napari.Viewer, SeverityWidget]:
    """Open a window with the severity widget, and wait until the model is loaded."""
    viewer = napari.Viewer()
    _, widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, WIDGET_NAME)
    assert isinstance(widget, SeverityWidget)
    viewer.window.resize(1366, 730)
    create_backend(widget.controller.model_selection.model, "auto", get_model_worker())
    process_events(2)
    return viewer, widget


def wait_until(condition: Callable[[], object]) -> list[float]:
    """Run the event loop until `condition` holds; return the seconds between 2 ms timer ticks."""
    loop, timer, tick_times = QEventLoop(), QTimer(), [time.perf_counter()]

    def on_tick() -> None:
        tick_times.append(time.perf_counter())
        if condition():
            loop.quit()

    timer.timeout.connect(on_tick)
    timer.start(2)
    loop.exec()
    timer.stop()
    return np.diff(tick_times).tolist()


def process_events(seconds: float = 0.5) -> None:
    """Run the event loop for `seconds`."""
    deadline = time.perf_counter() + seconds
    wait_until(lambda: time.perf_counter() > deadline)


def is_fully_shown(display: ResultDisplay) -> bool:
    """Return whether `display` shows a finished analysis with all its overlays."""
    session, overlays = display.session, display.overlays
    return bool(session and session.is_editable and overlays and overlays.is_built)


def measure_slice_step(viewer: napari.Viewer) -> float:
    """Return the median seconds from changing the slice in `viewer` to its repaint."""
    middle = int(viewer.dims.nsteps[0]) // 2
    return _measure_latency(lambda n: viewer.dims.set_current_step(0, middle + n % 12 - 6), 48)


def _measure_latency(action: Callable[[int], object], repeat_count: int = 9) -> float:
    def run_action(iteration: int) -> None:
        action(iteration)
        for _ in range(3):  # the action's events, then the repaint that they request
            QApplication.processEvents()

    return statistics.median(measure_seconds(partial(run_action, n)) for n in range(repeat_count))


def _measure_baseline_step(source: napari.Viewer) -> float:
    """Copy the layers to a viewer without the widget, with a canvas of the same size."""
    viewer = napari.Viewer()
    for layer in source.layers:
        data, state, layer_type = layer.as_layer_data_tuple()
        copy = viewer.add_layer(Layer.create(data, state | {"metadata": {}}, layer_type))
        if isinstance(layer, Labels) and isinstance(copy, Labels):
            copy.contour = layer.contour
    viewer.layers.selection.active = viewer.layers[0]
    viewer.window.resize(1000, 730)
    process_events()
    height, width = np.subtract(source.canvas.size, viewer.canvas.size).tolist()
    viewer.window.resize(1000 + width, 730 + height)
    process_events()
    viewer.dims.range = source.dims.range
    viewer.scene.camera.center = source.scene.camera.center
    viewer.scene.camera.zoom = source.scene.camera.zoom
    seconds = measure_slice_step(viewer)
    viewer.close()
    return seconds


def _measure_scan(viewer: napari.Viewer, widget: SeverityWidget, path: str) -> dict[str, float]:
    controller, display = widget.controller, widget.controller.display
    previous_session, layer_count = display.session, len(viewer.layers)

    def is_grade_shown() -> bool:
        result = widget.slice_panel.card.slice_result
        return display.session is not previous_session and bool(result and result.grade)

    controller.loader.open_path(path)
    loading = wait_until(lambda: len(viewer.layers) > layer_count)
    first_grade = wait_until(is_grade_shown)
    heatmap = wait_until(lambda: display.overlays and "heat" in display.overlays.layers)
    analysing = wait_until(lambda: is_fully_shown(display))
    process_events()
    lesion_layer, (index, row, column) = viewer.layers["Lesions"], controller.crosshair.voxel
    assert isinstance(lesion_layer, Labels)
    paint_label = partial(lesion_layer.paint, (index, row, column))

    def add_example(iteration: int) -> None:
        controller.crosshair.voxel[0] = index + iteration
        controller.labeller.label_slice(iteration % 5)

    def paint_stroke(iteration: int) -> None:
        result = display.result
        paint_label((iteration + 1) % 2)
        while display.result is result:
            QApplication.processEvents()

    def paint_example(iteration: int) -> None:
        paint_stroke(iteration + 1)  # the previous stroke painted, so erase first

    paint_label(0)
    process_events()
    return {
        "Scan shown to first grade": sum(first_grade),
        "Scan shown to first grade and heat map": sum(first_grade + heatmap),
        "Longest stall while the file is read": max(loading[:-1], default=0),
        "Longest stall while layers are added and it analyses": max(
            loading[-1:] + first_grade + heatmap + analysing
        ),
        "Brush stroke to numbers and view": _measure_latency(paint_stroke),
        "Example added to regraded and redrawn": _measure_latency(add_example),
        "Brush stroke on an example to regraded and redrawn": _measure_latency(paint_example),
        "Slice step": measure_slice_step(viewer),
        "Slice step, napari alone with the same layers": _measure_baseline_step(viewer),
    }


def main(paths: list[str]) -> None:
    """Open the scans at `paths` in one window, and print a column of latencies for each."""
    viewer, widget = open_viewer()
    columns = [_measure_scan(viewer, widget, path) for path in paths]
    sessions = widget.controller.session_manager.sessions
    print_table(
        ("Seconds", *(f"{len(session.scan.hu)} slices" for session in sessions)),
        [(name, *(f"{column[name]:.3f}" for column in columns)) for name in columns[0]],
    )
    viewer.close()


if __name__ == "__main__":
    with TemporaryDirectory() as home:  # the benchmark saves examples and corrections
        os.environ["COVID_SEVERITY_HOME"] = home
        main(sys.argv[1:])
