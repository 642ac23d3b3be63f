"""Parse a table of scans or slices into cases."""

from pathlib import Path
from unicodedata import normalize

from ...scan import ScanError
from ...scan.readers.table import TableRow, exists, parse_integer, read_table, resolve_table_path
from .case import Case, DataError, normalize_identifier

_COLUMNS = ("patient", "label", "percent", "slice", "lesion", "lung")


def read_table_cases(path: Path) -> list[Case]:
    """Return a case for each row of the table at `path`; raise `DataError` for an invalid row."""
    try:
        rows = read_table(path, _COLUMNS, required_columns=["patient"])
    except ScanError as error:
        raise DataError(f"{path}: {error}") from error
    if rows is None:
        raise DataError(
            f"{path} needs a row of headings with 'patient' and 'scan' (or 'image'), separated by "
            "commas, semicolons or tabs. Without patients, no split could keep them apart."
        )
    cases = []
    for row in rows:
        try:
            cases.append(_parse_case(row, path))
        except DataError as error:
            raise DataError(f"{path}, line {row.line}: {error}") from None
    percents = [case.percent for case in cases if case.percent]
    if percents and max(percents) <= 1 and min(percents) < 1:
        raise DataError(f"{path}: no percent is above 1. Write a quarter as 25, not as 0.25.")
    return cases


def _parse_case(row: TableRow, table: Path) -> Case:
    cells = row.cells
    masks = {
        name: resolve_table_path(cells[name], table)
        for name in ("lesion", "lung")
        if cells.get(name)
    }
    for name, path in ({"scan": row.scan} | masks).items():
        if not exists(path):
            raise DataError(f"there is no {name} at {path}.")
    if not (patient := normalize_identifier(cells["patient"])):
        raise DataError("the patient is empty. Fill it in on every row.")
    index = _parse_integer(
        cells.get("slice"), "a slice number, counted from 0 at the head", minimum=0
    )
    return Case(
        row.scan,
        patient,
        cells.get("label", ""),
        _parse_percent(cells["percent"]) if cells.get("percent") else None,
        index,
        masks.get("lesion"),
        masks.get("lung"),
        true_axes=cells.get("trueaxes") or None,
        orientation=cells.get("orientation") or None,
        intercept=_parse_integer(
            cells.get("intercept"), "an intercept such as -1024", minimum=-(2**15)
        ),
        reading=resolve_table_path(cells["reading"], table) if cells.get("reading") else None,
        cells=cells,
    )


def _parse_integer(cell: str | None, expected: str, minimum: int) -> int | None:
    if not cell:
        return None
    if (number := parse_integer(cell)) is None or number < minimum:
        raise DataError(f"expected {expected}; got {cell!r}.")
    return number


def _parse_percent(cell: str) -> float:
    # No percent reaches a thousand, so a comma can only be a decimal one.
    text = normalize("NFKC", cell).removesuffix("%").replace(",", ".")
    try:
        if 0 <= (percent := float(text)) <= 100:
            return percent
    except ValueError:
        pass
    raise DataError(f"expected a percent from 0 to 100, got {cell!r}.")
