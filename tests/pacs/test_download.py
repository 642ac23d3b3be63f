"""Fetching from real servers, with injected faults."""

import json
import shutil
import threading

import pytest
from pacs.mock_servers import (
    TRANSFER_SYNTAXES,
    run_dcmtk_archive,
    run_incomplete_archive,
    run_tcp_proxy,
)
from pacs.orthanc import find_free_ports, make_chest_scan, make_chest_study
from pydicom import uid
from scan.builders import assert_scans_equal, compress_datasets, make_multi_frame

from napari_covid_severity import ScanError, pacs, read_scan
from napari_covid_severity.cli import main
from napari_covid_severity.errors import PacsError
from napari_covid_severity.pacs import limits


def store_series(orthanc, datasets):
    return orthanc.store_datasets(datasets)[0].SeriesInstanceUID


@pytest.fixture(scope="module")
def series_uid(orthanc):
    return store_series(orthanc, make_chest_study(PatientID="FETCH"))


@pytest.fixture(scope="module", params=["mixed_syntaxes", "enhanced"])
def encoded_series_uid(request, orthanc):
    images = make_chest_study()
    if request.param == "enhanced":
        return store_series(orthanc, make_multi_frame(images))
    for image, syntax in zip(images, TRANSFER_SYNTAXES, strict=False):
        compress_datasets([image], syntax)
    return store_series(orthanc, images)


def test_refetch_reuses_directory(server_name, series_uid, tmp_path, capsys):
    assert main(["pacs", "fetch", server_name, series_uid, "--out", str(tmp_path), "--json"]) == 0
    (series,) = pacs.find(server_name, patient="FETCH")
    directory = pacs.fetch(server_name, series, tmp_path)
    assert json.loads(capsys.readouterr().out) == {"folder": str(directory), "images": 20}
    assert len(list(tmp_path.rglob("*"))) == 21
    assert_scans_equal(read_scan(directory), make_chest_scan())


def test_progress_counts_images(server_name, series_uid, tmp_path):
    updates = []
    pacs.fetch(server_name, series_uid, tmp_path, progress=lambda *update: updates.append(update))
    assert updates == [(done_count, 20) for done_count in range(21)]


def test_encodings_round_trip(server_name, encoded_series_uid, tmp_path):
    directory = pacs.fetch(server_name, encoded_series_uid, tmp_path)
    assert_scans_equal(read_scan(directory), make_chest_scan())


def test_cancelled_download_is_never_readable(server_name, series_uid, tmp_path):
    cancel = threading.Event()

    def on_progress(done_count, _):
        if done_count == 12:
            with pytest.raises(ScanError, match="No DICOM"):
                read_scan(tmp_path)
            cancel.set()

    with pytest.raises(pacs.CancelledError):
        pacs.fetch(server_name, series_uid, tmp_path, progress=on_progress, cancel=cancel)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheme", ["dicom", "http"])
@pytest.mark.parametrize(("stall", "message"), [(False, "broke off"), (True, "silent")])
def test_interrupted_download_leaves_no_files(
    orthanc, series_uid, tmp_path, scheme, stall, message
):
    url, port = orthanc.dicom_url, orthanc.dicom_port
    if scheme == "http":
        url, port = orthanc.web_url, orthanc.web_port
    with run_tcp_proxy(port, after_bytes=300_000, stall=stall) as proxy_port:
        proxy_url = url.replace(str(port), str(proxy_port))
        server = pacs.add_server("proxy", proxy_url, timeout=3 if stall else 60)
        with pytest.raises(PacsError, match=message):
            pacs.fetch(server, series_uid, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_missing_image_discards_series(server_name, orthanc, tmp_path):
    images = orthanc.store_datasets(make_chest_study())
    orthanc.delete_stored_file(images[7])
    with pytest.raises(PacsError, match=r"of the 20 images|did not deliver|broke off|HTTP status"):
        pacs.fetch(server_name, images[0].SeriesInstanceUID, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_image_count_overrides_success_status(tmp_path):
    images = make_chest_study()
    with run_incomplete_archive(images, 19) as url, pytest.raises(PacsError, match="Only 19"):
        pacs.fetch(pacs.add_server("short", url), images[0].SeriesInstanceUID, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_full_disk_is_rejected(server_name, series_uid, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MIN_FREE_BYTES", shutil.disk_usage(tmp_path).total)
    with pytest.raises(OSError, match="MB free"):
        pacs.fetch(server_name, series_uid, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_oversized_image_is_rejected(server_name, series_uid, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 20_000)
    with pytest.raises(PacsError):
        pacs.fetch(server_name, series_uid, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_unknown_series_error(server_name, tmp_path):
    with pytest.raises(PacsError, match="no such series"):
        pacs.fetch(server_name, uid.generate_uid(), tmp_path)


@pytest.mark.parametrize("text", ["*", "../1.2", "1.2\\1.3", ""])
def test_invalid_uid_error(server_name, tmp_path, text):
    with pytest.raises(PacsError, match="not a UID"):
        pacs.fetch(server_name, text, tmp_path)


def test_unknown_move_destination_error(orthanc, series_uid, tmp_path):
    server = pacs.add_server("ward", orthanc.dicom_url, move_port=find_free_ports(1)[0])
    with pytest.raises(PacsError, match="must know COVIDSEV"):
        pacs.fetch(server, series_uid, tmp_path)


def test_dcmtk_archive_without_image_counts(require_program, tmp_path):
    require_program("dcmqrscp")
    images = make_chest_study()
    with run_dcmtk_archive(tmp_path, make_chest_study()[:1] + images) as (url, move_port):
        for port in (None, move_port):
            server = pacs.add_server("dcmtk", url, move_port=port)
            assert [series.images for series in pacs.find(server)] == [None, None]
            directory = pacs.fetch(server, images[0].SeriesInstanceUID, tmp_path / f"by {port}")
            assert_scans_equal(read_scan(directory), make_chest_scan())
