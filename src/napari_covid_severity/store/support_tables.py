"""A support set's tables, including its undo history."""

import json
import secrets
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from ..classification.grades import GRADES
from ..classification.prototypes import Example
from . import checksum
from .database import FileFormat, compress_array, compute_slice_key, decompress_array, require_valid

_MAX_UNDO_DEPTH = 100
FORMAT = FileFormat(
    "support set",
    application_id=0x43565353,
    schema=(
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "CREATE TABLE pictures (key TEXT PRIMARY KEY, rows INT, columns INT, hu BLOB NOT NULL)",
        "CREATE TABLE examples (key TEXT PRIMARY KEY REFERENCES pictures,"
        " label TEXT NOT NULL, added_by TEXT NOT NULL, added_at TEXT NOT NULL)",
        # `model` is the model's hash, followed by the masks key if there are masks.
        "CREATE TABLE embeddings (key TEXT REFERENCES pictures ON DELETE CASCADE,"
        " model TEXT, vector BLOB NOT NULL, PRIMARY KEY (key, model))",
        # The state of each example before a change. A null label means that it was absent.
        "CREATE TABLE history (change INT, key TEXT REFERENCES pictures,"
        " label TEXT, added_by TEXT, added_at TEXT, PRIMARY KEY (change, key))",
        "CREATE INDEX history_keys ON history (key)",
    ),
    upgrades=(
        (
            "CREATE TABLE origins (key TEXT PRIMARY KEY REFERENCES pictures ON DELETE CASCADE,"
            " scan TEXT NOT NULL, slice INT, masks_key TEXT NOT NULL, masks BLOB)",
            "CREATE TABLE origin_history (change INT, key TEXT REFERENCES pictures ON DELETE"
            " CASCADE, scan TEXT, slice INT, masks_key TEXT, masks BLOB,"
            " PRIMARY KEY (change, key))",
            # Change numbers are reused after an undo, so a random token identifies a change.
            "CREATE TABLE changes (change INTEGER PRIMARY KEY, token TEXT NOT NULL)",
            checksum.TABLE,
        ),
    ),
    # Image keys and masks keys are already checksums, and each embedding has its own CRC.
    checksum_columns={
        "settings": "name value",
        "examples": "key label added_by added_at",
        "history": "change key label added_by added_at",
        "origins": "key scan slice masks_key",
        "origin_history": "change key scan slice masks_key",
        "changes": "change token",
    },
)


class SliceImage(NamedTuple):
    """An axial slice in HU and, if they are final, its stacked lung and lesion masks."""

    hu: NDArray
    masks: NDArray | None = None


class Origin(NamedTuple):
    """An image's scan fingerprint and slice index, and the compressed masks that the reader saw."""

    scan: str = ""
    slice: int | None = None
    masks_key: str = ""
    masks: bytes | None = None


def compute_masks_key(masks: Iterable[NDArray] | None) -> str:
    """Identify a slice's lung and lesion `masks` by CRC, which is fast enough for every stroke."""
    images = () if masks is None else masks
    return "".join(f"{crc32(np.ascontiguousarray(image, np.uint8)):08x}" for image in images)


class Settings(NamedTuple):
    """A set's class names, and whether it includes the model's bundled examples."""

    classes: tuple[str, ...]
    bundled: bool


def read_settings(database: sqlite3.Connection) -> Settings:
    """Read and validate the settings in `database`, with defaults for those not stored."""
    rows = database.execute("SELECT name, CAST(coalesce(value, '') AS TEXT) FROM settings")
    stored = {name: json.loads(text) for name, text in rows}
    classes, bundled = stored.pop("classes", list(GRADES)), stored.pop("bundled", True)
    are_names = isinstance(classes, list) and all(isinstance(name, str) for name in classes)
    require_valid(are_names, "its classes are not a list of names")
    require_valid(2 <= len(set(classes)) == len(classes) <= 9, "it lacks 2 to 9 distinct classes")
    require_valid(not stored and bundled in (True, False), "its settings are malformed")
    return Settings(tuple(classes), bool(bundled))


def write_setting(database: sqlite3.Connection, name: str, value: object) -> None:
    """Store `value` in `database` as the field `name` of `Settings`."""
    database.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))


def read_examples(database: sqlite3.Connection) -> list[Example]:
    """Read and validate the examples in `database`, oldest first."""
    query = (
        "SELECT key, label, 'user', added_by, added_at, coalesce(scan, ''), slice,"
        " coalesce(masks_key, '') FROM examples LEFT JOIN origins USING (key)"
        " ORDER BY examples.rowid"
    )
    rows, classes = database.execute(query).fetchall(), read_settings(database).classes
    require_valid({row[1] for row in rows} <= {*classes}, "an example has an unknown label")
    require_valid({type(v) for row in rows for v in row[:5]} <= {str}, "an example is malformed")
    return [Example(*row) for row in rows]


class CompressedImage(NamedTuple):
    """A row of the `pictures` table, with its origin."""

    key: str
    rows: int
    columns: int
    hu: bytes
    origin: Origin

    def decompress(self) -> SliceImage:
        """Decode the pixels and masks, and verify them against their keys."""
        hu, origin = decompress_array(self.hu, "<i2", (self.rows, self.columns)), self.origin
        masks = decompress_array(origin.masks, np.uint8, (2, *hu.shape)) if origin.masks else None
        is_valid = (compute_slice_key(hu), compute_masks_key(masks)) == (self.key, origin.masks_key)
        require_valid(is_valid, f"the image {self.key} does not match its checksum")
        return SliceImage(hu, masks)


def read_compressed_image(database: sqlite3.Connection, key: str) -> CompressedImage | None:
    """Read the image `key` from `database`, or return None if it is absent."""
    row = database.execute("SELECT * FROM pictures WHERE key = ?", (key,)).fetchone()
    return row and CompressedImage._make((*row, read_origin(database, key)))


def read_origin(database: sqlite3.Connection, key: str) -> Origin:
    """Read the origin of the image `key` from `database`. It is empty if none is stored."""
    query = "SELECT scan, slice, masks_key, masks FROM origins WHERE key = ?"
    return Origin(*database.execute(query, (key,)).fetchone() or ())


def insert_image(database: sqlite3.Connection, hu: NDArray) -> str:
    """Store the slice `hu` in `database` unless it is present, and return its key."""
    key = compute_slice_key(hu)
    row = key, *hu.shape, compress_array(hu, "<i2")
    database.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", row)
    return key


def copy_image(source: sqlite3.Connection, target: sqlite3.Connection, key: str) -> CompressedImage:
    """Copy the pixels of the image `key` from `source` to `target`, without verifying them."""
    image = read_compressed_image(source, key)
    require_valid(image, "an example lacks its image")
    assert image
    target.execute("INSERT OR IGNORE INTO pictures VALUES (?, ?, ?, ?)", image[:4])
    return image


def write_origin(database: sqlite3.Connection, key: str, origin: Origin) -> None:
    """Set the `origin` of the image `key` in `database`."""
    database.execute("REPLACE INTO origins VALUES (?, ?, ?, ?, ?)", (key, *origin))


def _write_example(database: sqlite3.Connection, key: str, example: Example | None) -> None:
    if example:
        row = key, example.label, example.added_by, example.added_at
        database.execute("REPLACE INTO examples VALUES (?, ?, ?, ?)", row)
    else:
        database.execute("DELETE FROM examples WHERE key = ?", (key,))


class Change:
    """A new entry in the undo history of `database`. Entries beyond the depth limit are deleted."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        query = "SELECT coalesce(max(change), 0) + 1 FROM history"
        (self._number,) = database.execute(query).fetchone()
        delete_history(database, 0, self._number - _MAX_UNDO_DEPTH)
        self.token = secrets.token_hex(8)
        database.execute("REPLACE INTO changes VALUES (?, ?)", (self._number, self.token))

    def set_example(self, key: str, example: Example | None, origin: Origin | None = None) -> None:
        """Write an example, and record its previous state in the history.

        Args:
            key: Key of an image that is already stored.
            example: The new label and author, or None to remove the example.
            origin: The new origin, or None to leave it unchanged.
        """
        database, entry = self.database, (self._number, key)
        query = "SELECT label, added_by, added_at FROM examples WHERE key = ?"
        before = database.execute(query, (key,)).fetchone() or (None,) * 3
        database.execute("INSERT OR IGNORE INTO history VALUES (?, ?, ?, ?, ?)", (*entry, *before))
        _write_example(database, key, example)
        if origin:
            row = *entry, *read_origin(database, key)
            database.execute("INSERT OR IGNORE INTO origin_history VALUES (?, ?, ?, ?, ?, ?)", row)
            write_origin(database, key, origin)


def read_changes(database: sqlite3.Connection) -> dict[int, str | None]:
    """Return each change's token in `database` by number, newest first; None for format 1."""
    query = "SELECT DISTINCT change, token FROM history LEFT JOIN changes USING (change)"
    return dict(database.execute(f"{query} ORDER BY change DESC"))


def undo_change(database: sqlite3.Connection, change: int) -> dict[str, str | None]:
    """Undo the change numbered `change` in `database`, and return the restored labels by key.

    An example that a later change modified is left as it is; undoing that change reverts both.
    """
    query = "SELECT key, label, added_by, added_at FROM history WHERE change = ?"
    labels, allowed = {}, {None, *read_settings(database).classes}
    for key, label, *authorship in database.execute(query, (change,)).fetchall():
        require_valid(label in allowed, "its history has an unknown label")
        origin = database.execute(
            "SELECT scan, slice, masks_key, masks FROM origin_history WHERE change = ? AND key = ?",
            (change, key),
        ).fetchone()
        query = "SELECT min(change) FROM history WHERE change > ? AND key = ?"
        (later,) = database.execute(query, (change, key)).fetchone()
        if later:
            row = later, key, label, *authorship
            database.execute("REPLACE INTO history VALUES (?, ?, ?, ?, ?)", row)
            if origin:
                row = later, key, *origin
                database.execute("REPLACE INTO origin_history VALUES (?, ?, ?, ?, ?, ?)", row)
        else:
            if origin:
                write_origin(database, key, Origin(*origin))
            _write_example(database, key, label and Example(key, label, "user", *authorship))
            labels[key] = label
    delete_history(database, change, change)
    return labels


def delete_history(database: sqlite3.Connection, first: int, last: int) -> None:
    """Delete changes `first` to `last` (inclusive) from `database`, and any orphaned images."""
    condition = "WHERE change BETWEEN ? AND ?"
    keys = database.execute(f"SELECT key FROM history {condition}", (first, last)).fetchall()
    for table in ("history", "origin_history", "changes"):
        database.execute(f"DELETE FROM {table} {condition}", (first, last))
    database.executemany(
        "DELETE FROM pictures WHERE key = :key"
        " AND NOT EXISTS (SELECT 1 FROM examples WHERE key = :key)"
        " AND NOT EXISTS (SELECT 1 FROM history WHERE key = :key)",
        [{"key": key} for (key,) in keys],
    )
