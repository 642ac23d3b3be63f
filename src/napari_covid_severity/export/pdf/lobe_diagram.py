"""A frontal diagram of the five lobes, shaded by involvement."""

import numpy as np
from numpy.typing import NDArray
from reportlab.graphics.shapes import Drawing, Polygon, String
from reportlab.lib import colors

from ...measurement.regions import Regions
from ..text.tables import format_amount
from .layout import BOLD_FONT, FONT, GRAY

# Lung edges as fractions of the diagram's half width, evenly sampled from apex to base.
_OUTER_EDGE = (0.42, 0.7, 0.83, 0.9, 0.94, 0.97, 0.99, 1, 1)
_INNER_EDGES = {
    "right": (0.2, 0.1, 0.08, 0.08, 0.1, 0.12, 0.13, 0.12, 0.1),
    "left": (0.2, 0.1, 0.09, 0.1, 0.15, 0.23, 0.3, 0.33, 0.32),
}
_BASE = 1.0, 0.93
# Upper and lower border of each lobe, as fractions of the height at the (outer, inner) edge.
_LOBE_BORDERS = {
    "right_upper_lobe": ((0, 0), (0.42, 0.42)),
    "right_middle_lobe": ((0.42, 0.42), (0.62, 0.78)),
    "right_lower_lobe": ((0.62, 0.78), _BASE),
    "left_upper_lobe": ((0, 0), (0.45, 0.72)),
    "left_lower_lobe": ((0.45, 0.72), _BASE),
}
_MAX_COLOR = colors.HexColor("#D55E00")


def build_lobe_diagram(regions: Regions, width: float, height: float) -> Drawing:
    """Draw the lobes in radiological orientation, with the patient's right on the left.

    Args:
        regions: Regional measurements that include lobes.
        width: Width in points.
        height: Height in points.
    """
    drawing = Drawing(width, height, initialFontName=FONT)

    def add_label(x: float, y: float, text: str, font: str = FONT) -> None:
        drawing.add(String(x, y, text, fontName=font, fontSize=6.5, textAnchor="middle"))

    for key, borders in _LOBE_BORDERS.items():
        percent = regions[key].involvement_percent
        outline = _compute_outline(key.partition("_")[0], borders)
        points = outline * (width / 2, -height) + (width / 2, height)
        fill = colors.linearlyInterpolatedColor(colors.white, _MAX_COLOR, 0, 100, percent or 0)
        coordinates = points.ravel().tolist()
        drawing.add(Polygon(coordinates, fillColor=fill, strokeColor=GRAY, strokeWidth=0.6))
        x, y = points.mean(axis=0)
        initials = "".join(word[0] for word in key.upper().split("_"))
        add_label(x, y - 3, f"{initials} {format_amount(percent, 1)}{'%' * (percent is not None)}")
    add_label(6, height - 10, "R", BOLD_FONT)
    add_label(width - 6, height - 10, "L", BOLD_FONT)
    return drawing


def _compute_outline(side: str, borders: tuple[tuple[float, float], ...]) -> NDArray[np.float64]:
    """Trace down the outer edge and up the inner one; x is from the midline, y from the apex."""
    outer, inner = np.linspace(borders[0], borders[1], 16).T
    knots = np.linspace(0, 1, len(_OUTER_EDGE))
    x = [*np.interp(outer, knots, _OUTER_EDGE), *np.interp(inner[::-1], knots, _INNER_EDGES[side])]
    return np.column_stack([np.multiply(x, 1 if side == "left" else -1), [*outer, *inner[::-1]]])
