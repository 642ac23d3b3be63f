"""The set of DICOM objects that a PACS receives: study membership, UIDs and signature status."""

import io
import shutil

import highdicom as hd
import numpy as np
import pytest
from export.factories import (
    find_dicom_errors,
    make_box_chest,
    make_known_result,
    read_pdf_text,
    read_result_record,
    sign_report,
)
from pydicom import dcmread
from scan.builders import write_dicom_series

from napari_covid_severity import ExportError, read_scan, with_report, write_folder
from napari_covid_severity.annotations import KeyImage
from napari_covid_severity.export.dicom import is_generated_object
from napari_covid_severity.export.result_directory import list_dicom_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SIGNER = "Александра Константиновна Воскресенская^=\\Müller"
IMPRESSION = "Матовое стекло <b>&amp;\nNo effusion.\0"


def export_datasets(result, parent):
    paths = list_dicom_files(write_folder(result, parent, ["dicom"]))
    return {path.name: dcmread(path) for path in paths}


def get_uid_pairs(datasets):
    return [(dataset.SeriesInstanceUID, dataset.SOPInstanceUID) for dataset in datasets.values()]


def get_nested_uids(dataset):
    return [element.value for element in dataset.iterall() if element.VR == "UI"]


def read_encapsulated_text(document):
    pdf = document.EncapsulatedDocument[: document.EncapsulatedDocumentLength]
    return read_pdf_text(io.BytesIO(pdf))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tags = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "Пётр^Łódź"}
    return write_dicom_series(make_box_chest(), tmp_path_factory.mktemp("scan") / "ct", **tags)


@pytest.fixture(scope="module")
def result(source):
    return make_known_result(read_scan(source))


@pytest.fixture(scope="module")
def preliminary(result, tmp_path_factory):
    return export_datasets(result, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def signed(result, tmp_path_factory):
    key_images = KeyImage(0, 7), KeyImage(2, 10)
    result = sign_report(result, SIGNER, impression=IMPRESSION, key_images=key_images)
    return export_datasets(result, tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def edited(result, tmp_path_factory):
    return export_datasets(with_report(result, impression="Clear."), tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def datasets(preliminary, signed):
    return [*preliminary.values(), *signed.values()]


@pytest.fixture(scope="module")
def sr_items(signed):
    groups = hd.sr.srread(signed["sr.dcm"].filename).content.get_volumetric_roi_measurement_groups()
    return {item.name.meaning: item for item in groups[2][0].ContentSequence}


@pytest.fixture(scope="module")
def pdf_text(signed):
    return read_encapsulated_text(signed["report.dcm"])


def test_files_listed_in_sending_order(signed):
    key_image_names = [f"key-{number}.dcm" for number in (1, 2, 3)]
    assert list(signed) == ["seg.dcm", "sr.dcm", "report.dcm", *key_image_names]


def test_generated_objects_are_recognized(datasets, source):
    assert all(map(is_generated_object, datasets))
    assert not is_generated_object(dcmread(next(source.iterdir())))


@pytest.mark.parametrize("keyword", ["StudyInstanceUID", "PatientID", "PatientName", "StudyDate"])
def test_objects_copy_source_attribute(datasets, source, keyword):
    expected = dcmread(next(source.iterdir())).get(keyword)
    assert [dataset.get(keyword) for dataset in datasets] == [expected] * len(datasets)


def test_file_meta_matches_instance_uid(datasets):
    for dataset in datasets:
        assert dataset.file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID


def test_objects_pass_validation(datasets, require_program):
    require_program("dciodvfy")
    for dataset in datasets:
        assert find_dicom_errors(dataset.filename) == []


@pytest.mark.parametrize(
    ("status", "flags"),
    [("Preliminary", ("PRELIMINARY", "UNVERIFIED")), ("Signed", ("FINAL", "VERIFIED"))],
)
def test_objects_show_signature_status(status, flags, request):
    datasets = request.getfixturevalue(status.lower())
    for dataset in datasets.values():
        assert dataset.SeriesDescription.capitalize().startswith(status)
    assert (datasets["sr.dcm"].PreliminaryFlag, datasets["sr.dcm"].VerificationFlag) == flags
    assert datasets["report.dcm"].VerificationFlag == flags[1]
    assert status in read_encapsulated_text(datasets["report.dcm"])


def test_signing_changes_only_burned_in_status(preliminary, signed):
    coronal_images = preliminary["key-4.dcm"].pixel_array, signed["key-3.dcm"].pixel_array
    rows, columns, _ = np.nonzero(np.not_equal(*coronal_images))
    assert rows.max() < 28
    assert columns.min() > 640


def test_sr_impression_matches_pdf(sr_items, pdf_text):
    assert sr_items["Impression"].value.strip() == "Матовое стекло <b>&amp;\r\nNo effusion."
    assert "Матовое стекло <b>&amp; No effusion." in pdf_text


def test_sr_co_rads_matches_pdf(sr_items, pdf_text):
    assert sr_items["CO-RADS"].value.meaning == "CO-RADS 5"
    assert "CO-RADS 5: very high suspicion" in pdf_text


def test_sr_status_matches_pdf(sr_items, pdf_text):
    expected = f"Signed by {SIGNER} on 2021-03-05 at 14:07 (UTC+01:00)"
    assert sr_items["Status of the report"].value == expected
    assert expected in pdf_text


def test_sr_involvement_matches_pdf(sr_items, pdf_text):
    involvement = sr_items["Involved share of lung"].value
    consolidation = sr_items["Consolidated share of lung"].value
    ground_glass = involvement - consolidation
    assert f"Both lungs {involvement:.1f} {ground_glass:.1f} {consolidation:.1f}" in pdf_text


def test_sr_has_verifying_observer(signed):
    (observer,) = signed["sr.dcm"].VerifyingObserverSequence
    assert str(observer.VerifyingObserverName).startswith("Александра Константиновна")
    assert str(observer.VerificationDateTime) == "20210305140709+0100"


def test_same_result_has_same_uids(preliminary, source, tmp_path):
    result = make_known_result(read_scan(shutil.copytree(source, tmp_path / "moved")))
    repeated = export_datasets(result, tmp_path)
    assert get_uid_pairs(repeated) == get_uid_pairs(preliminary)
    for name in ("seg.dcm", "sr.dcm"):
        assert get_nested_uids(repeated[name]) == get_nested_uids(preliminary[name])


def test_different_results_have_distinct_uids(preliminary, signed, edited):
    pairs = [pair for export in (preliminary, signed, edited) for pair in get_uid_pairs(export)]
    series_uids, instance_uids = zip(*pairs, strict=True)
    assert len(set(series_uids)) == 3 * 4
    assert len(set(instance_uids)) == len(pairs)


def test_sr_references_matching_seg(preliminary, signed, edited):
    for datasets in (preliminary, signed, edited):
        assert set(get_nested_uids(datasets["sr.dcm"])) >= set(get_uid_pairs(datasets)[0])


def test_scan_reader_ignores_generated_objects(preliminary, result, source, tmp_path):
    study = shutil.copytree(source, tmp_path / "study")
    for dataset in preliminary.values():
        shutil.copy(dataset.filename, study)
    scan = read_scan(study)
    assert (scan.fingerprint, scan.warnings) == (result.scan.fingerprint, result.scan.warnings)


def test_stale_key_images_move_to_backup(result, tmp_path):
    directory = write_folder(result, tmp_path, ["dicom"])
    assert len(list_dicom_files(write_folder(result, tmp_path))) == 7  # unchanged, so restored
    write_folder(with_report(result, key_images=(KeyImage(1, 15),)), tmp_path, ["dicom"])
    assert [path.name for path in directory.glob("key-*")] == ["key-1.dcm"]
    assert len(list(directory.glob("earlier-1/key-*"))) == 4
    write_folder(with_report(result, key_images=(KeyImage(1, 16),)), tmp_path)
    assert read_result_record(directory)["earlier_files"] == "earlier-2"
    with pytest.raises(ExportError, match="no DICOM objects"):
        list_dicom_files(directory)


def test_listing_requires_result_directory(tmp_path):
    with pytest.raises(ExportError, match="finished result folder"):
        list_dicom_files(tmp_path)
