"""Window-wide keyboard shortcuts that yield to text fields, lists and napari's layer tools."""

from collections.abc import Callable, Mapping
from functools import partial

from napari.settings import get_settings
from qtpy.QtCore import QObject
from qtpy.QtGui import QKeySequence
from qtpy.QtWidgets import (
    QAbstractItemView,
    QAbstractSpinBox,
    QApplication,
    QComboBox,
    QLineEdit,
    QPlainTextEdit,
    QShortcut,
    QTextEdit,
    QWidget,
)

from .layers.ct_layer import get_scan
from .planes.crosshair import Crosshair
from .session.display import ResultDisplay
from .widgets.controls import get_application, run_action

_TEXT_FIELD_TYPES = (QLineEdit, QTextEdit, QPlainTextEdit, QAbstractSpinBox)
_LIST_TYPES = (QAbstractItemView, QComboBox)
_LIST_KEYS = {"Up", "Down", "PgUp", "PgDown", "Home", "End", "Del", "Backspace"}


class WindowShortcuts(QObject):
    """The plugin's shortcuts, each disabled while another widget or layer needs its key.

    Args:
        display: Identifies the plugin's own layers.
        crosshair: Supplies the viewer and the active tool.
        window: Parent of the shortcuts. Those of a hidden dock would not fire.
        actions: Callback of each key sequence, such as "Shift+K".
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        window: QWidget,
        actions: Mapping[str, Callable[[], object]],
    ) -> None:
        super().__init__(window)
        self._display, self._crosshair = display, crosshair
        self._selection = crosshair.viewer.layers.selection
        self._shortcuts: dict[str, QShortcut] = {}
        for keys, action in actions.items():
            shortcut = self._shortcuts[_normalise(keys)] = QShortcut(QKeySequence(keys), window)
            shortcut.activated.connect(partial(run_action, action))
        napari_bindings = get_settings().shortcuts.shortcuts.values()
        self._napari_keys = {_normalise(str(key)) for keys in napari_bindings for key in keys}
        get_application().focusChanged.connect(self._update_enabled)
        self._selection.events.active.connect(self._update_enabled)
        crosshair.tool_changed.connect(self._update_enabled)
        self._update_enabled()

    def remove(self) -> None:
        """Disable and delete all shortcuts."""
        self._selection.events.active.disconnect(self._update_enabled)
        shortcuts, self._shortcuts = self._shortcuts, {}
        for shortcut in shortcuts.values():
            shortcut.setEnabled(False)
            shortcut.deleteLater()
        self.deleteLater()

    def _update_enabled(self, *_: object) -> None:
        disabled_keys: set[str] = set()
        if _is_typing():
            disabled_keys |= set(self._shortcuts)
        elif isinstance(QApplication.focusWidget(), _LIST_TYPES + _TEXT_FIELD_TYPES):
            disabled_keys |= _LIST_KEYS
        if self._is_user_layer_selected() and not self._crosshair.active_tool:
            disabled_keys |= self._napari_keys
        for keys, shortcut in self._shortcuts.items():
            shortcut.setEnabled(keys not in disabled_keys)

    def _is_user_layer_selected(self) -> bool:
        layer = self._selection.active
        return layer is not None and not get_scan(layer) and not self._display.is_overlay(layer)


def focus_unless_typing(widget: QWidget) -> None:
    """Give `widget` the keyboard focus, unless an editable text field has it."""
    if not _is_typing():
        widget.setFocus()


def _is_typing() -> bool:
    focused = QApplication.focusWidget()
    return isinstance(focused, _TEXT_FIELD_TYPES) and not focused.isReadOnly()


def _normalise(keys: str) -> str:
    return QKeySequence(keys).toString()
