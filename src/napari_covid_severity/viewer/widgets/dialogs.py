"""Dialogs, file choosers and the clipboard."""

from collections.abc import Callable
from pathlib import Path

from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QDialog,
    QDialogButtonBox,
    QFileDialog,
    QVBoxLayout,
)

from ...scan import AmbiguousScanError
from ..layers.ct_layer import ReadOptions
from .controls import AnyWidget, PlainLabel, get_native


class Dialog(QDialog):
    """A column of widgets in a window above the viewer, in its theme.

    Args:
        parent: Widget whose window owns the dialog.
        title: Window title.
        *widgets: Contents, from top to bottom.
        width: Minimum width in pixels.
    """

    def __init__(
        self, parent: AnyWidget | None, title: str, *widgets: AnyWidget, width: int = 400
    ) -> None:
        super().__init__(None if parent is None else get_native(parent))
        self.widgets = widgets  # Qt keeps only the native part of a magicgui widget alive
        self.setWindowTitle(title)
        layout = QVBoxLayout(self)
        layout.addStrut(width)
        for widget in widgets:
            layout.addWidget(get_native(widget))

    def show_in_front(self) -> None:
        """Show, raise and activate the dialog."""
        self.show()
        self.raise_()
        self.activateWindow()


def show_form(parent: AnyWidget | None, title: str, question: str, *fields: AnyWidget) -> bool:
    """Show a modal OK/Cancel dialog, and return whether the user accepted it.

    Args:
        parent: Widget whose window owns the dialog.
        title: Window title.
        question: Plain text shown above the fields.
        *fields: Input widgets.
    """
    buttons = QDialogButtonBox(
        QDialogButtonBox.StandardButton.Ok | QDialogButtonBox.StandardButton.Cancel
    )
    dialog = Dialog(parent, title, PlainLabel(question), *fields, buttons)
    buttons.accepted.connect(dialog.accept)
    buttons.rejected.connect(dialog.reject)
    is_accepted = bool(dialog.exec())
    dialog.deleteLater()
    return is_accepted


def prompt_read_options(parent: AnyWidget | None, error: AmbiguousScanError) -> ReadOptions | None:
    """Offer the choices of `error` above `parent`, and return the selected options or None."""
    combo_box = QComboBox()
    combo_box.addItems([choice.label for choice in error.choices])
    # No default, so that a hasty Enter cannot select a patient, a side or an orientation.
    if len(error.choices) > 1 or any("true_axes" in choice.options for choice in error.choices):
        combo_box.setPlaceholderText("Choose…")
        combo_box.setCurrentIndex(-1)
    is_accepted = show_form(parent, "Opening the scan", error.question, combo_box)
    index = combo_box.currentIndex()
    return error.choices[index].options if is_accepted and index >= 0 else None


def resolve_ambiguity(
    parent: AnyWidget, error: AmbiguousScanError, on_answer: Callable[[ReadOptions], None]
) -> None:
    """Offer the choices of `error` above `parent`, and pass any selection to `on_answer`."""
    if (options := prompt_read_options(parent, error)) is not None:
        on_answer(options)


def choose_open_file(parent: AnyWidget, title: str, suffix: str = "") -> Path | None:
    """Prompt for a file that ends in `suffix`, in a dialog named `title` above `parent`."""
    name, _ = QFileDialog.getOpenFileName(get_native(parent), title, "", suffix and f"*{suffix}")
    return Path(name) if name else None


def choose_directory(parent: AnyWidget, title: str) -> Path | None:
    """Prompt for a directory, in a dialog named `title` above `parent`."""
    name = QFileDialog.getExistingDirectory(get_native(parent), title)
    return Path(name) if name else None


def choose_save_file(parent: AnyWidget, title: str, default_name: str) -> Path | None:
    """Prompt for an output path, and return it, or None if the user cancels.

    Args:
        parent: Widget whose window owns the dialog.
        title: Window title.
        default_name: Suggested file name, whose suffix is appended if the user omits it.
    """
    suffix = Path(default_name).suffix
    name, _ = QFileDialog.getSaveFileName(get_native(parent), title, default_name, f"*{suffix}")
    if not name:
        return None
    # The dialog confirmed overwriting only for the name as typed.
    is_final = name.endswith(suffix) or Path(name + suffix).exists()
    return Path(name if is_final else name + suffix)


def copy_findings(text: str) -> str:
    """Copy `text` to the clipboard, and return a confirmation message."""
    clipboard = QApplication.clipboard()
    assert clipboard is not None
    clipboard.setText(text)
    return "The findings are on the clipboard."
