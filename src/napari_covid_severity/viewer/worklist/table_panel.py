"""The content of the worklist dialog."""

from collections.abc import Callable, Hashable
from functools import partial

from magicgui.widgets import LineEdit
from qtpy.QtCore import QTimer
from qtpy.QtGui import QCursor

from ...worklist import Row, text
from ...worklist.rows import UNREAD
from ..widgets.controls import Button, Panel, PlainLabel, create_row
from ..widgets.dialogs import show_form
from ..widgets.item_table import ItemTable
from .grader import WorklistGrader
from .model import WorklistModel

SORT_DELAY_MS, _SORT_RETRY_MS = 5_000, 500
_COLUMNS = {
    "Patient": (26, lambda row: row.patient),
    "ID": (12, lambda row: row.exam.patient_id),
    "Date": (10, lambda row: str(row.exam.day or "")),
    "Grade": (9, text.format_grade),
    "Involved %": (10, text.format_percent),
    "State": (7, lambda row: row.state),
    "Note": (20, text.format_note),
}
_REMOVAL_NOTE = "Your own files and your readings stay. Copies fetched from a PACS are deleted."


class WorklistTablePanel(Panel):
    """A searchable table. Sorting is deferred for `SORT_DELAY_MS` after mouse or key input.

    Args:
        model: Holds the rows.
        grader: Regrades the selected rows.
        open_row: Called with the row to open.
        show_pacs_search: Opens the PACS search dialog.
    """

    def __init__(
        self,
        model: WorklistModel,
        grader: WorklistGrader,
        open_row: Callable[[Row], None],
        show_pacs_search: Callable[[], None],
    ) -> None:
        self._model, self._grader = model, grader
        self._has_user_selection, self._pointer = False, QCursor.pos()
        self.search_field, self.summary_label = LineEdit(), PlainLabel(wrap=False)
        self.search_field.native.setPlaceholderText("Find a name, ID, accession or date")
        self.table: ItemTable[Row] = ItemTable(_COLUMNS, open_row, lambda row: row.state == UNREAD)
        self.open_button = Button("Open", self.table.activate_selected, "Enter, or a double click")
        self.pacs_button = Button("From PACS…", show_pacs_search, "Search a server, and fetch")
        self.unread_button = Button("Mark unread", self._mark_unread)
        tooltip = "After an error, or with a new model"
        self.regrade_button = Button("Grade again", self._regrade_selected, tooltip)
        self.remove_button = Button("Remove", self._remove_selected, "Your files and readings stay")
        self.clear_button = Button("Clear…", self._remove_all, "Remove every row")
        buttons = [self.open_button, self.pacs_button, self.unread_button, self.regrade_button]
        super().__init__(create_row(self.search_field, self.summary_label))
        self.add_widgets(self.table, stretch=1)
        self.add_widgets(create_row(*buttons, self.remove_button, self.clear_button))
        self._input_timer, self._retry_timer = QTimer(self.table), QTimer(self.table)
        self._input_timer.setSingleShot(True)
        self._retry_timer.setSingleShot(True)
        self._retry_timer.timeout.connect(self._refresh)
        self.table.selection_changed.connect(self._refresh_buttons)
        self.table.key_pressed.connect(partial(self._input_timer.start, SORT_DELAY_MS))
        for signal in (self.table.key_pressed, self.table.pressed):
            signal.connect(lambda *_: setattr(self, "_has_user_selection", True))
        self.search_field.changed.connect(lambda: self._refresh(force_sort=True))
        model.changed.connect(self._refresh)

    def reset_view(self) -> None:
        """Sort the rows, select the one to read and take the focus."""
        self._has_user_selection, self._pointer = False, QCursor.pos()
        self._refresh(force_sort=True)
        self.table.setFocus()

    def _refresh(self, *, force_sort: bool = False) -> None:
        if not self.table.isVisible():
            return
        queue, query = self._model.queue, self.search_field.value
        matches = (
            row for row in queue.ordered_rows if not query or text.matches_search(row, query)
        )
        rows: dict[Hashable, Row] = {row.number: row for row in matches}
        if keeps_order := not force_sort and self._has_recent_input():
            unsorted_rows = {key: rows[key] for key in self.table.keys if key in rows} | rows
            if list(unsorted_rows) != list(rows):
                self._retry_timer.start(_SORT_RETRY_MS)
            rows = unsorted_rows
        self.table.set_items(rows)
        if rows and not (keeps_order or self._has_user_selection):  # Enter then opens the worst
            row = queue.current or queue.next
            self.table.selectRow(list(rows).index(row.number) if row and row.number in rows else 0)
        self.summary_label.value = text.format_summary(queue.rows.values())
        self._refresh_buttons()

    def _has_recent_input(self) -> bool:
        # A stationary pointer does not count, or a table that opens under it would never sort.
        previous_position, self._pointer = self._pointer, QCursor.pos()
        if self.table.underMouse() and self._pointer != previous_position:
            self._input_timer.start(SORT_DELAY_MS)
        return self._input_timer.isActive()

    def _refresh_buttons(self) -> None:
        selected = self.table.selected_items
        self.open_button.enabled = len(selected) == 1
        self.unread_button.enabled = any(row.read and not row.signed for row in selected)
        self.regrade_button.enabled = self.remove_button.enabled = bool(selected)
        self.clear_button.enabled = bool(self._model.queue.rows)

    def _get_selected_numbers(self) -> list[int]:
        return [row.number for row in self.table.selected_items]

    def _mark_unread(self) -> None:
        numbers = self._get_selected_numbers()
        self._model.submit_edit(lambda worklist: worklist.update_rows(numbers, read=False))

    def _regrade_selected(self) -> None:
        self._grader.regrade_rows(self._get_selected_numbers())

    def _remove_selected(self) -> None:
        numbers = self._get_selected_numbers()
        self._remove_rows(numbers, confirm=len(numbers) != 1)

    def _remove_all(self) -> None:
        # Rows that arrive while the confirmation is open are kept.
        self._remove_rows(list(self._model.queue.rows), confirm=True)

    def _remove_rows(self, numbers: list[int], *, confirm: bool) -> None:
        prompt = f"Remove {len(numbers)} from the worklist? {_REMOVAL_NOTE}"
        if not confirm or show_form(self, "Worklist", prompt):
            self._model.submit_edit(lambda worklist: worklist.remove_rows(numbers))
