"""The Undo button. Several tabs show one, all on the same undo stack."""

from ..widgets.controls import Action, Button, Panel, PlainLabel
from .undo_controller import UndoController


class UndoPanel(Panel):
    """A button that names the command to undo, above the outcome of the last command.

    Args:
        undo_controller: Performs the undo and holds the stack.
    """

    def __init__(self, undo_controller: UndoController) -> None:
        self._undo_controller, self._stack = undo_controller, undo_controller.stack
        self.button = Button("Undo", undo_controller.undo, "U or Ctrl+Z")
        self.status_label = PlainLabel(style="font-style: italic")
        super().__init__(self.button, self.status_label)
        self._stack.changed.connect(self._refresh)
        self._refresh()

    def get_key_bindings(self) -> dict[str, Action]:
        return {"U": self._undo_controller.undo, "Ctrl+Z": self._undo_controller.undo_from_shortcut}

    def _refresh(self) -> None:
        command, status = self._stack.last_command, self._stack.status_text
        self.button.text = f"Undo {command.text}".replace("&", "&&") if command else "Undo"
        self.button.enabled = bool(command)
        self.status_label.value, self.status_label.visible = status, bool(status)
