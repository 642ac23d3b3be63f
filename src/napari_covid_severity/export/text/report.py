"""The reader's report fields and signature status, as JSON and as text."""

import unicodedata
from datetime import datetime
from typing import Any

from ...annotations import CO_RADS, Report, Signature
from ...measurement.regions import Regions
from ...results.result import Result
from ...signing import get_valid_signature

PRELIMINARY_STATUS = "Preliminary: not signed by a reader"


def build_report_record(result: Result, regions: Regions) -> dict[str, Any]:
    """Build the `report` object of `result.json`.

    Args:
        result: Result that contains the report.
        regions: Regional measurements, which must match the signed ones for the status `signed`.
    """
    report, signature = result.opinion.report, get_valid_signature(result, regions)
    return {
        "status": "signed" if signature else "preliminary",
        "signer": signature.name or None if signature else None,
        "time": signature.time or None if signature else None,
        "impression": report.impression or None,
        "co_rads": report.co_rads,
        "key_images": [{"plane": plane, "position": index} for plane, index in report.key_images],
        "measures": [measurement._asdict() for measurement in result.opinion.measures],
    }


def format_report_lines(result: Result, regions: Regions | None) -> list[str]:
    """Format the CO-RADS, impression and status for a terminal. An empty report has no lines.

    Args:
        result: Result that contains the report.
        regions: Regional measurements to validate the signature against, if available.
    """
    if (report := result.opinion.report) == Report():
        return []
    lines = [] if report.co_rads is None else [format_co_rads(report.co_rads)]
    lines += [f"Impression: {sanitize_text(report.impression)}"] * bool(report.impression)
    return [*lines, format_signature_status(get_valid_signature(result, regions))]


def format_signature_status(signature: Signature | None) -> str:
    """Format the signer and time of `signature`, or the preliminary status if it is None."""
    if signature is None:
        return PRELIMINARY_STATUS
    if not signature.name:
        return "Signed by a reader, whose name and impression are withheld"
    name, time = sanitize_text(signature.name), datetime.fromisoformat(signature.time)
    return f"Signed by {name} on {time:%Y-%m-%d at %H:%M} ({time.tzname()})"


def format_co_rads(category: int) -> str:
    """Format a CO-RADS `category`, from 0 to 6, with its meaning."""
    return f"CO-RADS {category}: {CO_RADS[category]}"


def sanitize_text(text: str) -> str:
    """Normalize `text` to NFC and replace each non-printable character with a space."""
    normalized = unicodedata.normalize("NFC", text)
    return "".join(character if character.isprintable() else " " for character in normalized)
