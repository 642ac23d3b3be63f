"""A worklist row, and the updates to its fields."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ..classification.grades import GRADES
from ..results.result import Result
from ..scan.exam import Exam
from ..signing import is_signed

STATES = UNREAD, READ, SIGNED = ("unread", "read", "signed")
type RowFields = dict[str, Any]  # a subset of `Row`'s fields, by name
MISSING_SOURCE_ERROR = (
    "Its files are not found. Connect their drive, or open the folder that they moved to."
)


class WorklistEntry(NamedTuple):
    """A scan to be added: its `source` path, its `series` key, and the `fields` already known."""

    source: Path
    series: str | None
    fields: RowFields


@dataclass(frozen=True, repr=False)
class Row:
    """One scan in the worklist. The field names are stored. `repr` omits them, for privacy.

    Attributes:
        number: Increasing identifier that is never reused.
        source: Absolute path of the scan.
        series: Key of the series at `source`, or None for the best one.
        answers: Other keyword arguments for `read_scan`.
        exam: The patient and study.
        fingerprint: Hash of the pixels, or "" if they have not been read.
        graded: Whether grading finished, with a `grade` or a `no_grade_reason`.
        grade: The scan's grade.
        percent: Involvement of both lungs, from 0 to 100.
        no_grade_reason: Why the grade was withheld.
        error: Why grading failed.
        read: Whether the reader has opened the scan.
        signed: Whether the reading is signed.
        reading: Change token of the reading that `grade` includes.
    """

    number: int
    source: Path
    series: str | None = None
    answers: dict[str, Any] = field(default_factory=dict)
    exam: Exam = field(default_factory=Exam)
    fingerprint: str = ""
    graded: bool = False
    grade: str | None = None
    percent: float | None = None
    no_grade_reason: str = ""
    error: str = ""
    read: bool = False
    signed: bool = False
    reading: str = ""

    @property
    def read_options(self) -> dict[str, Any]:
        """Keyword arguments for `read_scan`."""
        return ({"series": self.series} if self.series else {}) | self.answers

    @property
    def patient(self) -> str:
        return self.exam.name or self.exam.patient_id or self.source.name

    @property
    def title(self) -> str:
        return self.exam.title or self.source.name

    @property
    def state(self) -> str:
        """One of `STATES`."""
        return SIGNED if self.signed else READ if self.read else UNREAD

    @property
    def is_waiting(self) -> bool:
        return not (self.graded or self.error)

    @property
    def is_missing(self) -> bool:
        return self.error == MISSING_SOURCE_ERROR

    @cached_property
    def sort_key(self) -> tuple[float, ...]:
        """Unread first, then most severe first. A scan without a grade may be the most severe."""
        severity = GRADES.index(self.grade) if self.grade else len(GRADES)
        state_index = STATES.index(self.state)
        return state_index, self.is_waiting, -severity, -(self.percent or 0), self.number


def get_result_fields(result: Result) -> RowFields:
    """Return the fields that a row stores for `result`."""
    scan, reason = result.scan, result.no_grade_reason
    return {
        "exam": scan.exam,
        "fingerprint": scan.fingerprint,
        "graded": True,
        "grade": result.grade,
        "percent": None if reason else result.involvement_percent["both"],
        "no_grade_reason": reason or "",
        "error": "",
        "signed": is_signed(result),
    }


def get_failure_fields(error: str) -> RowFields:
    """Return the fields that record the message `error` and clear any earlier grade."""
    return {"graded": False, "grade": None, "percent": None, "no_grade_reason": "", "error": error}


def get_study_key(exam: Exam) -> tuple[str, ...]:
    """Identify the study of `exam` with its patient: an anonymizer may reuse one study UID."""
    return exam.patient_id, exam.patient_name, exam.study_uid


def source_exists(source: Path) -> bool:
    """Check that `source` is a file or a non-empty directory. A mount point may remain, empty."""
    try:
        return source.is_file() or any(source.iterdir())
    except OSError as error:
        return isinstance(error, PermissionError)  # reading the scan will report it
