"""Smoothed surface meshes of masks, for display only."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

Mesh = tuple[NDArray, NDArray]  # vertices in voxel coordinates, and triangle indices
_SPACING_MM = 2.5
_ISO_LEVEL = 0.4  # below 0.5, because smoothing shrinks small lesions


def build_mesh(mask: NDArray[np.bool_], spacing: ArrayLike) -> Mesh | None:
    """Extract the surface of a mask, or return None if nothing remains after smoothing.

    Args:
        mask: 3-D mask.
        spacing: Voxel spacing in millimetres.
    """
    from scipy import ndimage
    from skimage.measure import marching_cubes

    shape = np.array(mask.shape)
    coarse = np.rint(shape * spacing / _SPACING_MM).astype(int).clip(1, 200)
    volume = np.stack([_downsample_image(image, coarse[1:]) for image in mask])
    volume = _downsample_image(volume.reshape(len(mask), -1), (coarse[0], coarse[1:].prod()))
    volume = ndimage.gaussian_filter(np.pad(volume.reshape(coarse), 2), 0.8)  # closes cut lungs
    if volume.max() <= _ISO_LEVEL:
        return None
    vertices, triangles, *_ = marching_cubes(volume, _ISO_LEVEL)
    return (vertices - 1.5) * shape / coarse - 0.5, triangles


def _downsample_image(image: NDArray, shape: ArrayLike) -> NDArray:
    rows, columns = np.asarray(shape).tolist()
    return cv2.resize(image.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA)
