"""Derive lung masks by thresholding. They are training targets only, never ground truth."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage.measure import label, regionprops
from skimage.morphology import disk
from skimage.segmentation import watershed

AIR_MAX_HU = -450


def apply_slicewise_morphology(operation: int, masks: NDArray, radius: int) -> NDArray[np.bool_]:
    """Apply the OpenCV `operation` to each slice of `masks`, with a disk of `radius` pixels."""
    planes = np.ascontiguousarray(masks).view(np.uint8)
    return np.stack([cv2.morphologyEx(plane, operation, disk(radius)) for plane in planes]) > 0


def derive_lung_mask(
    hu: NDArray, lesions: NDArray, spacing: tuple[float, ...]
) -> NDArray[np.bool_]:
    """Return the air inside the body, without the large airways, plus the lesions.

    Args:
        hu: CT volume of shape (slices, rows, columns).
        lesions: Boolean lesion mask of the same shape.
        spacing: Voxel size in mm along each axis.
    """
    air = np.zeros_like(lesions)
    for index, plane in enumerate(hu):
        components = label(plane > AIR_MAX_HU)
        if components.any():
            body = ndimage.binary_fill_holes(
                components == np.bincount(components[components > 0]).argmax()
            )
            air[index] = body & (plane <= AIR_MAX_HU)
    components = label((air & ~_segment_airways(air, hu, spacing)) | lesions, connectivity=1)
    sizes = np.bincount(components[components > 0])
    lungs = np.isin(components, np.flatnonzero(sizes > 0.1 * sizes.max()))
    return fill_vessel_holes(lungs, 220 / (spacing[1] * spacing[2]))


def fill_vessel_holes(lungs: NDArray, max_hole_area: float) -> NDArray[np.bool_]:
    """Fill each slice's holes in `lungs` that are under `max_hole_area` pixels.

    A larger hole is the dome of the diaphragm.
    """
    closed = apply_slicewise_morphology(cv2.MORPH_CLOSE, lungs, 2)
    for plane in closed:
        holes = label(~plane, connectivity=1)
        plane |= (np.bincount(holes.ravel()) < max_hole_area)[holes]
    return closed


def find_midline(mask: NDArray) -> float:
    """Return the column halfway between the first and last non-empty columns of `mask`."""
    columns = np.flatnonzero(mask.reshape(-1, mask.shape[-1]).any(axis=0))
    return float(columns[0] + columns[-1]) / 2


def _segment_airways(air: NDArray, hu: NDArray, spacing: tuple[float, ...]) -> NDArray[np.bool_]:
    """Run a watershed from the small air components between the lungs to the bronchial walls."""
    _, row_mm, column_mm = spacing
    largest_slice = air[air.sum(axis=(1, 2)).argmax()]
    middle, rows = find_midline(largest_slice), np.flatnonzero(largest_slice.any(axis=1))
    front, rear = np.interp((0.22, 0.75), (0, 1), rows[[0, -1]])
    airway_seeds = np.zeros_like(air)
    for plane, seeds in zip(air, airway_seeds, strict=True):
        for component in regionprops(label(plane, connectivity=1)):
            row, column = component.centroid
            if abs(column - middle) * column_mm < 22 and front < row < rear:
                seeds[tuple(component.coords.T)] = component.area * row_mm * column_mm < 700
    is_lateral = np.abs(np.arange(air.shape[2]) - middle) * column_mm > 50
    lung_seeds = (
        air
        & ~airway_seeds
        & (is_lateral | apply_slicewise_morphology(cv2.MORPH_OPEN, air, round(10 / column_mm)))
    )
    return watershed(hu, airway_seeds + 2 * lung_seeds, mask=air) == 1
