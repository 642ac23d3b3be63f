"""Colors and rendering of the change map, shared by the viewer and the report."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ...followup.change import NEW, NOT_COMPARED, PERSISTENT, RESOLVED
from ...followup.comparison import FollowUp
from ...measurement.regions import find_lung_span
from ...rendering.display import build_label_lut, extract_outline
from .slices import SliceRenderer

CHANGE_NAMES = {
    NEW: "New",
    RESOLVED: "Resolved",
    PERSISTENT: "Persistent",
    NOT_COMPARED: "Not compared",
}
CHANGE_COLORS = {
    NEW: "#FF4B1F",
    RESOLVED: "#1FA2FF",
    PERSISTENT: "#F0E442",
    NOT_COMPARED: "#CC79A7",
}
CHANGE_LEGEND = (
    "New disease red, resolved blue, persistent yellow, and pink where the other scan does not "
    "reach. Each scan shows its own pixels, at the level that matches."
)
_CHANGE_LUT, _FILL_OPACITY = build_label_lut(CHANGE_COLORS)[None, :, :3].copy(), 0.25


def draw_change_overlay(image: NDArray[np.uint8], labels: NDArray[np.uint8]) -> None:
    """Draw a change map on an image in place. OpenCV makes this fast enough for scrolling.

    Args:
        image: RGB image of shape (rows, columns, 3).
        labels: Change labels of shape (rows, columns).
    """
    colors = cv2.LUT(cv2.cvtColor(labels, cv2.COLOR_GRAY2RGB), _CHANGE_LUT)
    cv2.copyTo(cv2.addWeighted(image, 1 - _FILL_OPACITY, colors, _FILL_OPACITY, 0), labels, image)
    cv2.copyTo(colors, extract_outline(labels), image)


class ChangeMapRenderer(SliceRenderer):
    """A `SliceRenderer` that can also overlay a change map."""

    def render_with_change(self, index: int, labels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Render axial slice `index` with `labels`, a change map in the shape of `Scan.hu`."""
        image = self.render_ct(index)
        draw_change_overlay(image, self._resample(labels[index], cv2.INTER_NEAREST))
        return image


def select_change_levels(follow_up: FollowUp, level_count: int = 4) -> list[list[int | None]]:
    """Select the axial level with the largest changed area in each band of lung height.

    Args:
        follow_up: Comparison to illustrate. Intermediate scans are not registered, so they are
            matched by relative lung height.
        level_count: Number of bands.

    Returns:
        For each level, the slice index in each scan; None if the scan does not cover it.
    """
    change_map, first, last = follow_up.map, follow_up.results[0], follow_up.results[-1]
    apex, base = find_lung_span(last.predictions.lung_pixels.sum(axis=1))

    def score_level(index: int) -> tuple[float, list[int | None]]:
        indices: list[int | None] = [*follow_up.slices_at((index - apex) / max(base - apex, 1))]
        if change_map.quality.failure:
            return 0, indices
        pixels = np.argwhere(last.lungs[index, ::8, ::8]) * 8
        voxels = np.insert(pixels if len(pixels) else [(0, 0)], 0, index, axis=1)
        points_mm = change_map.registration.map_to_first(voxels * last.scan.spacing)
        first_index = round(np.median(points_mm[:, 0]) / first.scan.spacing[0])
        if not 0 <= first_index < len(first.lungs):
            return -1, [None, *indices[1:]]
        first_labels, last_labels = change_map.labels
        resolved = np.sum(first_labels[first_index] == RESOLVED) * np.prod(first.scan.spacing[1:])
        new = np.sum(last_labels[index] == NEW) * np.prod(last.scan.spacing[1:])
        return resolved + new, [first_index, *indices[1:]]

    bands = [band for band in np.array_split(np.arange(apex, base + 1), level_count) if band.size]
    # Order each band from its center outwards, so that ties resolve to the center.
    ordered_bands = (band[np.argsort(np.abs(band - band.mean()))].tolist() for band in bands)
    return [max(map(score_level, band), key=lambda level: level[0])[1] for band in ordered_bands]
