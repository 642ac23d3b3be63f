"""A plot of grade and involvement from apex to base."""

import numpy as np
from qtpy.QtCore import QLineF, QRectF, Qt
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPixmap
from qtpy.QtWidgets import QWidget

from ...rendering.display import CLASS_COLORS
from ...results.result import Result
from ..session.display import ResultDisplay
from .crosshair import Crosshair

_STRIP_WIDTH_PX, _AXIS_HEIGHT_PX = 12, 16


class ProfilePlot(QWidget):
    """One horizontal bar per slice: its length is the involvement, and its color the grade.

    Args:
        display: Supplies the displayed result.
        crosshair: Supplies the current slice, and is moved by a click or drag.
    """

    def __init__(self, display: ResultDisplay, crosshair: Crosshair) -> None:
        super().__init__()
        self._display, self._crosshair, self._pixmap = display, crosshair, QPixmap()
        self._cache_key: tuple[object, ...] = ()
        self.setMinimumHeight(110)
        self.setToolTip("Each slice's grade and involvement, from apex to base. Click to go there.")
        display.changed.connect(self._redraw)
        crosshair.view_changed.connect(self._redraw)

    def _redraw(self) -> None:
        self.update()

    def _get_row_height(self, result: Result) -> float:
        return (self.height() - _AXIS_HEIGHT_PX) / len(result.scan.hu)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor("black"))
            if result := self._display.result:
                if self._cache_key != (result, self.size()):
                    self._pixmap, self._cache_key = self._render_plot(result), (result, self.size())
                painter.drawPixmap(0, 0, self._pixmap)
                y = (self._crosshair.slice_index + 0.5) * self._get_row_height(result)
                painter.setPen(QColor("white"))
                painter.drawLine(QLineF(0, y, self.width(), y))

    def _render_plot(self, result: Result) -> QPixmap:
        pixmap = QPixmap(self.size() * self.devicePixelRatioF())
        pixmap.setDevicePixelRatio(self.devicePixelRatioF())
        pixmap.fill(QColor("black"))
        row_height, left = self._get_row_height(result), _STRIP_WIDTH_PX + 3
        pixels_per_percent = (self.width() - left - 4) / 100
        bottom = self.height() - _AXIS_HEIGHT_PX
        with QPainter(pixmap) as painter:
            painter.setFont(self.font())
            for index in np.flatnonzero(result.slice_classes >= 0).tolist():
                color, y = QColor(CLASS_COLORS[result.slice_classes[index]]), index * row_height
                length = result.slice_percent[index] * pixels_per_percent
                painter.fillRect(QRectF(0, y, _STRIP_WIDTH_PX, max(row_height, 1)), color)
                painter.fillRect(QRectF(left, y, length, max(row_height, 1)), color)
            for percent in (25, 50, 75):
                x = left + percent * pixels_per_percent
                painter.setPen(QColor(255, 255, 255, 70))
                painter.drawLine(QLineF(x, 0, x, bottom))
                painter.setPen(QColor("white"))
                area = QRectF(x - 20, bottom, 40, _AXIS_HEIGHT_PX)
                painter.drawText(area, Qt.AlignmentFlag.AlignCenter, f"{percent}%")
            for text, y in (("Apex", 0), ("Base", bottom - _AXIS_HEIGHT_PX)):
                area = QRectF(0, y, self.width() - 4, _AXIS_HEIGHT_PX)
                painter.drawText(area, Qt.AlignmentFlag.AlignRight, text)
        return pixmap

    def mousePressEvent(self, event: QMouseEvent | None) -> None:
        assert event
        if result := self._display.result:
            self._crosshair.go_to_slice(int(event.position().y() / self._get_row_height(result)))

    mouseMoveEvent = mousePressEvent
