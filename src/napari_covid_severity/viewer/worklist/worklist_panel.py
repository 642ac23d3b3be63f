"""The worklist's navigation bar and its dialog."""

from collections.abc import Callable
from functools import cached_property

from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence, QShortcut

from ...worklist import Row, text
from ...worklist.rows import WorklistEntry
from ..widgets.controls import Action, Button, Panel, PlainLabel
from ..widgets.dialogs import Dialog
from .grader import WorklistGrader
from .model import WorklistModel
from .navigator import WorklistNavigator
from .table_panel import WorklistTablePanel

_TABLE_KEY, _CLOSE_KEY = "Ctrl+L", "Ctrl+Shift+W"


class WorklistPanel(Panel):
    """Hidden until a row is opened. `toggle_button` is not in its layout: the parent places it.

    Args:
        model: Holds the rows.
        grader: Grades the rows that are added.
        navigator: Opens and closes the scans.
        show_pacs_search: Opens the PACS search dialog.
    """

    def __init__(
        self,
        model: WorklistModel,
        grader: WorklistGrader,
        navigator: WorklistNavigator,
        show_pacs_search: Callable[[], None],
    ) -> None:
        self.model, self.grader, self.navigator = model, grader, navigator
        self._show_pacs_search = show_pacs_search
        tooltip = f"Show or hide it ({_format_shortcut(_TABLE_KEY)})"
        self.toggle_button = Button("Worklist", self._toggle_dialog, tooltip)
        self.previous_button = Button("Previous", navigator.open_previous, "Previous scan (comma)")
        self.next_button = Button("Next", navigator.open_next, "The worst unread scan (full stop)")
        tooltip = f"With its priors ({_format_shortcut(_CLOSE_KEY)})"
        self.close_button = Button("Close", navigator.close_scan, tooltip)
        self.position_label = PlainLabel(wrap=False)
        self.position_label.native.setAlignment(Qt.AlignmentFlag.AlignCenter)
        super().__init__(horizontal=True)
        self.add_widgets(self.position_label, stretch=9)
        self.add_widgets(self.previous_button, stretch=5)
        self.add_widgets(self.next_button, self.close_button, stretch=4)
        self.visible = False
        model.changed.connect(self._refresh)

    def get_key_bindings(self) -> dict[str, Action]:
        return {
            ".": self.navigator.open_next,
            ",": self.navigator.open_previous,
            _CLOSE_KEY: self.navigator.close_scan,
            _TABLE_KEY: self._toggle_dialog,
        }

    @cached_property
    def table_panel(self) -> WorklistTablePanel:
        return WorklistTablePanel(self.model, self.grader, self._open_row, self._show_pacs_search)

    @cached_property
    def dialog(self) -> Dialog:
        dialog = Dialog(self.toggle_button, "Worklist", self.table_panel, width=600)
        dialog.resize(1000, 440)
        QShortcut(QKeySequence(_TABLE_KEY), dialog).activated.connect(dialog.reject)
        dialog.finished.connect(lambda _: setattr(self.model, "is_table_visible", False))
        return dialog

    def add_scans(self, entries: list[WorklistEntry]) -> None:
        """Add `entries` to the worklist, then start grading and show the dialog."""

        def on_added() -> None:
            self.grader.resume_grading()
            self.show_dialog()

        self.model.submit_edit(lambda worklist: worklist.add_entries(entries), on_added)

    def show_dialog(self) -> None:
        """Show the table of rows."""
        self.dialog.show_in_front()
        self.table_panel.reset_view()
        self.model.is_table_visible = True
        self.model.check_sources()

    def _toggle_dialog(self) -> None:
        if self.dialog.isVisible():
            self.dialog.reject()
        else:
            self.show_dialog()

    def _open_row(self, row: Row) -> None:
        self.navigator.open_row(row)
        main_window = self.native.window()
        if self.dialog.frameGeometry().intersects(main_window.frameGeometry()):
            self.dialog.reject()  # on a second monitor it stays open
        main_window.activateWindow()

    def _refresh(self) -> None:
        queue, unread_count = self.model.queue, self.model.unread_count
        self.toggle_button.text = f"Worklist ({unread_count})" if unread_count else "Worklist"
        self.visible, self.position_label.value = queue.has_started, text.format_position(queue)
        self.previous_button.enabled = bool(queue.previous)
        self.next_button.enabled = bool(queue.next)


def _format_shortcut(keys: str) -> str:
    return QKeySequence(keys).toString(QKeySequence.SequenceFormat.NativeText)
