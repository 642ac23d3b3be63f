"""Reader for CSV and spreadsheet tables with one row per scan: cohorts and training data."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from ...filesystem import make_absolute
from ..errors import ScanError, translate_parser_errors

MAX_TABLE_BYTES = 2**26
SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WORKBOOK_MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
# In order of precedence, if several of these columns name existing files.
PATH_HEADINGS = (
    *("path", "filepath", "scanpath", "file", "filename"),
    *("scan", "image", "ct", "source", "folder"),
)
_SYNONYMS = {
    **{name: (name, f"{name}s") for name in (*PATH_HEADINGS, "lobe", "lesion", "lung")},
    "patient": ("patient", "patientid", "subject"),
    "label": ("grade", "label", "class", "stage"),
    "percent": ("percent", "percentage"),
}
_SUMMARY = re.compile(r"(grand )?(totals?|sum|summe|gesamt|mean|average):?|```\w*|[-=_*%]+", re.I)
_NULL_VALUES = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan"}  # as written by R, Excel and pandas
_COLUMN_BY_SYNONYM = {synonym: name for name in _SYNONYMS for synonym in _SYNONYMS[name]}

type _Lines = list[tuple[int, list[str]]]  # each line's number and cells


class TableRow(NamedTuple):
    """One row of a table.

    Attributes:
        line: Line number in the file, from 1.
        scan: Absolute path of the scan.
        cells: Cell text, keyed by normalized heading.
    """

    line: int
    scan: Path
    cells: dict[str, str]


def normalize_heading(heading: str) -> str:
    """Map `heading` to its column name, ignoring case and punctuation and resolving synonyms.

    Slashes are kept, so that a path such as `./scan` is not mistaken for a heading.
    """
    name = re.sub(r"[^\w/]|_", "", heading).casefold()
    return _COLUMN_BY_SYNONYM.get(name, name)


def read_text(path: Path) -> str:
    """Decode the text file at `path`, or convert a workbook's sheet to tab-separated text."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ScanError(f"The table is too large: the limit is {MAX_TABLE_BYTES >> 20} MiB.")
    if (data := path.read_bytes()).startswith(_WORKBOOK_MAGIC):
        return _convert_workbook(data)
    from charset_normalizer import from_bytes

    # A short table has too few characters for detection, so use the first valid encoding.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=99, preemptive_behaviour=False)
    best = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if best is None or "\0" in (text := str(best)):
        raise ScanError("This is not a table. Save it as CSV UTF-8, or as an Excel workbook.")
    return io.StringIO(text, newline=None).read()


def _convert_workbook(data: bytes) -> str:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    corruption_error = ScanError(
        "The workbook is damaged, has a password, or is no workbook. Save it again, or as CSV."
    )
    with translate_parser_errors("The workbook", corruption_error):
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = [
            book.get_sheet_by_name(info.name, load_merged_cells=False)
            for info in book.sheets_metadata
            if info.visible == SheetVisibleEnum.Visible
        ]
        rows_by_sheet = [sheet.to_python(skip_empty_area=False) for sheet in sheets]
    texts = [_format_rows(rows) for rows in rows_by_sheet if rows]
    tables = [text for text in texts if _split_at_header(text, set())] or texts[:1] or [""]
    if len(tables) > 1:
        raise ScanError("The workbook has a table of scans on several sheets. Keep or save one.")
    return tables[0]


def _format_rows(rows: Sequence[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
        [f"{cell:.15g}" if isinstance(cell, float) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def read_table(
    path: Path, used_columns: Collection[str], required_columns: Collection[str] = ()
) -> list[TableRow] | None:
    """Read the rows below the header, or return None if the file has no header.

    The header is the first line with at least two headings, one of them in `PATH_HEADINGS`.

    Args:
        path: CSV file or workbook.
        used_columns: Normalized names of the columns that must not be duplicated.
        required_columns: Normalized names of the columns that the header must have.
    """
    if (table := _split_at_header(read_text(path), set(required_columns))) is None:
        return None
    names, lines = table
    records = list(_iter_records(names, lines))

    def has_existing_file(name: str) -> bool:
        return any(row[name] and exists(resolve_table_path(row[name], path)) for _, row in records)

    path_column = max((name for name in PATH_HEADINGS if name in names), key=has_existing_file)
    for name in (path_column, *used_columns):
        if names.count(name) > 1:
            headings = " or ".join(_SYNONYMS.get(name, [name]))
            raise ScanError(f"The table has two columns headed {headings}. Remove or rename one.")
    rows = []
    for line, row in records:
        if is_summary_cell(row[path_column] or next(filter(None, row.values()), ""), path):
            continue
        if not row[path_column]:
            raise ScanError(f"Line {line} of the table has no path. Add it, or remove the line.")
        nulls = {name: "" for name in row if row[name] in _NULL_VALUES and name != "patient"}
        rows.append(TableRow(line, resolve_table_path(row[path_column], path), row | nulls))
    return rows


def resolve_table_path(cell: str, table_path: Path) -> Path:
    """Return the absolute path in `cell`, resolved against the directory of `table_path`."""
    posix = cell.replace("\\", "/")
    # macOS stores accented file names in decomposed form.
    variants = dict.fromkeys((cell, posix, normalize("NFC", posix), normalize("NFD", posix)))
    expanded = map(os.path.expanduser, variants)  # unlike Path.expanduser, it never raises
    paths = [make_absolute(table_path.parent / variant) for variant in expanded]
    return next(filter(exists, paths), paths[0])


def is_summary_cell(cell: str, table_path: Path) -> bool:
    """Return whether a cell is a total's label, a rule, a unit or a code fence, and not a path.

    Args:
        cell: Text in the path column.
        table_path: The table file, against which a path is resolved.
    """
    return bool(_SUMMARY.fullmatch(cell)) and not exists(resolve_table_path(cell, table_path))


def parse_integer(cell: str) -> int | None:
    """Parse `cell` as an integer in any spreadsheet notation, or return None.

    >>> [parse_integer(cell) for cell in ("3", "3.0", "3E+00", "1,200", "-1 024", "3.5", "1.2.840")]
    [3, 3, 3, 1200, -1024, None, None]
    """
    text = normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    # "1.000" is ambiguous: one, or one thousand.
    if re.fullmatch(r"-?[1-9]\d{0,2}( \d{3}|[.,](?!000)\d{3})", text):
        text = re.sub(r"[ .,]", "", text)
    if not re.fullmatch(r"-?\d{1,12}([.,](0{1,2}|0{4,}))?|\d([.,]\d+)?[eE]\+?0\d", text):
        return None
    return int(number) if (number := float(text.replace(",", "."))).is_integer() else None


def exists(path: Path) -> bool:
    """Return whether `path` exists. An invalid or inaccessible path gives False."""
    return os.path.exists(path)  # noqa: PTH110, never raises


def _split_at_header(text: str, required: set[str]) -> tuple[list[str], _Lines] | None:
    """Return the column names and the lines below them, trying each separator."""
    quote_error = ScanError("The table has an unclosed quotation mark. Close it, or remove it.")
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise quote_error from error
        for start, (_, cells) in enumerate(lines, start=1):
            names = [normalize_heading(cell) for cell in cells]
            if sum(map(bool, cells)) > 1 and required <= {*names} and {*names} & {*PATH_HEADINGS}:
                if text.count('"') % 2:  # the following rows would be parsed as one cell
                    raise quote_error
                return names, lines[start:]
    return None


def _iter_records(names: list[str], lines: _Lines) -> Iterator[tuple[int, dict[str, str]]]:
    for line, cells in lines:
        if not any(cells) or cells[0].startswith("# ") or [*map(normalize_heading, cells)] == names:
            continue  # a blank line, a comment, or a repeated header
        if any(cells[len(names) :]):
            raise ScanError(
                f"Line {line} of the table has more cells than headings. Put quotation marks "
                "around a value that holds the separator."
            )
        yield line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
