"""Removal of header and report free text from results, for anonymous output."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from ..results.result import Result
from ..scan.redaction import RedactableMessage, redact_message
from ..signing import anonymize_report

if TYPE_CHECKING:  # avoids importing the registration dependencies
    from ..followup.comparison import FollowUp


def anonymize_result(result: Result) -> Result:
    """Copy `result` without the impression, signer, signing time or header text in warnings."""
    result = _copy_with(result, opinion=replace(result.opinion, report=anonymize_report(result)))
    if not any(isinstance(warning, RedactableMessage) for warning in result.scan.warnings):
        return result
    scan = _copy_with(result.scan, warnings=tuple(map(redact_message, result.scan.warnings)))
    cautions = list(map(redact_message, result.cautions))
    return _copy_with(result, predictions=replace(result.predictions, scan=scan), cautions=cautions)


def anonymize_follow_up(follow_up: "FollowUp") -> "FollowUp":
    """Copy `follow_up` with each of its results anonymized."""
    anonymized = _copy_with(follow_up, results=list(map(anonymize_result, follow_up.results)))
    vars(anonymized).pop("warnings", None)  # invalidates the cached property
    return anonymized


def _copy_with[T](original: T, **changes: object) -> T:
    """Like `dataclasses.replace`, but preserves cached properties such as the lobes."""
    modified = copy(original)
    vars(modified).update(changes)
    return modified
