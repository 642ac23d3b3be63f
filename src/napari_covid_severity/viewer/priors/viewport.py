"""The widget that displays one side of a `LinkedView`."""

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QEvent, QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent, QResizeEvent, QWheelEvent
from qtpy.QtWidgets import QWidget

from ..planes import corner_text
from ..planes.corner_text import CornerText, draw_label
from ..planes.crosshair import get_in_plane_axes
from ..planes.mouse import DRAG_THRESHOLD_PX, WheelAccumulator, get_position, get_zoom_factor
from ..planes.navigator import adjust_window
from ..widgets.images import to_qimage
from .linked_view import CURRENT, LinkedView

_CROSSHAIR_COLOR, _CROSSHAIR_RADII_PX = QColor("#3DDC84"), (5, 14)


class Viewport(QWidget):
    """Draws one scan of a comparison, and forwards mouse input to the shared view.

    Args:
        view: The shared view state.
        side: `PRIOR` or `CURRENT`.
    """

    def __init__(self, view: LinkedView, side: int) -> None:
        super().__init__()
        self._side, self._view, self._wheel = side, view, WheelAccumulator()
        self._image: QImage | None = None
        self._pointer: NDArray[np.float64] | None = None
        self._press_position, self._window_at_press, self._is_drag = np.zeros(2), view.window, False
        self.setMinimumSize(260, 220)
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.WheelFocus)
        view.changed.connect(self._redraw)

    def get_projection(self) -> NDArray[np.float64]:
        """Return the (2, 4) matrix from homogeneous voxel indices to widget pixels (x, y)."""
        return self._view.get_projection(self._side, self._size)

    def get_marker_positions(self) -> dict[str, QPointF]:
        """Return the position of each orientation letter."""
        axes, area = dict.fromkeys(get_in_plane_axes(self._view.plane), 1.0), QRectF(self.rect())
        return corner_text.compute_marker_positions(self.get_projection(), axes, area)

    def get_corner_text(self) -> CornerText:
        """Return the text to draw in the corners."""
        view, index, readout = self._view, self._view.get_slice_index(self._side), ""
        assert view.follow_up
        results = view.follow_up.results
        name, number = ("Current", len(results)) if self._side == CURRENT else ("Prior", 1)
        result = results[number - 1]
        title = f"{name} · scan {number} · {result.grade or 'no grade'}"
        if not view.shows_corners:
            return CornerText(top_right=[title])
        if self._pointer is not None:
            voxel = view.map_to_voxel(self._side, self._size, self._pointer)
            readout = corner_text.format_density(result.scan, voxel, view.plane)
        text = corner_text.build_corner_text(result.scan, view.plane, index or 0, view.window)
        return text._replace(
            top_right=[title, *text.top_right],
            bottom_left=[readout, *text.bottom_left],
            bottom_right=() if index is None else text.bottom_right,
        )

    @property
    def _size(self) -> NDArray[np.int_]:
        return np.array([self.width(), self.height()])

    def _redraw(self) -> None:
        self._image = None
        self.update()

    def resizeEvent(self, event: QResizeEvent | None) -> None:
        self._redraw()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        area = QRectF(self.rect())
        with QPainter(self) as painter:
            painter.fillRect(area, QColor("black"))
            if not self._view.follow_up:
                return
            if self._view.get_slice_index(self._side) is None:
                draw_label(painter, "This scan does not reach so far.", area.center())
            else:
                self._draw_slice(painter, area)
            corner_text.draw_corner_text(painter, area, self.get_corner_text())

    def _draw_slice(self, painter: QPainter, area: QRectF) -> None:
        view = self._view
        if self._image is None:
            size = np.rint(self._size * self.devicePixelRatioF()).astype(int)
            self._image = to_qimage(view.render_slice(self._side, size))
        painter.drawImage(area, self._image)
        center = QPointF(*(self.get_projection() @ [*view.get_crosshair(self._side), 1]))
        for direction in (QPointF(1, 0), QPointF(-1, 0), QPointF(0, 1), QPointF(0, -1)):
            points = [center + direction * radius for radius in _CROSSHAIR_RADII_PX]
            corner_text.draw_polyline(painter, points, _CROSSHAIR_COLOR)
        for letter, position in self.get_marker_positions().items():
            draw_label(painter, letter, position)
        if view.shows_corners and view.get_scan(self._side).spacing_known:
            corner_text.draw_scale_bar(painter, area, view.get_pixels_per_mm(self._size))

    def wheelEvent(self, event: QWheelEvent | None) -> None:
        assert event
        if self._view.follow_up and event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self._view.zoom_view(self._size, get_position(event), get_zoom_factor(event))
        else:
            self._view.step_slices(self._side, self._wheel.consume_steps(event))

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        assert event
        self._pointer = self._press_position = get_position(event)
        self._is_drag, self._window_at_press = False, self._view.window

    def mouseMoveEvent(self, event: QMouseEvent | None) -> None:
        assert event
        previous_position, self._pointer = self._pointer, get_position(event)
        offset = self._pointer - self._press_position
        if event.buttons() and self._view.follow_up and previous_position is not None:
            self._is_drag |= bool(np.abs(offset).sum() >= DRAG_THRESHOLD_PX)
            if event.buttons() & Qt.MouseButton.RightButton:
                self._view.configure(window=adjust_window(self._window_at_press, *offset))
            elif self._is_drag:
                self._view.pan_view(self._size, self._pointer - previous_position)
        self.update()

    def mouseReleaseEvent(self, event: QMouseEvent | None) -> None:
        assert event
        view, side = self._view, self._side
        if view.follow_up and event.button() == Qt.MouseButton.LeftButton and not self._is_drag:
            view.go_to_voxel(side, view.map_to_voxel(side, self._size, get_position(event)))

    def mouseDoubleClickEvent(self, event: QMouseEvent | None) -> None:
        self._is_drag = True  # the release that follows must not count as a click
        self._view.fit_view()

    def leaveEvent(self, event: QEvent | None) -> None:
        self._pointer = None
        self.update()
