"""Navigation between the scans of the worklist."""

from dataclasses import replace
from functools import partial

from ...followup.comparison import is_same_patient
from ...scan import Scan
from ...segmentation.predictions import ScanPredictions
from ...worklist import Row
from ...worklist.rows import get_study_key
from ..layers.ct_layer import LoadedScan
from ..session.loader import ScanLoader
from ..session.manager import SessionManager
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from .grader import WorklistGrader
from .model import WorklistModel


class WorklistNavigator:
    """Opens rows, closing the previous patient's scans so that memory use stays constant.

    Args:
        model: Holds the reading queue.
        grader: Supplies prefetched predictions.
        session_manager: Adds and closes the scans.
        loader: Reads the scans.
        tasks: Shows messages to the user.
    """

    def __init__(
        self,
        model: WorklistModel,
        grader: WorklistGrader,
        session_manager: SessionManager,
        loader: ScanLoader,
        tasks: TaskRunner,
    ) -> None:
        self._model, self._queue, self._grader = model, model.queue, grader
        self._session_manager, self._loader, self._tasks = session_manager, loader, tasks
        self._reported_fingerprint = ""
        model.changed.connect(self._report_changed_images)

    def open_next(self) -> None:
        """Open the next row of the queue, or explain why there is none."""
        if row := self._queue.next:
            self.open_row(row)
        elif not self._loader.pending_count:
            count = self._model.unread_count
            unread = f"Still unread, since they did not open or were left early: {count}."
            self._tasks.show_message(
                f"That was the last scan. {unread}" if count else "The worklist has no unread scan."
            )

    def open_previous(self) -> None:
        """Open the previous row of the queue, if any."""
        if row := self._queue.previous:
            self.open_row(row)

    def open_row(self, row: Row) -> None:
        """Display `row`. Ignored while a scan loads, so that key repeat cannot skip a patient."""
        if self._loader.pending_count:
            return
        if session := self._find_session(row):
            self._session_manager.activate(session)
        elif predictions := self._grader.pop_predictions(row):
            on_loaded = partial(self._show_scan, row, predictions)
            self._loader.describe_scan(predictions.scan, row.read_options, on_loaded)
        else:
            on_loaded = partial(self._show_scan, row, None)
            on_error = partial(self._show_error, row)
            self._loader.load_scan(row.source, row.read_options, on_loaded, on_error)

    def open_as_prior(self, row: Row) -> None:
        """Open and analyse `row` without displaying it or marking it as read."""
        current_session = self._session_manager.active

        def add_prior(loaded: LoadedScan) -> None:
            if current_session in self._session_manager.sessions:  # it may have closed meanwhile
                self._session_manager.add_scan(replace(loaded, is_prior=True))

        self._loader.load_scan(row.source, row.read_options, add_prior)

    def close_scan(self) -> None:
        """Close the displayed scan and, if it is from the worklist, its patient's other scans."""
        active = self._session_manager.active
        if active in (sessions := self._find_patient_sessions()):
            self._switch_row(None, sessions)
        elif active:
            self._session_manager.close_session(active)

    def _show_scan(self, row: Row, predictions: ScanPredictions | None, loaded: LoadedScan) -> None:
        previous_sessions, loaded = self._find_patient_sessions(), replace(loaded, worklist_row=row)
        # Add before closing, so that no other scan is displayed in between.
        layer = self._session_manager.add_scan(loaded, predictions=predictions)
        self._switch_row(row, previous_sessions)
        layer.name = loaded.scan.title  # napari appends a number to a name that is in use
        if row.exam.title and get_study_key(row.exam) != get_study_key(loaded.scan.exam):
            self._tasks.show_message(f"This is not {row.title}: its files have been replaced.")

    def _show_error(self, row: Row, message: str) -> None:
        self._switch_row(row, self._find_patient_sessions())
        self._model.check_sources()
        self._tasks.show_message(f"{row.title}: {row.error if row.is_missing else message}")

    def _switch_row(self, row: Row | None, sessions_to_close: list[ScanSession]) -> None:
        for session in sessions_to_close:
            self._session_manager.close_session(session)
        self._model.set_current(row)

    def _find_session(self, row: Row) -> ScanSession | None:
        """Return the session opened from `row`, unless the row's images have changed since."""
        for session in self._session_manager.sessions:
            opened_row = session.loaded.worklist_row
            if opened_row and opened_row.number == row.number and session.is_editable:
                return session if session.scan.fingerprint == row.fingerprint else None
        return None

    def _find_patient_sessions(self) -> list[ScanSession]:
        """Return the sessions opened from the worklist, with their priors and related scans."""
        sessions = self._session_manager.sessions
        scans = [session.scan for session in sessions if session.loaded.worklist_row]
        return [
            session
            for session in sessions
            if any(session.loaded.is_prior or _are_related(session.scan, scan) for scan in scans)
        ]

    def _report_changed_images(self) -> None:
        session, row = self._session_manager.active, self._queue.current
        opened_row = session.loaded.worklist_row if session else None
        if not (session and session.is_editable and row and opened_row):
            return
        known = "", opened_row.fingerprint, session.scan.fingerprint, self._reported_fingerprint
        if opened_row.number == row.number and row.fingerprint not in known:
            self._reported_fingerprint = row.fingerprint
            self._tasks.show_message(
                "This scan's images have changed since it was opened. It is unread again, and "
                "will come up once more."
            )


def _are_related(scan: Scan, other: Scan) -> bool:
    return scan.source == other.source or is_same_patient(scan.exam, other.exam)
