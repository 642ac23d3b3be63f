"""Estimation of a stack's lung coverage from a sample of its slices.

It only ranks one patient's series and never rejects one, so consolidated lungs are still opened.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ScanError
from ..heuristics import LungArea, measure_lung_area
from ..intensity import AIR_HU, IntensityType, classify_volume, to_int16
from .pixels import read_frames
from .records import ImageFrame
from .stacks import Stack

SAMPLE_STEP_MM = 20
MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 8, 48
MIN_GAS_ML, MIN_PEAK_AREA_CM2 = 300, 30
APEX_AREA_FRACTION, MAX_END_AREA_FRACTION = 0.15, 0.6  # of the largest lung area in a slice
MAX_EDGE_MM = 50  # mean length per slice of lung on the edge of the field of view


class LungCoverage(NamedTuple):
    """How much of the lungs a stack shows.

    Attributes:
        gas_ml: Gas volume. Expiration, a small field of view and a short scan all reduce it.
        is_complete: Whether neither the stack's ends nor its field of view truncate the lungs.
        extent_mm: Distance from the lung apex to the lowest slice, including consolidated bases.
    """

    gas_ml: float
    is_complete: bool
    extent_mm: float


def estimate_coverage(stack: Stack) -> LungCoverage | None:
    """Estimate the lung coverage of `stack`, or return None if its slices cannot be decoded."""
    locations = stack.positions @ stack.normal
    count = int(np.clip(stack.length_mm // SAMPLE_STEP_MM + 2, MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT))
    targets = np.linspace(locations[0], locations[-1], count)
    indices = np.unique(np.abs(locations - targets[:, None]).argmin(axis=1))
    areas: dict[ImageFrame, LungArea] = {}

    def measure_frame(frame: ImageFrame, plane: NDArray[np.int16]) -> None:
        if not frame.intercept and classify_volume(plane[None]) is IntensityType.OFFSET:
            plane = to_int16(plane + np.float32(AIR_HU))
        areas[frame] = measure_lung_area(plane, frame.spacing or ())

    frames = [stack.frames[index] for index in indices]
    with suppress(ScanError):
        read_frames(frames, measure_frame)
    if len(areas) < len(frames):
        return None
    lung_cm2, gas_cm2, edge_mm = np.array([areas[frame] for frame in frames]).T
    gas_ml = float(np.trapezoid(gas_cm2, locations[indices])) / 10
    is_complete = (
        stack.is_axial
        and gas_ml >= MIN_GAS_ML
        and lung_cm2.max() >= MIN_PEAK_AREA_CM2
        and max(lung_cm2[0], lung_cm2[-1]) <= MAX_END_AREA_FRACTION * lung_cm2.max()
        and np.average(edge_mm, weights=lung_cm2) <= MAX_EDGE_MM
    )
    z_mm = stack.positions[indices, 2]
    apex_mm = z_mm[lung_cm2 >= APEX_AREA_FRACTION * lung_cm2.max()].max()
    return LungCoverage(gas_ml, bool(is_complete), float(apex_mm - z_mm.min()))
