"""The worklist's background tasks: selecting the next row, and grading it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ..errors import ModelError, UserError
from ..job import Job
from ..scan import AmbiguousScanError
from ..segmentation.predictions import ScanPredictions
from ..store.reading import Reading
from .rows import Row, RowFields, WorklistEntry, get_failure_fields, get_result_fields
from .store import get_reading_change_tokens, load_reading_fields


def find_next_to_grade(rows: Iterable[Row], tokens: Mapping[str, str]) -> Row | None:
    """Return a waiting row, else one whose grade is from a cohort or predates its reading.

    Args:
        rows: The candidates, in order of priority.
        tokens: The result of `get_reading_change_tokens`.
    """
    rows = [row for row in rows if not row.error]
    outdated_rows = (
        row for row in rows if not row.fingerprint or row.reading != tokens.get(row.fingerprint, "")
    )
    return next((row for row in rows if row.is_waiting), None) or next(outdated_rows, None)


def grade_row(job: Job, row: Row) -> RowFields | list[WorklistEntry]:
    """Grade the scan of `row` with `job` and the saved reading.

    Returns:
        The row's new fields or, if its source holds several patients, an entry for each study.
    """
    readings_directory = Reading.get_default_directory()
    job = replace(job, read_options=row.read_options, readings_directory=readings_directory)
    fields: RowFields = {}
    try:
        scan = job.read_scan(row.source)
        # Taken before the reading is loaded, so that the token is never newer than the grade.
        change_token = get_reading_change_tokens().get(scan.fingerprint, "")
        fields = {"exam": scan.exam, "fingerprint": scan.fingerprint, "reading": change_token}
        status = (
            load_reading_fields(scan.fingerprint) if row.fingerprint != scan.fingerprint else {}
        )
        return fields | status | get_result_fields(job.grade_scan(scan))
    except AmbiguousScanError as error:
        is_series_choice = all("series" in choice.options for choice in error.choices)
        if is_series_choice and "series" not in row.read_options:
            from .discovery import list_study_entries  # deferred, to keep the viewer's start fast

            return list_study_entries(row.source, row.answers)
        return fields | get_failure_fields(f"Open it to answer: {error.question}")
    except ModelError:
        raise
    except UserError as error:
        return fields | get_failure_fields(str(error))


def prefetch_predictions(job: Job, row: Row) -> ScanPredictions:
    """Run `job` on the scan of `row` without its corrections, which the viewer applies."""
    job = replace(job, read_options=row.read_options)
    return job.grade_scan(job.read_scan(row.source)).predictions
