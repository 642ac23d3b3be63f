"""One undo history for all open scans and the support set.

QUndoStack is not used, because users would lose three behaviours. It discards a command whose undo
fails, for example on a locked support set. It limits commands by count only, and a mask command can
hold megabytes. It is strictly last-in first-out, whereas here the commands of inactive scans are
skipped, and are removed when their scan closes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from psygnal import Signal

from ...editing.brush import BrushStroke

MAX_COMMANDS = 100  # equals the length of a support set's own history
MAX_BYTES = 64 * 2**20


@dataclass(eq=False)
class UndoCommand:
    """An action that has been performed and can be undone.

    Attributes:
        text: Phrase that follows "Undo" and "Undid" on screen.
        undo: Reverts the action, and returns an additional message or None.
        session: The session that it belongs to, or None if it affects only the support set.
        size_bytes: Memory that it retains.
        strokes: For a mask edit, its manual strokes, which are empty if a tool made the edit.
    """

    text: str
    undo: Callable[[], str | None]
    session: object = None
    size_bytes: int = 0
    strokes: tuple[BrushStroke, ...] | None = None


class UndoStack:
    """Commands in execution order. A session's commands can be undone only while it is active.

    Attributes:
        status_text: Outcome of the last action, for display.
    """

    changed = Signal()

    def __init__(self) -> None:
        self.status_text = ""
        self._commands: list[UndoCommand] = []
        self._active_session: object = None

    @property
    def last_command(self) -> UndoCommand | None:
        """The command that `undo` would revert."""
        sessions = (None, self._active_session)
        return next((c for c in reversed(self._commands) if c.session in sessions), None)

    def set_active_session(self, session: object) -> None:
        """Make the commands of `session` available to `undo`."""
        self._active_session = session
        self.set_status("")

    def set_status(self, text: str) -> None:
        """Set `status_text` to `text`."""
        self.status_text = text
        self.changed.emit()

    def push(self, command: UndoCommand) -> None:
        """Add `command`, evicting the oldest beyond `MAX_COMMANDS` or `MAX_BYTES`."""
        commands = self._commands = [*self._commands, command][-MAX_COMMANDS:]
        while len(commands) > 1 and sum(c.size_bytes for c in commands) > MAX_BYTES:
            del commands[0]
        self.set_status("")

    def undo(self) -> None:
        """Revert `last_command`. If that raises, the command stays on the stack."""
        if not (command := self.last_command):
            self.set_status("There is nothing to undo on this scan.")
            return
        message = command.undo()
        self.remove_command(command)
        self.set_status(f"Undid {command.text}. {message or ''}".strip())

    def remove_command(self, command: UndoCommand) -> None:
        """Remove `command` without undoing it."""
        self._commands = [other for other in self._commands if other is not command]
        self.changed.emit()

    def remove_session(self, session: object) -> None:
        """Remove all commands of `session`."""
        self._commands = [command for command in self._commands if command.session is not session]
        self.changed.emit()

    def get_manual_strokes(self) -> list[BrushStroke]:
        """Return the active session's manual strokes since any other tool changed its masks."""
        strokes: list[BrushStroke] = []
        for command in self._commands:
            if command.session is self._active_session and command.strokes is not None:
                strokes = [*strokes, *command.strokes] if command.strokes else []
        return strokes
