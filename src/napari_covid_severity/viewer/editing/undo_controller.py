"""Connects the undo stack to the sessions, the Undo shortcuts and napari's status bar."""

from dataclasses import replace

from napari.layers import Labels

from ...errors import StorageError
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..session.manager import SessionManager
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from .brush_layer import BrushLayer
from .undo_stack import UndoCommand, UndoStack


class UndoController:
    """Records the sessions' commands and handles undo requests.

    Args:
        stack: The shared undo stack.
        session_manager: Supplies the sessions.
        display: Identifies the overlay layers.
        crosshair: Supplies the viewer, and repaints the planes after an undo.
        brush: Supplies the plugin's brush layer.
        tasks: Shows errors.
    """

    def __init__(
        self,
        stack: UndoStack,
        session_manager: SessionManager,
        display: ResultDisplay,
        crosshair: Crosshair,
        brush: BrushLayer,
        tasks: TaskRunner,
    ) -> None:
        self.stack = stack
        self._session_manager, self._display = session_manager, display
        self._crosshair, self._brush, self._tasks = crosshair, brush, tasks
        stack.changed.connect(self._show_status)
        session_manager.added.connect(self._on_session_added)
        session_manager.removed.connect(stack.remove_session)
        session_manager.activated.connect(self._on_session_activated)

    def undo(self) -> None:
        """Undo the last action on the active scan or on the support set."""
        session = self._session_manager.active
        if session and session.is_running and session.mask_editor:
            return  # a background thread is applying a reading
        try:
            self.stack.undo()
        except StorageError as error:
            self._tasks.show_message(str(error))
        self._crosshair.view_changed.emit()

    def undo_from_shortcut(self) -> None:
        """Handle Ctrl+Z: napari's undo on the user's own Labels layer, otherwise `undo`."""
        layer = self._crosshair.viewer.layers.selection.active
        if isinstance(layer, Labels) and not (
            layer is self._brush.layer or self._display.is_overlay(layer)
        ):
            layer.undo()
        else:
            self.undo()

    def _show_status(self) -> None:
        # The tabs that show the status may be hidden.
        self._crosshair.viewer.status = self.stack.status_text or "Ready"

    def _on_session_added(self, session: ScanSession) -> None:
        session.command_executed.connect(lambda command: self._push(session, command))

    def _on_session_activated(self) -> None:
        self.stack.set_active_session(self._session_manager.active)

    def _push(self, session: ScanSession, command: UndoCommand) -> None:
        if session in self._session_manager.sessions:  # a command would keep a closed scan alive
            self.stack.push(replace(command, session=session))
