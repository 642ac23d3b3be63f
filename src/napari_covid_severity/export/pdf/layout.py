"""Page layout, styles and flowables shared by both reports. Lengths are in points."""

import io
import math
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from threading import Lock
from xml.sax.saxutils import escape

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from reportlab import platypus, rl_config
from reportlab.lib import colors
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, Paragraph, Table

from ...filesystem import write_atomically
from ...measurement.regions import SIDE_NAMES
from ...scan import Scan
from ..figures.slices import ASPECT_RATIO, ORIENTATION_MARKERS
from ..text.findings import RESEARCH_ONLY
from ..text.report import sanitize_text
from ..text.tables import Rows

MARGIN, SECTION_SPACING = 36, 7
CONTENT_WIDTH, _CONTENT_HEIGHT = A4[0] - 2 * MARGIN, A4[1] - 2 * MARGIN - 12
FONT, BOLD_FONT = "DejaVuSans", "DejaVuSans-Bold"
FONT_DIRECTORY = Path(__file__).with_name("fonts")
GRAY, RULE_COLOR = colors.Color(0.3, 0.3, 0.3), colors.Color(0.8, 0.8, 0.8)
HIGHLIGHT_COLOR = colors.whitesmoke
BODY_STYLE = ParagraphStyle("body", fontName=FONT, fontSize=8.5, leading=11.5)
BOLD_STYLE = ParagraphStyle("bold", BODY_STYLE, fontName=BOLD_FONT)
SMALL_STYLE = ParagraphStyle("small", BODY_STYLE, fontSize=7, leading=9, textColor=GRAY)
TITLE_STYLE = ParagraphStyle("title", BOLD_STYLE, fontSize=15, leading=20, spaceAfter=3)
HEADING_STYLE = ParagraphStyle(
    "heading", BOLD_STYLE, fontSize=9.5, spaceBefore=SECTION_SPACING, spaceAfter=2, keepWithNext=1
)
_COLUMN_STYLE = ParagraphStyle("column", SMALL_STYLE, alignment=2, fontSize=6.5, leading=8)
_NO_PADDING = [
    (f"{side}PADDING", (0, 0), (-1, -1), 0) for side in ("LEFT", "RIGHT", "TOP", "BOTTOM")
]
# Fallbacks for scripts that DejaVu lacks. They are not embedded; PDF viewers supply them.
_CJK_FONTS = {
    "STSong-Light": "[\u3000-\u30ff\u3400-\u9fff\uff01-\uff5e]+",
    "HYSMyeongJo-Medium": "[\uac00-\ud7a3]+",
}
_MIN_SCALE = 0.75  # below this, SMALL_STYLE is illegible
_render_lock = Lock()  # ReportLab's font state is global

for _name in (FONT, BOLD_FONT):  # the built-in fonts lack Cyrillic, Greek and much accented Latin
    registerFont(TTFont(_name, str(FONT_DIRECTORY / f"{_name}.ttf")))
for _name in _CJK_FONTS:
    registerFont(UnicodeCIDFont(_name))
rl_config.useA85 = False  # ty: ignore[missing-attribute]  # its pure-Python encoder is slow


def build_paragraph(text: str, style: ParagraphStyle = BODY_STYLE) -> Paragraph:
    """Build a paragraph in `style` from plain `text`, with any markup escaped."""
    markup = escape(sanitize_text(text))
    for font, pattern in _CJK_FONTS.items():
        markup = re.sub(pattern, rf'<font name="{font}">\g<0></font>', markup)
    return Paragraph(markup, style)


def build_heading(text: str) -> Paragraph:
    """Build a section heading from plain `text`."""
    return build_paragraph(text, HEADING_STYLE)


def build_note(text: str) -> Paragraph:
    """Build a paragraph of small print from plain `text`."""
    return build_paragraph(text, SMALL_STYLE)


def build_section(heading: str, lines: Sequence[str]) -> list[Flowable]:
    """Build `heading` followed by a paragraph for each of `lines`, or "None." if it is empty."""
    return [build_heading(heading), *map(build_paragraph, lines or ["None."])]


def build_columns(cells: Sequence[object], widths: Sequence[float]) -> Table:
    """Arrange `cells`, each a flowable or a list of them, in top-aligned columns of `widths`."""
    style = [*_NO_PADDING, ("VALIGN", (0, 0), (-1, -1), "TOP")]
    return Table([list(cells)], widths, style=style, hAlign="LEFT")


def format_patient_line(scan: Scan, *, anonymous: bool) -> str:
    """Format the patient name, ID and study date of `scan`, or withhold them if `anonymous`."""
    if anonymous or scan.dicom is None:
        return f"Patient: {'withheld' if anonymous else 'not recorded in the file'}"
    fields = {"Patient": scan.exam.name, "ID": scan.exam.patient_id, "Study date": scan.exam.day}
    return " · ".join(f"{label}: {value or 'not recorded'}" for label, value in fields.items())


def build_region_table(rows: Rows, width: float) -> Table:
    """Lay out `rows` as a table `width` points wide, with the whole-lung rows highlighted."""
    (_, *headings), *body = rows
    style = [
        *_NO_PADDING,
        ("FONT", (0, 0), (-1, -1), FONT, 7.5, 9),
        ("ALIGN", (1, 0), (-1, -1), "RIGHT"),
        ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
        ("TOPPADDING", (0, 0), (-1, -1), 1.5),
        ("BOTTOMPADDING", (0, 0), (-1, -1), 2),
        ("LEFTPADDING", (1, 0), (-1, 0), 5),
        ("LINEBELOW", (0, 0), (-1, -1), 0.25, RULE_COLOR),
    ]
    for index, (name, *_) in enumerate(rows):
        if name in SIDE_NAMES.values():
            style.append(("FONT", (0, index), (-1, index), BOLD_FONT, 7.5, 9))
            style.append(("BACKGROUND", (0, index), (-1, index), HIGHLIGHT_COLOR))
    # Width is proportional to a heading's longest line or, for a one-line heading, longest word.
    tokens = [heading.split("\n" if "\n" in heading else None) for heading in headings]
    weights = [2 + max(6, *map(len, parts)) for parts in tokens]
    widths = [76, *((width - 76) * weight / sum(weights) for weight in weights)]
    header = [[build_paragraph(line, _COLUMN_STYLE) for line in h.split("\n")] for h in headings]
    return Table([["", *header], *body], widths, style=style, hAlign="LEFT")


class SliceFigure(Flowable):
    """A slice image with orientation markers and a caption.

    Args:
        pixels: RGB image of shape (rows, columns, 3), in `ASPECT_RATIO`.
        caption: Text below the image.
        width: Column width, including the gap to the next figure.
        plane: 0 axial, 1 coronal or 2 sagittal, which selects the markers.
    """

    def __init__(
        self, pixels: NDArray[np.uint8], caption: str, width: float, plane: int = 0
    ) -> None:
        super().__init__()
        self._markers = ORIENTATION_MARKERS[plane]
        self._jpeg, self._caption = io.BytesIO(), build_note(caption)
        Image.fromarray(pixels).save(self._jpeg, "JPEG", quality=92, subsampling=0)
        self.width = width - 3
        self._caption_height = self._caption.wrap(self.width, 0)[1] + 3
        self.height = self.width / ASPECT_RATIO + self._caption_height

    def draw(self) -> None:
        self._jpeg.seek(0)
        image = ImageReader(self._jpeg)
        self.canv.drawImage(image, 0, self._caption_height, self.width, self.width / ASPECT_RATIO)
        self._caption.drawOn(self.canv, 0, 2)
        self.canv.setFont(BOLD_FONT, 6.5)
        for marker, x in zip(self._markers, (0, self.width - 9), strict=True):
            self.canv.setFillColor(colors.black)
            self.canv.rect(x, self.height - 10, 9, 10, stroke=0, fill=1)
            self.canv.setFillColor(colors.white)
            self.canv.drawCentredString(x + 4.5, self.height - 7.5, marker)


def save_pdf(path: str | Path, pdf: bytes) -> None:
    """Write the bytes of `pdf` to `path` atomically."""
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_bytes(pdf)


def render_pdf(title: str, flowables: list[Flowable], *, running_header: str = "") -> bytes:
    """Render a document on one A4 page, scaled down if necessary.

    Args:
        title: Document title and first heading.
        flowables: Content, from top to bottom.
        running_header: Header for pages after the first. If given, content that would be
            illegible on one page continues on further pages instead.
    """
    footer = f"{RESEARCH_ONLY} It measures extent, and cannot tell COVID-19 from other pneumonia."

    def decorate_page(canvas: Canvas, document: platypus.BaseDocTemplate) -> None:
        canvas.setStrokeColor(RULE_COLOR)
        canvas.line(MARGIN, MARGIN, MARGIN + CONTENT_WIDTH, MARGIN)
        canvas.setFont(BOLD_FONT, 7.5)
        canvas.drawString(MARGIN, MARGIN - 11, footer)
        if document.page > 1:
            header = build_note(f"Page {document.page} · {running_header}")
            header.wrap(CONTENT_WIDTH, MARGIN)
            header.drawOn(canvas, MARGIN, A4[1] - MARGIN)

    buffer, story = io.BytesIO(), [build_paragraph(title, TITLE_STYLE), *flowables]
    frame = platypus.Frame(MARGIN, MARGIN + 6, CONTENT_WIDTH, _CONTENT_HEIGHT, 0, 0, 0, 0)
    with _render_lock:
        height = sum(f.wrap(CONTENT_WIDTH, math.inf)[1] + f.getSpaceBefore() for f in story)
        if not running_header or height * _MIN_SCALE <= _CONTENT_HEIGHT:
            story = [platypus.KeepInFrame(CONTENT_WIDTH, _CONTENT_HEIGHT, story, mode="shrink")]
        platypus.BaseDocTemplate(
            buffer,
            pagesize=A4,
            pageTemplates=[platypus.PageTemplate(frames=[frame], onPage=decorate_page)],
            title=title,
            author=f"napari-covid-severity {version('napari-covid-severity')}",
            initialFontName=FONT,
        ).build(story)
    return buffer.getvalue()
