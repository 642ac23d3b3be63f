"""Crop, window and resize slices. Training, inference and the viewer share this preprocessing."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..scan import LUNG_WINDOW

INPUT_SIZE = 160
IMAGENET_SIZE = 224  # for the papers' networks, and models of format 1
AIR_HU = -1000
_TISSUE_THRESHOLD_HU = -450
_THUMBNAIL_SIZE = 128
_BODY_OPENING_KERNEL = np.ones((5, 5), np.uint8)


class BoundingBox(NamedTuple):
    """A rectangle of a slice, in pixels. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def enclose(cls, boxes: Sequence["BoundingBox"]) -> "BoundingBox":
        """Return the smallest box that contains all of `boxes`."""
        tops, bottoms, lefts, rights = zip(*boxes, strict=True)
        return cls(min(tops), max(bottoms), min(lefts), max(rights))

    @property
    def region(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left


def find_body_box(hu: NDArray) -> BoundingBox:
    """Return the bounding box of the body in the slice `hu`, excluding the table."""
    rows, columns = hu.shape
    size = _THUMBNAIL_SIZE
    thumbnail = cv2.resize(_replace_zero_padding(hu), (size, size), interpolation=cv2.INTER_LINEAR)
    tissue = (thumbnail > _TISSUE_THRESHOLD_HU).view(np.uint8)
    opened = cv2.morphologyEx(tissue, cv2.MORPH_OPEN, _BODY_OPENING_KERNEL)
    starts, ends, areas = _measure_components(opened)
    if not len(areas):
        return BoundingBox(0, rows, 0, columns)
    is_large = areas > 0.15 * areas.max()
    low, high = starts[is_large].min(axis=0), ends[is_large].max(axis=0)

    # The opening removes the table but also a thin chest wall, so add back the enclosed air.
    starts, ends, areas = _measure_components(1 - tissue)
    overlap = np.minimum(ends, high) - np.maximum(starts, low)
    is_enclosed = (starts > 0).all(axis=1) & (ends < size).all(axis=1)
    is_inside = overlap.clip(0).prod(axis=1) > 0.2 * (ends - starts).prod(axis=1)
    is_adjacent = (overlap[:, 0] >= -1) & (overlap[:, 1] > (high - low)[1] / 2)
    is_lung = is_enclosed & (is_inside | is_adjacent)
    low = (np.vstack([low, starts[is_lung]]).min(axis=0) - 2).clip(0) / size
    high = (np.vstack([high, ends[is_lung]]).max(axis=0) + 2).clip(0, size) / size
    left, top = np.floor(low * (columns, rows)).astype(int).tolist()
    right, bottom = np.ceil(high * (columns, rows)).astype(int).tolist()
    return BoundingBox(top, bottom, left, right)


def _replace_zero_padding(hu: NDArray) -> NDArray:
    """Set to air the 0 HU, which is water, that resampling tools fill in around a slice."""
    corners = [(x, y) for x in (0, hu.shape[1] - 1) for y in (0, hu.shape[0] - 1)]
    if any(hu[y, x] for x, y in corners):
        return hu
    is_zero = (hu == 0).view(np.uint8)
    for corner in corners:
        cv2.floodFill(is_zero, None, corner, (2,))
    return np.where(is_zero == 2, AIR_HU, hu).astype(hu.dtype)


def _measure_components(mask: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the start (x, y), exclusive end (x, y) and area of each connected component."""
    stats = cv2.connectedComponentsWithStats(mask, connectivity=4)[2][1:]
    return stats[:, :2], stats[:, :2] + stats[:, 2:4], stats[:, cv2.CC_STAT_AREA]


def apply_lung_window(hu: NDArray) -> NDArray[np.float32]:
    """Map `hu` from the lung window to 0..255. Lower values are scanner padding, and become air."""
    low, high = LUNG_WINDOW
    values = np.minimum(hu, high).astype(np.float32)
    values[values < low] = AIR_HU
    values -= low
    values *= 255 / (high - low)
    return values


def hu_to_grey(hu: float) -> float:
    """Return the grey level of `hu` in the lung window, in 0..255."""
    return float(np.interp(hu, LUNG_WINDOW, (0, 255)))


def resize_image(image: NDArray, rows: int, columns: int) -> NDArray:
    """Resize `image` to (`rows`, `columns`): by area along a shrinking axis, else linearly."""
    for size in ((image.shape[1], rows), (columns, rows)):
        if size == image.shape[1::-1]:
            continue
        is_shrinking = size[0] * size[1] < image.shape[0] * image.shape[1]
        interpolation = cv2.INTER_AREA if is_shrinking else cv2.INTER_LINEAR
        image = cv2.resize(image, size, interpolation=interpolation)
    return image


def resize_first_axis(array: NDArray, length: int) -> NDArray:
    """Resize axis 0 of `array` to `length`, as `resize_image` does."""
    flat = array.reshape(len(array), -1)
    return resize_image(flat, length, flat.shape[1]).reshape(length, *array.shape[1:])


def resize_volume(volume: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Resize all three axes of `volume` to `shape`, as `resize_image` does."""
    if shape[0] < len(volume):
        volume = resize_first_axis(volume, shape[0])
    planes = [resize_image(plane, *shape[1:]) for plane in volume]
    return resize_first_axis(np.stack(planes), shape[0])


def stack_input_channels(windowed: NDArray) -> NDArray[np.uint8]:
    """Stack McS-Net's min-max scaled, equalised image on `windowed`, which preserves density."""
    grey = cv2.convertScaleAbs(windowed)
    normalized = cv2.normalize(grey, np.empty_like(grey), 0, 255, cv2.NORM_MINMAX)
    return np.stack([cv2.equalizeHist(normalized), grey])


def crop_and_window(hu: NDArray, box: BoundingBox, size: int) -> NDArray[np.float32]:
    """Crop the slice `hu` to `box`, apply the lung window, and resize to (`size`, `size`)."""
    return resize_image(apply_lung_window(_replace_zero_padding(hu)[box.region]), size, size)


def preprocess_slice(hu: NDArray, size: int = INPUT_SIZE) -> tuple[NDArray[np.uint8], BoundingBox]:
    """Return the (2, `size`, `size`) network input for the axial slice `hu`, and its body box."""
    box = find_body_box(hu)
    return stack_input_channels(crop_and_window(hu, box, size)), box
