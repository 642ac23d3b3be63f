"""Per-slice probability maps, stacked into volumes on one common grid."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..concurrency.threads import run_in_threads
from ..model.preprocessing import BoundingBox, hu_to_grey
from ..model.probability_maps import resample_to_box
from ..model.shape import ShapeInput
from .morphology import flatten_planes

CONSOLIDATION_GREY = hu_to_grey(-250)
_MAX_PLANE_SHAPE = 176, 240  # rows and columns across the body; the network resolves no more


class MapVolumes(NamedTuple):
    """Probabilities, and the CT in the lung window, as 0..255."""

    lung: NDArray[np.uint8]
    lesion: NDArray[np.uint8]
    left: NDArray[np.uint8]
    density: NDArray[np.uint8]
    effusion: NDArray[np.uint8]
    pleural_air: NDArray[np.uint8]

    def to_shape_input(self) -> ShapeInput:
        """Split the lung by side and aeration, for the 3-D network."""
        is_consolidated = (self.density > CONSOLIDATION_GREY) & (self.lesion > self.lung // 2)
        aerated, is_left = self.lung * ~is_consolidated, self.left > 127
        return ShapeInput(
            *(aerated * ~is_left, aerated * is_left, self.lung * is_consolidated),
            *(self.effusion, self.pleural_air, self.density),
        )


def stack_maps(
    probability_maps: Sequence[NDArray[np.uint8]],
    pleural_maps: Sequence[NDArray[np.uint8] | None],
    body_boxes: Sequence[BoundingBox],
    box: BoundingBox,
) -> MapVolumes:
    """Resample each slice's maps from its own body box to a common one.

    Args:
        probability_maps: Array of shape (size, size, 4) for each slice.
        pleural_maps: Array of shape (size, size, 2) for each slice, or None if it is negligible.
        body_boxes: Region that each slice's maps cover.
        box: Region that the volumes cover.
    """
    shape = tuple(np.minimum(box.shape, _MAX_PLANE_SHAPE).tolist())
    volumes = np.zeros((len(MapVolumes._fields), len(body_boxes), *shape), np.uint8)

    def resample_slice(index: int) -> None:
        for maps, target in ((probability_maps, volumes[:4]), (pleural_maps, volumes[4:])):
            if (planes := maps[index]) is not None:
                target[:, index] = cv2.split(resample_to_box(planes, body_boxes[index], box, shape))

    run_in_threads(resample_slice, range(len(body_boxes)))
    return MapVolumes(*volumes)


def smooth_across_slices(volume: NDArray[np.uint8], sigma: float) -> None:
    """Apply a Gaussian of `sigma` slices along the first axis of `volume`, in place."""
    if sigma >= 0.45 and len(volume) > 1 and volume.any():
        kernel_size = 1, 2 * round(2.5 * min(sigma, len(volume))) + 1
        for block in np.array_split(flatten_planes(volume), 16, axis=1):  # each fits in cache
            if block.size:
                block[:] = cv2.GaussianBlur(block, kernel_size, 0, sigmaY=sigma)
