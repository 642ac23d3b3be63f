"""Storage of one scan's reading: its grade, labels, corrections, measurements and report."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from isal import isal_zlib as zlib
from numpy.typing import NDArray

from ..annotations import FISSURES, Annotations, FissurePoint, Measurement, Report
from ..classification.grades import GRADES
from ..errors import StorageError
from ..filesystem import get_data_directory, path_exists, write_atomically
from ..results.result import Result
from ..results.signature import compute_annotations_digest
from ..scan import Scan
from . import checksum, report_tables
from .database import FileFormat, Store, compress_array, decompress_array, require_valid

SUFFIX = ".reading"
_MAX_SHAPE = (2**20,) * 3  # bounds for validation when the scan is not loaded
_FORMAT = FileFormat(
    "reading",
    application_id=0x43565244,
    schema=(
        "CREATE TABLE scan (fingerprint TEXT NOT NULL, grade TEXT)",
        "CREATE TABLE labels (slice INT PRIMARY KEY, label TEXT NOT NULL)",
        "CREATE TABLE masks (slice INT PRIMARY KEY, lungs_and_lesions BLOB NOT NULL)",
    ),
    upgrades=(
        (
            "CREATE TABLE clicks (number INTEGER PRIMARY KEY, fissure TEXT NOT NULL,"
            " slice INT NOT NULL, y INT NOT NULL, x INT NOT NULL)",
            checksum.TABLE,
        ),
        report_tables.TABLES,
    ),
    checksum_columns={
        "scan": "fingerprint grade",
        "labels": "slice label",
        "masks": "slice",  # the zlib stream has its own checksum
        "clicks": "number fissure slice y x",
        **report_tables.CHECKSUM_COLUMNS,
    },
)

MasksByIndex = Mapping[int, tuple[NDArray, NDArray]]  # slice index -> (lungs, lesions)


class SliceEdit(NamedTuple):
    """A slice's lung and lesion masks before and after an edit, each (2, rows, columns)."""

    slice: int
    before: NDArray
    after: NDArray


class ReadingStatus(NamedTuple):
    """The workflow state of a reading, and the reader's grade."""

    status: Literal["unread", "read", "signed"]
    grade: str | None = None


class Reading:
    """The file that stores a reader's work on one scan.

    The first change creates the file, and each change is on disk when its method returns.

    Args:
        scan: The scan that is being read.
        path: The file. By default it is in the data directory, named by the scan's pixel hash.

    Raises:
        StorageError: The file is corrupt or belongs to another scan.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> scan = synthetic_scan()
    >>> Reading(scan, "mine.reading").overrule("CT-3")
    >>> analyse(scan, reading="mine.reading").grade
    'CT-3'
    """

    def __init__(self, scan: Scan, path: str | Path | None = None) -> None:
        default_path = self.get_default_directory() / f"{scan.fingerprint}{SUFFIX}"
        self._scan, self._store = scan, Store(path or default_path, _FORMAT)
        self.path, self._shape = self._store.path, scan.hu.shape
        with self._store.read_transaction() as database:
            self._check_fingerprint(database)

    @staticmethod
    def get_default_directory() -> Path:
        """Return the directory of the user's readings."""
        return get_data_directory() / "readings"

    @classmethod
    def kept_in(cls, folder: Path, scan: Scan) -> Self:
        """Open the reading of `scan` in the directory `folder`, under its default file name."""
        return cls(scan, folder / f"{scan.fingerprint}{SUFFIX}")

    @classmethod
    def existing(cls, scan: Scan, path: "str | Path | Reading") -> Self:
        """Open the reading of `scan` at `path`, or reopen a `Reading`. A path must exist."""
        reading = cls(scan, path.path if isinstance(path, Reading) else path)
        if not isinstance(path, Reading) and not path_exists(reading.path):
            raise StorageError(f"There is no reading at {reading.path}.")
        return reading

    def check(self) -> None:
        """Read the whole file, and raise `StorageError` if any part is corrupt."""
        self.load_annotations()
        for _ in self.masks():
            pass

    def load_annotations(self) -> Annotations:
        """Read everything except the mask corrections."""
        with self._store.read_transaction() as database:
            return _read_annotations(database, self._shape)

    def masks(self) -> Iterator[tuple[int, NDArray, NDArray]]:
        """Yield the index, lung mask and lesion mask of each corrected slice."""
        with self._store.read_transaction() as database:
            for index, blob in database.execute("SELECT * FROM masks").fetchall():
                require_valid(index in range(self._shape[0]), "a corrected slice is out of range")
                lungs, lesions = decompress_array(blob, np.uint8, (2, *self._shape[1:]))
                yield index, lungs, lesions

    def overrule(self, grade: str | None) -> None:
        """Set the reader's `grade` of the scan, "CT-0" to "CT-4", or clear it with None."""
        if grade not in (None, *GRADES):
            raise StorageError(f"Expected one of the grades {', '.join(GRADES)}; got {grade!r}.")
        with self._write_transaction() as database:
            database.execute("UPDATE scan SET grade = ?", (grade,))

    def label(self, labels: Mapping[int, str | None]) -> None:
        """Set the class names in `labels` by slice index. None clears a slice's label."""
        with self._write_transaction() as database:
            for index, label in labels.items():
                index = self._validate_index(index)
                if label is None:
                    database.execute("DELETE FROM labels WHERE slice = ?", (index,))
                else:
                    database.execute("REPLACE INTO labels VALUES (?, ?)", (index, label))

    def correct(self, masks: MasksByIndex) -> None:
        """Store complete slices, so that they remain valid when the model changes.

        Args:
            masks: The lung and lesion masks of each slice, by index.
        """
        rows = [self._encode_masks(index, np.stack(pair)) for index, pair in masks.items()]
        with self._write_transaction() as database:
            database.executemany("REPLACE INTO masks VALUES (?, ?)", rows)

    def paint(
        self, strokes: Iterable[SliceEdit], is_the_models: Callable[[int, NDArray], bool]
    ) -> list[int]:
        """Store only the changed pixels, which preserves concurrent edits from another viewer.

        Args:
            strokes: The edits, oldest first.
            is_the_models: Given a slice index and stacked masks, returns whether they equal the
                automatic masks. The correction of such a slice is deleted.

        Returns:
            The indices of the slices that also contain another viewer's edits.
        """
        merged = []
        with self._write_transaction() as database:
            for index, before, after in strokes:
                stored = self._read_masks(database, index)
                masks = after if stored is None else np.where(before == after, stored, after)
                if is_the_models(index, masks):
                    database.execute("DELETE FROM masks WHERE slice = ?", (index,))
                else:
                    row = self._encode_masks(index, masks)
                    database.execute("REPLACE INTO masks VALUES (?, ?)", row)
                if not np.array_equal(masks, after):
                    merged.append(index)
        return merged

    def masks_of(self, index: int) -> NDArray | None:
        """Return the stacked lung and lesion masks of slice `index`, if it is corrected."""
        with self._store.read_transaction() as database:
            return self._read_masks(database, index)

    def _read_masks(self, database: sqlite3.Connection, index: int) -> NDArray | None:
        query = "SELECT lungs_and_lesions FROM masks WHERE slice = ?"
        row = database.execute(query, (index,)).fetchone()
        return decompress_array(row[0], np.uint8, (2, *self._shape[1:])) if row else None

    def change_clicks(self, before: Sequence[FissurePoint], after: Sequence[FissurePoint]) -> None:
        """Store the fissure points that differ from `before` to `after`, preserving all others."""
        with self._write_transaction() as database:
            database.executemany(
                "DELETE FROM clicks WHERE number = (SELECT max(number) FROM clicks"
                " WHERE (fissure, slice, y, x) = (?, ?, ?, ?))",
                (Counter(before) - Counter(after)).elements(),
            )
            added = (Counter(after) - Counter(before)).elements()
            rows = (_parse_fissure_point(point, self._shape) for point in added)
            database.executemany("INSERT INTO clicks VALUES (NULL, ?, ?, ?, ?)", rows)

    def move_fissures(self, clicks: Sequence[tuple[str, int, int, int]]) -> None:
        """Replace all the points that the fissures must pass through.

        Args:
            clicks: Tuples of fissure name, slice, row and column. The names are "left oblique",
                "right oblique" and "right horizontal".
        """
        try:
            rows = [_parse_fissure_point(point, self._shape) for point in clicks]
        except ValueError as error:
            raise StorageError(f"Cannot move a fissure: {error}.") from error
        with self._write_transaction() as database:
            database.execute("DELETE FROM clicks")
            database.executemany("INSERT INTO clicks VALUES (NULL, ?, ?, ?, ?)", rows)

    def change_measures(self, before: Sequence[Measurement], after: Sequence[Measurement]) -> None:
        """Store the measurements that differ from `before` to `after`, preserving all others."""
        report_tables.check_round_trip(after, Report(), self._shape)
        with self._write_transaction() as database:
            report_tables.update_measurements(database, before, after)

    def change_report(self, before: Report, after: Report) -> None:
        """Store the report fields that differ from `before` to `after`, preserving all others."""
        report_tables.check_round_trip((), after, self._shape)
        with self._write_transaction() as database:
            report_tables.update_report(database, before, after)

    def keep(self, result: Result) -> None:
        """Merge in the annotations and corrections of `result`, which wins any conflict."""
        if result.scan.fingerprint != self._scan.fingerprint:
            raise StorageError(f"The reading {self.path} belongs to another scan.")
        predictions, annotations = result.predictions, result.opinion
        corrected = np.flatnonzero(predictions.corrected).tolist()
        report_tables.check_round_trip(annotations.measures, annotations.report, self._shape)
        self._merge(annotations, {index: predictions.get_masks(index) for index in corrected})

    def take_in(self, other: "Reading") -> None:
        """Merge in `other`, a reading of the same scan, which wins any conflict."""
        annotations = other.load_annotations()
        self._merge(annotations, {n: (lungs, lesions) for n, lungs, lesions in other.masks()})

    @classmethod
    def write(cls, scan: Scan, path: Path, opinion: Annotations, masks: MasksByIndex) -> None:
        """Write a new reading file atomically.

        Args:
            scan: The scan that was read.
            path: The file to create or replace.
            opinion: The reader's annotations.
            masks: The lung and lesion masks of each corrected slice, by index.
        """
        with write_atomically(path) as temporary_path:
            cls(scan, temporary_path)._merge(opinion, masks)

    def _merge(self, annotations: Annotations, masks: MasksByIndex) -> None:
        self.correct(masks)
        self.label(annotations.labels)
        if moved := annotations.moved_fissures:
            others = [p for p in self.load_annotations().clicks if p.fissure not in moved]
            self.move_fissures([*others, *annotations.clicks])
        if annotations.grade:
            self.overrule(annotations.grade)
        self.change_measures((), annotations.measures)
        # A signature covers the whole report, so its empty fields must overwrite stored values.
        before = self.load_annotations().report if annotations.report.signature else Report()
        self.change_report(before, annotations.report)

    @contextmanager
    def _write_transaction(self) -> Generator[sqlite3.Connection]:
        with self._store.write_transaction() as database:
            if not self._check_fingerprint(database):
                database.execute("INSERT INTO scan VALUES (?, NULL)", (self._scan.fingerprint,))
            yield database

    def _check_fingerprint(self, database: sqlite3.Connection) -> bool:
        """Return whether a fingerprint is stored, and raise if it is another scan's."""
        row = database.execute("SELECT fingerprint FROM scan").fetchone()
        if row and row[0] != self._scan.fingerprint:
            raise StorageError(f"The reading {self.path} belongs to another scan.")
        return bool(row)

    def _encode_masks(self, index: int, masks: NDArray) -> tuple[int, bytes]:
        return self._validate_index(index), compress_array(masks, np.uint8)

    def _validate_index(self, index: int) -> int:
        if not 0 <= index < self._shape[0]:
            raise StorageError(f"Expected a slice from 0 to {self._shape[0] - 1}, got {index}.")
        return int(index)


def read_status(path: str | Path) -> ReadingStatus:
    """Determine a reading's status without loading its scan.

    Args:
        path: The reading file. A missing file is unread.

    Raises:
        StorageError: The file is corrupt.
    """
    with Store(path, _FORMAT).read_transaction() as database:
        annotations = _read_annotations(database, _MAX_SHAPE)
        if signature := annotations.report.signature:
            rows = database.execute("SELECT * FROM masks")
            corrections = {index: zlib.crc32(zlib.decompress(blob)) for index, blob in rows}
            if signature.annotations_digest == compute_annotations_digest(annotations, corrections):
                return ReadingStatus("signed", annotations.grade)
        is_read = annotations != Annotations() or database.execute("SELECT 1 FROM masks").fetchone()
        return ReadingStatus("read" if is_read else "unread", annotations.grade)


def _read_annotations(database: sqlite3.Connection, shape: tuple[int, ...]) -> Annotations:
    grade = database.execute("SELECT max(grade) FROM scan").fetchone()[0]
    labels = dict(database.execute("SELECT slice, label FROM labels"))
    require_valid(grade in (None, *GRADES), "its grade is invalid")
    for index, label in labels.items():
        require_valid(index in range(shape[0]) and isinstance(label, str), "a label is malformed")
    rows = database.execute("SELECT fissure, slice, y, x FROM clicks ORDER BY number")
    points = tuple(_parse_fissure_point(row, shape) for row in rows)
    measures = report_tables.read_measurements(database, shape)
    return Annotations(grade, labels, points, measures, report_tables.read_report(database, shape))


def _parse_fissure_point(values: tuple[str, int, int, int], shape: tuple[int, ...]) -> FissurePoint:
    fissure, *voxel = values
    if fissure not in FISSURES:
        raise ValueError(f"expected one of the fissures {', '.join(FISSURES)}")
    if len(voxel) != 3 or any(n not in range(size) for n, size in zip(voxel, shape, strict=True)):
        raise ValueError(f"expected a voxel inside the scan's shape {shape}")
    return FissurePoint(fissure, *map(int, voxel))
