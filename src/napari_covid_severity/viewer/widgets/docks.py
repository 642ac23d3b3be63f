"""Lookup and resizing of the dock that contains a widget."""

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QDockWidget, QMainWindow, QWidget

from .controls import AnyWidget, get_native


def find_ancestor[T: QWidget](widget: AnyWidget, ancestor_type: type[T]) -> T | None:
    """Return `widget` or its nearest ancestor of `ancestor_type`, even beyond a floating dock."""
    ancestor: QWidget | None = get_native(widget)
    while ancestor is not None and not isinstance(ancestor, ancestor_type):
        ancestor = ancestor.parentWidget()
    return ancestor


def shrink_dock(widget: AnyWidget) -> None:
    """Reduce the dock that contains `widget` to its minimum height."""
    dock, window = find_ancestor(widget, QDockWidget), find_ancestor(widget, QMainWindow)
    if dock and window:
        window.resizeDocks([dock], [dock.minimumSizeHint().height()], Qt.Orientation.Vertical)
