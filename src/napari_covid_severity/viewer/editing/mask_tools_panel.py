"""Controls of the mask-editing tools."""

from functools import partial

from magicgui.widgets import Slider

from ..planes.crosshair import Crosshair
from ..widgets.controls import Action, Button, Dropdown, Panel, PlainLabel
from .brush_layer import WIDTH_RANGE_MM
from .mask_tools import TOOLS, MaskTools

_TOOL_OPTIONS = [("Edit segmentation…", "")] + [
    (f"{name} ({tool.shortcut})" if tool.shortcut else name, name) for name, tool in TOOLS.items()
]
_RESET_OPTIONS = [("Reset segmentation…", ""), ("This slice (R)", "slice"), ("All slices", "all")]


class MaskToolsPanel(Panel):
    """Brush width, interpolation and reset, each hidden until it applies.

    `tool_menu` is not in this panel's layout: the parent places it.

    Args:
        tools: The tools to control.
        crosshair: Holds the name of the active mouse tool.
    """

    def __init__(self, tools: MaskTools, crosshair: Crosshair) -> None:
        self._tools, self._brush, self._crosshair = tools, tools.brush, crosshair
        self.tool_menu = Dropdown(lambda name: tools.activate_tool(name or None), "Escape ends it")
        popup = self.tool_menu.native.view()
        popup.setMinimumWidth(popup.fontMetrics().horizontalAdvance(max(TOOLS, key=len) + " " * 28))
        minimum, maximum = WIDTH_RANGE_MM
        # No readout: its text field would capture the tools' shortcuts.
        self.width_slider = Slider(min=minimum, max=maximum, readout=False, tooltip="Or [ and ]")
        self.width_slider.changed.connect(self._brush.set_width)
        self._width_row, self._width_label = Panel(horizontal=True), PlainLabel(wrap=False)
        self._width_row.add_widgets(self._width_label, stretch=1)
        self._width_row.add_widgets(self.width_slider, stretch=2)
        self.fill_button = Button(
            "Fill between (I)", tools.interpolate_strokes, "Join the slices that you have painted"
        )
        self.reset_menu = Dropdown(self._reset_masks, "Go back to the automatic segmentation")
        self.hint_label = PlainLabel(style="font-style: italic")
        self._action_row = Panel(horizontal=True)
        self._action_row.add_widgets(self.fill_button, stretch=2)
        self._action_row.add_widgets(self.reset_menu, stretch=3)
        super().__init__(self._width_row, self._action_row, self.hint_label)
        tools.changed.connect(self._refresh)
        self._brush.resized.connect(self._refresh)

    def get_key_bindings(self) -> dict[str, Action]:
        names = {tool.shortcut: name for name, tool in TOOLS.items() if tool.shortcut}
        bindings = {key: partial(self._toggle_tool, name) for key, name in names.items()}
        return {**bindings, "I": self._tools.interpolate_strokes, "R": self._tools.reset_masks}

    def _refresh(self) -> None:
        tools, tool = self._tools, self._tools.active_tool
        self.tool_menu.set_options(_TOOL_OPTIONS, self._crosshair.active_tool if tool else "")
        self.tool_menu.enabled = tools.is_enabled
        with self.width_slider.changed.blocked():
            self.width_slider.value = self._brush.width_mm
        self._width_label.value = f"Brush {self._brush.width_mm} mm"
        self._width_row.visible = bool(tool and not tool.find_patch)
        self._action_row.visible = tools.is_enabled and bool(tool or tools.has_corrections)
        self.reset_menu.set_options(_RESET_OPTIONS, "")
        self.reset_menu.enabled = tools.has_corrections
        self.hint_label.value = tools.status_text or (tool.hint if tool else "")
        self.hint_label.visible = bool(self.hint_label.value)

    def _toggle_tool(self, name: str) -> None:
        self._tools.activate_tool(None if self._crosshair.active_tool == name else name)

    def _reset_masks(self, scope: str) -> None:
        if scope:
            self._tools.reset_masks(all_slices=scope == "all")
