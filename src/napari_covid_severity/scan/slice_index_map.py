"""Nearest-neighbour mapping between unevenly spaced slices and the planes of a uniform grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .geometry import Array

_TIE_BREAK_OFFSET = 0.01  # in planes


@dataclass(frozen=True, eq=False)
class SliceIndexMap:
    """Maps each plane of a uniform grid to the nearest source slice, and back.

    Planes midway between two slices alternate between the previous and the next slice, so that
    the anatomy is not shifted on average.

    Attributes:
        positions: Fractional plane index of each slice, increasing from 0 to the last plane.
        from_last: Start the alternation at the last slice instead of the first.

    >>> index_map = SliceIndexMap(np.array([0.0, 1.0, 3.0]))
    >>> index_map.plane_to_slice.tolist(), index_map.slice_to_plane.tolist()
    ([0, 1, 2, 2], [0, 1, 3])
    """

    positions: Array
    from_last: bool = False

    @cached_property
    def plane_to_slice(self) -> NDArray[np.intp]:
        """For each plane, the index of the slice that it copies."""
        offsets = np.resize([_TIE_BREAK_OFFSET, -_TIE_BREAK_OFFSET], len(self.positions) - 1)
        midpoints = (self.positions[:-1] + self.positions[1:]) / 2
        boundaries = midpoints + (-offsets[::-1] if self.from_last else offsets)
        return np.searchsorted(boundaries, np.arange(round(self.positions[-1]) + 1))

    @cached_property
    def slice_to_plane(self) -> NDArray[np.intp]:
        """For each slice, the nearest plane that copies it or, if none does, the nearest plane."""
        nearest, slice_indices = np.rint(self.positions).astype(int), np.arange(len(self.positions))
        start = np.searchsorted(self.plane_to_slice, slice_indices)
        stop = np.searchsorted(self.plane_to_slice, slice_indices, "right")
        return np.where(start < stop, nearest.clip(start, stop - 1), nearest)
