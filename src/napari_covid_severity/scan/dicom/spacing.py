"""Handling of uneven slice spacing and missing slices."""

import numpy as np
from numpy.typing import NDArray

from ..errors import ScanError
from ..geometry import FloatArray

MAX_GAP_MM = 15
MAX_GAP_FRACTION = 0.2  # of the stack's length
MAX_PLANES_PER_SLICE = 4


def is_uniform(locations: FloatArray) -> bool:
    """Return whether the increasing `locations` (mm) are evenly spaced, up to header rounding."""
    if len(locations) < 3:
        return True
    uniform, step = np.linspace(locations[0], locations[-1], len(locations), retstep=True)
    return bool(np.abs(locations - uniform).max() <= np.clip(step / 10, 0.11, 0.2))


def compute_uniform_positions(locations: FloatArray) -> tuple[FloatArray, str]:
    """Return evenly spaced locations that span the increasing `locations` (mm), and a warning.

    Raises:
        ScanError: If consecutive missing slices leave a wide gap.
    """
    steps, length = np.diff(locations), locations[-1] - locations[0]
    missing_count = 0
    for index, step in enumerate(steps.tolist()):
        # Compare with the adjacent steps, so that a change of thickness is not taken for a gap.
        sides = steps[max(0, index - 3) : index], steps[index + 1 : index + 4]
        gap_count = round(step / max(np.median(side) for side in sides if side.size)) - 1
        if gap_count > 1 and step > min(MAX_GAP_MM, MAX_GAP_FRACTION * length):
            raise ScanError(
                f"About {gap_count} slices are missing in one run, leaving a gap of {step:.0f} mm. "
                "Copy or export the whole series again."
            )
        missing_count += max(gap_count, 0)
    plane_count = round(length / np.quantile(steps, 0.25, method="lower")) + 1
    plane_count = np.clip(plane_count, len(locations), MAX_PLANES_PER_SLICE * len(locations))
    uniform, step = np.linspace(locations[0], locations[-1], plane_count, retstep=True)
    if missing_count == 1:
        return uniform, "One slice is missing, and was filled in with a copy of a neighbour."
    if missing_count:
        warning = f"{missing_count} slices are missing, and were filled in with the nearest ones."
        return uniform, warning
    return uniform, (
        f"The slices are unevenly spaced ({steps.min():.3g} to {steps.max():.3g} mm apart), and "
        f"were repeated to fill steps of {step:.3g} mm."
    )


def interpolate_planes(
    planes: NDArray[np.int16], locations: FloatArray, uniform: FloatArray
) -> None:
    """Interpolate slices linearly onto evenly spaced planes, in place.

    The result is used only for the fingerprint, which saved readings need to stay bit-identical.

    Args:
        planes: Array of `len(uniform)` planes, of which the last `len(locations)` hold the slices.
        locations: Location of each slice, in mm.
        uniform: Location of each output plane, in mm.
    """
    first_slice = len(uniform) - len(locations)
    coordinates = np.interp(uniform, locations, np.arange(first_slice, len(uniform)))
    overwritten: dict[int, NDArray[np.int16]] = {}
    for index, coordinate in enumerate(coordinates):
        lower_index = min(int(coordinate), len(uniform) - 2)
        overwritten = {k: plane for k, plane in overwritten.items() if k >= lower_index}
        if index >= lower_index:
            overwritten[index] = planes[index].copy()
        lower, upper = (overwritten.get(k, planes[k]) for k in (lower_index, lower_index + 1))
        weight = np.float32(coordinate - lower_index)
        planes[index] = np.rint(lower * (1 - weight) + upper * weight)
