"""Thick-slab projections: MIP, MinIP and mean."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# Keys are both NumPy function names and napari projection modes.
PROJECTION_NAMES = {"max": "MIP", "min": "MinIP", "mean": "Mean"}


class Slab(NamedTuple):
    """A projection over the current slice and a count of slices `before` and `after` it.

    >>> slab = Slab.from_thickness("max", thickness_mm=10, spacing=2.5)
    >>> slab.size, slab.project_volume(np.arange(8).reshape(8, 1, 1), axis=0, index=3).item()
    (4, 5)
    """

    mode: str = "mean"
    before: int = 0
    after: int = 0

    @classmethod
    def from_thickness(cls, mode: str, thickness_mm: float, spacing: float) -> Self:
        """Create the slab whose whole number of slices is nearest to a thickness.

        Args:
            mode: A key of `PROJECTION_NAMES`.
            thickness_mm: Requested thickness.
            spacing: Slice spacing in millimetres.
        """
        count = max(round(thickness_mm / spacing), 1)
        return cls(mode, (count - 1) // 2, count // 2)

    @property
    def size(self) -> int:
        """The number of slices."""
        return self.before + 1 + self.after

    def project_volume(self, volume: NDArray, axis: int, index: int) -> NDArray:
        """Project `volume` along `axis` around slice `index`, truncated at the volume's ends."""
        slices = np.moveaxis(volume, axis, 0)[max(index - self.before, 0) : index + self.after + 1]
        return slices[0] if self.size == 1 else getattr(np, self.mode)(slices, axis=0)
