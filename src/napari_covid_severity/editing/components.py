"""Selection of the 3-D connected component at a clicked voxel."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .brush import NothingToPaintError, Patch

# Connections thinner than this do not join two components.
_LESION_BRIDGE_MM, _LUNG_BRIDGE_MM = 5.0, 10.0
_MAX_LUNG_FRACTION = 0.5


def select_lesion(lesions: NDArray, spacing: Sequence[float], voxel: NDArray) -> Patch:
    """Select the lesion component that contains a voxel.

    Args:
        lesions: 3-D lesion mask.
        spacing: Voxel spacing in millimetres.
        voxel: Index of the clicked voxel.

    Raises:
        NothingToPaintError: The voxel is not lesion.
    """
    if not lesions[tuple(voxel)]:
        raise NothingToPaintError("There is no lesion there. Click inside its outline.")
    return select_component(lesions, spacing, voxel, _LESION_BRIDGE_MM)


def select_false_lung(
    lungs: NDArray, lesions: NDArray, spacing: Sequence[float], voxel: NDArray
) -> Patch:
    """Select a false-positive lung component, but never most of a lung.

    Liver misclassified as consolidation is broadly attached to the lung, so the lesion mask is
    the fallback boundary.

    Args:
        lungs: 3-D lung labels.
        lesions: Lesion mask with the shape of `lungs`.
        spacing: Voxel spacing in millimetres.
        voxel: Index of the clicked voxel.

    Raises:
        NothingToPaintError: The voxel is not lung, or its component exceeds half of the lung.
    """
    if not (side := lungs[tuple(voxel)]):
        raise NothingToPaintError("There is no lung there. Click inside its outline.")
    lung = lungs == side
    for mask in (lung, lung & (lesions > 0)):
        if mask[tuple(voxel)]:
            component = select_component(mask, spacing, voxel, _LUNG_BRIDGE_MM)
            if np.count_nonzero(component.mask) <= _MAX_LUNG_FRACTION * np.count_nonzero(lung):
                return component
    raise NothingToPaintError(
        "That is one piece with the lung. Use Erase lung on a few slices, then Fill between."
    )


def select_component(
    mask: NDArray, spacing: Sequence[float], voxel: NDArray[np.int_], bridge_mm: float
) -> Patch:
    """Select the component at a voxel, excluding thick parts attached by thin bridges.

    Args:
        mask: 3-D mask that is nonzero at `voxel`.
        spacing: Voxel spacing in millimetres.
        voxel: Index of the seed voxel.
        bridge_mm: Minimum thickness of a connection between two parts.
    """
    foreground = Patch.from_volume(mask)
    assert foreground
    component = _flood_fill(foreground, voxel)
    width = compute_kernel_shape(bridge_mm, spacing)
    cores, count = ndimage.label(ndimage.minimum_filter(component.mask, width, mode="constant"))
    seed = np.subtract(voxel, component.corner)
    nearby = cores[tuple(map(slice, (seed - width).clip(0), seed + width + 1))]
    clicked = np.bincount(nearby[nearby > 0]).argmax() if nearby.any() else -1
    if count == (clicked > 0):
        return component
    others = ndimage.maximum_filter((cores > 0) & (cores != clicked), width + 2 * (width > 1))
    selected = component.mask & (~others | ndimage.maximum_filter(cores == clicked, width))
    selected[tuple(seed)] = True
    return _flood_fill(component._replace(mask=selected), voxel)


def _flood_fill(patch: Patch, voxel: NDArray[np.int_]) -> Patch:
    """Return the part of `patch` that is connected to `voxel`."""
    labels, _ = ndimage.label(patch.mask)
    seed_label = labels[tuple(np.subtract(voxel, patch.corner))]
    component = Patch.from_volume(labels == seed_label, patch.corner)
    assert component
    return component


def compute_kernel_shape(width_mm: float, spacing: Sequence[float] | NDArray) -> NDArray[np.int_]:
    """Return the odd voxel count nearest to `width_mm` along each axis of `spacing` (mm)."""
    return (2 * (np.divide(width_mm, spacing) // 2) + 1).astype(int)
