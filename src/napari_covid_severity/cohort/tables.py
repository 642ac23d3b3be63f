"""The CSV tables of a cohort: one row per scan, and one row per slice."""

import csv
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..errors import ExportError
from ..export.path_validation import (
    OptionalPaths,
    check_inputs_not_overwritten,
    check_output_directory,
)
from ..export.result_directory import describe_failures
from ..export.text.findings import format_slice_ranges
from ..filesystem import path_exists, remove_file, write_atomically
from ..measurement.regions import REGION_NAMES, WHOLE_LUNG_FIELDS, Region
from ..results.result import SIDES

SCANS_TABLE, SLICES_TABLE = "scans.csv", "slices.csv"
KEY_COLUMNS = ("name", "source", "series")
_ID_COLUMNS = ("number", "source")
_GRADE_COLUMNS = (
    *("grade", "mask_grade", "reader_grade", "no_grade_reason"),
    *("severity_score", "lobe_source"),
)
_SLICE_COLUMNS = (
    *(*_ID_COLUMNS, "index", "position_mm"),
    *("grade", "model_grade", "reader_grade", "involvement_percent"),
)
# Whole lungs come first, since most users need no other region.
_REGION_FIELDS = [
    (key, field.name)
    for key in sorted(REGION_NAMES, key=lambda key: "_" in key)
    for field in fields(Region)
    if field.name != "score" or key.endswith("lobe")
    if field.name not in WHOLE_LUNG_FIELDS or key in SIDES
]
_SCAN_COLUMNS = (
    *_ID_COLUMNS,
    *("series", "status", "error", *_GRADE_COLUMNS, "moved_fissures", "consolidation_split"),
    *("slices", "corrected_slices", "slices_to_check", "warnings"),
    *("model", "support_set", "folder"),
    *(f"{key}_{name}" for key, name in _REGION_FIELDS),
    *(f"{side}_effusion_ml" for side in SIDES),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")


@contextmanager
def open_table(path: Path, columns: Sequence[str]) -> Generator[Callable[[Mapping], None]]:
    """Write a CSV file atomically.

    Args:
        path: Output file. It appears when the context exits without an error.
        columns: Column names, in order.

    Yields:
        A function that writes one row from a mapping of column name to value.
    """
    # Excel needs the byte order mark to detect UTF-8.
    with (
        write_atomically(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, columns))
        yield lambda row: writer.writerow(_escape_formula(row.get(column)) for column in columns)


def check_table_paths(output_directory: Path, inputs: OptionalPaths) -> None:
    """Raise `ExportError` unless the tables can be written without replacing a user's file.

    Args:
        output_directory: The cohort's output directory.
        inputs: Files that the run reads.
    """
    check_output_directory(output_directory)
    paths = output_directory / SCANS_TABLE, output_directory / SLICES_TABLE
    for path in paths:
        if not _is_replaceable(path, _ID_COLUMNS):
            raise ExportError(
                f"The output folder has a {path.name} of your own, which this run would "
                "replace. Move it, or choose another folder."
            )
    check_inputs_not_overwritten(paths, inputs, "The cohort's table")


def check_key_path(path: Path, inputs: OptionalPaths, results_directory: Path) -> None:
    """Raise `ExportError` if the key file would replace anything but an earlier key file.

    Args:
        path: Key file to write.
        inputs: Files that the run reads.
        results_directory: Parent of the scans' output directories.
    """
    check_output_directory(path.parent, "The key's folder")
    check_inputs_not_overwritten([path], inputs, "The key")
    key, root = path.resolve(), results_directory.parent.resolve()
    is_table = key.parent == root and key.name.lower() in (SCANS_TABLE, SLICES_TABLE)
    if is_table or root.is_relative_to(key) or key.is_relative_to(results_directory.resolve()):
        raise ExportError("The key would take the place of a result. Give it another name.")
    if not _is_replaceable(path, KEY_COLUMNS):
        raise ExportError("The key would replace something that is no key. Give it another name.")


def _is_replaceable(path: Path, first_columns: Sequence[str]) -> bool:
    """Return whether `path` is missing, empty, or a table that starts with `first_columns`."""
    if not path.is_file():
        return not path_exists(path)
    expected_prefix = ",".join(first_columns).encode("utf-8-sig")
    with path.open("rb") as file:
        return file.read(len(expected_prefix)) in (expected_prefix, b"")


def read_failed_sources(output_directory: Path) -> list[Path]:
    """Return the sources of the error rows in `output_directory`; they have no result directory."""
    path = output_directory / SCANS_TABLE
    if not (path.is_file() and _is_replaceable(path, _ID_COLUMNS)):
        return []
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return [Path(row["source"]) for row in csv.DictReader(file) if row.get("status") == "error"]


def remove_tables(output_directory: Path) -> None:
    """Delete the tables in `output_directory`, so that an interrupted run leaves no stale ones."""
    remove_file(output_directory / SCANS_TABLE)
    remove_file(output_directory / SLICES_TABLE)


def write_tables(
    output_directory: Path, records: Iterable[dict[str, Any]], classes: Sequence[str]
) -> None:
    """Write `scans.csv` and `slices.csv`.

    Args:
        output_directory: The cohort's output directory.
        records: One JSON object per scan, as `--json` prints it. They are consumed one at a time.
        classes: Class names, each of which gets a distance column and a probability column.
    """
    class_columns = [f"{kind}_{name}" for kind in ("distance", "probability") for name in classes]
    with (
        open_table(output_directory / SCANS_TABLE, _SCAN_COLUMNS) as add_scan,
        open_table(output_directory / SLICES_TABLE, (*_SLICE_COLUMNS, *class_columns)) as add_slice,
    ):
        for number, record in enumerate(records, start=1):
            ids = {"number": number, "source": record["source"]}
            add_scan(ids | _build_scan_row(record))
            for row in record.get("slices", ()):
                distances = {f"distance_{name}": d for name, d in row["distances"].items()}
                scores = {f"probability_{name}": p for name, p in row["probabilities"].items()}
                add_slice(ids | row | distances | scores)


def _build_scan_row(record: dict[str, Any]) -> dict[str, object]:
    if "error" in record:
        return {"status": "error", "error": record["error"]}
    regions = record["regions"]
    return {
        **{name: record[name] for name in ("series", *_GRADE_COLUMNS, "consolidation_split")},
        **{f"{key}_{name}": regions.get(key, {}).get(name) for key, name in _REGION_FIELDS},
        **{f"{side}_effusion_ml": ml for side, ml in record.get("effusion_ml", {}).items()},
        "status": "graded",
        "error": describe_failures(record),
        "slices": len(record["slices"]),
        "corrected_slices": len(record["corrected_slices"]),
        "warnings": " ".join(record["warnings"]),
        "moved_fissures": ", ".join(record["moved_fissures"]),
        # "slices 3-5", because a spreadsheet parses a bare "3-5" as a date.
        "slices_to_check": format_slice_ranges(record["slices_to_check"]),
        "model": record["model"]["hash"],
        "support_set": record["support_set"]["hash"],
        "folder": "/".join(Path(record["folder"]).parts[-2:]),
    }


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Numbers are unchanged."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
