"""The table of regions, and the controls of the fissure tool."""

from ...annotations import FISSURES
from ...export.text import findings
from ...export.text.tables import build_region_rows, get_footnotes
from ..editing.fissure_tool import FissureTool
from ..editing.undo_panel import UndoPanel
from ..session.display import ResultDisplay
from ..widgets.controls import Dropdown, Panel, PlainLabel
from ..widgets.region_table import RegionTable
from .region_monitor import RegionMonitor

_FISSURE_OPTIONS = [(f"{name.capitalize()} fissure", name) for name in FISSURES]
_FISSURE_HINT = "Click along the fissure in the sagittal plane. Three clicks usually do."


class RegionsPanel(Panel):
    """The upper half of the Results tab.

    Args:
        display: Supplies the displayed result.
        monitor: Supplies its region measurements.
        fissure_tool: The tool that the fissure menu activates.
        undo_panel: Shown while the fissure tool is active.
    """

    def __init__(
        self,
        display: ResultDisplay,
        monitor: RegionMonitor,
        fissure_tool: FissureTool,
        undo_panel: UndoPanel,
    ) -> None:
        self._display, self._monitor, self._fissure_tool = display, monitor, fissure_tool
        self._displayed_regions, self.undo_panel = monitor.regions, undo_panel
        self.table, self.notes_label = RegionTable(), PlainLabel()
        self.fissure_menu = Dropdown(
            lambda fissure: fissure_tool.activate_tool(fissure or None),
            "The lobes, the table and the score follow your clicks",
        )
        self.hint_label = PlainLabel(_FISSURE_HINT, style="font-style: italic")
        super().__init__()
        self.add_widgets(self.table, stretch=1)
        self.add_widgets(self.notes_label, self.fissure_menu, self.hint_label, undo_panel)
        display.changed.connect(self.refresh)
        monitor.changed.connect(self.refresh)
        fissure_tool.changed.connect(self._refresh_fissure_controls)

    def refresh(self) -> None:
        """Update the table. While hidden it is only ever cleared."""
        result, regions = self._display.finished_result, self._monitor.regions
        if result is None or regions is None:
            self._displayed_regions = None
            self.table.set_rows([])
            placeholder = "Regions appear once a scan is analysed."
            self.notes_label.value = "Measuring…" if result else placeholder
        elif self.visible and regions is not self._displayed_regions:
            self._displayed_regions, rows = regions, build_region_rows(regions)
            self.table.set_rows(rows)
            self.table.tooltip = findings.describe_consolidation_rule(regions)
            severity = findings.describe_severity_score(regions)
            pattern = findings.describe_pattern_briefly(result, regions)
            self.notes_label.value = "\n".join([*get_footnotes(rows), severity, pattern])

    def _refresh_fissure_controls(self) -> None:
        fissure = self._fissure_tool.fissure
        self.fissure_menu.set_options([("Move a fissure…", ""), *_FISSURE_OPTIONS], fissure or "")
        self.fissure_menu.enabled = self._fissure_tool.is_enabled
        self.hint_label.visible = self.undo_panel.visible = bool(fissure)
