"""3-D binary morphology in OpenCV, which takes a quarter of scikit-image's time."""

from collections.abc import Callable

import cc3d
import cv2
import numpy as np
from numpy.typing import NDArray

from ..model.preprocessing import resize_first_axis


def flatten_planes(volume: NDArray) -> NDArray:
    """Return a view of `volume` with one row for each slice."""
    return volume.reshape(len(volume), -1)


def downsample_volume(volume: NDArray[np.uint8], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Resize `volume` to `shape`. Near a factor of 2, bilinear averages well and is fast."""
    if not volume.any():
        return np.zeros(shape, np.uint8)
    return resize_first_axis(np.stack([cv2.resize(p, shape[:0:-1]) for p in volume]), shape[0])


def label_components(mask: NDArray[np.bool_]) -> tuple[NDArray, int]:
    """Return the 6-connected labels of `mask` and their count, without SciPy's import time."""
    return cc3d.connected_components(mask, connectivity=6, return_N=True, binary_image=True)


def remove_small_components(mask: NDArray[np.bool_], min_voxels: float) -> NDArray[np.bool_]:
    """Return `mask` without its connected components of fewer than `min_voxels`."""
    if not mask.any():
        return mask
    labels, count = label_components(mask)
    return mask & (np.bincount(labels[mask], minlength=count + 1) >= min_voxels)[labels]


def dilate_mask(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    """Dilate `mask` with a cube of `radius` voxels."""
    return _apply_morphology(cv2.dilate, mask, (2 * radius + 1,) * 3)


def open_mask(
    mask: NDArray[np.bool_], size_mm: tuple[float, ...], spacing: NDArray
) -> NDArray[np.bool_]:
    """Open `mask`, whose voxels measure `spacing` mm, with a box of about `size_mm`."""
    size = tuple((2 * (size_mm / spacing // 2) + 1).astype(int).tolist())
    return _apply_morphology(cv2.dilate, _apply_morphology(cv2.erode, mask, size), size)


def _apply_morphology(
    operation: Callable[[NDArray, NDArray], NDArray], mask: NDArray, size: tuple[int, ...]
) -> NDArray[np.bool_]:
    along_slices = operation(flatten_planes(mask.view(np.uint8)), np.ones((size[0], 1), np.uint8))
    kernel = np.ones(size[1:], np.uint8)
    return np.stack([operation(p, kernel) for p in along_slices.reshape(mask.shape)]).view(bool)
