"""The JSON record and the output directory of a follow-up."""

import hashlib
from pathlib import Path
from typing import Any

from ..followup.change import VOLUME_KEYS
from ..followup.comparison import FollowUp
from .anonymization import anonymize_follow_up
from .backup import DirectoryUpdate
from .naming import get_display_source, get_output_name
from .result_directory import REPORT_FILE, build_result_record
from .text.followup import format_follow_up_paragraph

_COMPARED_FIELDS = ("involvement_percent", "involvement_ml", "ground_glass_ml", "consolidation_ml")
_FILE_NAMES = ("follow-up.json", REPORT_FILE)


def build_follow_up_record(follow_up: FollowUp, *, anonymous: bool = False) -> dict[str, Any]:
    """Build the content of `follow-up.json`. It has the intervals in days, but no dates.

    Args:
        follow_up: Comparison to serialize.
        anonymous: Whether to replace sources with aliases and remove free text.
    """
    follow_up = anonymize_follow_up(follow_up) if anonymous else follow_up
    scans, changes, quality = [], {}, follow_up.map.quality
    for result, regions in zip(follow_up.results, follow_up.regions, strict=True):
        source = get_display_source(result.scan, anonymous=anonymous)
        scans.append(build_result_record(result, regions, source))
        del scans[-1]["slices"]
    for key in follow_up.keys:
        values = {name: follow_up.change(key, name) for name in _COMPARED_FIELDS}
        values |= {name: follow_up.volume(name, key) for name in VOLUME_KEYS}
        changes[key] = {name: value for name, value in values.items() if value is not None}
    return {
        "scans": scans,
        "days": follow_up.days,
        **{name: follow_up.volume(name) for name in VOLUME_KEYS},
        "registration": {"failure": quality.failure, **vars(quality)},
        "change": changes,
        "matching_slices": [follow_up.slices_at(decile / 10) for decile in range(11)],
        "findings": format_follow_up_paragraph(follow_up),
        "warnings": follow_up.warnings,
    }


def write_follow_up(follow_up: FollowUp, out: str | Path, *, anonymous: bool = False) -> Path:
    """Write `report.pdf` and `follow-up.json` for a comparison of scans.

    Args:
        follow_up: Comparison to write.
        out: Parent directory. Each set of scans gets its own subdirectory.
        anonymous: Whether to omit patient identifiers, source paths and free text.

    Returns:
        The subdirectory that contains the files.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> results = [analyse(synthetic_scan(right=fraction)) for fraction in (0.4, 0.1)]
    >>> sorted(path.name for path in write_follow_up(FollowUp(results), "out").glob("[!.]*"))
    ['follow-up.json', 'report.pdf']
    """
    from .pdf.followup import write_follow_up_report

    names = [get_output_name(result.scan, anonymous=anonymous) for result in follow_up.results]
    digest = hashlib.sha256(ascii(sorted(names)).encode()).hexdigest()[:12]
    directory = Path(out).expanduser() / f"follow-up-{digest}"
    directory.mkdir(parents=True, exist_ok=True)
    update = DirectoryUpdate(directory, _FILE_NAMES, [REPORT_FILE], anonymous=anonymous)
    write_follow_up_report(follow_up, directory / REPORT_FILE, anonymous=anonymous)
    update.commit(build_follow_up_record(follow_up, anonymous=anonymous))
    return directory
