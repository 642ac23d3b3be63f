"""The structured report, as highdicom, dcmqi and 3D Slicer read it."""

import json
import re
import shutil
import subprocess
import sys

import highdicom as hd
import pytest
from export.factories import (
    find_dicom_errors,
    make_box_chest,
    make_known_result,
    read_result_record,
    replace_masks,
)
from pydicom import dcmread
from pydicom.sr._concepts_dict import concepts
from pydicom.sr.codedict import codes
from scan.builders import write_dicom_series

from napari_covid_severity import measure_regions, read_scan, write_folder
from napari_covid_severity.annotations import Annotations
from napari_covid_severity.export.dicom.writer import write_dicom
from napari_covid_severity.lobes.estimation import LOBE_LABELS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
REGION_KEYS = ["right", "left", "both", *LOBE_LABELS]
PATIENT_NAME = "Иванов^Пётр"


def write_sr(result, directory):
    write_dicom(result, directory)
    return directory / "sr.dcm"


def read_groups(path):
    return hd.sr.srread(path).content.get_volumetric_roi_measurement_groups()


def read_with_dcmqi(path):
    program, output_path = shutil.which("tid1500reader"), path.with_suffix(".json")
    if not program and sys.platform == "win32":
        pytest.skip("dcmqi's programs are not installed.")
    subprocess.run([program, "--inputDICOM", path, "--outputMetadata", output_path], check=True)
    return json.loads(output_path.read_text())["Measurements"]


def build_slicer_table(groups):
    """Imitate Slicer: headings come from the first group, and a derivation replaces a quantity."""
    items = groups[0]["measurementItems"]
    headings = [item.get("derivationModifier", item["quantity"])["CodeMeaning"] for item in items]
    rows = ([float(item["value"]) for item in group["measurementItems"]] for group in groups)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def get_grades_with_observers(lesion_group):
    return [
        (item.value.meaning, [child.value for child in item.get("ContentSequence", [])])
        for item in lesion_group[0].ContentSequence
        if item.name.meaning.startswith("Severity")
    ]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    tags = {"SpecificCharacterSet": "ISO_IR 144", "PatientName": PATIENT_NAME}
    source = write_dicom_series(make_box_chest(), tmp_path_factory.mktemp("scan") / "ct", **tags)
    return make_known_result(read_scan(source))


@pytest.fixture(scope="module")
def output_directory(result, tmp_path_factory):
    return write_folder(result, tmp_path_factory.mktemp("out"), ["dicom"])


@pytest.fixture(scope="module")
def groups(output_directory):
    return read_groups(output_directory / "sr.dcm")


@pytest.fixture(scope="module")
def reader_graded_sr(result, tmp_path_factory):
    graded = make_known_result(result.scan, Annotations("CT-3"))
    return write_sr(graded, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module", params=[None, 1], ids=["both lungs involved", "healthy right lung"])
def dcmqi_report(request, result, tmp_path_factory):
    """The measurement groups as dcmqi reads them, and the expected regions."""
    result = replace_masks(result, result.lungs, result.lesions * (result.lungs != request.param))
    return read_with_dcmqi(write_sr(result, tmp_path_factory.mktemp("out"))), measure_regions(
        result
    )


@pytest.mark.parametrize("name", ["sr.dcm", "seg.dcm"])
def test_object_belongs_to_source_study(output_directory, name):
    dataset = dcmread(output_directory / name)
    assert (dataset.StudyInstanceUID, dataset.PatientName) == ("2.25.1", PATIENT_NAME)


def test_template_is_tid_1500(output_directory):
    report = dcmread(output_directory / "sr.dcm")
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"


def test_segment_volumes(groups):
    volumes = [group.get_measurements(name=codes.SCT.Volume)[0].value for group in groups]
    assert volumes[:3] == [1800, 1500, 237.5]
    assert (sum(volumes[3:6]), sum(volumes[6:])) == pytest.approx((1800, 1500), abs=0.2)


def test_severity_score_matches_record(groups, output_directory):
    (score,) = groups[2].get_measurements(name=hd.sr.CodedConcept("CTSS", "99COVIDSEV", "Score"))
    assert score.value == read_result_record(output_directory)["severity_score"]


def test_groups_reference_segments(groups, output_directory):
    expected_uid = dcmread(output_directory / "seg.dcm").SOPInstanceUID
    for number, group in enumerate(groups, start=1):
        assert group.referenced_segment.referenced_segment_numbers == [number]
        assert group.referenced_segment.referenced_sop_instance_uid == expected_uid


def test_groups_have_identical_columns(dcmqi_report):
    groups, _ = dcmqi_report
    columns = [
        [(item["quantity"], item["units"]) for item in group["measurementItems"]]
        for group in groups
    ]
    assert columns == columns[:1] * len(REGION_KEYS)


def test_slicer_headings_name_no_region(dcmqi_report):
    headings = " ".join(build_slicer_table(dcmqi_report[0])[0])
    assert not re.search("left|right|lobe", headings.lower())


def test_slicer_values_match_regions(dcmqi_report):
    groups, regions = dcmqi_report
    for key, row in zip(REGION_KEYS, build_slicer_table(groups), strict=True):
        assert row["Involved share of lung"] == regions[key].involvement_percent
        assert row["Lesion volume"] == regions[key].involvement_ml
        assert row["Mean density of lung"] == regions[key].lung_mean_hu


def test_slicer_scores_sum_to_total(dcmqi_report):
    groups, regions = dcmqi_report
    rows = zip(REGION_KEYS, build_slicer_table(groups), strict=True)
    scores = {key: row["CT severity score"] for key, row in rows}
    assert scores["right"] + scores["left"] == scores["both"] == regions.severity_score
    assert all(scores[key] == regions[key].score for key in LOBE_LABELS)


def test_estimated_values_have_modifier(dcmqi_report):
    for key, group in zip(REGION_KEYS, dcmqi_report[0], strict=True):
        is_estimated = ["Estimated" in json.dumps(item) for item in group["measurementItems"]]
        assert is_estimated == [key in LOBE_LABELS] * 7 + [True]


def test_finding_sites_have_laterality(groups):
    for key, group in zip(REGION_KEYS, groups, strict=True):
        (site,), (side, *site_words) = group.finding_sites, key.split("_")
        assert site.laterality.meaning.lower() == side.replace("both", "bilateral")
        assert site.value.meaning.lower().startswith(" ".join(site_words) or "lung")


def test_zones_are_properties_of_involvement(groups, result):
    regions, items = measure_regions(result), groups[1].get_measurements()[1][0].ContentSequence
    assert {item.ContentSequence[0].value.meaning: item.value for item in items} == {
        f"{zone.title()} zone of lung": regions[f"left_{zone}_third"].involvement_percent
        for zone in ("upper", "middle", "lower")
    }


def test_density_is_property_of_lesion_volume(groups, result):
    lesion_volume = groups[1].get_measurements()[2][0]
    assert lesion_volume.ContentSequence[0].value == measure_regions(result)["left"].lesion_mean_hu


def test_missing_lung_has_no_group(result, tmp_path):
    result = replace_masks(result, result.lungs * (result.lungs == 2), result.lesions)
    groups = read_with_dcmqi(write_sr(result, tmp_path))
    assert [group["ReferencedSegment"] for group in groups[:2]] == [2, 3]
    assert build_slicer_table(groups)[0]["Volume"] == 1500


def test_measured_grade_has_no_observer(groups):
    assert groups[2].get_qualitative_evaluations()[0].value.meaning == "CT-1"
    assert get_grades_with_observers(groups[2]) == [("CT-1", [])]


def test_reader_grade_has_person_observer(reader_graded_sr):
    grades = get_grades_with_observers(read_groups(reader_graded_sr)[2])
    assert grades == [("CT-3", [codes.DCM.Person, "Unnamed^Reader"]), ("CT-1", [])]


def test_dcmqi_reads_reader_grade(reader_graded_sr):
    assert len(read_with_dcmqi(reader_graded_sr)) == len(REGION_KEYS)


def test_reader_grade_passes_validation(reader_graded_sr, require_program):
    require_program("dciodvfy")
    assert find_dicom_errors(reader_graded_sr) == []


def test_code_meanings_match_standard(reader_graded_sr):
    def normalize_meaning(meaning):
        return re.sub(r" \(.*|[^a-z]", "", meaning.lower())

    schemes = "DCM", "SCT", "LN"
    used_codes = {
        (item.CodingSchemeDesignator, item.CodeValue, item.CodeMeaning)
        for name in ("seg.dcm", "sr.dcm")
        for element in dcmread(reader_graded_sr.with_name(name)).iterall()
        if element.VR == "SQ"
        for item in element.value
        if "CodeValue" in item and item.CodingSchemeDesignator in schemes
    }
    standard_codes = {
        (scheme, value, normalize_meaning(meaning))
        for scheme in schemes
        for concept in concepts[scheme].values()
        for value, (meaning, _) in concept.items()
    }
    unknown_codes = {
        (value, meaning)
        for scheme, value, meaning in used_codes
        if (scheme, value, normalize_meaning(meaning)) not in standard_codes
    }
    # Lateralized SNOMED CT concepts. pydicom's dictionary has only the subset that DICOM uses.
    assert unknown_codes == {
        ("3341006", "Right lung"),
        ("44029006", "Left lung"),
        ("42400003", "Upper lobe of right lung"),
        ("266005", "Lower lobe of right lung"),
        ("44714003", "Upper lobe of left lung"),
        ("41224006", "Lower lobe of left lung"),
    }
