"""Software rendering of a slice with the overlays that napari's canvas shows."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from ...rendering.display import apply_window, blend_overlay, build_heatmap_lut, build_label_lut
from ...rendering.slabs import Slab
from ..layers.overlays import Overlays
from ..layers.pool import LABEL_COLORS, OUTLINED_ROLES, draw_outlines

_LUTS = {role: build_label_lut(colors) for role, colors in LABEL_COLORS.items()} | {
    "heat": build_heatmap_lut(),
    "enhanced": np.column_stack([*[np.arange(256)] * 3, np.full(256, 255)]).astype(np.uint8),
}


def composite_slice(
    hu: NDArray[np.int16],
    overlays: Overlays | None,
    plane: int,
    index: int,
    slab: Slab,
    window: tuple[float, float],
    size: Sequence[int],
) -> NDArray[np.uint8]:
    """Render one slice as an RGB image of shape (height, width, 3).

    Args:
        hu: CT volume.
        overlays: Its visible layers are blended over the CT. They may have a lower resolution.
        plane: Array axis normal to the slice.
        index: Index into `hu` along that axis.
        slab: Projection of the CT around `index`. The overlays show a single slice.
        window: Lower and upper display limits, in HU.
        size: Output width and height, in pixels.
    """
    ct_slice = cv2.resize(np.ascontiguousarray(slab.project_volume(hu, plane, index)), size)
    image = np.asarray(cv2.cvtColor(apply_window(ct_slice, window), cv2.COLOR_GRAY2RGB), np.uint8)
    for role, opacity in overlays.get_visible_opacities().items() if overlays else ():
        if overlays and role in _LUTS:
            volume = np.moveaxis(overlays.data[role], plane, 0)
            overlay_index = int((index + 0.5) * len(volume) / hu.shape[plane])
            values = np.ascontiguousarray(volume[overlay_index])
            interpolation = cv2.INTER_NEAREST_EXACT if role in LABEL_COLORS else cv2.INTER_LINEAR
            values = np.asarray(cv2.resize(values, size, interpolation=interpolation), np.uint8)
            values = draw_outlines(role, values) if role in OUTLINED_ROLES else values
            blend_overlay(image, values, _LUTS[role], opacity)
    return image
