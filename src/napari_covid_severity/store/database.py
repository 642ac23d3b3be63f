"""Versioned SQLite files with atomic transactions, safe to share between processes."""

import hashlib
import os
import sqlite3
from collections.abc import Generator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from isal import isal_zlib as zlib
from numpy.typing import DTypeLike, NDArray

from ..errors import StorageError
from ..filesystem import make_temporary_path, path_exists, sync_directory_entry
from . import checksum


def compute_slice_key(hu: NDArray) -> str:
    """Hash the shape and the pixel values of the slice `hu`."""
    pixels = np.ascontiguousarray(hu, "<i2")
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:16]


def compress_array(array: NDArray, dtype: DTypeLike) -> bytes:
    """Convert `array` to `dtype` and compress it with zlib. The shape is not stored."""
    return zlib.compress(np.ascontiguousarray(array, dtype).data, 1)


def decompress_array(blob: bytes, dtype: DTypeLike, shape: tuple[int, ...]) -> NDArray:
    """Decode a `blob` from `compress_array` to a read-only array of `dtype` and `shape`."""
    has_shape = all(isinstance(length, int) and 0 < length < 2**20 for length in shape)
    require_valid(isinstance(blob, bytes) and has_shape, "an image in it is malformed")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    stream = zlib.decompressobj()
    content = stream.decompress(blob, size + 1)
    require_valid(stream.eof, "an image in it is truncated")  # zlib's checksum is at the end
    return np.frombuffer(content, dtype).reshape(shape)


def require_valid(condition: object, reason: str) -> None:
    """Inside a `Store` transaction, report corruption with `reason` unless `condition` is true."""
    if not condition:
        raise sqlite3.DatabaseError(reason)


@dataclass(frozen=True)
class FileFormat:
    """The schema of one file type. Its SQL is compared verbatim, so it must never be edited.

    Attributes:
        description: Name of the file type in error messages.
        application_id: Identifier in the SQLite header.
        schema: Statements that create version 1.
        upgrades: Statements that convert each version to the next. They may only add tables.
        checksum_columns: Columns that the checksum covers, from version 2.
    """

    description: str
    application_id: int
    schema: tuple[str, ...]
    upgrades: tuple[tuple[str, ...], ...]
    checksum_columns: checksum.Columns

    @property
    def version(self) -> int:
        """The latest version, which is stored as SQLite's `user_version`."""
        return 1 + len(self.upgrades)


class _FileExistsError(StorageError):
    """The path of a new file is already in use."""


class Store:
    """A file that is created by the first write, and reads as empty until then.

    Args:
        path: Location of the file.
        file_format: Its expected format.

    Raises:
        StorageError: The file is corrupt, inaccessible, or of another or a newer format.
    """

    def __init__(self, path: str | Path, file_format: FileFormat) -> None:
        self.path, self._format = Path(path).expanduser(), file_format
        self.check_integrity()

    def check_integrity(self) -> None:
        """Raise `StorageError` if the file is corrupt. Images are verified when they are read."""
        schema, upgrades = self._format.schema, self._format.upgrades
        tables = self._format.checksum_columns
        with self.read_transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            stored = {sql for (sql,) in database.execute("SELECT sql FROM main.sqlite_master")}
            actual = stored & {*schema, *chain(*upgrades)}
            expected = {*schema, *chain(*upgrades[: version - 1])}
            require_valid(version > 0 and actual == expected, "its tables do not match its version")
            for pragma in ("quick_check(1)", *(f"integrity_check({table})" for table in tables)):
                status = database.execute(f"PRAGMA {pragma}").fetchone()
                require_valid(status == ("ok",), "its pages are inconsistent")
            is_intact = version == 1 or checksum.verify_checksum(database, tables)
            require_valid(is_intact, "its values do not match their checksum")

    @contextmanager
    def read_transaction(self) -> Generator[sqlite3.Connection]:
        """Open a connection for queries, with the latest schema. The file is not modified."""
        with self._translate_errors():
            if path_exists(self.path):
                with _open_transaction(self.path, "BEGIN") as database:
                    self._check_header(database)
                    self._upgrade_schema(database, persist=False)
                    yield database
                    return
            with _open_transaction(":memory:", "BEGIN") as database:
                self._create_schema(database)
                yield database

    @contextmanager
    def write_transaction(self, *, upgrade: bool = True) -> Generator[sqlite3.Connection]:
        """Open a connection whose changes are committed atomically at the end of the block.

        Args:
            upgrade: Whether to upgrade the file to the latest version. If False, write only to
                version 1 tables that the checksum does not cover.
        """
        with self._translate_errors():
            if not path_exists(self.path):
                with suppress(_FileExistsError), self.create_transaction():  # may lose a race
                    pass
            with _open_transaction(self.path, "BEGIN IMMEDIATE") as database:
                self._check_header(database)
                if upgrade:
                    self._upgrade_schema(database, persist=True)
                    checksum.install_triggers(database, self._format.checksum_columns)
                yield database

    @contextmanager
    def create_transaction(self) -> Generator[sqlite3.Connection]:
        """Create the file atomically with the block's changes. It never replaces another file."""
        target = self.path.resolve()
        temporary_path = make_temporary_path(target)
        with self._translate_errors():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with _open_transaction(temporary_path, "BEGIN") as database:
                    self._create_schema(database)
                    checksum.install_triggers(database, self._format.checksum_columns)
                    yield database
                try:
                    os.link(temporary_path, target)  # unlike a rename, it fails if `target` exists
                except OSError:  # `target` exists, or the file system has no hard links
                    if path_exists(target):
                        message = f"{self.path} exists already. Choose another name."
                        raise _FileExistsError(message) from None
                    temporary_path.rename(target)
                sync_directory_entry(target)
            finally:
                temporary_path.unlink(missing_ok=True)
                Path(f"{temporary_path}-journal").unlink(missing_ok=True)

    def _check_header(self, database: sqlite3.Connection) -> None:
        (application_id,) = database.execute("PRAGMA application_id").fetchone()
        (version,) = database.execute("PRAGMA user_version").fetchone()
        description = self._format.description
        if self.path.stat().st_size == 0:
            raise StorageError(
                f"{self.path} is empty, so it is not a {description}. Restore a copy, or delete "
                "it to start again."
            )
        if application_id != self._format.application_id:
            raise StorageError(f"{self.path} is not a {description}. It was left untouched.")
        if version > self._format.version:
            raise StorageError(
                f"The {description} {self.path} was saved by a newer release, and was left "
                "untouched. Upgrade napari-covid-severity to open it."
            )

    def _create_schema(self, database: sqlite3.Connection) -> None:
        database.execute(f"PRAGMA application_id = {self._format.application_id}")
        database.execute("PRAGMA user_version = 1")
        for statement in self._format.schema:
            database.execute(statement)
        self._upgrade_schema(database, persist=True)

    def _upgrade_schema(self, database: sqlite3.Connection, *, persist: bool) -> None:
        """Add the tables of later versions: to the file if `persist`, or else as temporary ones."""
        (version,) = database.execute("PRAGMA user_version").fetchone()
        for statement in chain(*self._format.upgrades[version - 1 :]):
            database.execute(statement if persist else statement.replace("TABLE", "TEMP TABLE", 1))
        if persist and version < self._format.version:
            database.execute(f"PRAGMA user_version = {self._format.version}")
            checksum.initialize_checksum(database, self._format.checksum_columns)

    @contextmanager
    def _translate_errors(self) -> Generator[None]:
        subject = f"The {self._format.description} {self.path}"
        try:
            yield
        # isal's stub declares `error` as an instance rather than a class.
        except (OSError, sqlite3.DatabaseError, zlib.error, ValueError) as error:  # ty: ignore[invalid-exception-caught]
            # SQLITE_ERROR, as for a missing column, is caused by the content rather than by I/O.
            is_content_error = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
            if isinstance(error, sqlite3.OperationalError | OSError) and not is_content_error:
                raise StorageError(
                    f"{subject} could not be used ({error}), and is as it was. Check that the "
                    "disk is not full and that you may write there."
                ) from error
            raise StorageError(
                f"{subject} is damaged, or is not a {self._format.description} ({error}). It was "
                "left untouched: restore a copy, or move it away to start again."
            ) from error


@contextmanager
def _open_transaction(path: Path | str, begin_sql: str) -> Generator[sqlite3.Connection]:
    with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as database:
        database.text_factory = bytes.decode  # invalid UTF-8 is then reported as corruption
        database.execute("PRAGMA foreign_keys = ON")
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA trusted_schema = OFF")
        database.execute("PRAGMA temp_store = MEMORY")
        database.execute(begin_sql)
        yield database
        database.execute("COMMIT")  # on an exception, closing the connection rolls back
