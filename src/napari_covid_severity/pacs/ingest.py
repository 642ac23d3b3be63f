"""Turn a received study into a result directory and a worklist row. Runs in the worker process."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import dcmread

from ..analysis import create_backend, load_prototypes
from ..export.naming import redact_error_message
from ..export.result_directory import clear_result_directory, describe_failures
from ..filesystem import sync_directory_entry
from ..job import Job
from ..model.loading import load_model
from ..results.result import NO_LUNGS_MESSAGE, Result
from ..scan import Scan, ScanError
from ..scan.dicom.exam import read_exam
from ..scan.dicom.headers import read_header
from ..scan.dicom.records import SkippedFile, SkipReason
from ..scan.dicom.selection import MIN_VOLUME_SLICES, PROJECTION_PATTERN, is_other_body_part
from ..scan.dicom.spacing import MAX_GAP_MM
from ..scan.dicom.tags import get_text
from ..scan.files import SourceFile
from ..worklist import Worklist
from .inbox import IMAGE_PREFIX, StudyState
from .privacy import suppress_library_logs
from .result_files import iter_series

# Lung area of an end slice, relative to the largest. Above it, the transfer may be incomplete.
_MAX_END_LUNG_FRACTION = 0.25
_NON_SLICE_REASONS = SkipReason.SCOUT, SkipReason.NOT_A_SCAN, SkipReason.OTHER_MODALITY
_GAP_ERROR = "Images are missing from the series, so it was not graded. Send the whole study again."


class IngestResult(NamedTuple):
    """A study's new `state`, the `message` to log, and what was written for it."""

    state: StudyState
    message: str
    has_directory: bool = False
    row_number: int | None = None
    export_failed: bool = False


def preload_model(job: Job) -> None:
    """Load the model and support set of `job`, so that an invalid one fails at startup."""
    suppress_library_logs()
    model = load_model(job.model)
    create_backend(model, job.device)
    if isinstance(job.support_set, str | Path | None):
        load_prototypes(model, job.support_set, job.device)
    from ..export.dicom import writer  # noqa: F401


def ingest_study(job: Job, source: Path, result_directory: Path, had_result: bool) -> IngestResult:
    """Grade the best chest series of a study, write its result and list it in the worklist.

    Args:
        job: How to grade and export.
        source: The study's directory in the inbox.
        result_directory: Where the result is written.
        had_result: Whether an earlier result is there, to be removed if there is no new one.
    """
    suppress_library_logs()
    outcome = IngestResult(StudyState.SKIPPED, "not a chest CT, so it was skipped.")
    try:
        result = _grade_best_series(job, source)
    except ScanError as error:
        if isinstance(error.__cause__, MemoryError | PermissionError):
            raise
        files = _list_images(source)
        if not all(_describes_other_body_part(file.path) for file in files):
            reason = redact_error_message(error, ())
            row = Worklist().add_failure(source, reason, exam=read_exam(files[0]))
            outcome = IngestResult(StudyState.HELD, f"not graded. {reason}", row_number=row.number)
    else:
        if result:
            return _save_result(job, result, result_directory)
    if had_result:
        clear_result_directory(result_directory, anonymous=False)
    return outcome


def _save_result(job: Job, result: Result, directory: Path) -> IngestResult:
    reason = _get_incomplete_reason(result)
    warning = f"Part of the series may not have arrived: {reason}."
    if reason:
        scan = replace(result.scan, warnings=(*result.scan.warnings, warning))
        result = replace(result, predictions=replace(result.predictions, scan=scan))
        job = replace(job, exports=set(job.exports) - {"dicom"})
    output = replace(job, directory_name=directory.name).report_result(result, directory.parent)
    sync_directory_entry(directory)
    number = Worklist().add(output).number
    if reason:
        Worklist().update_rows([number], error=warning)
        message = f"held back until more arrives: {reason}."
        return IngestResult(StudyState.HELD, message, True, number)
    message = f"graded {result.grade}." if result.grade else f"no grade: {result.no_grade_reason}."
    if errors := describe_failures(output.record):
        return IngestResult(StudyState.HELD, f"{message} {errors}", True, number, True)
    return IngestResult(StudyState.UNSENT, message, True, number)


def _grade_best_series(job: Job, source: Path) -> Result | None:
    """Grade the first series, in `read_scan`'s order, that is a complete chest, else a partial."""
    headers = map(read_header, _list_images(source))
    if all(isinstance(h, SkippedFile) and h.reason in _NON_SLICE_REASONS for h in headers):
        return None
    fallback: Result | ScanError | None = None
    for index, scan in enumerate(iter_series(job, source)):
        if index and not _is_axial_volume(scan):
            continue
        try:
            outcome = ScanError(_GAP_ERROR) if _has_gaps(scan) else job.grade_scan(scan)
        except ScanError as error:
            if str(error).startswith(NO_LUNGS_MESSAGE):
                continue
            outcome = error
        if isinstance(outcome, Result) and not _get_incomplete_reason(outcome):
            return outcome
        if not (scan.dicom and _describes_other_body_part(scan.dicom.frames[0].path)):
            fallback = fallback or outcome
    if isinstance(fallback, ScanError):
        raise fallback
    return fallback


def _get_incomplete_reason(result: Result) -> str | None:
    if result.incomplete_reason:
        return result.incomplete_reason
    lung_areas = result.predictions.lung_pixels.sum(axis=1)
    if max(lung_areas[0], lung_areas[-1]) > _MAX_END_LUNG_FRACTION * lung_areas.max():
        return "the series ends within the lungs"
    return None


def _has_gaps(scan: Scan) -> bool:
    """Uneven or wide spacing means missing images, unless the instance numbers are consecutive."""
    if scan.dicom is None or (scan.dicom.evenly_spaced and scan.spacing[0] <= MAX_GAP_MM):
        return False
    numbers = sorted(frame.image_number for frame in scan.dicom.frames)
    return bool((np.diff(numbers) != 1).any())


def _is_axial_volume(scan: Scan) -> bool:
    is_axial = scan.dicom is not None and scan.dicom.is_axial
    is_projection = PROJECTION_PATTERN.search(scan.exam.description)
    return is_axial and len(scan.hu) >= MIN_VOLUME_SLICES and not is_projection


def _describes_other_body_part(path: Path) -> bool:
    """An abdomen CT includes the lung bases, and must not be taken for a truncated chest."""
    header = dcmread(path, stop_before_pixels=True)
    keywords = "SeriesDescription", "BodyPartExamined", "StudyDescription"
    return is_other_body_part(*(get_text(header, keyword) for keyword in keywords))


def _list_images(source: Path) -> list[SourceFile]:
    return [SourceFile(path) for path in sorted(source.glob(f"{IMAGE_PREFIX}*"))]
