"""Drawing and hit testing of rulers and ellipses."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qtpy.QtCore import QEvent, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QMouseEvent, QPainter

from ...annotations import Measurement
from ...measurement.roi import compute_outline
from ..editing.measurement_tool import MeasurementTool
from .corner_text import draw_label, draw_polyline
from .mouse import get_position

_COLOR = QColor("#7CFFB2")
_HIT_RADIUS_PX = 7  # around a line or a handle


class MeasurementOverlay:
    """The measurements that are visible in one plane.

    Args:
        tool: Holds the measurements and applies the edits.
        plane: Array axis normal to the view.
        projection: Matrix of shape (2, 4), from homogeneous voxel indices to pixels (x, y).
    """

    def __init__(self, tool: MeasurementTool, plane: int, projection: NDArray[np.float64]) -> None:
        self._tool, self._plane, self._projection = tool, plane, projection
        self._measurements = tool.get_visible_measurements(plane)

    def draw_measurements(self, painter: QPainter, area: QRectF) -> None:
        """Draw the outlines, handles and captions in the viewport `area` with `painter`."""
        if not self._measurements:
            return
        metrics = painter.fontMetrics()
        selected = self._tool.draft or self._tool.get_deletion_target()
        for measurement in self._measurements:
            outline = self._project_points(compute_outline(measurement))
            draw_polyline(painter, [QPointF(*point) for point in outline], _COLOR)
            if measurement == selected or self._tool.is_active:
                for x, y in self._project_points([measurement.start, measurement.end]):
                    painter.fillRect(QRectF(x - 3, y - 3, 6, 6), QColor("black"))
                    painter.fillRect(QRectF(x - 2, y - 2, 4, 4), _COLOR)
            caption, (x, y) = self._tool.get_caption(measurement), outline[outline[:, 1].argmax()]
            if area.contains(QPointF(x, y)):  # clamp the caption of a visible measurement
                half_width = metrics.horizontalAdvance(caption) / 2 + 3
                x = max(min(x, area.width() - half_width), half_width)
                y = min(y, area.height() - metrics.height() - 6)
            draw_label(painter, caption, QPointF(x, y + 6), (0.5, 0))

    def handle_mouse(self, event: QMouseEvent, point: NDArray[np.float64], is_drag: bool) -> bool:
        """Select, draw or adjust a measurement, and return whether the event is consumed.

        Args:
            event: A press, move or release.
            point: Its position in fractional voxel indices, of shape (3,).
            is_drag: Whether the pointer has moved since the press. A click measures nothing.
        """
        tool, event_type, position = self._tool, event.type(), get_position(event)
        if event_type == QEvent.Type.MouseMove and not tool.draft:
            hits = (item for item in self._measurements if self._is_hit(item, position))
            tool.selected = next(hits, tool.selected)
            return False
        if event_type == QEvent.Type.MouseMove:
            tool.drag_to(point)
        elif not (tool.is_active and event.button() == Qt.MouseButton.LeftButton):
            return False
        elif event_type == QEvent.Type.MouseButtonRelease:
            tool.end_drag(commit=is_drag)
        else:
            self._begin_drag(position, point)
        return True

    def _project_points(self, voxels: ArrayLike) -> NDArray[np.float64]:
        return np.asarray(voxels, float) @ self._projection[:, :3].T + self._projection[:, 3]

    def _begin_drag(self, position: NDArray[np.float64], point: NDArray[np.float64]) -> None:
        for measurement in reversed(self._measurements):
            handles = self._project_points([measurement.start, measurement.end])
            distances = np.linalg.norm(handles - position, axis=1)
            if distances.min() <= _HIT_RADIUS_PX:
                self._tool.begin_adjusting(measurement, drag_start=distances.argmin() == 0)
                return
        self._tool.begin_drawing(self._plane, point)

    def _is_hit(self, measurement: Measurement, position: NDArray[np.float64]) -> bool:
        outline = self._project_points(compute_outline(measurement))
        offsets, segments = position - outline[:-1], np.diff(outline, axis=0)
        fractions = np.vecdot(offsets, segments) / np.maximum(np.vecdot(segments, segments), 1e-9)
        distances = np.linalg.norm(offsets - fractions.clip(0, 1)[:, None] * segments, axis=1)
        return bool(distances.min() <= _HIT_RADIUS_PX)
