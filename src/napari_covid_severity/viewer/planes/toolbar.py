"""The image toolbar: window presets, slabs, measurements, the 3-D view and layouts."""

from functools import partial

from ...annotations import ELLIPSE, RULER
from ...measurement.roi import get_slice_index
from ...rendering.display import WINDOWS
from ...rendering.slabs import PROJECTION_NAMES
from ..editing.measurement_tool import MeasurementTool
from ..layers.volume_view import VolumeView
from ..layouts import LAYOUTS, LayoutManager
from ..session.display import ResultDisplay
from ..widgets.controls import (
    Action,
    Button,
    Dropdown,
    Panel,
    PopupButton,
    ToggleButton,
    create_row,
)
from .corner_text import format_plane_name
from .crosshair import Crosshair
from .navigator import Navigator

_THICKNESSES_MM = (2, 3, 5, 7, 10, 15, 20, 30, 50)
_SLAB_MODES = {"": "No slab", **PROJECTION_NAMES}
_TOOLTIPS = {RULER: "Drag in any plane (M)", ELLIPSE: "Mean and SD in HU (O)"}


class Toolbar(Panel):
    """The controls above the small planes.

    Args:
        display: Signals changes to the list of measurements.
        crosshair: Holds the slab and the active mouse tool.
        navigator: Applies the window presets.
        layouts: Switches the window layout.
        measurement_tool: Holds the measurements.
        volume_view: Switches the 3-D view.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        navigator: Navigator,
        layouts: LayoutManager,
        measurement_tool: MeasurementTool,
        volume_view: VolumeView,
    ) -> None:
        self._crosshair, self._navigator, self._layouts = crosshair, navigator, layouts
        self._tool, self._volume_view, tool = measurement_tool, volume_view, measurement_tool
        self.window_buttons = [
            Button(name, partial(navigator.set_window, name), "W cycles; right-drag adjusts")
            for name in WINDOWS
        ]
        actions: dict[str, Action] = {name: partial(layouts.set_layout, name) for name in LAYOUTS}
        actions["napari's panels\tF9"] = layouts.toggle_napari_panels
        self.layout_button = PopupButton("Layout", actions, "L cycles through the layouts")
        self.slab_menu = Dropdown(self._set_slab, "Several slices shown as one (X)")
        self.slab_menu.set_options([(name, mode) for mode, name in _SLAB_MODES.items()], "")
        self.thickness_menu = Dropdown(
            lambda _: self._set_slab(self.slab_menu.value or "max"), "Slab thickness"
        )
        self.thickness_menu.set_options([(f"{mm} mm", mm) for mm in _THICKNESSES_MM], 10)
        self.tool_buttons = {
            kind: ToggleButton(kind.capitalize(), partial(tool.toggle_tool, kind), tooltip)
            for kind, tooltip in _TOOLTIPS.items()
        }
        self.volume_button = ToggleButton("3-D", volume_view.toggle, "Lungs and opacities (Y)")
        self.measurement_menu = Dropdown(
            lambda index: tool.go_to_measurement(tool.measurements[index]), "Go to a measurement"
        )
        self.delete_button = Button("Delete", tool.delete_measurement, "The one in view (Del)")
        self._measurement_row = Panel(horizontal=True)
        self._measurement_row.add_widgets(self.measurement_menu, stretch=5)
        self._measurement_row.add_widgets(self.delete_button, stretch=2)
        mode_buttons = *self.tool_buttons.values(), self.volume_button, self.layout_button
        super().__init__()
        self.add_widgets(_create_button_row(*self.window_buttons), stretch=7)
        self.add_widgets(create_row(self.slab_menu, self.thickness_menu), stretch=7)
        self.add_widgets(_create_button_row(*mode_buttons), self._measurement_row, stretch=8)
        crosshair.tool_changed.connect(self._on_tool_changed)
        crosshair.view_changed.connect(self._on_view_changed)
        display.changed.connect(self._refresh_measurements)

    def get_key_bindings(self) -> dict[str, Action]:
        return {
            "W": self._navigator.cycle_window,
            "L": self._layouts.cycle_layout,
            "F9": self._layouts.toggle_napari_panels,
            "X": self._cycle_slab,
            "Y": self._volume_view.toggle,
            "M": partial(self._tool.toggle_tool, RULER),
            "O": partial(self._tool.toggle_tool, ELLIPSE),
            "Del": self._tool.delete_measurement,
            "Backspace": self._tool.delete_measurement,  # labelled "delete" on a Mac
        }

    def _set_slab(self, mode: str) -> None:
        if mode:
            self._crosshair.set_active_tool(None)
        self.slab_menu.value = mode
        self._crosshair.set_slab(mode or "mean", self.thickness_menu.value if mode else 0)

    def _cycle_slab(self) -> None:
        modes = list(_SLAB_MODES)
        self._set_slab(modes[(modes.index(self.slab_menu.value) + 1) % len(modes)])

    def _on_tool_changed(self) -> None:
        if self._crosshair.active_tool:
            self._set_slab("")  # tools act on a single slice, so that must be displayed
        for kind, button in self.tool_buttons.items():
            button.set_checked(self._crosshair.active_tool == kind)

    def _on_view_changed(self) -> None:
        self.volume_button.set_checked(self._volume_view.is_active)
        if measurements := self._tool.measurements:
            target = self._tool.get_deletion_target()
            self.delete_button.enabled = target is not None
            if target and measurements.index(target) in self.measurement_menu.choices:
                self.measurement_menu.value = measurements.index(target)

    def _refresh_measurements(self) -> None:
        options = []
        for index, item in enumerate(self._tool.measurements):
            location = format_plane_name(self._crosshair.scan, item.plane, get_slice_index(item))
            options.append((f"{index + 1}. {self._tool.get_caption(item)} · {location}", index))
        self.measurement_menu.set_options(options, None)
        self._measurement_row.visible = bool(options)
        self._on_view_changed()


def _create_button_row(*buttons: Button) -> Panel:
    """Lay out `buttons` with widths proportional to their captions."""
    row = Panel(horizontal=True)
    for button in buttons:
        row.add_widgets(button, stretch=len(button.text) + 2)
    return row
