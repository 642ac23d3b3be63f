"""magicgui widgets adapted to a narrow dock. Only this module adjusts their native Qt widgets."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from magicgui.widgets import ComboBox, Container, Label, ProgressBar, PushButton, TextEdit, Widget
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QApplication, QComboBox, QMenu, QSizePolicy, QWidget

from ...errors import to_user_error

AnyWidget = Widget | QWidget
Action = Callable[[], object]


def get_native(widget: AnyWidget) -> QWidget:
    """Return the Qt widget of `widget`."""
    return widget.native if isinstance(widget, Widget) else widget


def get_application() -> QApplication:
    """Return the running application."""
    application = QApplication.instance()
    assert isinstance(application, QApplication)
    return application


def run_action[*Ts](action: Callable[[*Ts], object], *arguments: *Ts) -> None:
    """Call `action` with `arguments`. An exception becomes a napari notification."""
    try:
        action(*arguments)
    except Exception as error:
        user_error = to_user_error(error)  # for a bug, it names the log file
        sys.excepthook(type(user_error), user_error, error.__traceback__)


class PlainLabel(Label):
    """A label that never interprets markup and never widens the dock.

    Args:
        value: Initial text.
        style: Qt style sheet.
        wrap: Whether to wrap long lines.
    """

    def __init__(self, value: str = "", *, style: str = "", wrap: bool = True) -> None:
        super().__init__(value=value)
        self.native.setTextFormat(Qt.TextFormat.PlainText)
        self.native.setStyleSheet(style)
        self.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self.native.setWordWrap(wrap)  # must come last, or wrapped lines are clipped

    def set_text(self, text: str) -> None:
        """Show `text`."""
        self.value = text


class Banner(PlainLabel):
    """A highlighted message that a click dismisses."""

    def __init__(self) -> None:
        super().__init__(style="background: #F0E442; color: black; padding: 4px")
        self.native.mousePressEvent = lambda _: self.set_text("")
        self.tooltip, self.visible = "Click to dismiss", False

    def set_text(self, text: str) -> None:
        """Show `text`, or hide the banner if it is empty."""
        self.value, self.visible = text, bool(text)


class PlainTextView(TextEdit):
    """Read-only, scrollable plain text."""

    def __init__(self) -> None:
        super().__init__()
        self.read_only = True

    def set_text(self, text: str) -> None:
        """Show `text`."""
        self.native.setPlainText(text)  # setting `value` would interpret markup

    def set_min_lines(self, line_count: int) -> None:
        """Set the minimum height to `line_count` lines."""
        self.min_height = line_count * self.native.fontMetrics().lineSpacing() + 16


class Button(PushButton):
    """A push button that takes the keyboard focus only by Tab.

    Args:
        caption: Plain text.
        action: Called on each click.
        tooltip: Tooltip text.
        underline: Color of a bar along the bottom edge, if any.
    """

    def __init__(
        self, caption: str, action: Action, tooltip: str = "", underline: str = ""
    ) -> None:
        super().__init__(text=caption.replace("&", "&&"), tooltip=tooltip)
        self.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.native.setFocusPolicy(Qt.FocusPolicy.TabFocus)  # leaves Space and arrows to napari
        self.native.setAutoDefault(False)  # Enter in a form's field must not click it
        if underline:
            self.native.setStyleSheet(f"QPushButton {{ border-bottom: 3px solid {underline} }}")
        self.clicked.connect(lambda: run_action(action))


class ToggleButton(Button):
    """A `Button` that is highlighted while checked. A click does not change the checked state."""

    _is_checked = False

    def set_checked(self, is_checked: bool) -> None:
        """Highlight the button if `is_checked`."""
        if is_checked != self._is_checked:
            self._is_checked = is_checked
            style = "QPushButton { background: #0072B2; color: white }"
            self.native.setStyleSheet(style if is_checked else "")


class PopupButton(Button):
    """A button that opens a menu.

    Args:
        caption: Plain text.
        actions: Callback of each menu item, by caption.
        tooltip: Tooltip text.
    """

    def __init__(self, caption: str, actions: Mapping[str, Action], tooltip: str = "") -> None:
        self.popup = QMenu()
        super().__init__(caption, self._show_popup, tooltip)
        self.popup.setParent(self.native, self.popup.windowFlags())
        for text, action in actions.items():
            self.popup.addAction(text, partial(run_action, action))

    def _show_popup(self) -> None:
        self.popup.popup(self.native.mapToGlobal(self.native.rect().bottomLeft()))


class Dropdown(ComboBox):
    """A combo box.

    Args:
        on_selected: Receives the value when the user selects one, never when code sets it.
        tooltip: Tooltip text.
    """

    def __init__(self, on_selected: Callable[[Any], object], tooltip: str = "") -> None:
        self._captioned_values: list[tuple[str, object]] = []
        super().__init__(choices=lambda _: self._captioned_values, tooltip=tooltip)
        self.native.setSizeAdjustPolicy(
            QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        self.native.setMinimumContentsLength(6)
        self.native.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.native.activated.connect(lambda _: run_action(on_selected, self.value))

    def set_options(self, options: Sequence[tuple[str, object]], current: object) -> None:
        """Show the (caption, value) pairs in `options`, and select `current` if it is a value."""
        if list(options) != self._captioned_values:
            self._captioned_values = list(options)
            self.reset_choices()
        if current in [value for _, value in options]:
            self.value = current


class Progress(ProgressBar):
    """A progress bar that does not force a repaint."""

    def set_progress(self, done: int, total: int) -> None:
        """Show `done` of `total` steps. A `total` of 0 shows a busy indicator."""
        # QProgressBar repaints synchronously, which repaints the whole OpenGL window.
        self.native.setUpdatesEnabled(False)
        self.native.setRange(0, total)
        self.native.setValue(done)
        self.native.setUpdatesEnabled(True)


class Panel(Container):
    """A container of magicgui or Qt `widgets`: a column, or a row if `horizontal`."""

    def __init__(self, *widgets: AnyWidget, horizontal: bool = False) -> None:
        super().__init__(labels=False, layout="horizontal" if horizontal else "vertical")
        self.margins = (0, 0, 0, 0)
        self.native.layout().setSpacing(4)
        self.add_widgets(*widgets)

    def add_widgets(self, *widgets: AnyWidget, stretch: int = 0) -> None:
        """Append `widgets`, each with the stretch factor `stretch`."""
        layout = self.native.layout()
        for widget in widgets:
            if isinstance(widget, Widget):
                self.append(widget)
                layout.removeWidget(widget.native)  # magicgui inserts it before any Qt widgets
            layout.addWidget(get_native(widget), stretch)

    def get_key_bindings(self) -> dict[str, Action]:
        """Return the panel's window-wide shortcuts, which work even while it is hidden."""
        return {}


def create_row(*widgets: AnyWidget) -> Panel:
    """Return a horizontal panel in which `widgets` have equal widths."""
    panel = Panel(horizontal=True)
    panel.add_widgets(*widgets, stretch=1)
    return panel
