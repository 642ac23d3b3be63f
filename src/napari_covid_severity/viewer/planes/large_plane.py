"""A transparent widget over napari's canvas that adds annotations and PACS mouse conventions.

A napari layer is unsuitable: it would take the selection, and scale with the zoom.
"""

from typing import cast

import napari
import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QEvent, QObject, QRectF, Qt
from qtpy.QtGui import QMouseEvent, QPainter, QPaintEvent, QResizeEvent, QWheelEvent
from qtpy.QtWidgets import QOpenGLWidget, QWidget

from ..editing.fissure_tool import FissureTool
from ..editing.measurement_tool import MeasurementTool
from ..layouts import IMAGE_ONLY, LayoutManager
from ..session.display import ResultDisplay
from .corner_text import CornerText, build_corner_text, draw_scale_bar, format_grade_lines
from .crosshair import Crosshair
from .mouse import get_zoom_factor
from .slice_view import MOUSE_EVENTS, SliceView

_MIN_MARKER_FRACTION = 0.4  # in 3-D, an axis foreshortened more than this has no markers


def find_canvas(window: QWidget) -> QOpenGLWidget | None:
    """Return napari's canvas among the descendants of `window`."""
    matches = (child for child in window.findChildren(QWidget) if child.inherits("QOpenGLWidget"))
    return cast("QOpenGLWidget | None", next(matches, None))


class LargePlane(SliceView):
    """The plane that napari's canvas displays.

    Args:
        display: See `SliceView`.
        crosshair: See `SliceView`.
        measurement_tool: See `SliceView`.
        fissure_tool: See `SliceView`.
        layouts: Switched to the image-only layout by a double click.
        viewer: Supplies the camera and the displayed dimensions.
        canvas: The viewer's canvas, whose mouse events this widget filters.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        measurement_tool: MeasurementTool,
        fissure_tool: FissureTool,
        layouts: LayoutManager,
        viewer: napari.Viewer,
        canvas: QOpenGLWidget,
    ) -> None:
        super().__init__(display, crosshair, measurement_tool, fissure_tool, canvas)
        self._viewer, self._layouts, self._canvas = viewer, layouts, canvas
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent")
        self.resize(canvas.size())
        self.show()
        canvas.installEventFilter(self)
        self.setFocusProxy(canvas)
        camera_events = viewer.scene.camera.events
        self._redraw_signals = (
            *(display.changed, crosshair.view_changed, layouts.changed),
            *(camera_events.zoom, camera_events.center, camera_events.angles),
        )
        for signal in self._redraw_signals:
            signal.connect(self._redraw)
        viewer.layers.events.removing.connect(self._make_context_current)

    def remove(self) -> None:
        """Disconnect from the viewer and delete this widget."""
        for signal in self._redraw_signals:
            signal.disconnect(self._redraw)
        self._viewer.layers.events.removing.disconnect(self._make_context_current)
        self._canvas.removeEventFilter(self)
        self.hide()
        self.deleteLater()

    def _make_context_current(self) -> None:
        # napari removes a layer with OpenGL calls in whichever context is current. After Qt
        # composites the window that is not the canvas's context, and the next draw crashes.
        self._canvas.makeCurrent()

    @property
    def plane(self) -> int:
        return self._crosshair.main_plane

    @property
    def _shows_scan(self) -> bool:
        dims = self._viewer.dims
        return bool(self._crosshair.layer) and min(dims.displayed) >= dims.ndim - 3

    @property
    def is_2d(self) -> bool:
        """Whether the canvas displays a plane of the scan."""
        return self._shows_scan and self._viewer.dims.ndisplay == 2

    def get_projection(self) -> NDArray[np.float64]:
        dims, camera = self._viewer.dims, self._viewer.scene.camera
        if dims.ndisplay == 2:
            vertical, horizontal = camera.orientation2d
            x_sign, y_sign = 1 if horizontal == "right" else -1, 1 if vertical == "down" else -1
            screen_axes = np.array([[0, x_sign], [y_sign, 0]])
        else:
            up, x_sign = np.array(camera.up_direction), 1 if camera.handedness == "right" else -1
            screen_axes = np.array([x_sign * np.cross(camera.view_direction, up), -up])
        to_scene = self._crosshair.voxel_to_world[[axis - dims.ndim + 3 for axis in dims.displayed]]
        to_scene[:, 3] -= camera.center[-dims.ndisplay :]
        projection = camera.zoom * screen_axes @ to_scene
        projection[:, 3] += self.width() / 2, self.height() / 2
        return projection

    def get_marker_axes(self) -> dict[int, float]:
        """In 3-D, the markers rotate with the camera, and those along the view axis are omitted."""
        if self.is_2d:
            return super().get_marker_axes()
        lengths = np.linalg.norm(self._crosshair.voxel_to_world[:3, :3], axis=0)
        projected_lengths = np.linalg.norm(self.get_projection()[:, :3], axis=0)
        fractions = enumerate(projected_lengths / self._viewer.scene.camera.zoom / lengths)
        return {axis: fraction for axis, fraction in fractions if fraction > _MIN_MARKER_FRACTION}

    def get_corner_text(self) -> CornerText:
        crosshair, result, overlays = self._crosshair, self._display.result, self._display.overlays
        plane, index = self.plane, crosshair.slice_index
        readout = self.readout if self.is_2d else ""
        if "corners" in crosshair.hidden_decorations or not crosshair.layer:
            return CornerText(bottom_left=[readout])
        window = crosshair.layer.contrast_limits
        text = build_corner_text(crosshair.scan, plane, index, window, crosshair.get_slab(plane))
        if self._layouts.name == IMAGE_ONLY:
            text = text._replace(top_right=[*text.top_right, "L or a double click: back"])
        if not self.is_2d:
            return text._replace(bottom_left=[], bottom_right=["3-D, from the segmentation"])
        shows_grade = plane == 0 and overlays and overlays.is_visible("grades")
        grade_lines = format_grade_lines(result, index) if result and shows_grade else []
        return text._replace(
            bottom_left=[readout, *text.bottom_left],
            bottom_right=[*grade_lines, *text.bottom_right],
        )

    def paintEvent(self, event: QPaintEvent | None) -> None:
        if not self._shows_scan:
            return
        with QPainter(self) as painter:
            font = painter.font()
            font.setPixelSize(max(painter.fontInfo().pixelSize(), min(self.height() // 70, 18)))
            painter.setFont(font)
            if self.is_2d and not self._viewer.canvas.grid.enabled:
                self._draw_crosshair(painter)
                self._draw_tools(painter)
                shows_corners = "corners" not in self._crosshair.hidden_decorations
                if shows_corners and self._crosshair.scan.spacing_known:
                    draw_scale_bar(painter, QRectF(self.rect()), self._viewer.scene.camera.zoom)
            self._draw_annotations(painter)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        assert event
        if isinstance(event, QResizeEvent):
            self.resize(event.size())
        if event.type() not in MOUSE_EVENTS:
            return False
        layer = self._viewer.layers.selection.active
        has_tool = self._crosshair.active_tool or (layer is not None and layer.mode != "pan_zoom")
        is_left = isinstance(event, QMouseEvent) and event.button() == Qt.MouseButton.LeftButton
        if is_left and not has_tool and event.type() == QEvent.Type.MouseButtonDblClick:
            self._suppress_click()
            self._layouts.toggle_image_only()
            return True
        if not self.is_2d or self._viewer.canvas.grid.enabled:
            return False
        if isinstance(event, QWheelEvent) and event.modifiers() != Qt.KeyboardModifier.NoModifier:
            if event.modifiers() != Qt.KeyboardModifier.ControlModifier:
                return False
            self._viewer.scene.camera.zoom *= get_zoom_factor(event)
            return True
        return self._handle_mouse(event, accepts_clicks=not has_tool)
