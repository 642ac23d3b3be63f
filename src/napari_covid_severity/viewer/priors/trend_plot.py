"""A plot of involvement over time."""

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPaintEvent, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from ...export.figures import plot_data
from ...followup.comparison import FollowUp
from ...measurement.regions import SIDE_NAMES


class TrendPlot(QWidget):
    """One line per lung and one for both, with labels in the theme's text color."""

    def __init__(self) -> None:
        super().__init__()
        self._follow_up: FollowUp | None = None
        self.setMinimumSize(260, 150)

    def set_follow_up(self, follow_up: FollowUp | None) -> None:
        """Plot `follow_up`, or nothing."""
        self._follow_up = follow_up
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        if self._follow_up is None:
            return
        series, times = plot_data.compute_trend_series(self._follow_up), self._follow_up.times
        max_percent, em = plot_data.compute_axis_maximum(series), self.fontMetrics().height()
        area = QRectF(self.rect()).adjusted(3 * em, 2 * em, -em, -2.5 * em)

        def map_to_pixel(time: float, percent: float) -> QPointF:
            x = area.left() + (time - times[0]) / (times[-1] - times[0]) * area.width()
            return QPointF(x, area.bottom() - percent / max_percent * area.height())

        def draw_label(x: float, y: float, text: str) -> None:
            painter.setPen(text_pen)
            box = QRectF(x - 150, y - em, 300, 2 * em)
            painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)

        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            text_pen = painter.pen()
            for percent in range(0, max_percent + 1, max_percent // 4):
                start, end = map_to_pixel(times[0], percent), map_to_pixel(times[-1], percent)
                painter.setPen(QColor(128, 128, 128, 90))
                painter.drawLine(start, end)
                draw_label(1.5 * em, start.y(), f"{percent}%")
            for time in times:
                draw_label(map_to_pixel(time, 0).x(), area.bottom() + 0.8 * em, str(time))
            title = plot_data.get_trend_axis_title(self._follow_up)
            draw_label(area.center().x(), area.bottom() + 1.8 * em, title)
            for index, (side, points) in enumerate(series.items()):
                legend = QPointF(area.left() + index * area.width() / len(series), em)
                painter.setPen(text_pen)
                painter.drawText(legend + QPointF(18, em / 4), SIDE_NAMES[side])
                painter.setPen(QPen(color := QColor(plot_data.SIDE_COLORS[side]), 2))
                painter.setBrush(color)
                painter.drawLine(legend, legend + QPointF(12, 0))
                pixels = [map_to_pixel(*point) for point in points]
                painter.drawPolyline(QPolygonF(pixels))
                for pixel in pixels:
                    painter.drawEllipse(pixel, 2.5, 2.5)
