"""Background grading of the worklist, and prefetching of the next scan."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...concurrency.worker import WorkerProcess
from ...errors import CrashError, ModelError, format_error
from ...job import Job
from ...segmentation.predictions import ScanPredictions
from ...worklist import Row, Worklist
from ...worklist.rows import RowFields, WorklistEntry, get_failure_fields, source_exists
from ...worklist.tasks import find_next_to_grade, grade_row, prefetch_predictions
from ..session.display import ResultDisplay
from ..session.loader import ScanLoader
from ..session.manager import SessionManager
from ..session.model_selection import ModelSelection
from ..tasks import TaskRunner
from .model import WorklistModel


class WorklistGrader:
    """Grades rows in an idle-priority process, and keeps at most one prefetched scan in memory.

    Args:
        model: Holds the rows.
        display: Signals the progress of the foreground analysis.
        session_manager: Supplies the open scans. No task starts while one is being analysed.
        loader: No task starts while it is reading a scan.
        model_selection: Supplies the model and the device.
        tasks: Waits for the process in the background, and shows messages.

    Attributes:
        current_row_number: The row being processed, if any.
    """

    def __init__(
        self,
        model: WorklistModel,
        display: ResultDisplay,
        session_manager: SessionManager,
        loader: ScanLoader,
        model_selection: ModelSelection,
        tasks: TaskRunner,
    ) -> None:
        self.current_row_number: int | None = None
        self._model, self._session_manager, self._loader = model, session_manager, loader
        self._model_selection, self._tasks = model_selection, tasks
        self._worker: WorkerProcess | None = None
        self._prefetched: ScanPredictions | None = None
        self._prefetch_key: object = None  # kept after a failure, to prevent retries
        self._is_stopped = self._was_viewer_busy = False
        model.changed.connect(self._start_next_task)
        display.changed.connect(self._check_viewer_idle)
        loader.changed.connect(self._check_viewer_idle)
        model_selection.changed.connect(self._restart_grading)
        tasks.closing.connect(self._close)

    def is_prefetched(self, row: Row | None) -> bool:
        """Return whether the predictions for `row` are in memory."""
        return bool(self._prefetched) and self._prefetch_key == _get_prefetch_key(row)

    def pop_predictions(self, row: Row) -> ScanPredictions | None:
        """Hand over the prefetched predictions, if they are those of `row`."""
        if not self.is_prefetched(row):
            return None
        predictions, self._prefetched, self._prefetch_key = self._prefetched, None, None
        return predictions

    def resume_grading(self) -> None:
        """Continue after an error that stopped the grading."""
        self._is_stopped = False
        self._start_next_task()

    def regrade_rows(self, numbers: list[int]) -> None:
        """Clear the grades and errors of the rows with these `numbers`, and resume grading."""
        edit = partial(Worklist.update_rows, numbers=numbers, **get_failure_fields(""))
        self._model.submit_edit(edit, self.resume_grading)

    def _start_next_task(self) -> None:
        """Prefetch or grade the most urgent row, unless this or the viewer is busy."""
        queue = self._model.queue
        next_row = queue.next if queue.has_started else None
        if self._prefetch_key != (key := _get_prefetch_key(next_row)):
            self._prefetched = self._prefetch_key = None
        if self._is_stopped or self.current_row_number is not None or self._is_viewer_busy():
            return
        if next_row and next_row.graded and next_row.fingerprint and not self._prefetch_key:
            self._prefetch_key = key
            self._run_task(next_row, prefetch_predictions, partial(self._store_prefetched, key))
        elif row := self._find_row_to_grade(next_row):
            self._run_task(row, grade_row, partial(self._save_grading, row))
        elif not next_row:
            self._release_worker()

    def _find_row_to_grade(self, next_row: Row | None) -> Row | None:
        # `WorklistSync` updates the rows of scans that are open and analysed.
        sessions = self._session_manager.sessions
        scans = [session.loaded for session in sessions if session.is_editable]
        fingerprints = {loaded.scan.fingerprint for loaded in scans}
        numbers = {loaded.worklist_row.number for loaded in scans if loaded.worklist_row}
        rows = [row for row in self._model.queue.rows.values() if row.number not in numbers]
        rows = [row for row in rows if row.fingerprint not in fingerprints]
        preferred, tokens = [row for row in rows if row == next_row], self._model.change_tokens
        return find_next_to_grade(preferred, tokens) or find_next_to_grade(rows, tokens)

    def _run_task[T](
        self, row: Row, task: Callable[[Job, Row], T], on_result: Callable[[T | RowFields], None]
    ) -> None:
        job = Job(model=self._model_selection.model, device=self._model_selection.device)
        self._worker = self._worker or WorkerProcess(CrashError, "scan", idle_priority=True)
        worker = self._worker

        def call_worker() -> tuple[T | RowFields, bool]:
            try:
                outcome = worker.call(task, job, row)
            except ModelError:
                raise
            except Exception as error:  # a crash or a bug fails this row only
                outcome = get_failure_fields(format_error(error))
            return outcome, source_exists(row.source)

        def handle_outcome(outcome: T | RowFields, has_source: bool) -> None:
            if self._is_stopped:
                self.current_row_number = None
            elif has_source:
                on_result(outcome)
            else:
                self._model.mark_missing(row.source)
                self._finish_task()

        self.current_row_number = row.number
        self._tasks.run(
            call_worker, lambda pair: handle_outcome(*pair), on_error=self._stop_grading
        )

    def _store_prefetched(self, key: object, outcome: ScanPredictions | RowFields) -> None:
        if key == self._prefetch_key and isinstance(outcome, ScanPredictions):
            # Sessions compare models by identity, and `outcome` holds an unpickled copy.
            self._prefetched = replace(outcome, model=self._model_selection.model)
        self._finish_task()

    def _save_grading(self, row: Row, outcome: RowFields | list[WorklistEntry]) -> None:
        missing_sources = self._model.missing_sources
        self._model.submit_edit(
            lambda worklist: worklist.save_grading(row, outcome, missing_sources),
            self._finish_task,
            self._stop_grading,
        )

    def _finish_task(self) -> None:
        self.current_row_number = None
        self._start_next_task()

    def _stop_grading(self, reason: str) -> None:
        self.current_row_number, self._is_stopped = None, True
        self._tasks.show_message(f"{reason} The worklist is no longer being graded.")

    def _restart_grading(self) -> None:
        self._prefetched = self._prefetch_key = None
        self.resume_grading()

    def _is_viewer_busy(self) -> bool:
        sessions = self._session_manager.sessions
        return bool(self._loader.pending_count) or any(session.is_running for session in sessions)

    def _check_viewer_idle(self) -> None:
        was_busy, self._was_viewer_busy = self._was_viewer_busy, self._is_viewer_busy()
        if was_busy and not self._was_viewer_busy:
            self._start_next_task()

    def _release_worker(self) -> None:
        if worker := self._worker:
            self._worker = None
            self._tasks.run(worker.shutdown)

    def _close(self) -> None:
        self._is_stopped, self._prefetched = True, None
        with suppress(RuntimeError):  # no thread can start at interpreter shutdown
            self._release_worker()


def _get_prefetch_key(row: Row | None) -> object:
    return (row.number, row.fingerprint, row.read_options) if row else None
