"""Find fat, the central airway and metal by their density."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.preprocessing import BoundingBox, hu_to_grey
from ..scan import Scan
from .map_volumes import MapVolumes
from .morphology import label_components

_FAT_GREY_RANGE = hu_to_grey(-140), hu_to_grey(-50)
_LUMEN_GREY = hu_to_grey(-880)  # the airway's wall stays above this despite partial volume
_MAX_AIRWAY_MM2 = 700.0  # in one slice
_MIN_TRACHEA_LENGTH_MM = 30.0
_METAL_HU = 2800  # above cortical bone and contrast medium
_MIN_IMPLANT_MM2 = 60.0  # wires and ECG electrodes are smaller, and cause few streaks
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def contains_metal(scan: Scan, index: int, box: BoundingBox) -> bool:
    """Return whether the region `box` of slice `index` of `scan` contains a metal implant."""
    pixel_count = np.count_nonzero(scan.hu[index][box.region] >= _METAL_HU)
    return bool(pixel_count * scan.spacing[1] * scan.spacing[2] >= _MIN_IMPLANT_MM2)


def find_fat(density: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Return the fat in `density`, a 3 mm volume in the lung window, without partial volume."""
    low, high = _FAT_GREY_RANGE
    is_fat = ((density >= low) & (density <= high)).view(np.uint8)
    return np.stack([cv2.morphologyEx(plane, cv2.MORPH_OPEN, _CROSS) for plane in is_fat]) > 0


def find_airway(volumes: MapVolumes, spacing: NDArray) -> NDArray[np.bool_]:
    """Return the lumen of the trachea and the main bronchi.

    Their cross-sections are small, walled air pockets between the lungs. The trachea is the
    longest chain of these that the slice network mostly excludes from the lung.

    Args:
        volumes: Slice network outputs and density.
        spacing: Voxel size of `volumes` in mm.
    """
    _, row_count, column_count = volumes.density.shape
    centre = np.s_[:, row_count // 6 : -row_count // 5, column_count // 3 : -column_count // 3]
    airway, air = np.zeros(volumes.density.shape, bool), volumes.density[centre] < _LUMEN_GREY
    if not air.size:
        return airway
    pockets = np.zeros_like(air)
    for index, plane in enumerate(air):
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(
            plane.view("u1"), connectivity=4
        )
        is_pocket = statistics[:, cv2.CC_STAT_AREA] * spacing[1] * spacing[2] < _MAX_AIRWAY_MM2
        pockets[index] = plane & is_pocket[labels]
    labels, count = label_components(pockets)
    outside_lung = pockets & (volumes.lung[centre] <= 127)
    votes = np.bincount(labels[outside_lung], minlength=count + 1)
    trachea = pockets & (labels == votes.argmax())
    is_long = np.count_nonzero(trachea.any(axis=(1, 2))) * spacing[0] >= _MIN_TRACHEA_LENGTH_MM
    if is_long and votes.max() > np.count_nonzero(trachea) / 2:
        airway[centre] = np.stack([cv2.dilate(plane, _CROSS) for plane in trachea.view(np.uint8)])
    return airway
