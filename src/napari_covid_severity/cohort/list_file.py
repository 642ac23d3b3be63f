"""Cohort list files: one path per line, or a table with a column of paths."""

from pathlib import Path

from ..scan import ScanError
from ..scan.readers import table
from .entries import CohortEntry


def read_list_file(path: Path) -> list[CohortEntry]:
    """Read the list at `path`. Relative entries are resolved against its directory.

    Raises:
        ScanError: The list cannot be parsed, or none of its scans exists.
    """
    rows = table.read_table(path, used_columns=("series", "lobe"))
    entries = _read_path_lines(path) if rows is None else [_parse_row(row, path) for row in rows]
    if not any(table.exists(entry.source) for entry in entries):
        raise ScanError(
            "The list names no scan that exists. Give one path a line, or a table with a column "
            "headed 'path'. Relative paths start at the list's folder."
        )
    return entries


def _parse_row(row: table.TableRow, list_path: Path) -> CohortEntry:
    series, lobes = row.cells.get("series", ""), row.cells.get("lobe")
    if (number := table.parse_integer(series)) is not None:
        series = str(number)
    lobes_path = table.resolve_table_path(lobes, list_path) if lobes else None
    return CohortEntry(row.scan, series or None, lobes_path)


def _read_path_lines(list_path: Path) -> list[CohortEntry]:
    lines = table.read_text(list_path).split("\n")
    names = [name for line in lines if (name := _clean_line(line, list_path))]
    paths = [table.resolve_table_path(name, list_path) for name in names]
    for index, (name, path) in enumerate(zip(names, paths, strict=True)):
        # A line such as "scans" may be a heading, the parent of the later paths, or a scan.
        if table.exists(path) and not any(path in later.parents for later in paths[index + 1 :]):
            break
        if table.normalize_heading(name) in table.PATH_HEADINGS:
            paths = paths[index + 1 :]
            break
    return [CohortEntry(path) for path in paths]


def _clean_line(line: str, list_path: Path) -> str:
    """Strip spreadsheet quoting and separators. Return "" for a comment or a line with no path."""
    line = line.strip()
    if not line or table.exists(table.resolve_table_path(line, list_path)):
        return line
    line = line.rstrip(table.SEPARATORS + " ")
    if line.startswith('"'):
        line = line.removeprefix('"').removesuffix('"').replace('""', '"').strip()
    return "" if line.startswith("#") or table.is_summary_cell(line, list_path) else line
