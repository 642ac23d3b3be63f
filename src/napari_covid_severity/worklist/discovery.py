"""Find worklist entries in a directory of patients, or of a cohort's results."""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..classification.grades import GRADES
from ..cohort.discovery import find_scans
from ..cohort.entries import is_dicom, is_standalone_scan
from ..cohort.run import RESULTS_DIRECTORY_NAME
from ..cohort.tables import read_failed_sources
from ..export.naming import derive_output_name
from ..export.result_directory import RESULT_FILE
from ..filesystem import make_absolute
from ..job import open_batch_worker
from ..scan import ScanError, looks_like_ct
from ..scan.dicom.exam import read_exam
from ..scan.dicom.headers import read_header
from ..scan.dicom.index import index_files
from ..scan.dicom.records import SkippedFile
from ..scan.exam import Exam
from ..scan.files import open_files
from .rows import WorklistEntry, get_study_key
from .store import Worklist


def discover_entries(directory: Path, read_options: dict[str, Any]) -> list[WorklistEntry]:
    """Return an entry for each scan or result in a directory, or none if it holds a single scan.

    Args:
        directory: A directory of patients, or the output directory of a cohort.
        read_options: Keyword arguments for `read_scan`, stored with each entry.

    Raises:
        ScanError: If it holds only anonymous results.
    """
    directory = make_absolute(directory)
    graded = [*_iter_results(directory / RESULTS_DIRECTORY_NAME), *_iter_results(directory)]
    failed = [WorklistEntry(source, None, {}) for source in read_failed_sources(directory)]
    recorded = [_add_exam(entry) for entry in graded + failed if entry.source.is_absolute()]
    sources = {entry.source for entry in recorded}
    others = [_add_exam(entry) for entry in _list_scans(directory) if entry.source not in sources]
    # Beside results, most other files are their masks and heatmaps.
    entries = recorded + (list(filter(_is_ct, others)) if graded else others)
    if graded and not entries:
        raise ScanError(
            "These results do not say where their scans are, as anonymous ones never do. "
            "Open the folder of the scans."
        )
    if all(source.is_relative_to(directory) for source in sources) and _is_single_scan(entries):
        return []
    extra_fields = {"answers": read_options} if read_options else {}
    return [entry._replace(fields=entry.fields | extra_fields) for entry in entries]


def read_series_exams(source: Path, orientation: str | None = None) -> dict[str, Exam]:
    """Return the exam of each DICOM series at `source`, by series key, best series first.

    `orientation` is as for `read_scan`.
    """
    with open_files(source) as (files, _):
        options = index_files(files, orientation).series_options
        return {series.key: read_exam(stack.image.file) for stack, series in options.items()}


def list_study_entries(source: Path, read_options: dict[str, Any]) -> list[WorklistEntry]:
    """Return an entry, with `read_options`, for the best series of each study at `source`."""
    entries: dict[Hashable, WorklistEntry] = {}
    for series_key, exam in read_series_exams(source, read_options.get("orientation")).items():
        entry = WorklistEntry(source, series_key, {"exam": exam, "answers": read_options})
        entries.setdefault(get_study_key(exam) if exam.study_uid else series_key, entry)
    return list(entries.values())


def _list_scans(directory: Path) -> list[WorklistEntry]:
    # The error is reported when the directory is then opened as a single scan.
    with suppress(ScanError), open_batch_worker() as call_in_worker:
        scans = find_scans([directory], Worklist.get_directory(), call_in_worker)
        return [WorklistEntry(scan.source, scan.series, {}) for scan in scans]
    return []


def _is_ct(entry: WorklistEntry) -> bool:
    return "exam" in entry.fields or looks_like_ct(entry.source)


def _is_single_scan(entries: list[WorklistEntry]) -> bool:
    """The series of one study, with its scouts, masks and previews, open as one scan."""
    studies = {get_study_key(entry.fields["exam"]) for entry in entries if "exam" in entry.fields}
    others = (entry for entry in entries if not studies or is_standalone_scan(entry.source))
    return len(entries) <= 1 or (len(studies) <= 1 and not any(map(_is_ct, others)))


def _add_exam(entry: WorklistEntry) -> WorklistEntry:
    """Read the exam from one header, if that is fast and it cannot be another patient's."""
    if entry.series is None and (entry.source.is_dir() or is_dicom(entry.source)):
        with suppress(OSError, ScanError), open_files(entry.source) as (files, selected_file):
            for file in [selected_file] if selected_file else files:
                if not isinstance(read_header(file), SkippedFile):
                    return entry._replace(fields=entry.fields | {"exam": read_exam(file)})
    return entry


def _iter_results(directory: Path) -> Iterator[WorklistEntry]:
    for path in sorted(directory.glob(f"*/{RESULT_FILE}")):
        with suppress(OSError, ValueError, KeyError, TypeError):  # another program's file
            yield _parse_result(json.loads(path.read_bytes()), path.parent.name)


def _parse_result(record: dict[str, Any], directory_name: str) -> WorklistEntry:
    source, grade, reason = Path(record["source"]), record["grade"], record["no_grade_reason"]
    # The record names the graded series; the directory's name shows whether it was requested.
    is_default_series = directory_name == derive_output_name(source, None, anonymous=False)
    series = None if is_default_series else record.get("series")
    if not (is_default_series or series) or grade not in (None, *GRADES):
        return WorklistEntry(source, None, {})
    percent = None if reason else float(record["involvement_percent"]["both"])
    fields = {"grade": grade, "percent": percent, "no_grade_reason": str(reason or "")}
    return WorklistEntry(source, series and str(series), fields | {"graded": True})
