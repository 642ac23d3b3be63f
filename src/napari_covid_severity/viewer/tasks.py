"""Background tasks whose results are delivered on the GUI thread.

superqt's workers are not used, because they share a pool of one thread per core and napari joins
them on exit. Measured on two cores with 8 s tasks: a third task waited 8 s to start, and quitting
took 8 s. A cohort and an analysis would thus block both opening a scan and quitting. Daemon
threads have neither delay.
"""

import atexit
import threading
from collections.abc import Callable
from functools import cache, partial

from psygnal import Signal
from qtpy import QtCore
from qtpy.compat import isalive

from ..errors import format_error


class _MainThreadDispatcher(QtCore.QObject):
    """Queues calls for the GUI thread.

    Emitting from a QObject that another thread is deleting crashes the process. Hence a single
    instance, which lives until Python exits and is disabled before Qt deletes it.
    """

    _posted = QtCore.Signal(object)

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._is_enabled = threading.RLock(), True
        self._posted.connect(self._invoke, QtCore.Qt.ConnectionType.QueuedConnection)
        atexit.register(self._disable)

    def post(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._is_enabled:
                self._posted.emit(callback)

    def _invoke(self, callback: Callable[[], object]) -> None:
        callback()

    def _disable(self) -> None:
        with self._lock:
            self._is_enabled = False


_get_dispatcher = cache(_MainThreadDispatcher)


class TaskRunner:
    """Runs functions on daemon threads, and their callbacks on the GUI thread.

    Args:
        owner: Callbacks are dropped once this object is deleted, as they are after `close`.
    """

    message_posted = Signal(str)
    closing = Signal()  # the widget is closing, or the application is quitting

    def __init__(self, owner: QtCore.QObject | None = None) -> None:
        self.is_closed = False
        self._owner, self._dispatcher = owner, _get_dispatcher()

    def run[T](
        self,
        task: Callable[[], T],
        on_result: Callable[[T], object] = lambda _: None,
        *,
        on_error: Callable[[str], object] | None = None,
        on_finished: Callable[[], object] = lambda: None,
    ) -> None:
        """Start a task on a new thread.

        Args:
            task: Function to run.
            on_result: Receives the return value of `task`.
            on_error: Receives the error message if `task` raises. Defaults to `show_message`.
            on_finished: Called after `on_result` or `on_error`.
        """

        def run_task() -> None:
            try:
                result = task()
            except Exception as error:
                self.post(on_error or self.show_message, format_error(error))
            else:
                self.post(on_result, result)
            self.post(on_finished)

        threading.Thread(target=run_task, daemon=True).start()

    def post[*Ts](self, function: Callable[[*Ts], object], *arguments: *Ts) -> None:
        """Queue `function` to be called with `arguments` on the GUI thread. Thread-safe."""
        self._dispatcher.post(partial(self._invoke, lambda: function(*arguments)))

    def show_message(self, message: str) -> None:
        """Show `message` to the user; an empty one clears the last. GUI thread only."""
        self.message_posted.emit(message)

    def report_error(self, error: Exception) -> None:
        """Show the message of `error` to the user. Thread-safe."""
        self.post(self.show_message, format_error(error))

    def close(self) -> None:
        """Drop all further callbacks, and emit `closing`."""
        self.is_closed = True
        self.closing.emit()

    def _invoke(self, callback: Callable[[], object]) -> None:
        if not self.is_closed and (self._owner is None or isalive(self._owner)):
            try:
                callback()
            except Exception as error:
                self.show_message(format_error(error))
