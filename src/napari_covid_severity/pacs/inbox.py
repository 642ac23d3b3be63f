"""The listener's received images, and the processing state of each study. Both survive a kill."""

import errno
import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from pydicom import Dataset

from ..filesystem import path_exists, sync_directory_entry, write_atomically
from ..scan.dicom.tags import get_string
from .privacy import compute_digest
from .validation import check_free_space, compute_instance_name

IMAGE_PREFIX, _OTHER_PREFIX = "image-", "other-"


class StudyState(StrEnum):
    """The processing state of a study. The values are stored."""

    NEW = "new"
    UNSENT = "unsent"
    DONE = "done"
    SKIPPED = "left"  # not a chest CT
    HELD = "held"  # possibly a chest CT, but incomplete or not gradable


@dataclass(frozen=True)
class StudyRecord:
    """The contents of a study's JSON file. The field names are stored.

    Attributes:
        state: Processing state.
        images: Change token of the images to which `state` applies.
        since: Unix time of the last update.
        has_folder: Whether a result directory was written.
        row: Number of the study's worklist row.
        delivered: Digests of the current result's objects that the server has stored.
    """

    state: StudyState = StudyState.NEW
    images: str = ""
    since: float = 0.0
    has_folder: bool = False
    row: int | None = None
    delivered: list[str] = field(default_factory=list)


@dataclass
class Study:
    """A received study: its `directory`, its stored `record`, and its scheduling state."""

    directory: Path
    record: StudyRecord = field(default_factory=StudyRecord)
    is_stale: bool = True  # images have arrived since the record was written
    ready_time: float = 0.0  # on the monotonic clock
    failure_count: int = 0
    writer_count: int = 0
    is_acquired: bool = False

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def record_path(self) -> Path:
        return self.directory.with_suffix(".json")

    def compute_change_token(self) -> str:
        """Hash the CT files' names, sizes and times. A late dose report does not change it."""
        files = ((path.name, path.stat()) for path in self.directory.glob(f"{IMAGE_PREFIX}*"))
        return compute_digest(sorted((name, st.st_size, st.st_mtime_ns) for name, st in files))


class Inbox:
    """A thread-safe store with a directory of images and a JSON record for each study.

    Args:
        directory: Root of the store, created if necessary.
        quiet_seconds: Time after a study's last image before it can be acquired.
        quota_bytes: Total size of the images above which new ones are rejected.
    """

    def __init__(self, directory: Path, quiet_seconds: float, quota_bytes: float) -> None:
        self._directory, self._temporary_directory = directory, directory / ".unfinished"
        self._quiet_seconds, self._quota_bytes = quiet_seconds, quota_bytes
        self._lock = threading.Lock()
        shutil.rmtree(self._temporary_directory, ignore_errors=True)
        directory.mkdir(0o700, exist_ok=True)
        self._temporary_directory.mkdir(exist_ok=True)
        for path in (directory, directory.parent):
            sync_directory_entry(path)
        study_directories = {path.with_suffix("") for path in directory.glob("study-*")}
        self._studies = {path.name: self._load_study(path) for path in study_directories}
        self._used_bytes = sum(map(_get_directory_size, study_directories))

    def save_object(self, header: Dataset, data: bytes) -> None:
        """Write the DICOM file `data`, named from its `header`, and flush it to disk."""
        identifiers = get_string(header, "StudyInstanceUID"), get_string(header, "PatientID")
        directory = self._directory / f"study-{compute_digest(*identifiers)}"
        prefix = IMAGE_PREFIX if get_string(header, "Modality") in ("CT", "") else _OTHER_PREFIX
        path = directory / f"{prefix}{compute_instance_name(header)}.dcm"
        with self._register_writer(directory) as study:
            previous_size = path.stat().st_size if path_exists(path) else 0
            if previous_size == len(data) and path.read_bytes() == data:
                sync_directory_entry(path)  # the previous run may have been killed before its sync
                return
            self._check_capacity(len(data))
            try:
                self._write_file(path, data)
            finally:
                study.is_stale = True
            with self._lock:
                self._used_bytes += len(data) - previous_size

    def acquire_study(self, predicate: Callable[[Study], bool]) -> Study | None:
        """Reserve the longest-waiting quiet study that meets `predicate`, until `release_study`."""
        with self._lock:
            now, studies = time.monotonic(), self._studies.values()
            idle = (study for study in studies if not (study.is_acquired or study.writer_count))
            ready = (study for study in idle if study.ready_time <= now and predicate(study))
            if oldest := min(ready, key=lambda study: study.ready_time, default=None):
                oldest.is_acquired = True
            return oldest

    def release_study(self, study: Study, delay_seconds: float = 0) -> None:
        """Make `study` available again after `delay_seconds`."""
        with self._lock:
            study.is_acquired = False
            study.ready_time = max(study.ready_time, time.monotonic() + delay_seconds)

    def update_record(self, study: Study, **changes: object) -> None:
        """Set the `StudyRecord` fields in `changes` for `study`, and flush the record to disk."""
        record = replace(study.record, since=time.time(), **changes)
        self._write_file(study.record_path, json.dumps(asdict(record)).encode())
        study.record = record

    def delete_study(self, study: Study) -> bool:
        """Delete `study` unless it has new images, and return whether it was deleted."""
        discarded_directory = self._temporary_directory / study.name
        with self._lock:
            if study.writer_count or study.is_stale:
                return False
            if path_exists(study.directory):
                study.directory.rename(discarded_directory)  # atomic, so no remainder is graded
                self._used_bytes -= _get_directory_size(discarded_directory)
            study.record_path.unlink(missing_ok=True)
            del self._studies[study.name]
        shutil.rmtree(discarded_directory, ignore_errors=True)
        return True

    def _write_file(self, path: Path, data: bytes) -> None:
        """Stage the file elsewhere, so that a study's directory never contains a partial one."""
        with write_atomically(path, self._temporary_directory) as temporary_path:
            temporary_path.write_bytes(data)

    @contextmanager
    def _register_writer(self, directory: Path) -> Generator[Study]:
        with self._lock:
            if not path_exists(directory):
                self._check_capacity(0)
                self._temporary_directory.mkdir(exist_ok=True)
                directory.mkdir()
                sync_directory_entry(directory)
            study = self._studies.setdefault(directory.name, Study(directory))
            study.writer_count += 1
        try:
            yield study
        finally:
            with self._lock:
                study.writer_count -= 1
                study.ready_time = time.monotonic() + self._quiet_seconds

    def _check_capacity(self, byte_count: int) -> None:
        if self._used_bytes + byte_count > self._quota_bytes:  # recount, after manual deletions
            self._used_bytes = sum(map(_get_directory_size, self._directory.glob("study-*/")))
        if self._used_bytes + byte_count > self._quota_bytes:
            quota = f"{self._quota_bytes / 1e9:g} GB"
            raise OSError(errno.ENOSPC, f"The received images have reached their limit of {quota}")
        check_free_space(self._directory, byte_count)

    def _load_study(self, directory: Path) -> Study:
        study = Study(directory, ready_time=time.monotonic() + self._quiet_seconds)
        with suppress(OSError, ValueError, TypeError):  # without a record, it is graded again
            study.record = StudyRecord(**json.loads(study.record_path.read_bytes()))
        has_changed = study.record.images != study.compute_change_token()
        study.is_stale = has_changed or not path_exists(directory)
        return study


def _get_directory_size(directory: Path) -> int:
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        return sum(entry.stat().st_size for entry in entries)
    return 0
