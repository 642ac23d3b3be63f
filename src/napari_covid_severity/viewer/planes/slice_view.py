"""Base class of the large and small planes: annotations, crosshair and mouse handling."""

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QEvent, QLineF, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPen, QWheelEvent
from qtpy.QtWidgets import QWidget

from ..editing.fissure_tool import FissureTool
from ..editing.measurement_tool import MeasurementTool
from ..session.display import ResultDisplay
from ..shortcuts import focus_unless_typing
from .corner_text import (
    CornerText,
    compute_marker_positions,
    draw_corner_text,
    draw_label,
    format_density,
)
from .crosshair import Crosshair, get_in_plane_axes
from .measurement_overlay import MeasurementOverlay
from .mouse import DRAG_THRESHOLD_PX, WheelAccumulator, get_position
from .navigator import adjust_window

MOUSE_EVENTS = {
    QEvent.Type.Wheel,
    QEvent.Type.Leave,
    QEvent.Type.MouseButtonPress,
    QEvent.Type.MouseButtonDblClick,
    QEvent.Type.MouseButtonRelease,
    QEvent.Type.MouseMove,
}
_CROSSHAIR_COLOR, _AXIAL_SLICE_COLOR = QColor(86, 180, 233, 110), QColor(240, 228, 66, 220)
_CROSSHAIR_GAP_PX = 10


class SliceView(QWidget):
    """A view of one plane. Subclasses define the plane, its projection and its corner text.

    Args:
        display: Supplies the displayed result and its overlays.
        crosshair: Supplies the scan and the slice, and is moved by the mouse.
        measurement_tool: Receives drags while it is active.
        fissure_tool: Receives clicks while it is active.
        parent: The parent widget.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        measurement_tool: MeasurementTool,
        fissure_tool: FissureTool,
        parent: QWidget | None = None,
    ) -> None:
        super().__init__(parent)
        self._display, self._crosshair = display, crosshair
        self._measurement_tool, self._fissure_tool = measurement_tool, fissure_tool
        self._pointer: NDArray[np.float64] | None = None
        self._press_position, self._window_at_press = np.zeros(2), (0.0, 0.0)
        self._wheel = WheelAccumulator()

    @property
    def plane(self) -> int:
        """The array axis normal to this view."""
        raise NotImplementedError

    def get_projection(self) -> NDArray[np.float64]:
        """Return the (2, 4) matrix from homogeneous voxel indices to widget pixels (x, y)."""
        raise NotImplementedError

    def get_corner_text(self) -> CornerText:
        """Return the text to draw in the corners."""
        raise NotImplementedError

    def get_marker_axes(self) -> dict[int, float]:
        """Return the axes to mark, each with its markers' fraction of the distance to the edge."""
        return dict.fromkeys(get_in_plane_axes(self.plane), 1.0)

    def get_marker_positions(self) -> dict[str, QPointF]:
        """Return the position of each orientation letter."""
        area = QRectF(self.rect())
        return compute_marker_positions(self.get_projection(), self.get_marker_axes(), area)

    @property
    def readout(self) -> str:
        """The displayed density under the pointer."""
        if self._pointer is None:
            return ""
        voxel, slab = self._map_to_voxel(self._pointer), self._crosshair.get_slab(self.plane)
        return format_density(self._crosshair.scan, voxel, self.plane, slab)

    def _redraw(self) -> None:
        self.update()  # psygnal cannot inspect the signature of the Qt method

    def _map_to_point(self, position: NDArray[np.float64]) -> NDArray[np.float64]:
        """Convert pixels (x, y) to fractional voxel indices."""
        projection, point = self.get_projection(), self._crosshair.voxel.astype(float)
        axes = get_in_plane_axes(self.plane)
        point[axes] += np.linalg.solve(projection[:, axes], position - projection @ [*point, 1])
        return point

    def _map_to_voxel(self, position: NDArray[np.float64]) -> NDArray[np.int_]:
        return np.rint(self._map_to_point(position)).astype(int)

    def _create_overlay(self) -> MeasurementOverlay:
        return MeasurementOverlay(self._measurement_tool, self.plane, self.get_projection())

    def _draw_annotations(self, painter: QPainter) -> None:
        for letter, position in self.get_marker_positions().items():
            draw_label(painter, letter, position)
        draw_corner_text(painter, QRectF(self.rect()), self.get_corner_text())

    def _draw_tools(self, painter: QPainter) -> None:
        self._create_overlay().draw_measurements(painter, QRectF(self.rect()))
        if self._fissure_tool.accepts_clicks(self.plane):
            painter.setPen(QColor("white"))
            for voxel in self._fissure_tool.get_visible_clicks():
                painter.drawEllipse(QPointF(*(self.get_projection() @ [*voxel, 1])), 4, 4)

    def _draw_crosshair(self, painter: QPainter) -> None:
        projection, length = self.get_projection(), self.width() + self.height() + 1e4
        center = projection @ [*self._crosshair.voxel, 1]
        for axis in get_in_plane_axes(self.plane):
            # The grade buttons label the axial slice, so its line is always visible.
            is_axial_slice = self.plane != 0 and axis != 0
            if "crosshair" not in self._crosshair.hidden_decorations or is_axial_slice:
                painter.setPen(QPen(_AXIAL_SLICE_COLOR if is_axial_slice else _CROSSHAIR_COLOR, 1))
                unit = projection[:, axis] / max(np.linalg.norm(projection[:, axis]), 1e-9)
                for direction in (-unit, unit):
                    start, end = center + _CROSSHAIR_GAP_PX * direction, center + length * direction
                    painter.drawLine(QLineF(*start, *end))

    def _suppress_click(self) -> None:
        """Make the next release count as the end of a drag, after a double click."""
        self._press_position = np.array([-99.0, -99.0])

    def _handle_mouse(self, event: QEvent, *, accepts_clicks: bool = True) -> bool:
        """Scroll, measure, click or adjust the window. Return whether `event` is consumed."""
        if isinstance(event, QWheelEvent):
            self._crosshair.step_slices(self.plane, self._wheel.consume_steps(event))
            focus_unless_typing(self)
            return True
        self.update()  # the readout follows the pointer
        if not isinstance(event, QMouseEvent):  # the pointer has left
            self._pointer = None
            return False
        layer, event_type, right = self._crosshair.layer, event.type(), Qt.MouseButton.RightButton
        assert layer
        self._pointer = position = get_position(event)
        if event_type in (QEvent.Type.MouseButtonPress, QEvent.Type.MouseButtonDblClick):
            self._press_position, self._window_at_press = position, tuple(layer.contrast_limits)
        offset = position - self._press_position
        is_drag = bool(np.abs(offset).sum() >= DRAG_THRESHOLD_PX)
        if self._create_overlay().handle_mouse(event, self._map_to_point(position), is_drag):
            return True
        if event_type == QEvent.Type.MouseMove and event.buttons() & right:
            layer.contrast_limits = adjust_window(self._window_at_press, *offset)
            return True
        is_left_click = event.button() == Qt.MouseButton.LeftButton and not is_drag
        if event_type == QEvent.Type.MouseButtonRelease and is_left_click and accepts_clicks:
            if self._fissure_tool.accepts_clicks(self.plane):
                self._fissure_tool.handle_click(self._map_to_voxel(position))
            else:
                self._crosshair.go_to_voxel(self._map_to_voxel(position))
        return event.button() == right
