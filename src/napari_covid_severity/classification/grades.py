"""The CT-0 to CT-4 scale."""

from bisect import bisect_left

GRADES = ("CT-0", "CT-1", "CT-2", "CT-3", "CT-4")
UPPER_BOUNDS_PERCENT = (0.0, 25.0, 50.0, 75.0)


def percent_to_grade(percent: float, bounds: tuple[float, ...] = UPPER_BOUNDS_PERCENT) -> int:
    """Convert an involvement percentage to an index into `GRADES`.

    Args:
        percent: Involved fraction of the lung, from 0 to 100.
        bounds: Inclusive upper bound of every grade except the highest.
    """
    return bisect_left(bounds, percent)
