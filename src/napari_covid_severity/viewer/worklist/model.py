"""The viewer's in-memory copy of the worklist."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from psygnal import Signal
from qtpy.QtCore import QTimer

from ...errors import format_error
from ...worklist import Row, Worklist
from ...worklist.reading_queue import ReadingQueue
from ...worklist.rows import MISSING_SOURCE_ERROR, UNREAD, source_exists
from ...worklist.store import get_reading_change_tokens
from ..tasks import TaskRunner

POLL_INTERVAL_MS, SOURCE_CHECK_INTERVAL_MS = 2_000, 15_000
# A single thread keeps the writes in order. Python joins it at exit.
_database_executor = ThreadPoolExecutor(1)


class WorklistModel:
    """Polls and edits the database off the GUI thread, since another process may hold its lock.

    Args:
        tasks: Delivers results to the GUI thread, and reports errors.

    Attributes:
        queue: The rows, in reading order.
        change_tokens: Change token of each saved reading, by scan fingerprint.
        missing_sources: Sources that did not exist at the last check.
        is_table_visible: If True, the sources are checked periodically.
    """

    changed = Signal()

    def __init__(self, tasks: TaskRunner) -> None:
        self.queue, self.is_table_visible, self._tasks = ReadingQueue(), False, tasks
        self.change_tokens: dict[str, str] = {}
        self.missing_sources: set[Path] = set()
        self._worklist: Worklist | None = None
        self._stored_rows: list[Row] = []
        self._last_error, self._pending_count, self._is_checking_sources = "", 0, False
        self._timers = [
            _start_timer(POLL_INTERVAL_MS, self._poll_database),
            _start_timer(SOURCE_CHECK_INTERVAL_MS, self._poll_sources),
        ]
        tasks.closing.connect(self._stop_timers)
        self.submit_edit(on_done=self.check_sources)

    @property
    def unread_count(self) -> int:
        return sum(row.state == UNREAD for row in self.queue.rows.values())

    def submit_edit(
        self,
        edit: Callable[[Worklist], object] | None = None,
        on_done: Callable[[], object] = lambda: None,
        on_error: Callable[[str], object] | None = None,
    ) -> None:
        """Edit the database and reload the rows, asynchronously.

        Args:
            edit: Called on the database thread. If None, the rows are only reloaded.
            on_done: Called on the GUI thread after `queue` is updated.
            on_error: Called there with an error message, instead of showing it. A reload does
                not report the same error twice in succession.
        """

        def run_edit() -> None:
            try:
                self._worklist = self._worklist or Worklist()
                if edit:
                    edit(self._worklist)
                self._tasks.post(handle_rows, self._worklist.rows(), get_reading_change_tokens())
            except Exception as error:
                self._tasks.post(handle_error, format_error(error))

        def handle_rows(rows: list[Row], change_tokens: dict[str, str]) -> None:
            self._pending_count -= 1
            self._last_error = ""
            if (rows, change_tokens) != (self._stored_rows, self.change_tokens):
                self._stored_rows, self.change_tokens = rows, change_tokens
                self._update_queue()
            on_done()

        def handle_error(message: str) -> None:
            self._pending_count -= 1
            if edit or message != self._last_error:
                (on_error or self._tasks.show_message)(message)
            self._last_error = message

        self._pending_count += 1
        _database_executor.submit(run_edit)

    def set_current(self, row: Row | None) -> None:
        """Make `row` the current position of the queue."""
        self.queue.set_current(row.number if row else None)
        self.changed.emit()

    def check_sources(self) -> None:
        """Update `missing_sources` on a new thread: a lost network drive can block for minutes."""

        def find_missing() -> set[Path]:
            return {source for source in sources if not source_exists(source)}

        def finish_check(missing_sources: set[Path]) -> None:
            self._is_checking_sources = False
            self._set_missing_sources(missing_sources)

        sources = {row.source for row in self._stored_rows}
        if sources and not self._is_checking_sources:
            self._is_checking_sources = True
            self._tasks.run(find_missing, finish_check)

    def mark_missing(self, source: Path) -> None:
        """Record that `source` does not exist, and check the others, which may share its drive."""
        self._set_missing_sources(self.missing_sources | {source})
        self.check_sources()

    def _set_missing_sources(self, sources: set[Path]) -> None:
        if sources != self.missing_sources:
            self.missing_sources = sources
            self._update_queue()

    def _update_queue(self) -> None:
        self.queue.sync_rows(
            replace(row, error=MISSING_SOURCE_ERROR) if row.source in self.missing_sources else row
            for row in self._stored_rows
        )
        self.changed.emit()

    def _poll_database(self) -> None:
        if not self._pending_count:
            self.submit_edit()

    def _poll_sources(self) -> None:
        if self.missing_sources or self.is_table_visible:
            self.check_sources()

    def _stop_timers(self) -> None:
        with suppress(RuntimeError):  # Qt has already deleted them
            for timer in self._timers:
                timer.stop()


def _start_timer(interval_ms: int, callback: Callable[[], None]) -> QTimer:
    timer = QTimer()
    timer.timeout.connect(callback)
    timer.start(interval_ms)
    return timer
