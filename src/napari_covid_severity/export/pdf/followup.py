"""The PDF report that compares two or more scans of one patient."""

from pathlib import Path

from reportlab.platypus import Flowable

from ...followup.comparison import FollowUp
from ..anonymization import anonymize_follow_up
from ..figures.change_map import CHANGE_LEGEND, ChangeMapRenderer, select_change_levels
from ..figures.plot_data import compute_trend_series, get_trend_axis_title
from ..naming import get_display_source
from ..path_validation import check_inputs_not_overwritten
from ..text import findings
from ..text.followup import (
    build_change_rows,
    format_follow_up_paragraph,
    get_change_volume_footnotes,
)
from ..text.tables import get_footnotes
from . import layout
from .layout import CONTENT_WIDTH, build_heading, build_note, build_paragraph
from .plots import build_involvement_plot

_TITLE = "Chest CT follow-up: extent of lung involvement"
_MASK_LEGEND = "The lungs and their opacities are outlined."
_PLOT_WIDTH = 197
_MAX_SCANS_BESIDE_PLOT = 2  # with more scans, the table needs the full page width


def write_follow_up_report(
    follow_up: FollowUp, path: str | Path, *, anonymous: bool = False
) -> None:
    """Write the one-page follow-up report. Raises `ExportError` if that would overwrite a scan.

    Args:
        follow_up: Comparison to report.
        path: Output file.
        anonymous: Whether to omit patient identifiers, source paths and free text.
    """
    sources = [result.scan.source for result in follow_up.results]
    check_inputs_not_overwritten([Path(path)], sources, "The report")
    follow_up = anonymize_follow_up(follow_up) if anonymous else follow_up
    flowables, changes, warnings = [], [], list(follow_up.warnings)
    for index, result in enumerate(follow_up.results):
        name, regions = f"Scan {index + 1}", follow_up.regions[index]
        day = f", day {follow_up.days[index]}" if follow_up.days else ""
        patient = layout.format_patient_line(result.scan, anonymous=anonymous)
        flowables += [
            build_paragraph(f"{name}{day}: {findings.format_scan_grade(result)}. {patient}"),
            build_note(f"Source: {get_display_source(result.scan, anonymous=anonymous)}"),
        ]
        changes += [f"{name}: {text}" for text in findings.describe_reader_changes(result, regions)]
        warnings += [f"{name}: {text}" for text in findings.describe_slices_to_check(result)]
    provenance = list(dict.fromkeys(map(findings.describe_provenance, follow_up.results)))
    flowables += [
        *layout.build_section("Change", [format_follow_up_paragraph(follow_up)]),
        *_build_trend_section(follow_up),
        *_build_images_section(follow_up),
        *layout.build_section("Warnings", warnings),
        *layout.build_section("Changes by the reader", changes),
        *layout.build_section("Graded with", provenance),
    ]
    layout.save_pdf(path, layout.render_pdf(_TITLE, flowables))


def _build_trend_section(follow_up: FollowUp) -> list[Flowable]:
    is_stacked = len(follow_up.results) > _MAX_SCANS_BESIDE_PLOT
    widths = (CONTENT_WIDTH,) * 2 if is_stacked else (CONTENT_WIDTH - _PLOT_WIDTH, _PLOT_WIDTH)
    rows = build_change_rows(follow_up)
    table = [
        build_heading("Involvement by region, and change from first to last"),
        layout.build_region_table(rows, widths[0] - 12),
        *map(build_note, get_footnotes(rows) + get_change_volume_footnotes(follow_up)),
    ]
    series, axis_title = compute_trend_series(follow_up), get_trend_axis_title(follow_up)
    plot = build_involvement_plot(series, axis_title, (widths[1], 130), follow_up.times)
    if is_stacked:
        return [*table, build_heading("Trend"), plot]
    columns = layout.build_columns([table, [build_heading("Trend"), plot]], widths)
    columns.spaceBefore = layout.SECTION_SPACING
    return [columns]


def _build_images_section(follow_up: FollowUp) -> list[Flowable]:
    """Build a grid with a row for each scan and a column for each level."""
    has_map, levels = not follow_up.map.quality.failure, select_change_levels(follow_up)
    last_index, width = len(follow_up.results) - 1, CONTENT_WIDTH / 4
    flowables = [build_heading("Change map" if has_map else "At matching lung height")]
    for scan_index, result in enumerate(follow_up.results):
        renderer, name, row = ChangeMapRenderer(result), f"Scan {scan_index + 1}", []
        for index in (level[scan_index] for level in levels):
            if index is None:
                row.append(build_note(f"{name} does not reach this level."))
                continue
            if has_map and scan_index in (0, last_index):
                image = renderer.render_with_change(index, follow_up.map.labels[scan_index > 0])
            else:
                image = renderer.render_ct(index) if has_map else renderer.render_with_masks(index)
            row.append(layout.SliceFigure(image, f"{name}, {result.scan.slice_name(index)}", width))
        flowables.append(layout.build_columns(row, [width] * len(row)))
    return [*flowables, build_note(CHANGE_LEGEND if has_map else _MASK_LEGEND)]
