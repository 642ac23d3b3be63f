"""A fissure as a smooth height field that can be deformed through control points."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..model.shape import VOXEL_MM

# Typical fissure normals as (inferior, posterior). An error of up to 45 degrees is tolerated.
OBLIQUE_NORMAL, HORIZONTAL_NORMAL = (0.64, 0.77), (1.0, 0.0)
_KERNELS = (80.0, 1.0), (25.0, 0.1)  # coarse and fine Gaussians: (length scale in mm, weight)
_ESTIMATE_NOISE, _CONTROL_POINT_NOISE = 0.01, 0.001  # variances, relative to the kernel
_MAX_POINTS = 300
_DUPLICATE_DISTANCE_MM = 8.0

HeightFunction = Callable[[NDArray, NDArray], NDArray]  # (u, v) -> shape (len(u), len(v))


class Fissure:
    """A surface in local millimetre coordinates (height, u, v).

    Height runs along the normal, u along the fissure in the sagittal plane, and v towards the
    patient's left.

    Args:
        field: Level-set function on the shape network's grid, positive below the fissure.
        lung: Mask, on the same grid, of the lung that the fissure divides.
        normal: `OBLIQUE_NORMAL` or `HORIZONTAL_NORMAL`.
    """

    def __init__(self, field: NDArray, lung: NDArray, normal: tuple[float, float]) -> None:
        self._grid_shape = field.shape
        self._basis = VOXEL_MM * np.array([[*normal, 0], [-normal[1], normal[0], 0], [0, 0, 1]])
        self.points = _find_zero_crossings(field, lung) @ self._basis.T  # may be empty
        self.is_deformed = False
        self._terms: list[HeightFunction] = []
        if len(self.points):
            self._terms.append(_fit_surface(self.points[:: len(self.points) // _MAX_POINTS + 1]))

    def compute_heights(self, u: NDArray, v: NDArray) -> NDArray:
        """Evaluate the surface on the grid of the 1-D coordinates `u` and `v`."""
        return np.sum([term(u, v) for term in self._terms], axis=0)

    def deform_through(self, points: NDArray) -> None:
        """Make the surface pass through local `points` of shape (N, 3), given oldest first."""
        points, self.is_deformed = _drop_superseded(points), True
        self._terms = self._terms or [_fit_surface(points)]
        self._terms.append(_fit_radial_basis(self._subtract_surface(points), _CONTROL_POINT_NOISE))

    def compute_residuals(self, points: NDArray) -> NDArray:
        """Return the absolute leave-one-out height error of local `points` of shape (N, 3)."""
        inverse = np.linalg.inv(_compute_covariance(points, _ESTIMATE_NOISE))
        return np.abs(inverse @ self._subtract_surface(points)[:, 0] / inverse.diagonal())

    def _subtract_surface(self, points: NDArray) -> NDArray:
        heights = points[:, 0] - self.compute_heights(points[:, 1], points[:, 2]).diagonal()
        return np.column_stack([heights, points[:, 1:]])

    def to_field(self) -> NDArray[np.float32]:
        """Return the level-set function of the current surface, on the shape network's grid."""
        height, u = self._basis[:2, :2] @ np.indices(self._grid_shape[:2]).reshape(2, -1)
        field = height[:, None] - self.compute_heights(u, VOXEL_MM * np.arange(self._grid_shape[2]))
        return field.reshape(self._grid_shape).astype(np.float32)

    def map_to_local(self, voxels: ArrayLike, shape: tuple[int, ...]) -> NDArray:
        """Convert `voxels` of shape (N, 3), in a scan of the given `shape`, to local points."""
        return (np.add(voxels, 0.5) * self._grid_shape / shape - 0.5) @ self._basis.T

    def map_to_voxels(
        self, height: NDArray, u: NDArray, v: NDArray, shape: tuple[int, ...]
    ) -> NDArray:
        """Convert broadcastable `height`, `u` and `v` to voxels, (3, ...), in a scan of `shape`."""
        rows = zip(np.divide(shape, self._grid_shape), np.linalg.inv(self._basis), strict=True)
        return np.stack([k * (a * height + (b * u + c * v + 0.5)) - 0.5 for k, (a, b, c) in rows])


def _drop_superseded(points: NDArray) -> NDArray:
    """Drop each point that has a later point at nearly the same (u, v)."""
    distances = np.linalg.norm(points[:, None, 1:] - points[None, :, 1:], axis=-1)
    return points[~np.triu(distances < _DUPLICATE_DISTANCE_MM, 1).any(axis=1)]


def _find_zero_crossings(field: NDArray, lung: NDArray) -> NDArray:
    """Return the (N, 3) points in `lung` where `field` becomes positive along axis 0 or 1."""
    crossings = []
    for step in np.eye(3, dtype=int)[:2]:
        before = tuple(slice(None, -offset or None) for offset in step)
        after = tuple(slice(offset, None) for offset in step)
        crosses = lung[before] & lung[after] & (field[before] <= 0) & (field[after] > 0)
        low, high = field[before][crosses], field[after][crosses]
        crossings.append(np.argwhere(crosses) + np.outer(low / (low - high), step))
    return np.vstack(crossings)


def _fit_surface(points: NDArray) -> HeightFunction:
    """Fit a plane plus radial basis functions, so that extrapolation is linear."""
    center = points.mean(axis=0)
    heights, uv = points[:, 0] - center[0], points[:, 1:] - center[1:]
    # The ridge term bounds the slope when there are only a few clustered points.
    slope = np.linalg.solve(uv.T @ uv + 400 * np.eye(2), uv.T @ heights)
    residuals = np.column_stack([heights - uv @ slope, points[:, 1:]])
    deformation = _fit_radial_basis(residuals, _ESTIMATE_NOISE)

    def evaluate(u: NDArray, v: NDArray) -> NDArray:
        plane = np.add.outer(slope[0] * (u - center[1]), slope[1] * (v - center[2]))
        return center[0] + plane + deformation(u, v)

    return evaluate


def _fit_radial_basis(points: NDArray, noise: float) -> HeightFunction:
    """Fit Gaussians, whose separability makes a grid much cheaper than with SciPy's RBFs."""
    coefficients = np.linalg.solve(_compute_covariance(points, noise), points[:, 0])

    def evaluate(u: NDArray, v: NDArray) -> NDArray:
        heights = np.zeros((len(u), len(v)))
        for scale, weight in _KERNELS:
            v_factors = weight * coefficients * _compute_kernel(v, points[:, 2], scale)
            heights += _compute_kernel(u, points[:, 1], scale) @ v_factors.T
        return heights

    return evaluate


def _compute_covariance(points: NDArray, noise: float) -> NDArray:
    _, u, v = points.T
    terms = (w * _compute_kernel(u, u, mm) * _compute_kernel(v, v, mm) for mm, w in _KERNELS)
    return noise * np.eye(len(points)) + sum(terms)


def _compute_kernel(first: NDArray, second: NDArray, length_scale: float) -> NDArray:
    return np.exp(-0.5 * (np.subtract.outer(first, second) / length_scale) ** 2)
