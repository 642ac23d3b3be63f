"""The list of slices to review."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QListWidget

from ...results.review import ReviewItem, list_review_items
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..widgets.controls import Panel, PlainLabel


class ReviewPanel(Panel):
    """The Review tab.

    Args:
        display: Supplies the displayed result.
        crosshair: Moves to the selected slice.
    """

    def __init__(self, display: ResultDisplay, crosshair: Crosshair) -> None:
        self._display, self._crosshair = display, crosshair
        self._items: list[ReviewItem] = []
        self._captions: list[str] = []
        self.summary_label, self.slice_list = PlainLabel(), QListWidget()
        self.slice_list.setWordWrap(True)
        self.slice_list.setSpacing(2)
        self.slice_list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        super().__init__(self.summary_label)
        self.add_widgets(self.slice_list, stretch=1)
        self.slice_list.currentRowChanged.connect(self._go_to_item)
        self.slice_list.clicked.connect(lambda index: self._go_to_item(index.row()))
        display.changed.connect(self.refresh)

    def refresh(self) -> None:
        """Update the list, unless the panel is hidden."""
        if not self.visible:
            return
        result = self._display.result
        items = list_review_items(result) if result else []
        usage = "Most useful first. Alt+0 to Alt+4 label the slice."
        self.summary_label.value = usage if items else "No slice needs review."
        get_name = result.scan.slice_name if result else str
        captions = [f"{get_name(index).capitalize()}: {reason}" for index, reason in items]
        if (items, captions) != (self._items, self._captions):
            self._items = []  # clearing the list emits currentRowChanged, which must not navigate
            self.slice_list.clear()
            self.slice_list.addItems(captions)
            self._items, self._captions = items, captions

    def _go_to_item(self, row_index: int) -> None:
        if 0 <= row_index < len(self._items):
            self._crosshair.go_to_slice(self._items[row_index].slice_index)
