"""The summary paragraph and the table of a follow-up."""

from ...followup.change import VOLUME_KEYS
from ...followup.comparison import FollowUp
from ...lobes.estimation import LOBE_NAMES
from ...measurement.regions import SIDE_NAMES
from ...results.result import SIDES
from .tables import Rows, build_rows, format_cell


def format_follow_up_paragraph(follow_up: FollowUp) -> str:
    """Summarize the change in grade, involvement, score and volume across `follow_up`."""
    grades = " to ".join(result.grade or "none" for result in follow_up.results)
    period = f" over {follow_up.days[-1]} days" if follow_up.days and follow_up.days[-1] else ""
    sentences = [f"Scan grade: {grades}{period}."]
    for side in SIDES:
        if (change := follow_up.change(side)) is not None:
            first, *_, last = follow_up.trend(side)
            trend = f"{first:.1f}% to {last:.1f}% involved ({change:+.1f} percentage points)"
            sentences.append(f"{SIDE_NAMES[side]}: {trend}.")
    scores = [regions.severity_score for regions in follow_up.regions]
    if None not in scores:
        qualifier = ", from estimated lobes" * follow_up.lobes_estimated
        sentences.append(f"CT severity score: {' to '.join(map(str, scores))} of 25{qualifier}.")
    new_ml, resolved_ml, persistent_ml = map(follow_up.volume, VOLUME_KEYS)
    if None not in (new_ml, resolved_ml):
        sentences.append(
            f"New disease: {new_ml:.0f} mL; resolved: {resolved_ml:.0f} mL; "
            f"persistent: {persistent_ml:.0f} mL."
        )
    return " ".join(sentences)


def build_change_rows(follow_up: FollowUp, *, brief: bool = False) -> Rows:
    """Build the table of involvement and change by region.

    Args:
        follow_up: Comparison to tabulate.
        brief: Whether to omit the lung zones when lobes are available.
    """
    keys, change = follow_up.keys, follow_up.change
    if brief and LOBE_NAMES.keys() <= set(keys):
        keys = [*LOBE_NAMES, *SIDES]
    columns = {
        f"Scan {index + 1} %": [format_cell(follow_up.trend(key)[index], ".1f") for key in keys]
        for index in range(len(follow_up.results))
    }
    columns["Change, percentage points"] = [format_cell(change(key), "+z.1f") for key in keys]
    columns["Change, mL"] = [format_cell(change(key, "involvement_ml"), "+z.0f") for key in keys]
    for name in VOLUME_KEYS:
        heading = f"{name.removesuffix('_ml').title()} mL"
        columns[heading] = [format_cell(follow_up.volume(name, key), ".0f") for key in keys]
    return build_rows(keys, columns, follow_up.lobes_estimated)


def get_change_volume_footnotes(follow_up: FollowUp) -> list[str]:
    """Return the footnote that says which scan of `follow_up` each volume is measured in."""
    text = f"New and persistent are measured in scan {len(follow_up.results)}, resolved in scan 1."
    return [text] if any(follow_up.volume(name) is not None for name in VOLUME_KEYS) else []
