"""The priors window: current and prior side by side, with their change and trend."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from magicgui.widgets import CheckBox, Label
from numpy.typing import ArrayLike
from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QSplitter

from ...export.figures.change_map import CHANGE_COLORS, CHANGE_NAMES
from ...export.text import followup as followup_text
from ...export.text.tables import get_footnotes
from ...followup.change import NOT_COMPARED
from ...followup.comparison import FollowUp
from ...rendering.display import WINDOWS
from ..layers.ct_layer import PLANE_NAMES
from ..planes.corner_text import get_preset_name
from ..planes.navigator import PAGING_KEYS, get_next_window
from ..widgets import controls, dialogs
from ..widgets.controls import Action, Button, Dropdown, Panel, PlainLabel, create_row, get_native
from ..widgets.region_table import RegionTable
from .comparison import PriorComparison
from .linked_view import CURRENT, PRIOR, LinkedView
from .trend_plot import TrendPlot
from .viewport import Viewport

_STALE = "The segmentation or the grade has changed since this was measured. Press Update."
_SCREEN_FRACTION = 0.94


class PriorsPanel(Panel):
    """The content of the priors window.

    Args:
        comparison: Holds the candidates and the follow-up.
        voxel: Initial crosshair position in the current scan, of shape (3,).
        anonymous: Initial state of the Anonymous checkbox.
    """

    def __init__(self, comparison: PriorComparison, voxel: ArrayLike, anonymous: bool) -> None:
        super().__init__()
        self.comparison, session = comparison, comparison.session
        low, high = session.layer.contrast_limits
        self.view = view = LinkedView(session.scan, voxel, (low, high))
        self.prior_viewport, self.current_viewport = Viewport(view, PRIOR), Viewport(view, CURRENT)
        self.status_label, self.banner = PlainLabel(), controls.Banner()
        self.same_patient_checkbox = CheckBox(text="I confirm that these scans are of one patient")
        self._images = create_row(self.current_viewport, self.prior_viewport)
        self._results = self._create_results_row(anonymous)
        splitter = QSplitter(Qt.Orientation.Vertical)
        splitter.addWidget(get_native(self._images))
        splitter.addWidget(get_native(self._results))
        splitter.setStretchFactor(0, 1)
        splitter.setStretchFactor(1, 0)
        splitter.setSizes([1000, 12 * splitter.fontMetrics().height()])
        self.add_widgets(self._create_toolbar(), self.banner, self.same_patient_checkbox)
        self.add_widgets(splitter, stretch=1)
        self.any_patient_checkbox.changed.connect(self._refresh)
        self.same_patient_checkbox.changed.connect(comparison.set_confirmed)
        self.change_map_checkbox.changed.connect(lambda value: view.configure(shows_change=value))
        comparison.changed.connect(self._refresh)
        comparison.message_posted.connect(self.status_label.set_text)
        comparison.ambiguity_found.connect(partial(dialogs.resolve_ambiguity, self))
        view.changed.connect(self._refresh_view_controls)
        self._refresh()
        self._refresh_view_controls()
        comparison.select_default_prior()

    def _create_toolbar(self) -> Panel:
        comparison, configure = self.comparison, self.view.configure
        self.prior_menu = Dropdown(comparison.select_prior, "The scan to compare with")
        self.prior_menu.native.setPlaceholderText("Choose a prior…")
        tooltip = "Also offer the scans of other and unknown patients"
        self.any_patient_checkbox = CheckBox(text="Any patient", tooltip=tooltip)
        open_file = partial(self._open_prior, dialogs.choose_open_file)
        open_directory = partial(self._open_prior, dialogs.choose_directory)
        self.open_file_button = Button("Open…", open_file, "A prior's file")
        self.open_directory_button = Button("Folder…", open_directory, "A prior's or the patient's")
        self.swap_button = Button("Swap", comparison.swap_order, "The headers give no order")
        self.update_button = Button("Update", comparison.compare_scans, "Include your corrections")
        self.plane_menu = Dropdown(lambda plane: configure(plane=plane), "A, C and S")
        self.window_menu = Dropdown(lambda name: configure(window=WINDOWS[name]), "W or right-drag")
        self.change_map_checkbox = CheckBox(value=True, text="Change map", tooltip="Q")
        self._legend = {
            kind: Label(value=f'<font color="{color}">■</font> {CHANGE_NAMES[kind]}')
            for kind, color in CHANGE_COLORS.items()
        }
        toolbar = Panel(horizontal=True)
        toolbar.add_widgets(self.prior_menu, stretch=4)
        toolbar.add_widgets(self.any_patient_checkbox)
        toolbar.add_widgets(self.open_file_button, self.open_directory_button, stretch=1)
        toolbar.add_widgets(self.swap_button, self.update_button, stretch=1)
        toolbar.add_widgets(PlainLabel(), self.plane_menu, self.window_menu, stretch=1)
        toolbar.add_widgets(self.change_map_checkbox, *self._legend.values())
        return toolbar

    def _create_results_row(self, anonymous: bool) -> Panel:
        self.table = RegionTable(short_headings={"Change, percentage points": "Percentage\npoints"})
        self.trend_plot, self.findings_view = TrendPlot(), controls.PlainTextView()
        self.anonymous_checkbox = CheckBox(value=anonymous, text="Anonymous")
        self.copy_button = Button("Copy findings", self._copy_findings)
        self.save_pdf_button = Button("Save PDF…", self._save_report)
        buttons = create_row(self.anonymous_checkbox, self.copy_button, self.save_pdf_button)
        findings = Panel(self.findings_view, buttons, self.status_label)
        row = Panel(horizontal=True)
        row.add_widgets(self.table, stretch=6)
        row.add_widgets(self.trend_plot, findings, stretch=3)
        return row

    def get_key_bindings(self) -> dict[str, Action]:
        view, configure = self.view, self.view.configure

        def step_slices(count: int) -> None:
            view.step_slices(PRIOR if self.prior_viewport.underMouse() else CURRENT, count)

        return {
            **{key: partial(step_slices, count) for key, count in PAGING_KEYS.items()},
            **{name[0]: partial(configure, plane=plane) for plane, name in enumerate(PLANE_NAMES)},
            "W": lambda: configure(window=get_next_window(view.window)),
            "Q": lambda: configure(shows_change=not view.shows_change),
            "T": lambda: configure(shows_corners=not view.shows_corners),
        }

    def _refresh(self) -> None:
        comparison, follow_up = self.comparison, self.comparison.follow_up
        priors = comparison.list_candidates(any_patient=self.any_patient_checkbox.value)
        options = [(f"{number}. {prior.title}", prior) for number, prior in enumerate(priors, 1)]
        self.prior_menu.set_options(options, None)
        current_index = priors.index(comparison.prior) if comparison.prior else -1
        self.prior_menu.native.setCurrentIndex(current_index)
        self.same_patient_checkbox.visible = comparison.needs_confirmation
        with self.same_patient_checkbox.changed.blocked():
            self.same_patient_checkbox.value = comparison.is_confirmed
        self.swap_button.visible = bool(follow_up and not follow_up.ordered_by_headers)
        self.update_button.visible = is_stale = comparison.is_stale
        self.copy_button.enabled = self.save_pdf_button.enabled = bool(follow_up) and not is_stale
        failure = follow_up.failure if follow_up else None
        self.banner.set_text(_STALE if is_stale else failure or comparison.status_text)
        self.change_map_checkbox.enabled = not failure
        self._legend[NOT_COMPARED].visible = bool(follow_up and follow_up.map.not_compared_ml)
        if follow_up is not self.view.follow_up:
            self._show_follow_up(follow_up)

    def _show_follow_up(self, follow_up: FollowUp | None) -> None:
        self.view.set_follow_up(follow_up)
        self.trend_plot.set_follow_up(follow_up)
        rows = followup_text.build_change_rows(follow_up, brief=True) if follow_up else []
        lines: list[str] = []
        self.table.set_rows(rows, hidden_columns=("Change, mL",))
        if follow_up:
            lines = [*follow_up.warnings, followup_text.format_follow_up_paragraph(follow_up)]
            lines += followup_text.get_change_volume_footnotes(follow_up) + get_footnotes(rows)
        self.findings_view.set_text("\n".join(lines))
        self.status_label.set_text("")

    def _refresh_view_controls(self) -> None:
        view = self.view
        self.plane_menu.set_options([(name, i) for i, name in enumerate(PLANE_NAMES)], view.plane)
        preset_name = get_preset_name(view.window)
        self.window_menu.set_options([(name, name) for name in WINDOWS], preset_name)
        self.change_map_checkbox.value = view.shows_change

    def _open_prior(self, choose_path: Callable[[Panel, str], Path | None]) -> None:
        if path := choose_path(self, "Open a prior"):
            self.comparison.open_path(path)

    def _copy_findings(self) -> None:
        self.comparison.copy_findings(anonymous=self.anonymous_checkbox.value)

    def _save_report(self) -> None:
        follow_up, anonymous = self.comparison.follow_up, self.anonymous_checkbox.value
        if follow_up and (path := dialogs.choose_save_file(self, "Save report", "follow-up.pdf")):
            self.comparison.save_report(follow_up, path, anonymous=anonymous)


class PriorsWindow(dialogs.Dialog):
    """A nearly full-screen dialog that closes when its comparison expires.

    Args:
        parent: Owns the window.
        panel: Its content.
    """

    def __init__(self, parent: Panel, panel: PriorsPanel) -> None:
        comparison = panel.comparison
        super().__init__(parent, f"Priors: {comparison.session.scan.title}", panel)
        self.setWindowFlag(Qt.WindowType.WindowMaximizeButtonHint)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        if screen := self.screen():
            self.resize(screen.availableSize() * _SCREEN_FRACTION)
        for keys, action in panel.get_key_bindings().items():
            shortcut = QShortcut(QKeySequence(keys), self)
            shortcut.activated.connect(partial(controls.run_action, action))
        comparison.expired.connect(self.reject, check_nargs=False)
        self.finished.connect(comparison.close)
        panel.current_viewport.setFocus()


def show_priors_window(
    parent: Panel, comparison: PriorComparison, voxel: ArrayLike, anonymous: bool
) -> None:
    """Open a priors window, and close any other.

    Args:
        parent: Owns the window.
        comparison: See `PriorsPanel`.
        voxel: See `PriorsPanel`.
        anonymous: See `PriorsPanel`.
    """
    for window in get_native(parent).findChildren(PriorsWindow):
        window.reject()
    PriorsWindow(parent, PriorsPanel(comparison, voxel, anonymous)).show()
