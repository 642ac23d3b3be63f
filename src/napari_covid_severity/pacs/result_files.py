"""The DICOM objects of a result directory, regenerated if it was written without them."""

import json
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..errors import ExportError
from ..export.backup import CHECKSUMS_FILE
from ..export.dicom import DICOM_FILES, NOT_DICOM_MESSAGE
from ..export.result_directory import RESULT_FILE, describe_failures, list_dicom_files
from ..filesystem import path_exists
from ..job import Job
from ..model.loading import hash_file
from ..scan import Scan, ScanError
from ..store.reading import Reading
from .clients.runner import raise_if_cancelled

MAX_SERIES_ATTEMPTS = 6


@contextmanager
def open_dicom_files(directory: Path, cancel: threading.Event | None) -> Generator[list[Path]]:
    """Yield the paths of a result's DICOM objects, which are temporary if they were regenerated.

    Args:
        directory: A result directory. It is never modified.
        cancel: Event that aborts regeneration with `CancelledError`.

    Raises:
        ExportError: If an object fails its checksum, or the result cannot be reproduced.
    """
    has_result = (directory / RESULT_FILE).is_file()
    if has_result and not any(path_exists(directory / name) for name in DICOM_FILES):
        with TemporaryDirectory() as temporary_directory:
            yield list_dicom_files(_regenerate_result(directory, temporary_directory, cancel))
        return
    paths = list_dicom_files(directory)
    checksums = _read_json_object(directory / CHECKSUMS_FILE).get("files", {})
    for path in paths if checksums else ():
        if checksums.get(path.name) != hash_file(path):
            raise ExportError(f"{path.name} does not match its checksum. Write the folder again.")
    yield paths


def iter_series(job: Job, source: str | Path) -> Iterator[Scan]:
    """Read the series at `source` with `job`, best first. Only the first one's error is raised."""
    scan = job.read_scan(source)
    other_keys = [series.key for series in scan.series_choices if series.key != scan.series_key]
    yield scan
    for key in other_keys[: MAX_SERIES_ATTEMPTS - 1]:
        with suppress(ScanError):
            yield replace(job, read_options={"series": key}).read_scan(source)


def _regenerate_result(directory: Path, output_root: str, cancel: threading.Event | None) -> Path:
    record = _read_json_object(directory / RESULT_FILE)
    expected_checksum = _read_json_object(directory / CHECKSUMS_FILE).get("result")
    source, job = str(record.get("source") or "SCAN"), Job(exports=["dicom"])
    grading_jobs = [job, replace(job, readings_directory=Reading.get_default_directory())]
    reason = "its scan is no longer where it was"
    with suppress(ScanError):
        for scan in iter_series(job, source):
            if scan.dicom is None:
                raise ExportError(NOT_DICOM_MESSAGE)
            reason = "grading its scan again gives another result"
            for grading_job in (
                grading_jobs if len(scan.hu) == len(record.get("slices", ())) else ()
            ):
                result = grading_job.grade_scan(scan, lambda *_: raise_if_cancelled(cancel))
                new_record = job.report_result(result, output_root).record
                new_directory = Path(new_record["folder"])
                if _read_json_object(new_directory / CHECKSUMS_FILE)["result"] == expected_checksum:
                    if errors := describe_failures(new_record):
                        raise ExportError(errors)
                    return new_directory
    raise ExportError(
        f"That result has no DICOM objects, and {reason}. With the options that made it, run: "
        f'covid-severity grade "{source}" --out "{directory.absolute().parent}" --export dicom'
    )


def _read_json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}
