"""Scans that can be selected as the prior."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, Self

from ...analysis import Analysis, create_backend
from ...classification.prototypes import Prototypes
from ...job import Job
from ...model.loading import Model
from ...model.runtime.executors import get_model_worker
from ...results.result import Result
from ...scan import AmbiguousScanError, Exam
from ...store.reading import Reading
from ...worklist import Worklist
from ..session.loader import add_patient_names
from ..session.reading_writer import wait_for_writes
from ..session.scan_session import ScanSession


@dataclass(frozen=True, eq=False)
class PriorCandidate:
    """A scan that may be a prior.

    Attributes:
        default_title: Shown if `exam` has no title.
        source: The scan's file or directory.
        exam: Decides only whether it is listed. The scan's own header is checked once it is read.
        read_options: Keyword arguments for `read_scan`.
        session: Its session, if it is open in the viewer.
    """

    default_title: str
    source: str | Path
    exam: Exam = field(default_factory=Exam)
    read_options: Mapping[str, Any] = field(default_factory=dict)
    session: ScanSession | None = None

    @classmethod
    def from_session(cls, session: ScanSession) -> Self:
        """Describe the scan that is open in `session`."""
        scan = session.scan
        return cls(scan.title, scan.source, scan.exam, session.loaded.read_options, session)

    @property
    def title(self) -> str:
        """Includes the series number, since a study may have several series."""
        number = self.exam.series_number
        return (self.exam.title or self.default_title) + (number and f" · series {number}")


def find_in_worklist(exam: Exam) -> list[PriorCandidate]:
    """Return the worklist's other studies of the patient of `exam`. Blocks on the database."""
    rows = (row for row in Worklist().find_other_studies(exam) if not row.error)
    return [PriorCandidate(row.title, row.source, row.exam, row.read_options) for row in rows]


def find_at_path(path: Path) -> list[PriorCandidate]:
    """Return each scan in the directory `path`, or else `path` itself. Blocks on file I/O."""
    from ...worklist.discovery import discover_entries

    entries = discover_entries(path, {}) if path.is_dir() else []
    return [
        PriorCandidate(source.name, source, fields.get("exam", Exam()), {"series": series})
        for source, series, fields in entries
    ] or [PriorCandidate(path.name, path)]


def grade_candidate(
    candidate: PriorCandidate, model: Model, device: str, prototypes: Prototypes, stop: Event
) -> Result | AmbiguousScanError:
    """Read and grade a prior with its saved corrections, without adding it to the viewer.

    Args:
        candidate: The prior.
        model: The model to run.
        device: Where to run it.
        prototypes: Classify the slices.
        stop: Cancels the analysis when set.

    Returns:
        The result, or the question that the user must answer first.
    """
    job, session = Job(read_options=candidate.read_options), candidate.session
    try:
        scan = session.scan if session else job.read_scan(candidate.source)
        backend, analysis = create_backend(model, device, get_model_worker()), Analysis(scan, model)
        wait_for_writes()
        analysis.run(backend, lambda: Reading(scan), stop=stop, thread_count=2, preview=False)
    except AmbiguousScanError as error:
        return add_patient_names(error, candidate.source, dict(candidate.read_options))
    return analysis.create_result(prototypes)
