"""Left clicks on napari's canvas while a tool is active."""

from collections.abc import Iterator

import napari
import numpy as np
from napari.utils.events import Event
from psygnal import Signal

from ..planes.crosshair import Crosshair

_DRAG_THRESHOLD_PIXELS = 4  # a longer drag pans the view


class ClickListener:
    """Reports clicks inside the scan that is attached to `crosshair`."""

    clicked = Signal(np.ndarray)  # the voxel, as (slice, row, column)

    def __init__(self, crosshair: Crosshair) -> None:
        self._crosshair = crosshair
        crosshair.viewer.mouse_drag_callbacks.append(self._on_drag)

    def close(self) -> None:
        """Disconnect from the viewer."""
        self._crosshair.viewer.mouse_drag_callbacks.remove(self._on_drag)

    def _on_drag(self, viewer: napari.Viewer, event: Event) -> Iterator[None]:
        layer, press_position = self._crosshair.layer, np.array(event.pos)
        is_left_in_2d = event.button == 1 and viewer.dims.ndisplay == 2
        if not (self._crosshair.active_tool and layer and is_left_in_2d):
            return
        voxel = np.rint(layer.world_to_data(event.position)).astype(int)
        is_inside = ((voxel >= 0) & (voxel < layer.data.shape)).all()
        yield
        while event.type == "mouse_move":
            yield
        if is_inside and np.abs(event.pos - press_position).sum() < _DRAG_THRESHOLD_PIXELS:
            self.clicked.emit(voxel)
