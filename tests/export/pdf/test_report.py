"""The content and pagination of the PDF report of one scan."""

import re

import numpy as np
import pytest
from export.factories import (
    AFFINE,
    PATIENT_NAME,
    correct_slice,
    make_box_chest,
    make_dated_scan,
    make_known_result,
    make_lobe_labels,
    read_pdf_text,
    save_nifti,
    sign_report,
)
from pypdf import PdfReader

from napari_covid_severity import measure_regions, read_lobes
from napari_covid_severity.annotations import Annotations, KeyImage, Measurement
from napari_covid_severity.export.pdf.report import write_report
from napari_covid_severity.measurement.regions import REGION_NAMES
from napari_covid_severity.scan import DicomSource, Exam, Scan

LONG_IMPRESSIONS = {
    "prose": "Матовое стекло. " * 624,
    "lines": "\n".join(map(str, range(2000))),
    "one word": "W" * 9000,
    "Chinese": "肺炎，" * 3000,  # noqa: RUF001
}


@pytest.fixture(scope="module")
def preliminary_result():
    annotations = Annotations("CT-3", {4: "CT-2", 5: "CT-2"})
    result = make_known_result(make_dated_scan(warnings=("Mind the gap.",)), annotations)
    return correct_slice(result, 7, result.lungs[7], result.lesions[7])


@pytest.fixture(scope="module")
def preliminary_pdf(preliminary_result, tmp_path_factory):
    result, path = preliminary_result, tmp_path_factory.mktemp("report") / "report.pdf"
    lobes = read_lobes(save_nifti(path.with_name("lobes.nii"), make_lobe_labels(result)), result)
    write_report(result, path, regions=measure_regions(result, lobes))
    return path


@pytest.fixture(scope="module")
def preliminary_text(preliminary_pdf):
    return read_pdf_text(preliminary_pdf)


@pytest.fixture(scope="module")
def signed_result():
    details = {"age": "061Y", "sex": "F", "accession": "ACC77", "kernel": "B70f"}
    exam = Exam(patient_name=PATIENT_NAME, thickness_mm=1.25, **details)
    scan = Scan(make_box_chest().hu, AFFINE, dicom=DicomSource((), True, exam))
    annotations = Annotations(measures=(Measurement("ruler", 0, (7, 10, 5), (7, 13, 9)),))
    key_images = KeyImage(0, 7), KeyImage(2, 40)
    return sign_report(make_known_result(scan, annotations), co_rads=0, key_images=key_images)


@pytest.fixture(scope="module")
def signed_pdf(signed_result, tmp_path_factory):
    write_report(signed_result, path := tmp_path_factory.mktemp("report") / "report.pdf")
    return path


@pytest.fixture(scope="module")
def signed_text(signed_pdf):
    return read_pdf_text(signed_pdf)


@pytest.fixture(scope="module", params=LONG_IMPRESSIONS)
def long_report(request, tmp_path_factory):
    """A long impression, and the text of each page of its report."""
    impression = LONG_IMPRESSIONS[request.param]
    key_images = tuple(KeyImage(0, index) for index in range(4, 16))
    result = make_known_result(make_dated_scan())
    result = sign_report(result, "محمد 王 ไทย", impression=impression, key_images=key_images)
    write_report(result, path := tmp_path_factory.mktemp("report") / "report.pdf")
    return impression, [page.extract_text() for page in PdfReader(path).pages]


@pytest.mark.parametrize(
    "expected",
    [
        "Пётр Müller <b>&amp; Łódź · ID: ID-4711 · Study date: 2021-03-04",
        f"{REGION_NAMES['right_upper_third']} 25.0 25.0 0.0 150 600",
        "CT severity score: 5 of 25",
        "graded the scan CT-3; the segmentation gives CT-1",
        "segmentation on slice 7",
        "slices 4-5 CT-2",
        "Mind the gap.",
        "apex to base",
        "For research only",
    ],
)
def test_preliminary_report_text(preliminary_text, expected):
    assert expected in preliminary_text


def test_preliminary_report_has_provenance(preliminary_text, preliminary_result):
    assert preliminary_result.predictions.model.hash in preliminary_text
    assert preliminary_result.prototypes.hash in preliminary_text


def test_preliminary_report_has_images(preliminary_pdf):
    assert len(PdfReader(preliminary_pdf).pages[0].images) >= 4


@pytest.mark.parametrize(
    "expected",
    [
        "Age: 61 y · Sex: female · Accession: ACC77",
        "1.25 mm slices · kernel B70f",
        "Signed by Dr Zoë Roe on 2021-03-05 at 14:07",
        "Typical of COVID-19. CO-RADS 0: not interpretable",
        "Ruler on axial slice 7: 25.0 mm.",
        "Sagittal plane 40, left lung",
        "Coronal plane 10",
    ],
)
def test_signed_report_text(signed_text, expected):
    assert expected in signed_text


def test_lobe_diagram_shows_involvement(signed_text, signed_result):
    percent = measure_regions(signed_result)["right_upper_lobe"].involvement_percent
    assert f"RUL {percent:.1f}%" in signed_text


@pytest.mark.parametrize("unexpected", ["Preliminary", "Grad-CAM", "support set"])
def test_signed_report_omits_unsigned_content(signed_text, unexpected):
    assert unexpected not in signed_text


def test_signed_report_has_selected_images(signed_pdf):
    assert len(PdfReader(signed_pdf).pages[0].images) == 2 * 3


def test_anonymous_report_omits_exam_details(signed_result, tmp_path):
    write_report(signed_result, tmp_path / "report.pdf", anonymous=True)
    assert not re.search("61 y|female|ACC77|B70f|1.25", read_pdf_text(tmp_path / "report.pdf"))


@pytest.mark.parametrize(
    "scan",
    [
        Scan(make_box_chest().hu[7:8], AFFINE, spacing_known=False),
        Scan(make_box_chest().hu[7:9], AFFINE),
        Scan(np.where(np.arange(61) > 30, np.int16(40), make_box_chest().hu), AFFINE),
        make_box_chest(warnings=("A long warning. " * 10,) * 3, source="x" * 900 + "肺\udcff"),
    ],
    ids=["single slice", "two slices", "one lung", "long text"],
)
def test_report_fits_one_page(tmp_path, scan):
    write_report(make_known_result(scan), tmp_path / "report.pdf")
    assert "Graded with" in read_pdf_text(tmp_path / "report.pdf")


def test_long_impression_spans_pages(long_report):
    impression, pages = long_report
    assert len(pages) > 1
    assert impression[:1] in pages[0].partition("impression")[2]


def test_every_page_has_identifying_header(long_report):
    assert all("ID-4711" in page and "Signed by" in page for page in long_report[1])


def test_long_impression_is_not_truncated(long_report):
    impression, pages = long_report
    header_pattern = r"(?s)^.*?(impression|\(UTC\+01:00\)(?!.*impression))"
    body = "".join(re.sub(header_pattern, "", page) for page in pages)
    assert "".join(impression.split()) in "".join(body.split())
