"""Viewport annotations: corner text, orientation markers and the scale bar."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF

from ...rendering.display import WINDOWS
from ...rendering.slabs import PROJECTION_NAMES, Slab
from ...results.result import Result
from ...scan import Scan
from ..layers.ct_layer import PLANE_NAMES

_BACKGROUND, _FOREGROUND = QColor(0, 0, 0, 170), QColor("#F2F2F2")  # legible over the chest wall
_TEXT_INSET_PX, _MARKER_MARGIN_PX = 3, 11
_AXIS_MARKERS = (("H", "F"), ("A", "P"), ("R", "L"))  # start and end of each array axis
_SINGLE_SLICE = Slab()


class CornerText(NamedTuple):
    """The lines in each corner, top to bottom. Empty lines are skipped."""

    top_left: Sequence[str] = ()
    top_right: Sequence[str] = ()
    bottom_left: Sequence[str] = ()
    bottom_right: Sequence[str] = ()


def build_corner_text(
    scan: Scan, plane: int, index: int, window: Sequence[float], slab: Slab = _SINGLE_SLICE
) -> CornerText:
    """Describe the patient, the acquisition and the displayed slice.

    Args:
        scan: The displayed scan.
        plane: Array axis normal to the view.
        index: Axial slice index; used only if `plane` is 0.
        window: Lower and upper display limits, in HU.
        slab: The displayed projection.
    """
    exam, time, (low, high) = scan.exam, scan.exam.time, window
    age = "" if exam.age_years is None else f"{exam.age_years} y"
    time = f"{time[:2]}:{time[2:4]}" if len(time) >= 4 and time[:4].isdecimal() else ""
    identifiers = dict.fromkeys([exam.name or exam.patient_id or scan.title, exam.patient_id])
    series = _join_fields(exam.series_number and f"Series {exam.series_number}", exam.description)
    thickness = f"{exam.thickness_mm:.3g} mm" if exam.thickness_mm else ""
    if not thickness and scan.spacing_known and not scan.is_single_slice:
        thickness = f"Slices {scan.spacing[0]:.3g} mm apart"
    levels = _join_fields(get_preset_name(window), f"W {high - low:.0f} L {(low + high) / 2:.0f}")
    return CornerText(
        [*identifiers, _join_fields(age, exam.sex)],
        [f"{exam.day} {time}" if exam.day else "", series, _join_fields(thickness, exam.kernel)],
        [format_slab_name(scan, plane, slab), levels],
        [format_plane_name(scan, plane, index)],
    )


def get_preset_name(window: Sequence[float]) -> str:
    """Return the name of the preset with the limits `window`, in HU, or "" if there is none."""
    return next((name for name, limits in WINDOWS.items() if limits == tuple(window)), "")


def format_plane_name(scan: Scan, plane: int, index: int) -> str:
    """Name the plane normal to axis `plane` and, if it is axial, slice `index` of `scan`."""
    return f"{PLANE_NAMES[plane]} {scan.slice_name(index)}" if plane == 0 else PLANE_NAMES[plane]


def format_slab_name(scan: Scan, plane: int, slab: Slab) -> str:
    """Name `slab` with its true thickness along axis `plane` of `scan`; "" for a single slice."""
    if slab.size == 1:
        return ""
    thickness_mm = round(slab.size * scan.spacing[plane], 1)
    thickness = f"{thickness_mm:g} mm" if scan.spacing_known else f"of {slab.size} slices"
    return f"{PROJECTION_NAMES.get(slab.mode, slab.mode)} {thickness}"


def format_density(
    scan: Scan, voxel: NDArray[np.int_], plane: int, slab: Slab = _SINGLE_SLICE
) -> str:
    """Return the HU at `voxel`, projected over `slab` along axis `plane`; "" outside `scan`."""
    if not ((voxel >= 0) & (voxel < scan.hu.shape)).all():
        return ""
    ray = [slice(None) if axis == plane else slice(i, i + 1) for axis, i in enumerate(voxel)]
    return f"{round(slab.project_volume(scan.hu[tuple(ray)], plane, voxel[plane]).item())} HU"


def format_grade_lines(result: Result, index: int) -> list[str]:
    """Return the grade of axial slice `index` in `result`, and its distance to each prototype."""
    classes, class_index = result.prototypes.classes, result.slice_classes[index]
    if class_index < 0:
        is_empty = result.predictions.processed[index] and not result.slice_has_lung[index]
        return ["no lung"] if is_empty else []
    lines = [classes[class_index] + (" (yours)" if index in result.opinion.labels else "")]
    if result.model_classes[index] >= 0:
        distances = zip(classes, result.distances[index].tolist(), strict=True)
        fields = [f"{name}: {distance:.2f}" for name, distance in distances if distance < np.inf]
        lines += [_join_fields(*line) for line in batched(fields, 3, strict=False)]
    return lines


def compute_marker_positions(
    projection: NDArray[np.float64], axes: Mapping[int, float], area: QRectF
) -> dict[str, QPointF]:
    """Place each orientation letter in its anatomical direction from the center.

    Args:
        projection: Matrix of shape (2, 4), from homogeneous voxel indices to pixels (x, y).
        axes: For each array axis to mark, the fraction of the distance to the edge.
        area: The viewport.
    """
    half_size, positions = np.array([area.width(), area.height()]) / 2 - _MARKER_MARGIN_PX, {}
    for axis, fraction in axes.items():
        offset = projection[:, axis] / max(np.abs(projection[:, axis] / half_size).max(), 1e-9)
        for letter, sign in zip(_AXIS_MARKERS[axis], (-1, 1), strict=True):
            positions[letter] = area.center() + QPointF(*(sign * fraction * offset))
    return positions


def draw_corner_text(painter: QPainter, area: QRectF, text: CornerText) -> None:
    """Draw `text` in the corners of `area` with `painter`."""
    metrics, inset = painter.fontMetrics(), _TEXT_INSET_PX
    area = area.adjusted(inset, inset, -inset, -inset)
    max_width = max(int(area.width() / 2) - 16, 120)  # an orientation marker is in the middle
    for corner, (is_right, is_bottom) in zip(text, ((0, 0), (1, 0), (0, 1), (1, 1)), strict=True):
        lines = [" ".join(line.split()) for line in corner if line.strip()]
        x = area.right() if is_right else area.left()
        top = area.bottom() - len(lines) * metrics.height() if is_bottom else area.top()
        for row, line in enumerate(lines):
            if not is_bottom:  # header text has any length; the numbers below are never elided
                line = metrics.elidedText(line, Qt.TextElideMode.ElideRight, max_width)
            draw_label(painter, line, QPointF(x, top + row * metrics.height()), (is_right, 0))


def draw_scale_bar(painter: QPainter, area: QRectF, pixels_per_mm: float) -> None:
    """Draw a vertical bar at the right edge of `area` with `painter`, given `pixels_per_mm`."""
    max_length_mm = area.height() / 5 / pixels_per_mm
    length_mm = next((mm for mm in (100, 50, 20, 10, 5, 2) if mm < max_length_mm), 1)
    x, top = area.right() - 8, area.center().y() + 24
    bottom = top + length_mm * pixels_per_mm
    points = (x - 5, top), (x, top), (x, bottom), (x - 5, bottom)
    draw_polyline(painter, [QPointF(*point) for point in points], _FOREGROUND)
    position = QPointF(area.right() - _TEXT_INSET_PX, bottom + 3)
    draw_label(painter, f"{length_mm} mm", position, (1, 0))


def draw_polyline(painter: QPainter, points: list[QPointF], color: QColor) -> None:
    """Join `points` in `color` with `painter`. A dark halo keeps it visible on lung and bone."""
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    for pen in (QPen(_BACKGROUND, 3.5), QPen(color, 1.5)):
        painter.setPen(pen)
        painter.drawPolyline(QPolygonF(points))
    painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)


def draw_label(
    painter: QPainter, text: str, position: QPointF, anchor: tuple[float, float] = (0.5, 0.5)
) -> None:
    """Draw one line of text on a dark background.

    Args:
        painter: An active painter.
        text: The line.
        position: Where the anchor point goes, in pixels.
        anchor: The anchor point, as fractions of the label's width and height.
    """
    metrics = painter.fontMetrics()
    width, height = metrics.horizontalAdvance(text) + 6, metrics.height()
    box = QRectF(position.x() - anchor[0] * width, position.y() - anchor[1] * height, width, height)
    painter.fillRect(box, _BACKGROUND)
    painter.setPen(_FOREGROUND)
    painter.drawText(box, Qt.AlignmentFlag.AlignCenter, text)


def _join_fields(*fields: str) -> str:
    return " · ".join(filter(None, fields))
