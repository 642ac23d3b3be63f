"""Encapsulated PDF and secondary captures, for a PACS that displays neither SEG nor SR."""

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from ...annotations import KeyImage
from ...measurement.regions import Regions
from ...results.result import Result
from ..figures.key_images import format_caption, select_key_images
from ..figures.slices import ORIENTATION_MARKERS, SliceRenderer, create_renderers
from ..pdf.layout import FONT, FONT_DIRECTORY
from ..pdf.report import REPORT_TITLE, render_report
from ..text.findings import RESEARCH_ONLY
from ..text.report import PRELIMINARY_STATUS
from . import UTF8_CHARACTER_SET
from .identity import ResultIdentity

_IMAGE_WIDTH, _BORDER_WIDTH, _FONT_SIZE = 640, 28, 17  # in pixels
_PATIENT_ORIENTATIONS = (("L", "P"), ("L", "F"), ("P", "F"))  # row and column direction, by plane


def build_encapsulated_pdf(
    result: Result, regions: Regions, source: Dataset, identity: ResultIdentity
) -> Dataset:
    """Build the PDF report as an Encapsulated PDF object.

    Args:
        result: Result to report.
        regions: Regional measurements of `result`.
        source: Source image that supplies the patient and study attributes.
        identity: Supplies the UIDs and the signature.
    """
    document = hd.SOPClass(
        study_instance_uid=source.StudyInstanceUID,
        sop_class_uid=uid.EncapsulatedPDFStorage,
        modality="DOC",
        transfer_syntax_uid=uid.ExplicitVRLittleEndian,
        specific_character_set=UTF8_CHARACTER_SET,
        **identity.get_instance_arguments(903, "Lung report"),
    )
    document.copy_patient_and_study_information(source)
    pdf = render_report(result, regions)
    document.EncapsulatedDocument = pdf + bytes(len(pdf) % 2)
    document.EncapsulatedDocumentLength = len(pdf)
    document.MIMETypeOfEncapsulatedDocument = "application/pdf"
    document.DocumentTitle = REPORT_TITLE
    document.ConceptNameCodeSequence = [hd.sr.CodedConcept.from_code(codes.LN.CTReport)]
    document.VerificationFlag = "VERIFIED" if identity.signature else "UNVERIFIED"
    document.BurnedInAnnotation, document.ConversionType = "YES", "WSD"
    document.AcquisitionDateTime = None
    return document


def build_key_images(result: Result, source: Dataset, identity: ResultIdentity) -> list[Dataset]:
    """Build one series of secondary captures, each a key image without and with its overlay.

    Args:
        result: Result to illustrate.
        source: Source image that supplies the patient and study attributes.
        identity: Supplies the UIDs and the signature.
    """
    key_images = select_key_images(result)
    captures: list[Dataset] = []
    renderers = create_renderers(result, key_images, _IMAGE_WIDTH)
    status = "From a signed report" if identity.signature else PRELIMINARY_STATUS
    outlined = "lungs and effusion (violet)" if result.effusion_slices else "lungs"
    legend = f"Lung window. Overlay: {outlined} outlined, opacities tinted."
    for number, key_image in enumerate(key_images, start=1):
        caption = format_caption(result, key_image)
        capture = hd.sc.SCImage(
            _render_capture(renderers[key_image.plane], key_image, caption, status, legend),
            "RGB",
            bits_allocated=8,
            coordinate_system="PATIENT",
            study_instance_uid=source.StudyInstanceUID,
            patient_orientation=_PATIENT_ORIENTATIONS[key_image.plane],
            specific_character_set=UTF8_CHARACTER_SET,
            **identity.get_instance_arguments(904, "Lung key images", number),
        )
        capture.copy_patient_and_study_information(source)
        capture.BodyPartExamined, capture.BurnedInAnnotation = "CHEST", "NO"  # no identifiers
        capture.ImageComments = f"{caption}. {status}."
        captures.append(capture)
    return captures


def _render_capture(
    renderer: SliceRenderer, key_image: KeyImage, caption: str, status: str, legend: str
) -> NDArray[np.uint8]:
    panels = renderer.render_ct(key_image.position), renderer.render_with_masks(key_image.position)
    padding = (_BORDER_WIDTH, _BORDER_WIDTH), (_BORDER_WIDTH, _BORDER_WIDTH), (0, 0)
    image = Image.fromarray(np.hstack([np.pad(panel, padding) for panel in panels]))
    draw = ImageDraw.Draw(image)
    font = ImageFont.truetype(FONT_DIRECTORY / f"{FONT}.ttf", _FONT_SIZE)

    def draw_text(text: str, x: float, y: float, anchor: str) -> None:
        draw.text((x, y), text, "white", font, anchor, stroke_width=2, stroke_fill="black")

    left, top = _BORDER_WIDTH, _BORDER_WIDTH / 2
    right, bottom = image.width - left, image.height - top
    draw_text(caption, left, top, "lm")
    draw_text(status, right, top, "rm")
    draw_text(RESEARCH_ONLY, left, bottom, "lm")
    draw_text(legend, right, bottom, "rm")
    left_marker, right_marker = ORIENTATION_MARKERS[key_image.plane]
    for panel_x in (left, right - _IMAGE_WIDTH):
        draw_text(left_marker, panel_x + 6, image.height / 2, "lm")
        draw_text(right_marker, panel_x + _IMAGE_WIDTH - 6, image.height / 2, "rm")
    return np.asarray(image)
