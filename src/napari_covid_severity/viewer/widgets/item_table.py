"""A plain-text table that stays fast with thousands of rows."""

from collections.abc import Callable, Hashable, Mapping
from html import escape
from itertools import groupby
from typing import Any

from qtpy.QtCore import QAbstractTableModel, QItemSelection, QModelIndex, Qt, Signal
from qtpy.QtGui import QFont, QKeyEvent
from qtpy.QtWidgets import QAbstractItemView, QTableView

from .controls import run_action

_Role = Qt.ItemDataRole
type Columns[T] = Mapping[str, tuple[int, Callable[[T], str]]]


class ItemTable[T](QTableView):
    """Shows one item per row, identified by key.

    Args:
        columns: By heading, the width in characters and a function that returns an item's text.
        on_activated: Receives the item on a double click or Enter.
        is_bold: Returns whether an item's row is bold.
    """

    key_pressed = Signal()
    selection_changed = Signal()

    def __init__(
        self,
        columns: Columns[T],
        on_activated: Callable[[T], object] = lambda _: None,
        is_bold: Callable[[T], bool] = lambda _: False,
    ) -> None:
        super().__init__()
        self._model, self._on_activated = _ItemModel(columns, is_bold), on_activated
        self.setModel(self._model)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setTabKeyNavigation(False)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)  # IDs often differ only at the end
        row_header, column_header = self.verticalHeader(), self.horizontalHeader()
        selection, metrics = self.selectionModel(), self.fontMetrics()
        assert row_header is not None and column_header is not None and selection is not None
        row_header.hide()
        row_header.setDefaultSectionSize(metrics.height() + 8)
        column_header.setStretchLastSection(True)
        column_header.setHighlightSections(False)
        column_header.setDefaultAlignment(Qt.AlignmentFlag.AlignLeft)
        for column, (character_count, _) in enumerate(columns.values()):
            self.setColumnWidth(column, character_count * metrics.horizontalAdvance("0") + 12)
        self._selection = selection
        selection.selectionChanged.connect(self.selection_changed)
        self.doubleClicked.connect(lambda _: self.activate_selected())

    @property
    def keys(self) -> list[Hashable]:
        """Keys of all items, in row order."""
        return self._model.keys

    @property
    def selected_items(self) -> list[T]:
        """Selected items, in row order."""
        return [self._model.get_item(row) for row in self._get_selected_rows()]

    def activate_selected(self) -> None:
        """Pass the first selected item to `on_activated`."""
        if items := self.selected_items:
            run_action(self._on_activated, items[0])

    def set_items(self, items: Mapping[Any, T]) -> None:
        """Show `items`, given by key. The selection and the current row follow their keys."""
        model, selection = self._model, self._selection
        viewport, scroll_bar = self.viewport(), self.verticalScrollBar()
        assert viewport is not None and scroll_bar is not None
        if list(items) == model.keys:
            model.items = items
            viewport.update()
            return
        selected_keys = {model.keys[row] for row in self._get_selected_rows()}
        current_key = model.keys[row] if (row := self.currentIndex().row()) >= 0 else None
        scroll_position = scroll_bar.value()
        model.beginResetModel()
        model.items, model.keys = items, list(items)
        model.endResetModel()
        if current_key in items:
            index = model.index(model.keys.index(current_key), 0)
            selection.setCurrentIndex(index, selection.SelectionFlag.NoUpdate)
        ranges = QItemSelection()
        for is_selected, run in groupby(
            range(len(items)), lambda i: model.keys[i] in selected_keys
        ):
            if is_selected:
                rows = list(run)
                ranges.select(model.index(rows[0], 0), model.index(rows[-1], 0))
        selection.select(ranges, selection.SelectionFlag.Select | selection.SelectionFlag.Rows)
        scroll_bar.setValue(scroll_position)
        self.selection_changed.emit()

    def _get_selected_rows(self) -> list[int]:
        selection = self._selection.selection()
        spans = [selection[index] for index in range(len(selection))]
        return sorted({row for span in spans for row in range(span.top(), span.bottom() + 1)})

    def keyPressEvent(self, e: QKeyEvent | None) -> None:
        self.key_pressed.emit()
        if e and e.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.activate_selected()
        else:
            super().keyPressEvent(e)


class _ItemModel[T](QAbstractTableModel):
    def __init__(self, columns: Columns[T], is_bold: Callable[[T], bool]) -> None:
        super().__init__()
        self.items: Mapping[Hashable, T] = {}
        self.keys: list[Hashable] = []
        self._headings = list(columns)
        self._formatters = [formatter for _, formatter in columns.values()]
        self._is_bold, self._bold_font = is_bold, QFont()
        self._bold_font.setBold(True)

    def get_item(self, row: int) -> T:
        return self.items[self.keys[row]]

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.keys)

    def columnCount(self, parent: QModelIndex | None = None) -> int:  # noqa: N802, Qt's name
        return len(self._headings)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = 0) -> str | None:  # noqa: N802
        is_heading = role == _Role.DisplayRole and orientation == Qt.Orientation.Horizontal
        return self._headings[section] if is_heading else None

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> str | QFont | None:
        item, formatter = self.get_item(index.row()), self._formatters[index.column()]
        if role == _Role.DisplayRole:
            return formatter(item)
        if role == _Role.ToolTipRole and (text := formatter(item)):
            return f"<qt>{escape(text)}</qt>"  # otherwise Qt guesses whether it is markup
        return self._bold_font if role == _Role.FontRole and self._is_bold(item) else None
