"""Fast, model-free heuristics on a single slice.

They decide whether the napari reader claims a file, and which series to open. They never reject
a scan.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .geometry import Array, FloatArray
from .intensity import AIR_HU

COARSE_PIXEL_MM = 3.0
MAX_AERATED_HU = -200  # includes ground glass
MAX_GAS_HU = -930  # bowel gas stays below this, whereas lung with its vessels does not
MIN_WALL_PIXELS = 4  # coarse pixels; the shell of the CT table is thinner
MIN_COMPONENT_CM2 = 4.0


class LungArea(NamedTuple):
    """The aerated lung in one slice.

    Attributes:
        lung_cm2: Its area.
        gas_cm2: Its area weighted by gas fraction.
        edge_mm: The length of its contact with the edge of the field of view.
    """

    lung_cm2: float
    gas_cm2: float
    edge_mm: float


def measure_lung_area(hu: NDArray[np.int16], spacing: Sequence[float]) -> LungArea:
    """Measure aerated lung: large dark components inside the body that are denser than gas.

    Args:
        hu: Slice of shape (row_count, column_count), in HU.
        spacing: Millimetres between rows and between columns.
    """
    import cv2

    size_mm = np.multiply(hu.shape, spacing)
    height, width = np.clip(size_mm // COARSE_PIXEL_MM, 2, None).astype(int).clip(None, hu.shape)
    pixel_cm2 = float(size_mm.prod() / (height * width) / 100)
    coarse = cv2.resize(np.maximum(hu, AIR_HU), (width, height), interpolation=cv2.INTER_AREA)

    def find_components(mask: Array, thickness: int, min_size: float) -> list[NDArray[np.bool_]]:
        opened = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((thickness,) * 2))
        labels = cv2.connectedComponents(opened, connectivity=4)[1]
        sizes = np.bincount(labels.ravel().astype(np.intp))[1:]
        return [labels == label for label in 1 + np.flatnonzero(sizes >= min_size)]

    tissue, body = coarse > MAX_AERATED_HU, np.zeros(coarse.shape, np.uint8)
    # The size limit excludes the arms and the table.
    if torso := find_components(tissue, MIN_WALL_PIXELS, max(1, tissue.sum() / 8)):
        mask = np.logical_or.reduce(torso).astype(np.uint8)
        cv2.fillConvexPoly(body, cv2.convexHull(cv2.findNonZero(mask)), 1)
    # A circular field of view is padded with one value, which all four corners then have.
    padding = (coarse == coarse[0, 0]) & (np.ptp(coarse[[0, -1]][:, [0, -1]]) == 0)
    lung, kernel = np.zeros(coarse.shape, bool), np.ones((3, 3))
    for component in find_components(~tissue & ~padding, 2, MIN_COMPONENT_CM2 / pixel_cm2):
        core = coarse[cv2.erode(component.view(np.uint8), kernel) > 0]
        if body[component].mean() > 0.6 and np.count_nonzero(core > MAX_GAS_HU) > core.size / 5:
            lung |= component
    edge = cv2.dilate(np.pad(padding, 1, constant_values=True).view(np.uint8), kernel)[1:-1, 1:-1]
    return LungArea(
        int(np.count_nonzero(lung)) * pixel_cm2,
        float(coarse[lung].sum()) / -1000 * pixel_cm2,
        int(np.count_nonzero(edge[lung])) * 10 * pixel_cm2**0.5,
    )


def shows_lung_window(plane: Array) -> bool:
    """Return whether the 2-D `plane`, of values 0..255, shows two dark lungs in a bright chest."""
    step = max(1, min(plane.shape) // 64)
    coarse = plane[::step, ::step].astype(float)
    if min(coarse.shape) < 16:
        return False
    # A lung window maps fat, muscle and bone close to white, with few values just below them.
    tissue_level = np.percentile(coarse, 90)
    tissue = coarse > tissue_level - 40
    below_tissue = (coarse > tissue_level - 80) & ~tissue
    if tissue_level < 170 or tissue.mean() < 1.5 * below_tissue.mean():
        return False
    dark = coarse < tissue_level - 60
    if np.mean(dark & (coarse > 5)) < 0.04:  # lungs are grey; pure black indicates a drawing
        return False
    enclosed, fifth = dark & find_enclosed(tissue), coarse.shape[1] // 5
    right, left = enclosed[:, : 2 * fifth], enclosed[:, -2 * fifth :]
    return bool(min(right.mean(), left.mean()) > 0.02 and _compute_symmetry(coarse) > 0.1)


def find_enclosed(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the pixels that have `mask` on both sides along each of its last two axes."""
    enclosed = np.ones_like(mask)
    for axis in (-2, -1):
        enclosed &= np.logical_or.accumulate(mask, axis)
        enclosed &= np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return enclosed


def _compute_symmetry(plane: FloatArray) -> float:
    """Return the correlation of `plane` with its left-right mirror image."""
    centred = plane - plane.mean()
    return float((centred * centred[:, ::-1]).sum() / (centred**2).sum())
