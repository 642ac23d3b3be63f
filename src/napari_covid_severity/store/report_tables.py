"""A reading's tables of measurements and report fields, whose values are JSON."""

import json
import sqlite3
from collections.abc import Iterable, Sequence

from ..annotations import MEASUREMENT_KINDS, Measurement, Report, parse_report
from ..errors import StorageError

TABLES = (
    "CREATE TABLE measures (number INTEGER PRIMARY KEY, measure TEXT NOT NULL UNIQUE)",
    "CREATE TABLE report (field TEXT PRIMARY KEY, value TEXT NOT NULL)",
)
CHECKSUM_COLUMNS = {"measures": "number measure", "report": "field value"}
_AXES = 0, 1, 2
Shape = tuple[int, ...]


def read_measurements(database: sqlite3.Connection, shape: Shape) -> tuple[Measurement, ...]:
    """Read the measurements in `database`, oldest first, validated for a scan of `shape`."""
    rows = database.execute("SELECT measure FROM measures ORDER BY number")
    return tuple(_parse_measurement(json.loads(text), shape) for (text,) in rows)


def read_report(database: sqlite3.Connection, shape: Shape) -> Report:
    """Read the report in `database`, validated for a scan of `shape`."""
    rows = database.execute("SELECT field, value FROM report")
    return parse_report(vars(Report()) | {field: json.loads(text) for field, text in rows}, shape)


def check_round_trip(measurements: Iterable[Measurement], report: Report, shape: Shape) -> None:
    """Raise `StorageError` unless `measurements` and `report` would load for a scan of `shape`."""
    try:
        for measurement in measurements:
            _parse_measurement(json.loads(json.dumps(measurement)), shape)
        parse_report(json.loads(json.dumps(vars(report))), shape)
    except (TypeError, ValueError) as error:
        raise StorageError(f"Cannot save that in the reading: {error}.") from error


def update_measurements(
    database: sqlite3.Connection, before: Sequence[Measurement], after: Sequence[Measurement]
) -> None:
    """Write the difference between `before` and `after` to `database`."""
    old, new = ([(_serialize_measurement(item),) for item in items] for items in (before, after))
    database.executemany("DELETE FROM measures WHERE measure = ?", set(old) - set(new))
    added = [row for row in new if row not in old]
    database.executemany("INSERT OR IGNORE INTO measures VALUES (NULL, ?)", added)


def update_report(database: sqlite3.Connection, before: Report, after: Report) -> None:
    """Write the fields that differ between `before` and `after` to `database`."""
    changed = ((name, new) for name, new in vars(after).items() if new != getattr(before, name))
    rows = [(name, json.dumps(new)) for name, new in changed]
    database.executemany("REPLACE INTO report VALUES (?, ?)", rows)


def _serialize_measurement(measurement: Measurement) -> str:
    kind, plane, start, end = measurement
    return json.dumps([kind, plane, [*map(float, start)], [*map(float, end)]])


def _parse_measurement(value: object, shape: Shape) -> Measurement:
    match value:
        case [str(kind), plane, start, end] if kind in MEASUREMENT_KINDS and plane in _AXES:
            points = _parse_point(start, shape), _parse_point(end, shape)
            return Measurement(kind, _AXES.index(plane), *points)
    raise ValueError("expected a measurement to be a ruler or an ellipse, in plane 0, 1 or 2")


def _parse_point(value: object, shape: Shape) -> tuple[float, float, float]:
    match value:
        case [int() | float() as z, int() | float() as y, int() | float() as x] if all(
            -0.5 <= position <= size - 0.5 for position, size in zip((z, y, x), shape, strict=True)
        ):
            return float(z), float(y), float(x)
    raise ValueError(f"expected a measurement's points inside the scan's shape {shape}")
