"""A checksum over a file's rows. SQLite has none, and one corrupt byte can turn CT-1 into CT-3.

The total is the sum of per-row CRCs. A write therefore updates it incrementally, and cannot mask
earlier corruption.
"""

import sqlite3
from collections.abc import Mapping

from isal.isal_zlib import crc32

Columns = Mapping[str, str]  # table name -> space-separated column names
TABLE = "CREATE TABLE seal (total INT NOT NULL)"


def initialize_checksum(database: sqlite3.Connection, tables: Columns) -> None:
    """Store the checksum of the current rows of `tables` in `database`."""
    database.execute("DELETE FROM seal")
    database.execute("INSERT INTO seal VALUES (?)", (_compute_total(database, tables),))


def install_triggers(database: sqlite3.Connection, tables: Columns) -> None:
    """Update the checksum on every write to `tables` through the connection `database`."""
    database.create_function("crc32", 1, crc32)
    database.execute("PRAGMA recursive_triggers = ON")  # or REPLACE skips the DELETE trigger
    for table, columns in tables.items():
        new, old = f"+ {_format_crc_sql('new', columns)}", f"- {_format_crc_sql('old', columns)}"
        for event, change in (("INSERT", new), ("DELETE", old), ("UPDATE", new + old)):
            database.execute(
                f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table}"
                f" BEGIN UPDATE seal SET total = total {change}; END"
            )


def verify_checksum(database: sqlite3.Connection, tables: Columns) -> bool:
    """Return whether the checksum stored in `database` matches the rows of `tables`."""
    stored = database.execute("SELECT total FROM seal").fetchall()
    return stored == [(_compute_total(database, tables),)]


def _compute_total(database: sqlite3.Connection, tables: Columns) -> int:
    database.create_function("crc32", 1, crc32)
    queries = (f"SELECT sum({_format_crc_sql(name, tables[name])}) FROM {name}" for name in tables)
    return sum(database.execute(query).fetchone()[0] or 0 for query in queries)


def _format_crc_sql(row: str, columns: str) -> str:
    values = " || ',' || ".join(f"quote({row}.{column})" for column in columns.split())
    return f"crc32(CAST({values} AS BLOB))"
