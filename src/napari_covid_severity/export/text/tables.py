"""Tables of regional measurements, shared by the viewer, the terminal and the PDF."""

from itertools import zip_longest

from ...lobes.estimation import LOBE_NAMES
from ...measurement.regions import REGION_NAMES, Region, Regions

Rows = list[list[str]]  # the first row contains the headings
NO_VALUE = "\N{EN DASH}"
_ESTIMATE_FOOTNOTE = "* Estimated, mainly from the lungs' shape."


def build_region_rows(regions: Regions) -> Rows:
    """Build a table with a row for each of `regions`.

    The second line of a heading is its unit. Every percentage is relative to the region's lung
    volume, so ground glass and consolidation sum to the involvement.
    """
    rows = [_format_region_cells(region) for region in regions.by_key.values()]
    columns = {heading: [row[heading] for row in rows] for heading in rows[0]}
    return build_rows(list(regions.by_key), columns, regions.lobes_estimated)


def _format_region_cells(region: Region) -> dict[str, str]:
    involvement, consolidation = region.involvement_percent, region.consolidation_of_lung_percent
    ground_glass = None if involvement is None else involvement - (consolidation or 0)
    return {
        "Involved\n% of lung": format_amount(involvement, 1),
        "Ground glass\n% of lung": format_amount(ground_glass, 1),
        "Consolidation\n% of lung": format_amount(consolidation, 1),
        "Opacity\nmL": format_amount(region.involvement_ml, 0),
        "Lung\nmL": format_amount(region.lung_ml, 0),
        "Opacity\nHU": format_cell(region.lesion_mean_hu if involvement else None, "z.0f"),
        "Lung\nHU": format_cell(region.lung_mean_hu, "z.0f"),
        "Score\nof 5": format_cell(region.score, "d"),
    }


def format_amount(value: float | None, decimals: int) -> str:
    """Format `value` with `decimals` decimal places.

    A nonzero value that rounds to zero becomes, for example, "<0.1", because any involvement
    gives a lobe a nonzero score.
    """
    text = format_cell(value, f".{decimals}f")
    return f"<{10**-decimals}" if value and not float(text) else text


def format_table(rows: Rows) -> str:
    """Format `rows` as aligned plain text, followed by their footnotes."""
    headings = zip_longest(*(heading.split("\n") for heading in rows[0]), fillvalue="")
    table = [*headings, *rows[1:]]
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    padded = ([name.ljust(name_width), *map(str.rjust, cells, widths)] for name, *cells in table)
    return "\n".join([*map("  ".join, padded), *get_footnotes(rows)]).replace(NO_VALUE, "-")


def get_footnotes(rows: Rows) -> list[str]:
    """Return the footnotes that must be displayed with `rows`."""
    return [_ESTIMATE_FOOTNOTE] if any(name.endswith("*") for name, *_ in rows) else []


def format_cell(value: float | None, format_spec: str) -> str:
    """Format `value` with `format_spec`, or return `NO_VALUE` for None."""
    return NO_VALUE if value is None else format(value, format_spec)


def build_rows(keys: list[str], columns: dict[str, list[str]], lobes_estimated: bool) -> Rows:
    """Build a table from columns, with the region names first.

    Args:
        keys: Region key of each row.
        columns: Cells by heading. A column of only `NO_VALUE` is omitted.
        lobes_estimated: Whether to mark the lobes' names with an asterisk.
    """
    columns = {heading: cells for heading, cells in columns.items() if set(cells) != {NO_VALUE}}
    names = [REGION_NAMES[key] + "*" * (lobes_estimated and key in LOBE_NAMES) for key in keys]
    return [["Region", *columns], *map(list, zip(names, *columns.values(), strict=True))]
