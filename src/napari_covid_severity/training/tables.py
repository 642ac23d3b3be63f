"""Markdown tables for reports."""

from collections.abc import Iterable, Sequence


def format_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` under `headings`. Floats get three decimals, and NaN becomes n/a."""
    lines = [
        headings,
        ["---"] * len(headings),
        *([_format_cell(value) for value in row] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_cell(value: object) -> str:
    text = format(value, ".3f") if isinstance(value, float) else str(value)
    return "n/a" if text.startswith("nan") else text.removesuffix(" (nan to nan)")
