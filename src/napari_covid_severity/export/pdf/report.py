"""The PDF report of one scan."""

from pathlib import Path

from reportlab.lib import colors
from reportlab.lib.styles import ParagraphStyle
from reportlab.platypus import Flowable

from ...annotations import KeyImage, Report
from ...measurement.regions import SIDE_NAMES, Regions, measure_regions
from ...results.result import Result
from ...scan import Scan
from ...signing import get_valid_signature, is_signed
from ..anonymization import anonymize_result
from ..figures.key_images import AXIAL, format_caption, select_key_images
from ..figures.plot_data import compute_profile_series
from ..figures.slices import SliceRenderer, create_renderers
from ..naming import get_display_source
from ..path_validation import check_inputs_not_overwritten
from ..text import findings
from ..text.report import format_co_rads, format_signature_status
from ..text.tables import build_region_rows, get_footnotes
from . import layout
from .layout import BOLD_STYLE, CONTENT_WIDTH, build_heading, build_note, build_paragraph
from .lobe_diagram import build_lobe_diagram
from .plots import build_involvement_plot

REPORT_TITLE = "Chest CT: extent of lung involvement"
_GRADE_STYLE = ParagraphStyle("grade", layout.TITLE_STYLE, fontSize=26, leading=30)
_BANNER = ParagraphStyle("banner", BOLD_STYLE, borderPadding=(2, 0), spaceBefore=4, spaceAfter=5)
_SIGNED_STYLE = ParagraphStyle("signed", _BANNER, backColor=layout.HIGHLIGHT_COLOR)
_PRELIMINARY_STYLE = ParagraphStyle("preliminary", _BANNER, backColor=colors.HexColor("#F0E442"))
# With keepWithNext, a long impression would leave the first page empty.
_IMPRESSION_STYLE = ParagraphStyle("impression", layout.HEADING_STYLE, keepWithNext=False)
_TABLE_WIDTH, _IMAGES_PER_ROW = 385, 4
_IMAGE_WIDTH = CONTENT_WIDTH / _IMAGES_PER_ROW
_SEX_NAMES = {"M": "male", "F": "female", "O": "other"}
_GRADE_SCALE_TEMPLATE = (
    "CT-0 none, CT-1 up to 25%, CT-2 up to 50%, CT-3 up to 75%, CT-4 above. A lung with under "
    "{:g}% counts as none."
)


def write_report(
    result: Result,
    path: str | Path,
    *,
    regions: Regions | None = None,
    anonymous: bool = False,
    source: str | None = None,
) -> None:
    """Write the PDF report. Raises `ExportError` if that would overwrite the scan.

    Args:
        result: Result to report.
        path: Output file.
        regions: Regional measurements of `result`. To use a lobe mask, measure them with it.
        anonymous: Whether to omit patient identifiers, exam details and free text.
        source: Source to print. Defaults to the scan's path, or its alias if `anonymous`.
    """
    check_inputs_not_overwritten([Path(path)], [result.scan.source], "The report")
    source = source or get_display_source(result.scan, anonymous=anonymous)
    regions = regions or measure_regions(result)
    layout.save_pdf(path, render_report(result, regions, anonymous=anonymous, source=source))


def render_report(
    result: Result, regions: Regions, *, anonymous: bool = False, source: str = ""
) -> bytes:
    """Render the PDF report to bytes.

    Args:
        result: Result to report.
        regions: Regional measurements of `result`.
        anonymous: Whether to omit patient identifiers, exam details and free text.
        source: Source to print; omitted if empty.
    """
    result = anonymize_result(result) if anonymous else result
    scan, signature = result.scan, get_valid_signature(result, regions)
    patient = layout.format_patient_line(scan, anonymous=anonymous)
    status = format_signature_status(signature)
    measurements = findings.describe_measurements(result)
    changes = findings.describe_reader_changes(result, regions)
    flowables = [
        build_paragraph(status, _SIGNED_STYLE if signature else _PRELIMINARY_STYLE),
        build_paragraph(patient, BOLD_STYLE),
        *([] if anonymous or not scan.dicom else map(build_paragraph, _format_exam_lines(scan))),
        build_note(f"Source: {source} · " * bool(source) + _format_scan_size(result)),
        *_build_impression_section(result.opinion.report),
        *_build_grade_section(result, regions),
        *_build_regions_section(result, regions),
        *_build_optional_section("The reader's measurements", measurements),
        *_build_key_images_section(result),
        *_build_optional_section("Warnings", findings.get_report_warnings(result)),
        *_build_optional_section("Changes by the reader", changes),
        *layout.build_section("Graded with", [findings.describe_provenance(result)]),
    ]
    return layout.render_pdf(REPORT_TITLE, flowables, running_header=f"{patient} · {status}")


def _build_optional_section(heading: str, sentences: list[str]) -> list[Flowable]:
    return layout.build_section(heading, sentences) if sentences else []


def _format_exam_lines(scan: Scan) -> list[str]:
    exam, unknown = scan.exam, "not recorded"
    age = unknown if exam.age_years is None else f"{exam.age_years} y"
    sex = _SEX_NAMES.get(exam.sex, unknown)
    technique = [
        exam.series_number and f"series {exam.series_number}",
        exam.description,
        exam.thickness_mm and f"{exam.thickness_mm:.3g} mm slices",
        exam.kernel and f"kernel {exam.kernel}",
        exam.kvp and f"{exam.kvp:g} kV",
        f"contrast: {exam.contrast or 'none recorded'}",
    ]
    return [
        f"Age: {age} · Sex: {sex} · Accession: {exam.accession or unknown}",
        f"Technique: {' · '.join(map(str, filter(None, technique)))}",
    ]


def _format_scan_size(result: Result) -> str:
    slice_count, rows, columns = result.scan.hu.shape
    spacing = f", {result.scan.spacing[0]:.3g} mm apart" if result.voxel_ml else ""
    return f"{slice_count} slice{'s' * (slice_count > 1)} of {columns} x {rows}{spacing}"


def _build_impression_section(report: Report) -> list[Flowable]:
    body = [build_paragraph(line) for line in report.impression.splitlines() if line.strip()]
    if report.co_rads is not None:
        body.append(build_paragraph(format_co_rads(report.co_rads), BOLD_STYLE))
    return [build_paragraph("The reader's impression", _IMPRESSION_STYLE), *body] if body else []


def _build_grade_section(result: Result, regions: Regions) -> list[Flowable]:
    sides = [
        f"{SIDE_NAMES[side]} {percent:.1f}%"
        for side, percent in result.involvement_percent.items()
        if percent is not None
    ]
    details = [
        build_paragraph(f"Scan grade: {findings.format_scan_grade(result)}."),
        build_paragraph(findings.describe_severity_score(regions)),
        build_paragraph(f"Involved: {' · '.join(sides)}"),
        *map(build_paragraph, findings.describe_effusion(result)),
        build_note(_GRADE_SCALE_TEMPLATE.format(result.predictions.model.settings.floor_percent)),
    ]
    style = _GRADE_STYLE if result.grade else layout.TITLE_STYLE
    cells = [build_paragraph(result.grade or "No grade", style), details]
    return [build_heading("Grade"), layout.build_columns(cells, [90, CONTENT_WIDTH - 90])]


def _build_regions_section(result: Result, regions: Regions) -> list[Flowable]:
    rows, scan, width = build_region_rows(regions), result.scan, CONTENT_WIDTH - _TABLE_WIDTH
    table = [build_heading("Regions"), layout.build_region_table(rows, _TABLE_WIDTH - 12)]
    figures, plot_height = [], 12.5 * len(rows) + 8
    notes = [*get_footnotes(rows), findings.describe_consolidation_rule(regions)]
    notes.append("Together they are the involvement. HU are means.")
    if regions.has_lobes:
        title = "Lobes, % involved" + "*" * regions.lobes_estimated
        figures += [build_heading(title), build_lobe_diagram(regions, width, 92)]
        plot_height -= 112
    if not scan.is_single_slice:
        series, numbers = compute_profile_series(result), scan.image_numbers
        axis_title, size = "Image" if numbers else "Slice", (width, plot_height)
        plot = build_involvement_plot(series, axis_title, size, tick_labels=numbers)
        figures += [build_heading("From apex to base"), plot]
        notes.append("Zones divide the height of each lung, as far as the scan shows it.")
    columns = layout.build_columns([table, figures or ""], [_TABLE_WIDTH, width])
    columns.spaceBefore, columns.spaceAfter = layout.SECTION_SPACING, 3
    flowables: list[Flowable] = [columns, build_note(" ".join(notes))]
    if pattern := findings.describe_pattern(result, regions):
        flowables += layout.build_section("Pattern", [" ".join(pattern)])
    return flowables


def _build_key_images_section(result: Result) -> list[Flowable]:
    # Slice grades and Grad-CAM change with the support set, so a signed report omits them.
    key_images, with_heatmap = select_key_images(result), not is_signed(result)
    renderers = create_renderers(result, key_images)
    columns = [_build_column(result, renderers[key.plane], key, with_heatmap) for key in key_images]
    rows = (columns[i : i + _IMAGES_PER_ROW] for i in range(0, len(columns), _IMAGES_PER_ROW))
    legend = "Lung window. Overlay: right lung blue, left lung green, opacities yellow."
    legend += " Pleural effusion is violet." * bool(result.effusion_slices)
    legend += " The reader's measurements are magenta." * bool(result.opinion.measures)
    if with_heatmap and AXIAL in renderers:
        legend += (
            " Grad-CAM: brighter where the image moved the slice's grade away from healthy. A "
            "signed report leaves it out."
        )
    grid = (layout.build_columns(row, [_IMAGE_WIDTH] * len(row)) for row in rows)
    return [build_heading("Key images"), *grid, build_note(legend)]


def _build_column(
    result: Result, renderer: SliceRenderer, key_image: KeyImage, with_heatmap: bool
) -> list[Flowable]:
    plane, index = key_image
    axial, caption = result.get_slice(index) if plane == AXIAL else None, "With overlay"
    if axial:
        caption = f"{axial.involvement_percent or 0:.1f}% involved on this slice"
    figures = [(renderer.render_ct(index), format_caption(result, key_image))]
    figures.append((renderer.render_with_masks(index), caption))
    if axial and with_heatmap:
        caption = f"Slice grade: {axial.grade or 'none'}" + " (reader)" * bool(axial.reader_grade)
        figures.append((renderer.render_with_heatmap(index), caption))
    return [layout.SliceFigure(*figure, _IMAGE_WIDTH, plane) for figure in figures]
