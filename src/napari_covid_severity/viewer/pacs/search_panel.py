"""The dialog that searches a server and fetches series into the worklist."""

from collections.abc import Callable
from functools import partial
from typing import Any

from magicgui.widgets import LineEdit

from ... import pacs
from ...worklist import Row
from ..tasks import TaskRunner
from ..widgets.controls import Button, create_row, run_action
from ..widgets.item_table import ItemTable
from ..worklist.model import WorklistModel
from .base_panel import PacsPanel
from .operations import FetchResult, fetch_series

_PLACEHOLDERS = {
    "patient": "Patient ID",
    "name": "Name",
    "accession": "Accession",
    "dates": "20210304, or FROM-TO",
}
EXAM_COLUMNS: dict[str, tuple[int, Callable[[Row | pacs.Series], str]]] = {
    "Patient": (20, lambda item: item.exam.name),
    "ID": (12, lambda item: item.exam.patient_id),
    "Date": (10, lambda item: str(item.exam.day or "")),
    "Accession": (11, lambda item: item.exam.accession),
    "Series": (22, lambda item: f"{item.exam.series_number} {item.exam.description}".strip()),
}
_SERIES_COLUMNS = {
    "Images": (6, lambda series: str(series.images or "")),
    "Study": (12, lambda series: series.study_description),
}


class SearchPanel(PacsPanel):
    """Query fields above a table of the matching series.

    Args:
        model: Reloaded after a fetch.
        tasks: Runs the network requests.
    """

    def __init__(self, model: WorklistModel, tasks: TaskRunner) -> None:
        super().__init__(tasks)
        self._model, self._source_server = model, ""
        self.fields = {name: LineEdit() for name in _PLACEHOLDERS}
        for name, field in self.fields.items():
            field.native.setPlaceholderText(_PLACEHOLDERS[name])
            field.native.returnPressed.connect(partial(run_action, self._find_series))
        self.search_button = Button("Search", self._find_series)
        columns = EXAM_COLUMNS | _SERIES_COLUMNS
        self.table: ItemTable[pacs.Series] = ItemTable(columns, lambda _: self._fetch_selected())
        self.fetch_button = Button("Fetch into the worklist", self._fetch_selected)
        self.add_widgets(self.server_row, create_row(*self.fields.values(), self.search_button))
        self.add_widgets(self.table, stretch=1)
        self.add_widgets(self.task_panel, self.fetch_button)
        self.table.selection_changed.connect(self._refresh)

    def on_shown(self) -> None:
        self.fields["patient"].native.setFocus()
        super().on_shown()

    def _refresh(self) -> None:
        super()._refresh()
        self.search_button.enabled = bool(self.server)
        self.fetch_button.enabled = bool(self.server and self.table.selected_items)

    def _find_series(self) -> None:
        if not (server := self.server):
            return
        query: dict[str, Any] = {name: field.value for name, field in self.fields.items()}

        def show_matches(matches: list[pacs.Series]) -> str:
            self._source_server = server
            self.table.set_items(dict(enumerate(matches)))
            return f"{server} has {len(matches) or 'no'} CT series that match."

        self.table.set_items({})  # the previous patient's series must not look like matches
        self.task_panel.start_task(
            "Searching…",
            lambda progress, cancel: pacs.find(server, **query, progress=progress, cancel=cancel),
            show_matches,
        )

    def _fetch_selected(self) -> None:
        def on_fetched(result: FetchResult) -> str:
            self._model.submit_edit()
            return " ".join([f"Fetched {len(result.rows)} into the worklist.", *result.failures])

        if selected := self.table.selected_items:
            task = partial(fetch_series, self._source_server, selected)
            self.task_panel.start_task(f"Fetching {len(selected)} series…", task, on_fetched)
