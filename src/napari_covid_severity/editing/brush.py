"""Brush strokes and their effect on the masks, independent of the tool that produced them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from ..errors import UserError
from ..model.probability_maps import LEFT, RIGHT

EITHER_SIDE = -1
_SAMPLED_SLICE_COUNT = 32
_BODY_THRESHOLD_HU = -500


class NothingToPaintError(UserError):
    """An editing tool selected no voxels. The message suggests an alternative."""


class Patch(NamedTuple):
    """A set of voxels, stored as the mask of a box whose first voxel is `corner`."""

    corner: tuple[int, ...]
    mask: NDArray[np.bool_]

    @classmethod
    def from_volume(cls, volume: NDArray, corner: ArrayLike = 0) -> "Patch | None":
        """Crop a volume to its nonzero voxels, or return None if it has none.

        Args:
            volume: 3-D mask.
            corner: Scan index of `volume[0, 0, 0]`.

        >>> Patch.from_volume(np.array([[[0, 0, 0], [0, 1, 1]]]), corner=(7, 0, 0))
        Patch(corner=(7, 1, 1), mask=array([[[ True,  True]]]))
        """
        start = []
        for axis in range(3):
            nonzero = np.flatnonzero(volume.max(axis=tuple({0, 1, 2} - {axis})))
            if not nonzero.size:
                return None
            volume = volume[(slice(None),) * axis + (slice(nonzero[0], nonzero[-1] + 1),)]
            start.append(nonzero[0])
        return cls(tuple(np.add(start, corner).tolist()), volume > 0)

    @property
    def bounding_box(self) -> tuple[slice, ...]:
        """The index expression that selects the patch's box from a scan-sized array."""
        return tuple(map(slice, self.corner, np.add(self.corner, self.mask.shape).tolist()))

    @property
    def slices(self) -> range:
        """The axial slice indices that the patch spans."""
        return range(self.corner[0], self.corner[0] + len(self.mask))

    def fill_holes(self, plane: int) -> "Patch":
        """Return a copy with the 2-D holes filled in each slice along the axis `plane`."""
        filled = [ndimage.binary_fill_holes(image) for image in np.moveaxis(self.mask, plane, 0)]
        return self._replace(mask=np.stack(filled, plane))


class Brush(NamedTuple):
    """The value to write to each mask, or None to leave that mask unchanged."""

    lung: int | None
    lesion: int | None

    @property
    def erases(self) -> bool:
        """Whether the brush only clears voxels."""
        return not (self.lung or self.lesion)

    def matches_masks(self, lungs: NDArray, lesions: NDArray) -> NDArray[np.bool_]:
        """Return where applying this brush would leave `lungs` and `lesions` unchanged."""
        matches = np.ones(lungs.shape, bool)
        if self.lung is not None:
            matches &= lungs > 0 if self.lung == EITHER_SIDE else lungs == self.lung
        if self.lesion == 0:
            matches &= lesions == 0
        elif self.lesion:
            matches &= (lesions > 0) | (lungs == 0)
        return matches


LUNG_AND_LESION = Brush(EITHER_SIDE, 1)
LESION, NO_LESION = Brush(None, 1), Brush(None, 0)
RIGHT_LUNG, LEFT_LUNG, NO_LUNG = Brush(RIGHT, None), Brush(LEFT, None), Brush(0, 0)


class BrushStroke(NamedTuple):
    """A brush and the voxels to apply it to."""

    brush: Brush
    patch: Patch


def apply_stroke(stroke: BrushStroke, hu: NDArray, lungs: NDArray, lesions: NDArray) -> None:
    """Edit the masks in place. Lesion is added only inside the lungs.

    Args:
        stroke: The brush and the voxels that it covers.
        hu: CT volume in HU, used to assign a side to new lung.
        lungs: Lung labels with the shape of `hu`.
        lesions: Lesion mask with the shape of `hu`.
    """
    brush, box, covered = stroke.brush, stroke.patch.bounding_box, stroke.patch.mask
    if brush.lung == EITHER_SIDE:
        if (added := covered & (lungs[box] == 0)).any():
            np.copyto(lungs[box], compute_side_map(hu, lungs)[box[1:]], where=added)
    elif brush.lung is not None:
        lungs[box][covered] = brush.lung
    if brush.lesion is not None:
        lesions[box][covered & (lungs[box] > 0) if brush.lesion else covered] = brush.lesion


def compute_side_map(hu: NDArray[np.int16], lungs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Compute the lung label for new lung voxels, with shape (row_count, column_count).

    The label is that of the lung above or below, or else that of the body half. The nearest lung
    is unreliable: beside the spine, a missed lobe is often nearest to the contralateral lung.

    Args:
        hu: CT volume in HU.
        lungs: Lung labels with the shape of `hu`.
    """
    sample = slice(None, None, -(-len(hu) // _SAMPLED_SLICE_COUNT))
    right, left = ((lungs[sample] == side).sum(axis=0, dtype=np.int8) for side in (RIGHT, LEFT))
    body = (hu[sample, ::4] > _BODY_THRESHOLD_HU) | (lungs[sample, ::4] > 0)
    depth = np.count_nonzero(body, axis=(0, 1))
    torso = np.flatnonzero(depth >= depth.max() / 2)  # excludes the arms
    is_left_half = np.arange(len(depth)) > (torso[0] + torso[-1]) / 2
    is_left = np.where(right == left, is_left_half, left > right)
    return np.where(is_left, LEFT, RIGHT).astype(np.uint8)


def diff_to_strokes(index: int, before: NDArray, after: NDArray) -> Iterator[BrushStroke]:
    """Yield the strokes that reproduce an edit of one slice.

    Args:
        index: Axial slice index.
        before: Lung and lesion masks before the edit, shape (2, row_count, column_count).
        after: The same masks after the edit.
    """
    lung_changed, lesion_changed = before != after
    changes = {
        RIGHT_LUNG: lung_changed & (after[0] == RIGHT),
        LEFT_LUNG: lung_changed & (after[0] == LEFT),
        NO_LUNG: lung_changed & (after[0] == 0),
        LESION: lesion_changed & (after[1] > 0),
        NO_LESION: lesion_changed & (after[1] == 0),
    }
    for brush, changed in changes.items():
        if patch := Patch.from_volume(changed[None], (index, 0, 0)):
            yield BrushStroke(brush, patch)
