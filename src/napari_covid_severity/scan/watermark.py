"""A faint pattern in the air of each synthetic slice, which identifies it in any file format.

It survives flips, 90-degree rotations and an 8-bit lung window, but not cropping, resampling or
JPEG compression.
"""

import numpy as np
from numpy.typing import NDArray

_BITS = np.unpackbits(np.frombuffer(b"SYN", np.uint8)).astype(bool)
_PATTERN = np.stack([_BITS, ~_BITS])
_LOW_HU, _HIGH_HU = -1020, -980


def mark_as_synthetic(hu: NDArray[np.int16]) -> None:
    """Write the watermark into one corner of every slice of the 3-D `hu`, in place."""
    corner = hu[:, :2, : len(_BITS)]
    corner[:] = np.where(_PATTERN, _HIGH_HU, _LOW_HU)[: corner.shape[1], : corner.shape[2]]


def is_synthetic(plane: NDArray[np.number]) -> bool:
    """Return whether the 2-D `plane` has the watermark. Noise matches with probability < 1e-12."""
    corners = (np.rot90(view, k)[:2, : len(_BITS)] for view in (plane, plane.T) for k in range(4))
    return any(
        corner.shape == _PATTERN.shape and corner[_PATTERN].min() > corner[~_PATTERN].max()
        for corner in corners
    )
