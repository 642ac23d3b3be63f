"""The worklist's SQLite database."""

import dataclasses
import json
import os
import shutil
import sqlite3
from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path

from ..classification.grades import GRADES
from ..errors import StorageError
from ..filesystem import get_data_directory, make_absolute
from ..followup.comparison import is_same_patient
from ..job import JobOutput
from ..scan.exam import Exam
from ..store.database import FileFormat, Store, require_valid
from ..store.reading import SUFFIX, Reading, read_status
from .rows import (
    SIGNED,
    UNREAD,
    Row,
    RowFields,
    WorklistEntry,
    get_failure_fields,
    get_result_fields,
    get_study_key,
)

_FORMAT = FileFormat(
    "worklist",
    application_id=0x4356574C,
    schema=(
        "CREATE TABLE scans (number INTEGER PRIMARY KEY AUTOINCREMENT, source BLOB NOT NULL,"
        " series TEXT NOT NULL, facts TEXT NOT NULL, UNIQUE (source, series))",
    ),
    upgrades=(),
    checksum_columns={},  # every grade here is recomputed when its scan is opened
)
_DOWNLOAD_DIRECTORY_NAME = "fetched"
_JSON_FIELDS = {field.name for field in dataclasses.fields(Row)} - {"number", "source", "series"}
_EXAM_FIELDS = {field.name for field in dataclasses.fields(Exam)}


class Worklist:
    """A table with one row per source and series. Each change is committed when its method returns.

    It names patients, so only the owner can access its directory.

    >>> import nibabel
    >>> from napari_covid_severity.job import Job
    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> chest = synthetic_scan()
    >>> nibabel.Nifti1Image(chest.hu, chest.affine).to_filename("chest.nii")
    >>> row = Worklist().add(Job().run("chest.nii"))
    >>> [(row.patient, row.grade, row.state) for row in Worklist().rows()]
    [('chest.nii', 'CT-2', 'unread')]
    """

    def __init__(self) -> None:
        self._store = Store(self.get_directory() / "scans.worklist", _FORMAT)
        self._row_cache: dict[tuple[int, bytes, str, str], Row] = {}

    @staticmethod
    def get_directory() -> Path:
        """Return the directory of the database and of fetched series."""
        return get_data_directory().absolute() / "worklist"

    def prepare_download_directory(self) -> Path:
        """Return the directory for fetched series. A subdirectory is deleted with its last row."""
        self.get_directory().mkdir(0o700, parents=True, exist_ok=True)
        return self.get_directory() / _DOWNLOAD_DIRECTORY_NAME

    def rows(self) -> list[Row]:
        """Return all rows, oldest first. An unchanged row is the same object as last time."""
        with self._store.read_transaction() as database:
            records = database.execute("SELECT * FROM scans ORDER BY number").fetchall()
            cache = self._row_cache
            rows = {record: cache.get(record) or _parse_row(*record) for record in records}
            self._row_cache = rows
        return list(rows.values())

    def find_other_studies(self, exam: Exam) -> list[Row]:
        """Return the rows of the same patient as `exam` from other studies, newest first."""
        patient_rows = (row for row in self.rows() if is_same_patient(exam, row.exam))
        other_rows = [row for row in patient_rows if row.exam.study_uid != exam.study_uid]
        return sorted(other_rows, key=lambda row: row.exam.study_date, reverse=True)

    def add(self, output: JobOutput) -> Row:
        """Insert or update the row for a job's `output`. New pixels make it unread again."""
        scan, result_fields = output.result.scan, get_result_fields(output.result)
        fields = result_fields | {"reading": ""} | load_reading_fields(scan.fingerprint)
        return self.upsert_rows([(scan.source, scan.requested_series, fields)])[0]

    def add_failure(
        self, source: str | Path, error: str, *, series: str | None = None, exam: Exam | None = None
    ) -> Row:
        """Insert or update the row of a scan that could not be graded, clearing any earlier grade.

        Args:
            source: Path of the scan.
            error: The message to show.
            series: Key of the series at `source`, or None for the best one.
            exam: The patient and study, if known.
        """
        fields = get_failure_fields(error) | {"fingerprint": ""} | ({"exam": exam} if exam else {})
        return self.upsert_rows([(source, series, fields)])[0]

    def upsert_rows(self, entries: Iterable[tuple[str | Path, str | None, RowFields]]) -> list[Row]:
        """Insert or update a row for each `(source, series, fields)` in `entries`."""
        with self._write_transaction() as database:
            return [
                _update_row(database, _get_or_insert_row(database, source, series), fields)
                for source, series, fields in entries
            ]

    def add_entries(self, entries: Iterable[WorklistEntry]) -> None:
        """Insert or reset a row for each of `entries`, except a graded row of the same study."""
        with self._write_transaction() as database:
            for source, series, fields in entries:
                row = _get_or_insert_row(database, source, series)
                exam = fields.get("exam", row.exam)
                if not row.graded or get_study_key(exam) != get_study_key(row.exam):
                    _update_row(database, Row(row.number, row.source, row.series), fields)

    def update_rows(self, numbers: Iterable[int], **fields: object) -> None:
        """Set `fields` in the rows with these `numbers` that still exist."""
        with self._write_transaction() as database:
            for number in numbers:
                if row := _select_row(database, number):
                    _update_row(database, row, fields)

    def save_grading(
        self, row: Row, outcome: RowFields | list[WorklistEntry], missing_sources: Collection[Path]
    ) -> None:
        """Store the outcome of `grade_row`, unless the row has since been removed or changed.

        Args:
            row: The row as it was when grading started.
            outcome: Its new fields, or the entries that replace it.
            missing_sources: Paths that no longer exist. A row of the same scan at one of them is
                replaced, because the scan has moved.
        """
        if isinstance(outcome, list):
            self.add_entries(outcome)
            self.remove_rows([row.number])
            return
        moved_rows = [
            other
            for other in self.rows()
            if other.source in missing_sources
            and other.number != row.number
            and other.fingerprint == outcome.get("fingerprint")
            and get_study_key(other.exam) == get_study_key(outcome["exam"])
        ]
        with self._write_transaction() as database:
            current = _select_row(database, row.number)
            if current and current.fingerprint == row.fingerprint:
                inherited = {"read": True} if any(other.read for other in moved_rows) else {}
                _update_row(database, current, outcome | inherited)
                _delete_rows(database, (other.number for other in moved_rows))

    def remove_rows(self, numbers: Iterable[int]) -> None:
        """Delete the rows with these `numbers`, and their fetched series. Other files remain."""
        numbers, rows = set(numbers), self.rows()
        with self._write_transaction() as database:
            _delete_rows(database, numbers)
        remaining_sources = {row.source for row in rows if row.number not in numbers}
        for source in {row.source for row in rows} - remaining_sources:
            if source.parent == self.get_directory() / _DOWNLOAD_DIRECTORY_NAME:
                shutil.rmtree(source, ignore_errors=True)

    def remove_source(self, source: str | Path) -> None:
        """Delete every row whose source is the path `source`, or is under it."""
        path = make_absolute(source)
        if numbers := [row.number for row in self.rows() if row.source.is_relative_to(path)]:
            self.remove_rows(numbers)

    @contextmanager
    def _write_transaction(self) -> Generator[sqlite3.Connection]:
        self._store.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._store.write_transaction() as database:
            self._store.path.chmod(0o600)
            yield database


def get_reading_change_tokens() -> dict[str, str]:
    """Return, by scan fingerprint, a token for each saved reading that changes when it does."""
    tokens = {}
    for path in Reading.get_default_directory().glob(f"*{SUFFIX}"):
        with suppress(FileNotFoundError):
            stat = path.stat()
            tokens[path.stem] = f"{stat.st_mtime_ns} {stat.st_size}"
    return tokens


def load_reading_fields(fingerprint: str) -> RowFields:
    """Return the status and grade saved for the scan with `fingerprint`, without loading it."""
    with suppress(StorageError):  # grading will report it
        status, grade = read_status(Reading.get_default_directory() / f"{fingerprint}{SUFFIX}")
        if status != UNREAD:
            return {"read": True, "signed": status == SIGNED} | ({"grade": grade} if grade else {})
    return {}


def _select_row(database: sqlite3.Connection, number: int) -> Row | None:
    record = database.execute("SELECT * FROM scans WHERE number = ?", (number,)).fetchone()
    return record and _parse_row(*record)


def _delete_rows(database: sqlite3.Connection, numbers: Iterable[int]) -> None:
    database.executemany("DELETE FROM scans WHERE number = ?", [(number,) for number in numbers])


def _get_or_insert_row(database: sqlite3.Connection, source: str | Path, series: str | None) -> Row:
    key = os.fsencode(make_absolute(source)), series or ""
    database.execute("INSERT OR IGNORE INTO scans VALUES (NULL, ?, ?, '{}')", key)
    query = "SELECT * FROM scans WHERE (source, series) = (?, ?)"
    return _parse_row(*database.execute(query, key).fetchone())


def _update_row(database: sqlite3.Connection, row: Row, fields: RowFields) -> Row:
    if row.fingerprint and fields.get("fingerprint", row.fingerprint) != row.fingerprint:
        row = dataclasses.replace(row, read=False, signed=False, reading="")  # the images are new
    row = dataclasses.replace(row, **fields)
    text = json.dumps({name: getattr(row, name) for name in sorted(_JSON_FIELDS)}, default=vars)
    database.execute("UPDATE scans SET facts = ? WHERE number = ?", (text, row.number))
    return row


def _parse_row(number: int, source: bytes, series: str, fields_json: str) -> Row:
    fields = json.loads(fields_json)
    is_valid = isinstance(fields, dict) and isinstance(fields.get("exam", {}), dict)
    require_valid(is_valid and fields.get("grade") in (None, *GRADES), "a row is malformed")
    fields["exam"] = Exam(**_select_fields(fields.get("exam", {}), _EXAM_FIELDS))
    path = Path(os.fsdecode(source))
    return Row(number, path, series or None, **_select_fields(fields, _JSON_FIELDS))


def _select_fields(fields: RowFields, names: set[str]) -> RowFields:
    """Ignore any fields that a later release added."""
    return {name: value for name, value in fields.items() if name in names}
