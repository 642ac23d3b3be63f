"""Colors, CT windows and 2-D overlay compositing, shared by the viewer and the reports."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..scan import LUNG_WINDOW

WINDOWS: dict[str, tuple[float, float]] = {
    "Lung": LUNG_WINDOW,
    "Mediastinum": (-160, 240),
    "Bone": (-450, 1050),
}
# The Okabe-Ito palette, which is distinguishable under common color vision deficiencies.
CLASS_COLORS = (
    *("#999999", "#56B4E9", "#F0E442", "#E69F00", "#D55E00"),
    *("#CC79A7", "#009E73", "#0072B2", "#882255"),
)
LUNG_COLORS = {1: "#56B4E9", 2: "#009E73"}
# By label. Adjacent lobes differ from each other, and all differ from the lungs and lesions.
LOBE_COLORS = {1: "#CC79A7", 2: "#E69F00", 3: "#CC79A7", 4: "#FFFFFF", 5: "#E69F00"}
LESION_COLOR = "#F0E442"
EFFUSION_COLORS = dict.fromkeys(LUNG_COLORS, "#785EF0")  # violet on both sides
HALO_LABEL, HALO_COLOR = 255, "#201C00"


def hex_to_rgba(color: str) -> tuple[int, ...]:
    """Convert `color`, given as "#RRGGBB", to an opaque RGBA tuple in the range 0 to 255."""
    return (*bytes.fromhex(color[1:]), 255)


def build_heatmap_lut() -> NDArray[np.uint8]:
    """Build a (256, 4) RGBA lookup table: the inferno colormap, transparent at low values."""
    levels = np.linspace(60, 255, 256).astype(np.uint8)
    rgb = cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO).reshape(256, 3)[:, ::-1]
    return np.column_stack([rgb, (np.arange(256) * 4).clip(0, 255)]).astype(np.uint8)


def build_label_lut(colors: dict[int, str]) -> NDArray[np.uint8]:
    """Build a (256, 4) RGBA lookup table for a label image.

    Args:
        colors: "#RRGGBB" color of each label. Other labels are transparent.
    """
    lut = np.zeros((256, 4), np.uint8)
    for label, color in colors.items():
        lut[label] = hex_to_rgba(color)
    return lut


def apply_window(
    hu: NDArray[np.number], window: tuple[float, float] = LUNG_WINDOW
) -> NDArray[np.uint8]:
    """Convert CT values to gray levels.

    Args:
        hu: Array of any shape, in HU.
        window: The values that map to 0 and to 255, in HU.
    """
    low, high = window
    scaled = (hu.astype(np.float32) - low) * (255 / max(high - low, 1e-6))
    return scaled.clip(0, 255).astype(np.uint8)


def extract_outline(labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a copy of the 2-D image `labels` with only the boundary pixels of each label."""
    return labels * (cv2.erode(labels, np.ones((3, 3), np.uint8)) != labels)


def extract_outline_with_halo(
    labels: NDArray[np.uint8], pixel_spacing_mm: ArrayLike = (1, 1)
) -> NDArray[np.uint8]:
    """Extract the outline and surround it with `HALO_LABEL`, to contrast with consolidation.

    Args:
        labels: Label image of shape (rows, columns).
        pixel_spacing_mm: Row and column spacing. An axis with over twice the other's spacing
            gets no halo, which would cover a whole thick slice.
    """
    spacing = np.abs(np.asarray(pixel_spacing_mm, float))
    kernel = np.ones([1 if mm > 2 * min(spacing) else 3 for mm in spacing], np.uint8)
    outline = extract_outline(labels)
    outline[(cv2.dilate(labels, kernel) > 0) & (labels == 0)] = HALO_LABEL
    return outline


def blend_overlay(
    image: NDArray[np.uint8], values: NDArray[np.uint8], lut: NDArray[np.uint8], opacity: float
) -> None:
    """Alpha-blend an overlay into an image, in place.

    Args:
        image: RGB image of shape (rows, columns, 3).
        values: Indices into `lut`, of shape (rows, columns). Zero is transparent.
        lut: RGBA lookup table of shape (256, 4).
        opacity: Factor from 0 to 1 applied to the alpha of `lut`.
    """
    indices = np.nonzero(values)
    rgba = lut[values[indices]]
    alpha = rgba[:, 3:] * np.float32(opacity / 255)
    image[indices] = image[indices] * (1 - alpha) + rgba[:, :3] * alpha
