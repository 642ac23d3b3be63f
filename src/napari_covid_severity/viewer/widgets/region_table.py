"""Table of regional measurements."""

from typing import TYPE_CHECKING, Self

from magicgui.widgets import Table
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QStyledItemDelegate

from ...export.text.tables import Rows
from ...measurement.regions import SIDE_NAMES

# For a narrow dock. Each heading keeps its unit, so that no column is misread.
_SHORT_HEADINGS = {"Consolidation\n% of lung": "Consol.\n% of lung"}
_HIDDEN_COLUMNS = ("Ground glass\n% of lung", "Lung\nmL", "Opacity\nHU", "Lung\nHU")


class RegionTable(Table):
    """A read-only table. `short_headings` maps full headings to replacements that fit."""

    if TYPE_CHECKING:  # magicgui annotates `__new__` as returning Table

        def __new__(cls, **options: object) -> Self: ...

    def __init__(self, *, short_headings: dict[str, str] | None = None) -> None:
        super().__init__()
        self._short_headings = _SHORT_HEADINGS | (short_headings or {})
        self.read_only, table = True, self.native
        table.setItemDelegate(QStyledItemDelegate(table))  # magicgui's shows 35.5 as 35.5000
        table.setShowGrid(False)
        table.setWordWrap(False)
        table.setStyleSheet("QHeaderView { font-size: 10px } QHeaderView::section { padding: 0 }")
        table.horizontalHeader().setMinimumSectionSize(0)
        table.verticalHeader().hide()
        table.verticalHeader().setMinimumSectionSize(0)
        table.verticalHeader().setDefaultSectionSize(table.fontMetrics().height() + 4)

    def set_rows(self, rows: Rows, hidden_columns: tuple[str, ...] = ()) -> None:
        """Show `rows`, whose first holds the headings, without the headings in `hidden_columns`."""
        (headings, *body), table = rows or [[]], self.native
        captions = [self._short_headings.get(heading, heading) for heading in headings]
        self.value = {"data": body, "index": range(len(body)), "columns": captions}
        bold_font = table.font()
        bold_font.setBold(True)
        for column, heading in enumerate(headings):
            table.horizontalHeaderItem(column).setToolTip(heading)
            table.setColumnHidden(column, heading in (*hidden_columns, *_HIDDEN_COLUMNS))
            alignment = Qt.AlignmentFlag.AlignRight if column else Qt.AlignmentFlag.AlignLeft
            for row, cells in enumerate(body):
                table.item(row, column).setTextAlignment(alignment | Qt.AlignmentFlag.AlignVCenter)
                if cells[0] in SIDE_NAMES.values():
                    table.item(row, column).setFont(bold_font)
            # resizeColumnToContents would leave wide margins around each heading.
            width = table.horizontalHeader().fontMetrics().size(0, captions[column]).width() + 8
            table.setColumnWidth(column, max(width, table.sizeHintForColumn(column)))
