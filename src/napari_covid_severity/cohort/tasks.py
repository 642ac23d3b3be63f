"""The unit of work of a cohort: one scan. A cluster worker runs only this module."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from threading import Lock, main_thread
from typing import Any

from ..analysis import create_backend
from ..classification.prototypes import Prototypes
from ..errors import ModelError
from ..export import result_directory
from ..export.dicom import NOT_DICOM_MESSAGE
from ..filesystem import path_exists
from ..job import Job, ProgressCallback
from ..model.loading import hash_file
from ..scan import Scan
from ..store.reading import SUFFIX
from .entries import CohortEntry, compute_change_token, is_readable

_model_load_lock = Lock()  # prevents each thread of a worker from loading its own network


class StoppedError(Exception):
    """The run was cancelled. Running it again resumes it."""


@dataclass(frozen=True)
class CohortConfig:
    """The settings for every scan of a run, fixed when the run starts.

    Attributes:
        job: Options for reading, grading and exporting.
        prototypes: Class prototypes of the support set.
        model_hash: Hash that each worker's model must have.
        results_directory: Absolute parent of the scans' output directories.
    """

    job: Job
    prototypes: Prototypes
    model_hash: str
    results_directory: Path

    @cached_property
    def cache_key(self) -> str:
        """The settings that affect a result. Exports are tracked by their files instead."""
        job, release = self.job, version("napari-covid-severity")
        options = sorted((name, value) for name, value in job.read_options.items() if value)
        classifier = self.model_hash, self.prototypes.hash, job.device
        return repr((release, classifier, options, bool(job.readings_directory), job.anonymous))

    def create_task(self, entry: CohortEntry) -> "CohortTask":
        """Create the task that grades `entry`."""
        series = {"series": entry.series} if entry.series else {}
        job = replace(self.job, read_options={**self.job.read_options, **series})
        name = job.get_directory_name(entry.source)
        return CohortTask(entry, name, replace(job, directory_name=name), self)


@dataclass(frozen=True)
class CohortTask:
    """The grading of one scan.

    Attributes:
        entry: The scan.
        name: Name of its output directory, and its alias in an anonymous run.
        job: The run's job, specialized to this scan.
        config: Settings of the run.
    """

    entry: CohortEntry
    name: str
    job: Job = field(repr=False)
    config: CohortConfig = field(repr=False)

    @property
    def directory(self) -> Path:
        """The scan's output directory."""
        return self.config.results_directory / self.name

    def compute_change_token(self) -> str:
        """Hash the state of the scan's files, its lobe mask and the configuration."""
        paths = filter(None, (self.entry.source, self.entry.lobes))
        tokens = [compute_change_token(path, self.config.results_directory) for path in paths]
        return hashlib.sha256(ascii((self.config.cache_key, tokens)).encode()).hexdigest()[:32]

    def read_record(self) -> dict[str, Any] | None:
        """Read `result.json`, or return None if it is missing or corrupt."""
        try:
            return json.loads((self.directory / result_directory.RESULT_FILE).read_bytes())
        except (OSError, ValueError):
            return None

    def is_up_to_date(self) -> bool:
        """Return whether the directory has everything that running the task would write."""
        if not (record := self.read_record()) or not self._matches_change_token(record):
            return False
        inputs, errors = record["inputs"], record.get("export_errors", {})
        unavailable = {name for name, reason in errors.items() if reason == NOT_DICOM_MESSAGE}
        expected_names = list(result_directory.VOLUME_FILES)
        expected_names += [result_directory.LOBES_FILE] * bool(record["lobe_source"])
        expected_names += [result_directory.EFFUSION_FILE] * bool(record.get("effusion_slices"))
        for format_name in set(self.job.exports) - unavailable:
            expected_names += result_directory.EXPORT_FILES[format_name]
        return (
            unavailable <= set(self.job.exports)
            and all((self.directory / name).is_file() for name in expected_names)
            and inputs["reading"] == self._hash_reading(inputs["pixels"])
        )

    def run(self, progress: ProgressCallback | None = None) -> str | None:
        """Grade the scan and write its directory.

        Args:
            progress: Called with the completed and total slice counts.

        Returns:
            The error message if the scan failed; otherwise None.

        Raises:
            ModelError: The model is unusable, so every other scan would fail too.
            StoppedError: The run was cancelled, or the interpreter is shutting down.
        """
        try:
            self._grade(progress)
        except (ModelError, StoppedError):
            raise
        except Exception as error:  # no failure of one scan, even a bug, may abort the cohort
            if not main_thread().is_alive():
                raise StoppedError from error
            paths = self.entry.source, self.entry.lobes, self.directory
            return self.job.describe_error(error, *paths)
        return None

    def clear_if_outdated(self) -> None:
        """Remove an outdated result after a failure. If the source is unreadable, keep it."""
        record = self.read_record()
        if record and is_readable(self.entry.source) and not self._matches_change_token(record):
            result_directory.clear_result_directory(self.directory, anonymous=self.job.anonymous)

    def _matches_change_token(self, record: dict[str, Any]) -> bool:
        return record.get("inputs", {}).get("stamp") == self.compute_change_token()

    def _grade(self, progress: ProgressCallback | None) -> None:
        model, entry = self.config.prototypes.model, self.entry
        if model.hash != self.config.model_hash:
            raise ModelError(
                f"A worker has model {model.hash}; this run expects {self.config.model_hash}. "
                "Install the same model on all workers."
            )
        with _model_load_lock:
            create_backend(model, self.job.device)
        # Computed before reading, so that a scan modified during grading is graded again.
        token = self.compute_change_token()

        def get_fields(scan: Scan) -> dict[str, Any]:
            pixels = scan.fingerprint if self.job.readings_directory else None
            inputs = {"stamp": token, "pixels": pixels, "reading": self._hash_reading(pixels)}
            return {"series": scan.series_key, "inputs": inputs}

        parent = self.config.results_directory
        self.job.run(
            entry.source, parent, lobes=entry.lobes, progress=progress, get_extra_fields=get_fields
        )

    def _hash_reading(self, fingerprint: str | None) -> str | None:
        directory = self.job.readings_directory
        path = directory and directory / f"{fingerprint}{SUFFIX}"
        return hash_file(path) if path and path_exists(path) else None


TaskOutcome = tuple[CohortTask, str | None]  # the task, and its error message if it failed
