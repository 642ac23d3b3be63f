"""The four stages, defined by the percentage of the lung that is involved."""

from collections.abc import Sequence
from statistics import fmean

from ..classification.grades import percent_to_grade

STAGES = ("healthy", "early", "progressive", "severe")
_UPPER_BOUNDS_PERCENT = (0.0, 25.0, 50.0)
_MIDPOINT_PERCENT = (0.0, 12.5, 37.5, 75.0)


def percent_to_stage(percent: float) -> int:
    """Convert an involvement `percent` to an index into `STAGES`. Upper bounds are inclusive."""
    return percent_to_grade(percent, _UPPER_BOUNDS_PERCENT)


def combine_stages(stages: Sequence[int]) -> int:
    """Return a scan's stage from the `stages` of slices that represent equal lung volumes."""
    return percent_to_stage(fmean(_MIDPOINT_PERCENT[stage] for stage in stages))
