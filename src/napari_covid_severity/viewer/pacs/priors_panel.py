"""The dialog that finds the patient's earlier chest CTs and opens them as priors."""

from functools import partial

from ... import pacs
from ...followup.comparison import is_same_patient
from ...scan.exam import Exam
from ...worklist import Row
from ..session.manager import SessionManager
from ..tasks import TaskRunner
from ..widgets.controls import Button, PlainLabel, create_row
from ..widgets.item_table import ItemTable
from ..worklist.navigator import WorklistNavigator
from .base_panel import PacsPanel
from .operations import FetchResult, fetch_series, find_worklist_priors
from .search_panel import EXAM_COLUMNS


class PacsPriorsPanel(PacsPanel):
    """Lists one patient's priors, and closes when another patient is displayed.

    Args:
        session_manager: Supplies the displayed scan.
        navigator: Opens the selected priors.
        tasks: Runs the network requests.
    """

    def __init__(
        self, session_manager: SessionManager, navigator: WorklistNavigator, tasks: TaskRunner
    ) -> None:
        super().__init__(tasks)
        self._session_manager, self._navigator = session_manager, navigator
        self._exam, self._source_server = Exam(), ""
        self._worklist_rows: list[Row] = []
        self.heading_label = PlainLabel()
        source = 10, lambda item: "Worklist" if isinstance(item, Row) else self._source_server
        self.table: ItemTable[Row | pacs.Series] = ItemTable(
            EXAM_COLUMNS | {"From": source}, lambda _: self._open_selected()
        )
        self.search_button = Button("Look in the PACS", self._find_priors)
        self.open_button = Button("Open beside", self._open_selected, "Shift+P then compares them")
        self.add_widgets(self.heading_label, self.server_row)
        self.add_widgets(self.table, stretch=1)
        self.add_widgets(self.task_panel, create_row(self.search_button, self.open_button))
        self.table.selection_changed.connect(self._refresh)
        session_manager.activated.connect(self._check_patient)

    def on_shown(self) -> None:
        assert self._session_manager.active
        scan = self._session_manager.active.scan
        self._exam = exam = scan.exam
        self.heading_label.value = f"Chest CTs before {scan.title}"
        self._show_priors(exam, [], [])
        self._tasks.run(partial(find_worklist_priors, exam), partial(self._show_priors, exam, []))
        super().on_shown()

    def _refresh(self) -> None:
        super()._refresh()
        self.search_button.enabled = bool(self.server)
        has_selection = bool(self.table.selected_items)
        self.open_button.enabled = has_selection and not self.task_panel.is_running

    def _show_priors(self, exam: Exam, matches: list[pacs.Series], rows: list[Row]) -> None:
        if exam is self._exam:
            self._worklist_rows, local_uids = rows, {row.exam.study_uid for row in rows}
            priors = [*rows, *(item for item in matches if item.exam.study_uid not in local_uids)]
            priors.sort(key=lambda prior: prior.exam.study_date, reverse=True)
            self.table.set_items({})  # clears the selection
            self.table.set_items(dict(enumerate(priors)))
            self.table.selectRow(0)

    def _find_priors(self) -> None:
        if not (server := self.server):
            return
        exam = self._exam

        def show_matches(matches: list[pacs.Series]) -> str:
            self._source_server = server
            self._show_priors(exam, matches, self._worklist_rows)
            return f"Earlier chest CTs in {server}: {len(matches) or 'none'}."

        self.task_panel.start_task(
            "Searching…",
            lambda _, cancel: pacs.find_priors(server, exam, cancel=cancel),
            show_matches,
            subject=exam.title,
        )

    def _open_selected(self) -> None:
        exam, selected = self._exam, self.table.selected_items

        def open_priors(result: FetchResult) -> str:
            if exam is not self._exam:  # another patient is displayed
                return ""
            rows = [*(item for item in selected if isinstance(item, Row)), *result.rows]
            for row in rows:
                self._navigator.open_as_prior(row)
            if result.failures:
                return " ".join(result.failures)
            self.native.window().hide()
            return f"Priors opened beside this scan: {len(rows)}. Shift+P compares them."

        if selected:
            remote_series = [item for item in selected if not isinstance(item, Row)]
            task = partial(fetch_series, self._source_server, remote_series, mark_read=True)
            self.task_panel.start_task("Fetching…", task, open_priors)

    def _check_patient(self) -> None:
        session = self._session_manager.active
        if not (session and is_same_patient(session.scan.exam, self._exam)):
            self._exam = Exam()
            self.task_panel.cancel_task()
            self.native.window().hide()
