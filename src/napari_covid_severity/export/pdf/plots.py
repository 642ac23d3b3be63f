"""Line plots of involvement, with one line per side."""

from collections.abc import Mapping, Sequence

from reportlab.graphics.charts.lineplots import LinePlot
from reportlab.graphics.shapes import Drawing, Line, String
from reportlab.graphics.widgets.markers import makeMarker
from reportlab.lib.colors import HexColor

from ...measurement.regions import SIDE_NAMES
from ..figures.plot_data import SIDE_COLORS, Points, compute_axis_maximum
from .layout import FONT, GRAY, RULE_COLOR

_DASH_PATTERNS = {"left": [3, 1.5]}  # distinguishes the lungs in grayscale print


def build_involvement_plot(
    series: Mapping[str, Points],
    axis_title: str,
    size: tuple[float, float],
    ticks: Sequence[int] | None = None,
    *,
    tick_labels: Sequence[int] | None = None,
) -> Drawing:
    """Plot involvement against slice index or time.

    Args:
        series: (x, involvement percent) points by side. Empty series are omitted.
        axis_title: Title of the x axis.
        size: Width and height in points.
        ticks: x positions of the ticks. If given, each data point gets a marker.
        tick_labels: Labels to show instead of the x values 0, 1, 2 and so on.
    """
    series = {side: points for side, points in series.items() if points}
    drawing, plot = Drawing(*size, initialFontName=FONT), LinePlot()
    bounds = {"x": 30, "y": 24, "width": size[0] - 36, "height": size[1] - 42}
    plot.setProperties({**bounds, "data": list(series.values())})
    x_axis, y_axis, max_percent = plot.xValueAxis, plot.yValueAxis, compute_axis_maximum(series)
    for axis in (x_axis, y_axis):
        axis.setProperties({"labels.fontName": FONT, "labels.fontSize": 6.5})
        axis.strokeColor, axis.strokeWidth = GRAY, 0.5
    y_axis.valueMin, y_axis.valueMax, y_axis.valueStep = 0, max_percent, max_percent / 4
    y_axis.labelTextFormat, y_axis.visibleGrid, y_axis.gridStrokeColor = "%g%%", True, RULE_COLOR
    if ticks:
        x_axis.valueSteps = list(ticks)
    if tick_labels:
        labels = dict(enumerate(map(str, tick_labels)))
        x_axis.labelTextFormat = lambda position: labels.get(position, "")
    for index, side in enumerate(series):
        stroke = {
            "strokeColor": HexColor(SIDE_COLORS[side]),
            "strokeWidth": 1.3,
            "strokeDashArray": _DASH_PATTERNS.get(side),
        }
        plot.lines[index].setProperties(stroke)
        if ticks:
            plot.lines[index].symbol = makeMarker("FilledCircle", size=3.5)
        x, y = plot.x + 56 * index, size[1] - 8
        drawing.add(Line(x, y + 2, x + 12, y + 2, **stroke))
        drawing.add(String(x + 15, y, SIDE_NAMES[side], fontName=FONT, fontSize=6.5))
    center_x = plot.x + plot.width / 2
    drawing.add(String(center_x, 2, axis_title, fontName=FONT, fontSize=6.5, textAnchor="middle"))
    drawing.add(plot)
    return drawing
