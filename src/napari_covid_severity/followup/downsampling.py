"""A scan's lungs on a coarse grid, which makes registration time independent of resolution.

Points are millimetre offsets from the center of the scan's first voxel, along the axes of
`Scan.hu`, in arrays of shape (..., 3).
"""

from collections.abc import Callable, Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..results.result import Result

_SPACING_MM, _MARGIN_MM = 2.0, 12.0
_MAX_AXIS_LENGTH = 256  # a nominal spacing can make a chest several metres wide


class DownsampledVolume:
    """The bounding box of the lungs of `result`, averaged into coarse voxels.

    Attributes:
        hu: Mean density, clipped to the range of lung and soft tissue.
        lung: Fraction of each coarse voxel that is lung.
        lesion: Fraction of each coarse voxel that is lesion.
        spacing: Size of a coarse voxel in millimetres.
        origin: Center of the first coarse voxel.
        centre: Center of the bounding box.
        extent: Size of the bounding box in millimetres.
    """

    def __init__(self, result: Result) -> None:
        scan, lungs, lesions = result.scan, result.lungs, result.lesions
        self._voxel_mm, self._scan_shape = np.array(scan.spacing), np.array(scan.hu.shape)
        self.is_complete = not result.incomplete_reason
        slices = np.flatnonzero(result.predictions.lung_pixels.any(axis=1))
        x, y, width, height = cv2.boundingRect(lungs.max(axis=0))
        margin = np.ceil(_MARGIN_MM / self._voxel_mm).astype(int)
        start = (np.array([slices[0], y, x]) - margin).clip(0)
        stop = np.minimum(np.add([slices[-1] + 1, y + height, x + width], margin), self._scan_shape)
        self.bounding_box: tuple[slice, ...] = tuple(map(slice, start.tolist(), stop.tolist()))
        self.extent = (stop - start) * self._voxel_mm
        shape = np.rint(self.extent / _SPACING_MM).astype(int).clip(1, _MAX_AXIS_LENGTH)
        self.shape = np.minimum(shape, stop - start)
        self.spacing = self.extent / self.shape
        self.origin = (start - 0.5) * self._voxel_mm + self.spacing / 2
        self.centre = self.origin + (self.shape - 1) / 2 * self.spacing
        self.hu = self._downsample(scan.hu, lambda image: image.clip(-1000, 100))
        self.lung = self._downsample(lungs, lambda image: image > 0)
        self.lesion = self._downsample(lesions, lambda image: image > 0)

    def _downsample(self, volume: NDArray, transform: Callable[[NDArray], NDArray]) -> NDArray:
        slices, rows, columns = self.shape.tolist()
        images = [
            cv2.resize(transform(image).astype("f4"), (columns, rows), interpolation=cv2.INTER_AREA)
            for image in volume[self.bounding_box]
        ]
        stack = np.reshape(images, (len(images), -1))
        stack = cv2.resize(stack, (rows * columns, slices), interpolation=cv2.INTER_AREA)
        return stack.reshape(slices, rows, columns)

    def upsample_labels(self, labels: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray]]:
        """Yield each scan slice's index, and the coarse `labels` resampled to `bounding_box`."""
        slices, rows, columns = self.bounding_box
        size = columns.stop - columns.start, rows.stop - rows.start
        for index in range(slices.start, slices.stop):
            source = int((index + 0.5 - slices.start) * len(labels) / (slices.stop - slices.start))
            yield index, cv2.resize(labels[source], size, interpolation=cv2.INTER_NEAREST_EXACT)

    def get_coordinates(self, mask: NDArray[np.bool_]) -> NDArray:
        """Return the points of the coarse voxels in `mask`, with shape (N, 3)."""
        return self.origin + np.argwhere(mask) * self.spacing

    def sample(self, values: NDArray, points: NDArray) -> NDArray:
        """Interpolate `values`, an array on this grid, at `points`."""
        return interpolate_volume(values, (points - self.origin) / self.spacing)

    def smooth(self, values: NDArray, sigma_mm: float) -> NDArray:
        """Apply a Gaussian filter of `sigma_mm` to `values`, an array on this grid."""
        return ndimage.gaussian_filter(values, sigma_mm / self.spacing, truncate=2.5)

    def compute_local_mean(self, values: NDArray, weights: NDArray, sigma_mm: float) -> NDArray:
        """Average `values` by normalized convolution with `weights` and a Gaussian `sigma_mm`."""
        weights = weights + np.float32(1e-3)
        return self.smooth(values * weights, sigma_mm) / self.smooth(weights, sigma_mm)

    def contains_points(self, points: NDArray) -> NDArray[np.bool_]:
        """Return whether each of `points` lies inside the scanned volume."""
        voxels = points / self._voxel_mm + 0.5
        return ((voxels >= 0) & (voxels <= self._scan_shape)).all(axis=-1)


def interpolate_volume(values: NDArray, indices: NDArray) -> NDArray:
    """Sample 3-D `values` linearly at `indices` of shape (..., 3), replicating the border."""
    return ndimage.map_coordinates(values, np.moveaxis(indices, -1, 0), order=1, mode="nearest")
