"""Sending results to their source study."""

import json
import shutil

import pytest
from pacs.mock_servers import (
    find_dcmtk_program,
    run_dicom_server,
    run_http_server,
    run_server_process,
)
from pacs.orthanc import find_free_ports, make_chest_scan, make_chest_study
from pydicom import dcmread, uid
from pynetdicom import evt
from scan.builders import write_datasets

from napari_covid_severity import ExportError, pacs
from napari_covid_severity.cli import main
from napari_covid_severity.export.result_directory import list_dicom_files
from napari_covid_severity.job import Job

pytestmark = pytest.mark.slow
both_protocols = pytest.mark.parametrize("server_name", ["get", "web"], indirect=True)
RESULT_SOP_CLASSES = {
    uid.SegmentationStorage,
    uid.Comprehensive3DSRStorage,
    uid.EncapsulatedPDFStorage,
    uid.SecondaryCaptureImageStorage,
}


def write_result(images, root, exports=("dicom",)):
    source = write_datasets(images, root / "scan")
    return root / Job(exports=exports).run(source, root / "out").record["folder"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    return write_result(make_chest_study(), tmp_path_factory.mktemp("result"))


@both_protocols
def test_only_changed_result_adds_instances(server_name, orthanc, tmp_path):
    images = orthanc.store_datasets(make_chest_study())
    study_uid, directory = images[0].StudyInstanceUID, write_result(images, tmp_path)
    for _ in range(2):
        assert main(["pacs", "send", server_name, str(directory)]) == 0
    stored = orthanc.get_results(study_uid)
    assert len(stored) == len(list_dicom_files(directory))
    assert {dataset.SOPClassUID for dataset in stored} == RESULT_SOP_CLASSES
    assert all("PRELIMINARY" in dataset.SeriesDescription for dataset in stored)
    for image, changed in zip(images, make_chest_study(make_chest_scan(right=0.2)), strict=True):
        image.PixelData = changed.PixelData
    sent_names = pacs.send(server_name, write_result(images, tmp_path))
    assert len(orthanc.get_results(study_uid)) == len(stored) + len(sent_names)


def test_implicit_vr_only_server(result_directory, require_program, tmp_path):
    require_program("dcmqrscp")
    (port,) = find_free_ports(1)
    server = pacs.add_server("dcmtk", f"dicom://ANY@127.0.0.1:{port}")
    with run_server_process(
        port, find_dcmtk_program("storescp"), "+xi", "-od", tmp_path, f"{port}"
    ):
        sent_names = pacs.send(server, result_directory)
    received_uids = {dcmread(path).SOPInstanceUID for path in tmp_path.iterdir()}
    assert received_uids == {dcmread(result_directory / name).SOPInstanceUID for name in sent_names}


def test_dimse_failures_are_reported_per_object(result_directory, capsys):
    handlers = {evt.EVT_C_STORE: lambda event: 0xA700 if event.dataset.Modality == "SR" else 0}
    with run_dicom_server(RESULT_SOP_CLASSES - {uid.SegmentationStorage}, handlers) as url:
        pacs.add_server("old", url)
        assert main(["pacs", "send", "old", str(result_directory), "--json"]) == 1
    record = json.loads(capsys.readouterr().out)
    assert record["stored"][:2] == ["report.dcm", "key-1.dcm"]
    assert "seg.dcm (it does not take this kind" in record["error"]
    assert "out of room" in record["refused"]["sr.dcm"]


def test_stow_failures_are_reported_per_object(result_directory):
    failed = {"00081198": {"vr": "SQ", "Value": [{"00081197": {"vr": "US", "Value": [0x0122]}}]}}
    content = {"Content-Type": "application/dicom+json"}, json.dumps(failed).encode()
    responses = iter([(202, *content), (409, *content), (409, {}, b"")])
    with (
        run_http_server(lambda _: next(responses, (200, {}, b""))) as url,
        pytest.raises(pacs.RefusedError) as error,
    ):
        pacs.send(pacs.add_server("web", url), result_directory)
    is_final = {name: failure.is_final for name, failure in error.value.refused.items()}
    assert is_final == {"seg.dcm": True, "sr.dcm": True, "report.dcm": False}


def test_missing_objects_are_regenerated(orthanc, tmp_path):
    images, server = make_chest_study(), pacs.add_server("ward", orthanc.dicom_url)
    directory = write_result(images, tmp_path, exports=())
    original_files = read_files(directory)
    sent_names = pacs.send(server, directory)
    assert pacs.send(server, directory) == sent_names
    assert len(orthanc.get_results(images[0].StudyInstanceUID)) == len(sent_names) >= 4
    assert read_files(directory) == original_files


def test_regeneration_requires_original_scan(orthanc, tmp_path):
    server = pacs.add_server("ward", orthanc.dicom_url)
    directory = write_result(make_chest_study(), tmp_path, exports=())
    write_datasets(make_chest_study(make_chest_scan(right=0.2)), tmp_path / "scan")
    with pytest.raises(ExportError, match=r"another result.*grade .*scan.* --export dicom"):
        pacs.send(server, directory)
    shutil.rmtree(tmp_path / "scan")
    with pytest.raises(ExportError, match="no longer"):
        pacs.send(server, directory)


def test_corrupt_object_sends_nothing(result_directory, orthanc, tmp_path):
    copy = shutil.copytree(result_directory, tmp_path / "copy")
    (copy / "key-1.dcm").write_bytes((copy / "key-1.dcm").read_bytes()[:-50])
    with pytest.raises(ExportError, match=r"key-1\.dcm"):
        pacs.send(pacs.add_server("ward", orthanc.web_url), copy)
    assert orthanc.get_results(dcmread(copy / "sr.dcm").StudyInstanceUID) == []


def test_directory_without_result_is_rejected(orthanc, tmp_path):
    with pytest.raises(ExportError, match=r"result\.json"):
        pacs.send(pacs.add_server("ward", orthanc.web_url), tmp_path)
