"""Every use of napari's private API. None of these has a public equivalent.

pyproject.toml bounds napari's version, and `test_napari_private.py` fails if one changes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import napari.layers
import numpy as np
from numpy.typing import NDArray

# Maps a 2-D label image and its pixel spacing to the label image to draw.
OutlineFunction = Callable[[NDArray[np.uint8], NDArray[np.float64]], NDArray[np.uint8]]


class Labels(napari.layers.Labels):  # napari looks up a layer's writers by its class name
    """A Labels layer that is faster to add and to scroll through. It starts non-editable.

    Args:
        data: Label volume of shape (slices, rows, columns).
        draw_outline: Replaces napari's contour function. None draws filled labels.
        **options: Passed to `napari.layers.Labels`.
    """

    _draw_outline: OutlineFunction | None = None

    def __init__(
        self, data: NDArray[np.uint8], draw_outline: OutlineFunction | None, **options: Any
    ) -> None:
        super().__init__(data, **options)
        self._draw_outline = draw_outline
        self.contour, self.editable = int(bool(draw_outline)), False
        # The drawing tools' overlays are slow to build, so defer each until its tool is selected.
        for overlay in self._overlays.values():
            if hasattr(overlay, "enabled"):
                overlay.visible = False
                overlay.events.enabled.connect(partial(_show_overlay, overlay))

    def _calculate_contour(self, labels: NDArray, data_slice: tuple[slice, ...]) -> NDArray | None:
        if labels.ndim > 2:
            return None  # napari returns None too, but warns
        if self._draw_outline and self.contour == 1:
            spacing = self.scale[self._slice_input.displayed]
            labels = labels.astype("uint8", order="C", copy=False)
            return self._draw_outline(labels, spacing)[data_slice]
        return super()._calculate_contour(labels, data_slice)


def _show_overlay(overlay: Any, _event: object) -> None:
    overlay.visible = True


def hide_brush_background(viewer: napari.Viewer) -> None:
    """Disable the black square behind the brush circle, which `viewer` leaves on its canvas."""
    for name, overlay in viewer.canvas.overlays.items():
        if name == "_brush_circle":
            overlay.box = False


def unwrap_viewer(viewer: napari.Viewer) -> napari.Viewer:
    """Return `viewer` without the proxy that napari passes to plugins.

    The proxy's layers fail `is` comparisons, and it slows every slice change.
    """
    return getattr(viewer, "__wrapped__", viewer)
