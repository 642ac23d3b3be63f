"""Window layouts: how the planes, the controls and napari's docks share the window."""

from psygnal import Signal
from qtpy.QtCore import QCoreApplication, QEvent, QObject, Qt, QTimer
from qtpy.QtWidgets import QBoxLayout, QDockWidget, QMainWindow, QWidget

from .planes.crosshair import Crosshair
from .widgets.controls import Panel, get_native
from .widgets.docks import find_ancestor

LAYOUTS = READING, THREE_PLANES, IMAGE_ONLY = ("Reading", "Three planes", "Image alone")
_NAPARI_DOCK_NAMES = ("layer controls", "layer list")
_MAX_PLANES_ASPECT = 0.42  # width of the small planes over the canvas height; more is unused


class LayoutManager(QObject):
    """Switches the window between the `LAYOUTS`.

    Args:
        crosshair: Refits the view after each change of geometry.
    """

    changed = Signal()

    def __init__(self, crosshair: Crosshair) -> None:
        super().__init__()
        self.name = READING
        self._crosshair = crosshair
        self._window: QMainWindow | None = None
        self._hidden_docks: list[QDockWidget] = []
        self._resize_timer = QTimer(self)  # fires after Qt's own layout pass
        self._resize_timer.setSingleShot(True)
        self._resize_timer.timeout.connect(self._resize_dock)

    def attach(
        self, canvas: QWidget, controls: Panel, rows: list[Panel], extras: list[QWidget]
    ) -> None:
        """Start managing the window that contains `canvas`.

        Args:
            canvas: napari's canvas.
            controls: The column of controls, which the three-plane layout hides.
            rows: Vertical panels that become horizontal in the three-plane layout.
            extras: Further widgets that the three-plane layout hides.
        """
        self._canvas, self._controls = canvas, get_native(controls)
        self._rows, self._extras = rows, [*extras, self._controls]
        self._dock = find_ancestor(controls, QDockWidget)
        self._window = find_ancestor(canvas, QMainWindow)
        if self._window:
            self._window.installEventFilter(self)
        canvas.setFocus()
        self._resize_timer.start(0)

    def detach(self) -> None:
        """Restore the other docks and stop managing the window."""
        self._hidden_docks = [dock for dock in self._hidden_docks if dock is not self._dock]
        self.set_layout(READING)
        self._resize_timer.stop()
        if self._window:
            self._window.removeEventFilter(self)
        self._window = None

    def set_layout(self, name: str) -> None:
        """Switch to the layout `name`, one of `LAYOUTS`."""
        if not self._window or name == self.name:
            return
        self.name, all_docks = name, self._window.findChildren(QDockWidget)
        docks = [dock for dock in all_docks if dock in self._hidden_docks or not dock.isHidden()]
        visible_docks = {READING: docks, THREE_PLANES: [self._dock], IMAGE_ONLY: []}[name]
        self._hidden_docks = [dock for dock in docks if dock not in visible_docks]
        directions = QBoxLayout.Direction
        direction = directions.LeftToRight if name == THREE_PLANES else directions.TopToBottom
        for panel in self._rows:
            panel.native.layout().setDirection(direction)
        for widget in self._extras:
            widget.setVisible(name != THREE_PLANES)
        for dock in docks:
            dock.setVisible(dock in visible_docks)
        self._canvas.setFocus()
        self._resize_timer.start(0)
        self.changed.emit()

    def cycle_layout(self) -> None:
        """Switch to the next of the `LAYOUTS`."""
        self.set_layout(LAYOUTS[(LAYOUTS.index(self.name) + 1) % len(LAYOUTS)])

    def toggle_image_only(self) -> None:
        """Switch between the canvas alone and the reading layout."""
        self.set_layout(READING if self.name == IMAGE_ONLY else IMAGE_ONLY)

    def toggle_napari_panels(self) -> None:
        """Hide or show napari's layer list and layer controls."""
        docks = self._window.findChildren(QDockWidget) if self._window else []
        napari_docks = [dock for dock in docks if dock.objectName() in _NAPARI_DOCK_NAMES]
        are_hidden = all(dock.isHidden() for dock in napari_docks)
        for dock in napari_docks:
            dock.setVisible(are_hidden)
        self._resize_timer.start(0)

    def _resize_dock(self) -> None:
        window, dock, canvas = self._window, self._dock, self._canvas
        if window and dock and dock.isVisible() and not dock.isFloating():
            _process_layout_requests()
            total_width, controls_width = canvas.width() + dock.width(), self._controls.width()
            spare_width = total_width - controls_width - canvas.height()  # keeps the canvas square
            width = controls_width + min(spare_width, _MAX_PLANES_ASPECT * canvas.height())
            if self.name == THREE_PLANES:
                width = total_width * 2 / 3
            window.resizeDocks([dock], [max(round(width), 1)], Qt.Orientation.Horizontal)
        if window:
            _process_layout_requests()
            self._crosshair.fit_view()

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        assert event
        if event.type() == QEvent.Type.Resize:
            self._resize_timer.start(0)
        return False


def _process_layout_requests() -> None:
    QCoreApplication.sendPostedEvents(None, QEvent.Type.LayoutRequest)
