"""The scan's grade and involvement, and the controls that correct them."""

from functools import partial

from ...classification.grades import GRADES
from ...export.text.findings import format_effusion_sides
from ...measurement.regions import SIDE_NAMES
from ...results.result import SIDES, Result
from ...store.reading import SUFFIX
from ..editing.mask_tools_panel import MaskToolsPanel
from ..planes.navigator import Navigator
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from ..widgets.controls import Button, Dropdown, Panel, PlainLabel, create_row
from ..widgets.dialogs import choose_open_file, choose_save_file

_GRADE_OPTIONS = [(f"Your grade: {grade or 'none'}", grade) for grade in ("", *GRADES)]


class ScanPanel(Panel):
    """The upper half of the Read tab.

    Args:
        display: Supplies the displayed session and its result.
        navigator: Jumps to the slices of quality warnings.
        tasks: Writes readings in the background.
        mask_tools_panel: Embedded below the grade menu.
    """

    def __init__(
        self,
        display: ResultDisplay,
        navigator: Navigator,
        tasks: TaskRunner,
        mask_tools_panel: MaskToolsPanel,
    ) -> None:
        self._display, self._tasks = display, tasks
        self.mask_tools_panel, self.tool_menu = mask_tools_panel, mask_tools_panel.tool_menu
        self.grade_label = PlainLabel(style="font-size: 15px; font-weight: bold")
        self.source_label = PlainLabel()
        self.warnings_label = PlainLabel(style="font-style: italic")
        self.show_warning_button = Button(
            "Show me where", navigator.go_to_next_warning, "Each finding's slice in turn"
        )
        self.percent_labels = {side: PlainLabel(wrap=False) for side in SIDES}
        self.volume_labels = {side: PlainLabel(wrap=False) for side in SIDES}
        self.effusion_label = PlainLabel()
        self.grade_menu = Dropdown(self._set_grade, "Overrule the scan's grade; both are kept")
        tooltip = "Your labels, segmentation and grade, for --reading or a colleague"
        self.save_button = Button("Save reading…", self._save_reading, tooltip)
        self.load_button = Button("Load reading…", self._load_reading)
        super().__init__(self.grade_label, self.source_label)
        for side in SIDES:
            row = Panel(horizontal=True)
            row.add_widgets(PlainLabel(SIDE_NAMES[side]), stretch=3)
            row.add_widgets(self.percent_labels[side], stretch=4)
            row.add_widgets(self.volume_labels[side], stretch=3)
            self.add_widgets(row)
        self.add_widgets(self.effusion_label, self.warnings_label, self.show_warning_button)
        self.add_widgets(self.grade_menu, self.tool_menu, mask_tools_panel)
        self.add_widgets(create_row(self.save_button, self.load_button))
        display.changed.connect(self._refresh)

    def _refresh(self) -> None:
        result, session = self._display.result, self._display.session
        self.grade_menu.set_options(_GRADE_OPTIONS, (result and result.reader_grade) or "")
        self.grade_menu.enabled = bool(result and result.has_lungs and session and session.reading)
        self.save_button.enabled = self.load_button.enabled = bool(session and session.is_editable)
        finished_result = self._display.finished_result
        for side in SIDES:
            percent = finished_result.involvement_percent[side] if finished_result else None
            volumes = result.involvement_ml if result and percent is not None else None
            self.percent_labels[side].value = "-" if percent is None else f"{percent:.1f}% involved"
            self.volume_labels[side].value = f"   {volumes[side]:.0f} mL" if volumes else ""
        sides = format_effusion_sides(finished_result) if finished_result else ""
        self.effusion_label.value = sides and f"Effusion (estimated): {sides}"
        self.effusion_label.visible = bool(sides)
        self.warnings_label.value = "\n".join(result.cautions) if result else ""
        self.warnings_label.visible = bool(self.warnings_label.value)
        self.show_warning_button.visible = bool(result and result.slices_to_check)
        self.grade_label.value = _format_grade(result)
        self.source_label.value = _format_grade_source(result, session)

    def _set_grade(self, grade: str) -> None:
        if session := self._display.session:
            session.set_reader_grade(grade or None)

    def _save_reading(self) -> None:
        session = self._display.session
        if session and (path := choose_save_file(self, "Save the reading", f"scan{SUFFIX}")):
            self._tasks.run(partial(session.export_reading, path))

    def _load_reading(self) -> None:
        session = self._display.session
        if session and (path := choose_open_file(self, "Load a reading", SUFFIX)):
            session.merge_reading(path)


def _format_grade(result: Result | None) -> str:
    if result and result.reader_grade:
        return f"Scan: {result.reader_grade} (yours), segmentation: {result.mask_grade or 'none'}"
    return f"Scan: {result.mask_grade or 'no grade'}" if result else "No scan is open"


def _format_grade_source(result: Result | None, session: ScanSession | None) -> str:
    if not result:
        return "Open one above, or drop it on the window."
    if session and session.orientation_error:
        return f"{session.orientation_error.question} Nothing is graded until you answer."
    if reason := result.no_grade_reason:
        return f"{reason[0].upper()}{reason[1:]}."
    return "From the segmentation of the worse lung."
