"""Start napari with the severity widget open."""

import gc
from typing import cast

import napari
from napari.utils.color import ColorValue

from ..model.loading import load_model
from ..store.support_set import SupportSet
from .layers.ct_layer import ReadOptions
from .reader import PLUGIN_NAME, WIDGET_NAME
from .widget import SeverityWidget


def launch_viewer(
    scan: str | None,
    options: ReadOptions,
    model: str | None,
    device: str,
    support_set: str | None,
) -> None:
    """Open the viewer and run the event loop until it closes.

    Args:
        scan: Path to open. None opens the synthetic chest.
        options: Keyword arguments for `read_scan`.
        model: Model directory. None uses the bundled model.
        device: Inference device, such as "auto" or "cpu".
        support_set: Name or path of a support set. None opens the last one used.
    """
    # Load these before the window opens, so that a mistyped path is an error in the terminal.
    loaded_model = load_model(model)
    loaded_set = SupportSet.existing(support_set) if support_set else None
    viewer = napari.Viewer(title=WIDGET_NAME)
    controller = open_reading_layout(viewer).controller
    gc.freeze()  # otherwise each full collection traverses all of napari and stalls the window
    controller.model_selection.select_model(loaded_model, device)
    if loaded_set:
        controller.support_sets.use_set(loaded_set)
    if scan:
        controller.loader.open_path(scan, **options)
    else:
        viewer.open_sample(PLUGIN_NAME, "synthetic-chest")
    napari.run()


def open_reading_layout(viewer: napari.Viewer) -> SeverityWidget:
    """Maximise `viewer`, hide napari's own panels, and return the docked severity widget."""
    dock, docked_widget = viewer.window.add_plugin_dock_widget(PLUGIN_NAME, WIDGET_NAME)
    widget, window, screen = cast(SeverityWidget, docked_widget), dock.window(), dock.screen()
    assert window is not None and screen is not None
    viewer.canvas.background_color_override = ColorValue("black")  # also in the light theme
    widget.attach_to_window()
    widget.layouts.toggle_napari_panels()
    window.resize(screen.availableSize())  # maximising takes effect later, if at all
    window.showMaximized()
    return widget
