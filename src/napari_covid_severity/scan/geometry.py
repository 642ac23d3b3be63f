"""Voxel grids in patient coordinates, and zero-copy views between grids."""

import math
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .errors import ScanError

type Array = NDArray[Any]  # for data whose dtype a file or the caller decides
type FloatArray = NDArray[np.float64]

# Columns: the RAS direction of each canonical axis (inferior, posterior, left).
CANONICAL_DIRECTIONS = np.array([[0.0, 0.0, -1.0], [0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]])
MAX_UPRIGHT_TILT_DEGREES = 0.25  # less is header rounding, and not worth the interpolation blur
MAX_VOXEL_COUNT = 1024 * 1024 * 3000
MAX_AXIS_LENGTH = 16384
MAX_VOLUME_GROWTH = 50  # an axis-aligned grid this much larger than its scan is nearly all padding


@dataclass(frozen=True, eq=False)
class Grid:
    """A 3-D voxel grid.

    Attributes:
        shape: Voxel count along each of the three axes.
        affine: 4 x 4 matrix from voxel indices to RAS millimetres.
    """

    shape: tuple[int, ...]
    affine: FloatArray

    @property
    def spacing(self) -> FloatArray:
        """The voxel size along each axis, in millimetres."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def cosines(self) -> FloatArray:
        """The cosine between each canonical axis (rows) and each axis of this grid (columns)."""
        return CANONICAL_DIRECTIONS.T @ self.affine[:3, :3] / self.spacing

    @property
    def tilt_degrees(self) -> float:
        """The largest angle between a grid axis and its nearest anatomical axis."""
        return math.degrees(math.acos(min(1.0, np.abs(self.cosines).max(axis=0).min())))

    def to_canonical(self) -> "Grid":
        """Return the same voxels, with axes permuted and flipped closest to canonical order."""
        cosines = self.cosines
        order = max(permutations(range(3)), key=lambda axes: np.abs(cosines[range(3), axes]).sum())
        new_to_old = np.zeros((4, 4))
        new_to_old[3, 3] = 1
        for new_axis, old_axis in enumerate(order):
            is_flipped = cosines[new_axis, old_axis] < 0
            new_to_old[old_axis, new_axis] = -1 if is_flipped else 1
            new_to_old[old_axis, 3] = self.shape[old_axis] - 1 if is_flipped else 0
        return Grid(tuple(self.shape[axis] for axis in order), self.affine @ new_to_old)

    def with_plane_count(self, plane_count: int) -> "Grid":
        """Return a grid with `plane_count` planes on the third axis and the same end planes."""
        scale = (self.shape[2] - 1) / (plane_count - 1)
        return Grid((*self.shape[:2], plane_count), self.affine @ np.diag([1, 1, scale, 1]))

    def remove_shear(self) -> "Grid":
        """Return the grid that ITK assumes: the same step length, but along the slice normal."""
        affine, normal = self.affine.copy(), np.cross(*self.affine[:3, :2].T)
        step_mm = np.copysign(self.spacing[2], normal @ affine[:3, 2])
        affine[:3, 2] = normal * step_mm / np.linalg.norm(normal)
        return Grid(self.shape, affine)

    def to_axis_aligned(self) -> "Grid":
        """Return a canonical, untilted grid that covers this one at the same spacing."""
        spacing = self.to_canonical().spacing
        corners = np.array([*product(*((0, size - 1) for size in self.shape), [1])])
        corners_mm = (corners @ self.affine[:3].T) @ CANONICAL_DIRECTIONS
        min_mm, max_mm = corners_mm.min(axis=0), corners_mm.max(axis=0)
        step_counts = np.rint((max_mm - min_mm) / spacing)
        affine = np.eye(4)
        affine[:3, :3] = CANONICAL_DIRECTIONS * spacing
        affine[:3, 3] = CANONICAL_DIRECTIONS @ (min_mm + max_mm - step_counts * spacing) / 2
        shape = tuple(int(count) + 1 for count in step_counts)
        check_size(shape)
        if math.prod(shape) > MAX_VOLUME_GROWTH * math.prod(self.shape):
            raise ScanError(
                "The slices are too few and too oblique to be resampled to axial planes. Open the "
                "axial series instead."
            )
        return Grid(shape, affine)


def make_scaling(factor: float) -> FloatArray:
    """Return the 4 x 4 matrix that multiplies world coordinates by `factor`."""
    return np.diag([factor, factor, factor, 1.0])


def validate_affine(affine: ArrayLike) -> FloatArray:
    """Return a float64 copy of `affine`. Raise `ScanError` unless it is 4 x 4 and non-singular."""
    matrix = np.array(affine, dtype=float)
    if matrix.shape != (4, 4):
        raise ScanError(f"Expected a 4 x 4 affine, got one of shape {matrix.shape}.")
    if np.isfinite(matrix).all() and np.allclose(matrix[3], [0, 0, 0, 1]):
        spacing = np.linalg.norm(matrix[:3, :3], axis=0)
        if spacing.min() > 1e-6 and abs(np.linalg.det(matrix[:3, :3] / spacing)) > 0.1:
            return matrix
    raise ScanError(
        "The scan's geometry is not valid: its affine gives an axis no spacing, or no direction "
        "of its own. Export the scan again from the original DICOM."
    )


def check_size(shape: tuple[int, ...]) -> None:
    """Raise `ScanError` if `shape` exceeds any real scan. Call this before allocating."""
    if math.prod(shape) > MAX_VOXEL_COUNT or max(shape) > MAX_AXIS_LENGTH:
        raise ScanError(
            f"The scan claims {' x '.join(map(str, shape))} voxels, which is too large: the limit "
            "is 1024 x 1024 x 3000 in all. Its header may be damaged; export the scan again."
        )


def get_view_on_grid(volume: Array, affine: FloatArray, target: Grid) -> Array | None:
    """Return a view of a volume on another grid, or None if that takes more than axis reordering.

    Args:
        volume: 3-D array.
        affine: 4 x 4 matrix from the indices of `volume` to RAS millimetres.
        target: Grid of the view.
    """
    target_to_source = (np.linalg.inv(affine) @ target.affine)[:3]
    rounded = np.rint(target_to_source)
    error_voxels = np.abs(target_to_source - rounded) @ [*target.shape, 1]
    permutation = rounded[:, :3]
    if error_voxels.max() > 0.05 or not np.array_equal(permutation @ permutation.T, np.eye(3)):
        return None
    is_flipped, axis_order = permutation.sum(axis=1) < 0, np.abs(permutation).argmax(axis=0)
    view = np.flip(volume, tuple(axis for axis in range(3) if is_flipped[axis])).transpose(
        axis_order
    )
    origin = np.where(is_flipped, np.array(volume.shape) - 1, 0)
    if view.shape != target.shape or not np.array_equal(rounded[:, 3], origin):
        return None
    return volume if np.array_equal(permutation, np.eye(3)) else view


def allocate_volume(grid: Grid) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """Allocate an int16 volume in canonical order, and return it with a view of it on `grid`.

    A reader fills the view in the file's axis order, which avoids a second copy.
    """
    check_size(grid.shape)
    canonical_grid = grid.to_canonical()
    volume = np.empty(canonical_grid.shape, np.int16)
    view = get_view_on_grid(volume, canonical_grid.affine, grid)
    assert view is not None
    return volume, view
