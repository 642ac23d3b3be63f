"""The planes beside the canvas, drawn by QPainter because more napari canvases slow scrolling."""

import numpy as np
from numpy.typing import NDArray
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPaintEvent
from qtpy.QtWidgets import QToolButton

from ..editing.fissure_tool import FissureTool
from ..editing.measurement_tool import MeasurementTool
from ..session.display import ResultDisplay
from ..widgets.images import to_qimage
from .compositing import composite_slice
from .corner_text import CornerText, format_plane_name, format_slab_name
from .crosshair import Crosshair, get_in_plane_axes
from .mouse import get_position
from .slice_view import MOUSE_EVENTS, SliceView


class SmallPlane(SliceView):
    """One of the two planes that napari's canvas does not display.

    Args:
        display: See `SliceView`.
        crosshair: See `SliceView`.
        measurement_tool: See `SliceView`.
        fissure_tool: See `SliceView`.
        view_index: 0 or 1, to select among those planes in axis order.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        measurement_tool: MeasurementTool,
        fissure_tool: FissureTool,
        view_index: int,
    ) -> None:
        super().__init__(display, crosshair, measurement_tool, fissure_tool)
        self._view_index, self._image = view_index, QImage()
        self._cache_key: tuple[object, ...] = ()
        self.setMinimumSize(210, 130)
        self.setMouseTracking(True)
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.enlarge_button = QToolButton(self)
        self.enlarge_button.setText("Enlarge")
        self.enlarge_button.setToolTip("Or double-click the plane")
        self.enlarge_button.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        self.enlarge_button.move(2, 2)
        self.enlarge_button.clicked.connect(lambda: crosshair.set_main_plane(self.plane))
        crosshair.view_changed.connect(self._redraw)
        display.changed.connect(self._redraw)

    @property
    def plane(self) -> int:
        return get_in_plane_axes(self._crosshair.main_plane)[self._view_index]

    def get_projection(self) -> NDArray[np.float64]:
        (origin, size), axes = self._fit_image(), get_in_plane_axes(self.plane)[::-1]
        voxel_size = size / np.take(self._crosshair.scan.hu.shape, axes)
        projection = np.zeros((2, 4))
        projection[(0, 1), axes] = voxel_size
        projection[:, 3] = origin + voxel_size / 2
        return projection

    def get_corner_text(self) -> CornerText:
        crosshair, plane = self._crosshair, self.plane
        return CornerText(
            top_right=[format_plane_name(crosshair.scan, plane, crosshair.slice_index)],
            bottom_left=[self.readout],
            bottom_right=[format_slab_name(crosshair.scan, plane, crosshair.get_slab(plane))],
        )

    def _fit_image(self) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
        """Return the origin and size, in pixels, that center the slice in true proportions."""
        scan, widget_size = self._crosshair.scan, np.array([self.width(), self.height()])
        extent_mm = np.multiply(scan.hu.shape, scan.spacing)[get_in_plane_axes(self.plane)[::-1]]
        size = np.rint(extent_mm * (widget_size / extent_mm).min()).astype(int).clip(1)
        return (widget_size - size) // 2, size

    def _get_image(self) -> QImage:
        """Return the slice, cached because scrolling another plane moves only the crosshair."""
        crosshair, overlays, plane = self._crosshair, self._display.overlays, self.plane
        assert crosshair.layer
        size = (self._fit_image()[1] * self.devicePixelRatioF()).astype(int).tolist()
        window = tuple(crosshair.layer.contrast_limits)
        view = plane, int(crosshair.voxel[plane]), crosshair.get_slab(plane), window, size
        if (cache_key := (overlays, overlays and overlays.version, view)) != self._cache_key:
            self._image = to_qimage(composite_slice(crosshair.scan.hu, overlays, *view))
            self._image.setDevicePixelRatio(self.devicePixelRatioF())
            self._cache_key = cache_key
        return self._image

    def paintEvent(self, event: QPaintEvent | None) -> None:
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor("black"))
            if self._crosshair.layer:
                painter.drawImage(QPointF(*self._fit_image()[0].tolist()), self._get_image())
                self._draw_crosshair(painter)
                self._draw_tools(painter)
                self._draw_annotations(painter)

    def event(self, event: QEvent | None) -> bool:
        assert event
        if event.type() == QEvent.Type.MouseButtonDblClick and not self._measurement_tool.is_active:
            self._suppress_click()
            self.enlarge_button.click()
        elif event.type() not in MOUSE_EVENTS or not self._crosshair.layer:
            return super().event(event)
        elif not self._handle_mouse(event) and isinstance(event, QMouseEvent):
            is_pressed = event.buttons() & Qt.MouseButton.LeftButton
            is_drag = event.type() == QEvent.Type.MouseMove and is_pressed
            if is_drag and not self._fissure_tool.accepts_clicks(self.plane):
                self._crosshair.go_to_voxel(self._map_to_voxel(get_position(event)))
        return True
