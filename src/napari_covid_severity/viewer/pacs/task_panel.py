"""Progress, cancellation and outcome of a PACS request."""

from collections.abc import Callable
from functools import partial
from threading import Event

from psygnal import Signal

from ..tasks import TaskRunner
from ..widgets.controls import Button, Panel, PlainLabel, Progress, get_native
from .operations import ProgressCallback


class PacsTaskPanel(Panel):
    """Runs one task at a time. If its dialog is closed meanwhile, the dock shows the outcome.

    Args:
        tasks: Runs the task in the background, and shows messages in the dock.
    """

    running_changed = Signal()

    def __init__(self, tasks: TaskRunner) -> None:
        self._tasks, self._cancel_event, self.is_running = tasks, Event(), False
        self.progress_bar, self.status_label = Progress(), PlainLabel()
        self.cancel_button = Button("Cancel", self.cancel_task)
        self._progress_row = Panel(horizontal=True)
        self._progress_row.add_widgets(self.progress_bar, stretch=4)
        self._progress_row.add_widgets(self.cancel_button, stretch=1)
        super().__init__(self._progress_row, self.status_label)
        self._progress_row.visible = False
        tasks.closing.connect(self.cancel_task)

    def cancel_task(self) -> None:
        """Ask the running task, if any, to stop."""
        self._cancel_event.set()

    def start_task[T](
        self,
        progress_text: str,
        task: Callable[[ProgressCallback, Event], T],
        on_result: Callable[[T], str],
        subject: str = "",
    ) -> None:
        """Start a task, unless one is running.

        Args:
            progress_text: Status while it runs.
            task: Receives a progress callback and a cancellation event.
            on_result: Receives its return value, and returns the final status.
            subject: Prefix of the final status, since another scan may be displayed by then.
        """
        if self.is_running:
            return

        def finish_task(text: str) -> None:
            self._set_status(text := f"{subject}: {text}" if subject else text, is_running=False)
            if text and not get_native(self).isVisible():
                self._tasks.show_message(text)

        self._cancel_event = Event()
        self.progress_bar.set_progress(0, 0)
        self._set_status(progress_text, is_running=True)
        progress = partial(self._tasks.post, self.progress_bar.set_progress)
        task_call = partial(task, progress, self._cancel_event)
        self._tasks.run(task_call, lambda item: finish_task(on_result(item)), on_error=finish_task)

    def _set_status(self, text: str, *, is_running: bool) -> None:
        self.status_label.value = text
        self._progress_row.visible = self.is_running = is_running
        self.running_changed.emit()
