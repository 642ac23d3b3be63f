"""Data series of the apex-to-base and trend plots, independent of the plotting library."""

from collections.abc import Mapping

from ...followup.comparison import FollowUp
from ...measurement.regions import find_lung_span
from ...model.probability_maps import LEFT, RIGHT
from ...rendering.display import LUNG_COLORS
from ...results.result import SIDES, Result

Points = list[tuple[float, float]]
SIDE_COLORS = {"right": LUNG_COLORS[RIGHT], "left": LUNG_COLORS[LEFT], "both": "#888888"}


def compute_profile_series(result: Result) -> dict[str, Points]:
    """Return (slice index, involvement percent) points for each lung of `result`."""
    series = {}
    for column, side in enumerate(("right", "left")):
        areas = result.predictions.lung_pixels[:, column]
        percents = 100 * result.predictions.lesion_pixels[:, column] / areas.clip(1)
        apex, base = find_lung_span(areas)
        series[side] = [(float(i), float(percents[i])) for i in range(apex, base + 1) if areas[i]]
    return series


def compute_trend_series(follow_up: FollowUp) -> dict[str, Points]:
    """Return (time, involvement percent) points for each side, at `follow_up.times`."""
    return {
        side: [
            (time, percent)
            for time, percent in zip(follow_up.times, follow_up.trend(side), strict=True)
            if percent is not None
        ]
        for side in SIDES
    }


def get_trend_axis_title(follow_up: FollowUp) -> str:
    """Return the title of the time axis for `follow_up`."""
    return "Days since the first scan" if follow_up.by_day else "Scan"


def compute_axis_maximum(series: Mapping[str, Points]) -> int:
    """Return a round axis limit in percent that is divisible by 4 and covers all of `series`."""
    max_percent = max(percent for points in series.values() for _, percent in points)
    return next((limit for limit in (4, 8, 20, 40, 60, 80) if max_percent <= limit), 100)
