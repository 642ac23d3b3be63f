"""Propagation of the open scans' results to their worklist rows."""

from contextlib import suppress
from weakref import WeakKeyDictionary

from qtpy.QtCore import QTimer

from ...worklist import Worklist
from ...worklist.rows import get_result_fields, get_study_key
from ..session.display import ResultDisplay
from ..session.manager import SessionManager
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from .model import WorklistModel

DEBOUNCE_MS = 300  # merges the many changes of a brush stroke into one write


class WorklistSync:
    """Updates the rows of every open scan when its result changes, and when it closes.

    Args:
        model: Holds the rows.
        display: Computes the results, and signals their changes.
        session_manager: Supplies the open scans.
        tasks: Signals that the viewer is closing.
    """

    def __init__(
        self,
        model: WorklistModel,
        display: ResultDisplay,
        session_manager: SessionManager,
        tasks: TaskRunner,
    ) -> None:
        self._model, self._display, self._session_manager = model, display, session_manager
        self._synced_states: WeakKeyDictionary[ScanSession, object] = WeakKeyDictionary()
        self._timer = QTimer()
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._sync_sessions)
        display.changed.connect(self._schedule_sync)
        model.changed.connect(self._schedule_sync)
        session_manager.removed.connect(self._sync_session)
        tasks.closing.connect(self._flush_changes)

    def _flush_changes(self) -> None:
        with suppress(RuntimeError):  # Qt or the interpreter has shut down
            self._timer.stop()
            self._sync_sessions()

    def _schedule_sync(self) -> None:
        self._timer.start(DEBOUNCE_MS)

    def _sync_sessions(self) -> None:
        for session in self._session_manager.sessions:
            self._sync_session(session)

    def _sync_session(self, session: ScanSession) -> None:
        if not session.is_editable:
            return
        scan, loaded, model = session.scan, session.loaded, self._model
        # Read before the result is computed, so that the token is never newer than the result.
        change_token = model.change_tokens.get(scan.fingerprint, "")
        state = session.predictions.revision, session.annotations
        opened_row = None if session in self._synced_states else loaded.worklist_row
        rows = [row for row in model.queue.rows.values() if row.fingerprint == scan.fingerprint]
        is_stale = any(row.reading != change_token or not row.graded for row in rows)
        if not (opened_row or is_stale or (rows and state != self._synced_states.get(session))):
            return
        self._synced_states[session] = state
        result = self._display.compute_result(session)

        def write_rows(worklist: Worklist) -> None:
            fields = get_result_fields(result) | {"reading": change_token}
            if opened_row:
                grading = fields | {"answers": loaded.read_options}
                worklist.save_grading(opened_row, grading, model.missing_sources)
                fields |= {"read": True}
            study_key = get_study_key(scan.exam)
            numbers = [
                row.number
                for row in worklist.rows()
                if row.fingerprint == scan.fingerprint and get_study_key(row.exam) == study_key
            ]
            worklist.update_rows(numbers, **fields)

        model.submit_edit(write_rows)
