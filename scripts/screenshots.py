"""Retake the screenshots in docs/images, of the synthetic chest. Needs a display."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import napari
from qtpy.QtCore import QEventLoop, QTimer

from napari_covid_severity.annotations import RULER, Measurement
from napari_covid_severity.viewer.launch import open_reading_layout
from napari_covid_severity.viewer.reader import PLUGIN_NAME


def process_events() -> None:
    loop = QEventLoop()
    QTimer.singleShot(1500, loop.quit)
    loop.exec()


def take_screenshots(output_directory: Path) -> None:
    viewer = napari.Viewer()
    widget = open_reading_layout(viewer)
    window = widget.native.window()
    window.showNormal()
    viewer.window.resize(1366, 730)
    viewer.open_sample(PLUGIN_NAME, "synthetic-chest")
    controller = widget.controller
    display = controller.display
    while not (
        display.session
        and display.session.is_editable
        and display.overlays
        and display.overlays.is_built
    ):
        process_events()
    controller.crosshair.go_to_slice(14)
    display.session.set_measurements((Measurement(RULER, 0, (14, 150, 62), (14, 172, 112)),))
    process_events()
    window.grab().save(str(output_directory / "read.png"))

    for index, grade in ((8, 1), (24, 4), (14, 2), (48, 2)):
        controller.crosshair.go_to_voxel((index, 165, 84))
        controller.labeller.label_slice(grade)
    controller.crosshair.set_main_plane(1)
    widget.tabs.setCurrentIndex(3)
    viewer.theme = "light"
    process_events()
    window.grab().save(str(output_directory / "support.png"))
    viewer.close()


if __name__ == "__main__":
    with TemporaryDirectory() as home:
        os.environ |= {"COVID_SEVERITY_HOME": home, "LOGNAME": "reader"}
        take_screenshots(Path(__file__).parents[1] / "docs" / "images")
