"""Overlay layers, reused across scans because napari is slow to add and remove layers."""

from functools import partial
from typing import Any

import napari
import numpy as np
from napari.layers import Image, Layer
from napari.utils.colormaps import Colormap, DirectLabelColormap
from numpy.typing import ArrayLike, NDArray

from ...rendering.display import (
    CLASS_COLORS,
    EFFUSION_COLORS,
    HALO_COLOR,
    HALO_LABEL,
    LESION_COLOR,
    LOBE_COLORS,
    LUNG_COLORS,
    build_heatmap_lut,
    extract_outline,
    extract_outline_with_halo,
)
from ..napari_private import Labels, hide_brush_background

# Layer name of each role, from bottom to top.
LAYER_NAMES = {
    "enhanced": "Model input",
    "heat": "Grad-CAM",
    "grades": "Slice grades",
    "lobes": "Lobes (estimated)",
    "effusion": "Effusion",
    "lungs": "Lungs",
    "lesions": "Lesions",
}
MASK_ROLES = ("lungs", "lesions")
# The lung outline covers all lobe edges but the fissures.
OUTLINED_ROLES = ("lobes", "effusion", *MASK_ROLES)
USER_LOBES_LAYER_NAME = "Lobes (from your mask)"
LABEL_COLORS = {
    "grades": dict(enumerate(CLASS_COLORS, 1)),
    "lobes": LOBE_COLORS,
    "effusion": EFFUSION_COLORS,
    "lungs": LUNG_COLORS,
    "lesions": {1: LESION_COLOR, HALO_LABEL: HALO_COLOR},
}


def draw_outlines(
    role: str, labels: NDArray[np.uint8], pixel_spacing_mm: ArrayLike = (1, 1)
) -> NDArray[np.uint8]:
    """Return the label image to display for one slice of an outlined overlay.

    Args:
        role: One of `OUTLINED_ROLES`.
        labels: Label image of shape (rows, columns).
        pixel_spacing_mm: Row and column spacing.
    """
    if role == "lesions":
        return extract_outline_with_halo(labels, pixel_spacing_mm)
    return extract_outline(labels)


class LayerPool:
    """Holds one overlay layer per role in `viewer`."""

    def __init__(self, viewer: napari.Viewer) -> None:
        self._viewer = viewer
        self._layers: dict[str, Layer] = {}
        self._saved_visibility: dict[str, bool] = {}
        hide_brush_background(viewer)

    def __contains__(self, layer: object) -> bool:
        return layer in self._layers.values()

    def hide_layers(self) -> None:
        """Hide every layer until it is acquired for the next scan."""
        for role, layer in self._layers.items():
            self._saved_visibility.setdefault(role, layer.visible)
            layer.visible = False
            if role in MASK_ROLES:
                layer.editable = False  # also clears napari's undo history for the layer

    def clear(self) -> None:
        """Remove every layer from the viewer."""
        for role in list(self._layers):
            self.remove_layer(role)

    def remove_layer(self, role: str) -> None:
        """Remove the layer of `role` from the viewer, if there is one."""
        if (layer := self._layers.get(role)) and layer in self._viewer.layers:
            self._viewer.layers.remove(layer)
        self._layers.pop(role, None)
        self._saved_visibility.pop(role, None)

    def acquire_layer(self, role: str, data: NDArray[np.uint8], ct_layer: Image) -> Layer:
        """Return the layer for a role, adding it to the viewer if necessary.

        Args:
            role: Key of `LAYER_NAMES`.
            data: Volume of shape (slices, rows, columns), at any in-plane resolution.
            ct_layer: Layer that `data` is aligned with and stacked above.
        """
        layers = self._viewer.layers
        scale = ct_layer.scale * np.divide(ct_layer.data.shape, data.shape)
        transform = {
            "scale": scale,
            # Pixel centres move with the pixel size.
            "translate": ct_layer.translate + (scale - ct_layer.scale) / 2,
            "affine": ct_layer.affine.affine_matrix,
        }
        layer = self._layers.get(role)
        visible = self._saved_visibility.pop(role, role != "enhanced")
        if layer is None or layer not in layers:
            layer = self._layers[role] = _create_layer(
                role, data, units=ct_layer.units, visible=visible, **transform
            )
            roles = list(LAYER_NAMES)
            layers.insert(self._find_lowest_index(roles[roles.index(role) + 1 :]), layer)
        else:
            layer.data = data
            for name, value in transform.items():
                current = getattr(layer, name)
                if not np.array_equal(getattr(current, "affine_matrix", current), value):
                    setattr(layer, name, value)  # slow, so only if it differs
            layer.visible = visible
        if layers.index(ct_layer) > layers.index(layer):
            layers.move(layers.index(ct_layer), self._find_lowest_index(list(LAYER_NAMES)))
        return layer

    def _find_lowest_index(self, roles: list[str]) -> int:
        layers = self._viewer.layers
        candidates = [self._layers.get(role) for role in roles]
        return next((i for i, layer in enumerate(layers) if layer in candidates), len(layers))


def preload_layer_dependencies() -> None:
    """Trigger napari's lazy imports (pandas, pint and others). Safe on any thread."""
    for role in LAYER_NAMES:
        _create_layer(role, np.zeros((2, 4, 4), np.uint8), units=("mm",) * 3)


def _create_layer(role: str, data: NDArray[np.uint8], **options: Any) -> Layer:
    options["name"] = LAYER_NAMES[role]
    if role in LABEL_COLORS:
        colormap = DirectLabelColormap(color_dict={None: "transparent", **LABEL_COLORS[role]})
        draw_outline = partial(draw_outlines, role) if role in OUTLINED_ROLES else None
        return Labels(data, draw_outline, colormap=colormap, opacity=0.8, **options)
    options |= {"contrast_limits": (0, 255), "interpolation2d": "linear", "rgb": False}
    options["projection_mode"] = "none"  # a slab shows the overlays of its middle slice
    if role == "heat":
        options |= {"colormap": Colormap(build_heatmap_lut() / 255, name="heat"), "opacity": 0.55}
    return Image(data, **options)
