"""Shape-based interpolation between the slices that the reader painted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .brush import Brush, BrushStroke, Patch

MAX_GAP_MM = 60.0
_MAX_IN_PLANE_DISTANCE_MM = 10.0  # shapes further apart are separate structures


def interpolate_strokes(
    strokes: Sequence[BrushStroke], lungs: NDArray, lesions: NDArray, spacing: Sequence[float]
) -> list[BrushStroke]:
    """Create strokes that connect each brush's shapes across the unpainted slices.

    Args:
        strokes: The reader's strokes, oldest first. The last one determines the plane.
        lungs: Current lung labels. Voxels overwritten since their stroke are ignored.
        lesions: Current lesion mask.
        spacing: Voxel spacing in millimetres.
    """
    plane = int(np.argmin(strokes[-1].patch.mask.shape))
    shapes: dict[Brush, dict[int, NDArray]] = defaultdict(dict)
    for brush, patch in strokes:
        if patch.mask.shape[plane] == 1:
            box, in_plane = patch.bounding_box, list(patch.bounding_box)
            empty = np.zeros(np.delete(lungs.shape, plane).tolist(), bool)
            shape = shapes[brush].setdefault(in_plane.pop(plane).start, empty)
            remaining = patch.mask & brush.matches_masks(lungs[box], lesions[box])
            shape[tuple(in_plane)] |= remaining.squeeze(plane)
    return [
        BrushStroke(brush, patch)
        for brush, painted in shapes.items()
        for patch in _fill_gaps(painted, plane, spacing)
    ]


def _fill_gaps(masks: dict[int, NDArray], plane: int, spacing: Sequence[float]) -> Iterator[Patch]:
    """Connect each component to the next painted slice that has a component near it."""
    pixel_mm, indices = np.delete(spacing, plane), sorted(masks)
    kernel_shape = (_MAX_IN_PLANE_DISTANCE_MM // pixel_mm + 1).astype(int)
    for first in indices:
        unmatched = masks[first].copy()
        for last in indices:
            if not (0 < (last - first) * spacing[plane] <= MAX_GAP_MM and unmatched.any()):
                continue
            groups, _ = ndimage.label(ndimage.maximum_filter(unmatched | masks[last], kernel_shape))
            for label, box in enumerate(ndimage.find_objects(groups), 1):
                group = groups[box] == label
                start, end = unmatched[box] & group, masks[last][box] & group
                if start.any() and end.any():
                    unmatched[box] &= ~group
                    if last - first > 1:
                        shapes = interpolate_shapes(start, end, last - first - 1, pixel_mm)
                        corner = np.insert([axis.start for axis in box], plane, first + 1)
                        yield Patch(tuple(corner.tolist()), np.stack(shapes, plane))


def interpolate_shapes(
    start: NDArray, end: NDArray, count: int, pixel_mm: NDArray
) -> list[NDArray[np.bool_]]:
    """Blend the signed distance maps of two shapes while moving the centroid linearly.

    Args:
        start: Non-empty 2-D boolean mask.
        end: Non-empty mask with the shape of `start`.
        count: Number of intermediate shapes.
        pixel_mm: Row and column spacing.

    >>> start, end = np.array([[[1, 0, 0, 0, 0, 0, 0]], [[0, 0, 0, 0, 0, 0, 1]]], bool)
    >>> [shape.argmax().item() for shape in interpolate_shapes(start, end, 2, np.ones(2))]
    [2, 4]
    """
    displacement = np.subtract(ndimage.center_of_mass(end), ndimage.center_of_mass(start))
    first, last = (_compute_signed_distance(np.pad(shape, 1), pixel_mm) for shape in (start, end))

    def blend_shapes(fraction: float) -> NDArray:
        source = ndimage.shift(first, fraction * displacement, order=1, mode="nearest")
        target = ndimage.shift(last, (fraction - 1) * displacement, order=1, mode="nearest")
        return ((1 - fraction) * source + fraction * target)[1:-1, 1:-1] > 0

    return [blend_shapes(step / (count + 1)) for step in range(1, count + 1)]


def _compute_signed_distance(mask: NDArray, pixel_mm: NDArray) -> NDArray:
    """Return the distance to the boundary: positive inside, negative outside."""
    inside, outside = (ndimage.distance_transform_edt(part, pixel_mm) for part in (mask, ~mask))
    return inside - outside
