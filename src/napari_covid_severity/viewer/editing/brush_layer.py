"""A scratch Labels layer that captures napari's brush strokes.

On a blank layer a stroke records its full footprint. On a mask, napari would report only the
pixels that changed.
"""

from collections.abc import Callable, Iterator

import napari
import numpy as np
from napari.layers import Image, Labels
from napari.utils.colormaps import DirectLabelColormap
from napari.utils.events import Event
from psygnal import Signal

from ...editing.brush import Patch

WIDTH_RANGE_MM = 1, 60


class BrushLayer:
    """Adds the scratch layer to `viewer` while active, and passes each stroke to `on_stroke`."""

    resized = Signal()

    def __init__(self, viewer: napari.Viewer, on_stroke: Callable[[Patch], None]) -> None:
        self.layer: Labels | None = None
        self.width_mm = 12
        self._viewer, self._on_stroke = viewer, on_stroke
        self._pixel_spacing_mm = 1.0

    def activate(self, ct_layer: Image, color: str) -> None:
        """Start painting in `color` on the grid of `ct_layer`."""
        if not self.layer:
            self._pixel_spacing_mm = min(ct_layer.scale[1:])
            self.layer = Labels(
                np.zeros(ct_layer.data.shape, np.uint8),
                name="Brush",
                opacity=0.5,
                scale=ct_layer.scale,
                translate=ct_layer.translate,
                affine=ct_layer.affine.affine_matrix,
                units=ct_layer.units,
            )
            self.set_width(self.width_mm)
            self.layer.mouse_drag_callbacks.append(_complete_stroke)  # runs before napari's brush
            self.layer.events.paint.connect(self._extract_stroke)
            self.layer.events.brush_size.connect(self._on_brush_size_changed)
            self._viewer.add_layer(self.layer)
        self.layer.colormap = DirectLabelColormap(color_dict={None: color, 0: "transparent"})
        self._viewer.layers.selection.active, self.layer.mode = self.layer, "paint"

    def deactivate(self) -> None:
        """Remove the scratch layer."""
        layer, self.layer = self.layer, None
        if layer and layer in self._viewer.layers:
            layer.mode = "pan_zoom"
            self._viewer.layers.remove(layer)

    def set_width(self, width_mm: int) -> None:
        """Set the brush diameter to `width_mm`."""
        self.width_mm = width_mm
        if self.layer:
            with self.layer.events.brush_size.blocker(self._on_brush_size_changed):
                self.layer.brush_size = max(1, round(width_mm / self._pixel_spacing_mm))
        self.resized.emit()

    def _on_brush_size_changed(self) -> None:
        """Track napari's [ and ] keys."""
        if self.layer:
            width_mm = round(self.layer.brush_size * self._pixel_spacing_mm)
            self.width_mm = int(np.clip(width_mm, *WIDTH_RANGE_MM))
            self.resized.emit()

    def _extract_stroke(self) -> None:
        if self.layer and (patch := Patch.from_volume(volume := np.asarray(self.layer.data))):
            volume[patch.bounding_box] = 0
            self.layer.refresh(extent=False, thumbnail=False)
            self._on_stroke(patch)


def _complete_stroke(layer: Labels, event: Event) -> Iterator[None]:
    """Paint up to the release point, since napari drops mouse moves while it is busy."""
    is_painting = event.button == 1 and layer.mode == "paint"
    last_position = event.position
    while event.type != "mouse_release":
        last_position = event.position
        yield
    if is_painting:
        start, end = (np.array(layer.world_to_data(p)) for p in (last_position, event.position))
        for point in np.linspace(start, end, int(np.abs(end - start).max()) + 1)[1:]:
            layer.paint(point, layer.selected_label, refresh=False)
