"""The listener, with DCMTK as the scanner and Orthanc as the PACS."""

import errno
import io
import json
import logging
import operator
import os
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import SimpleNamespace

import numpy as np
import pytest
from pacs.mock_servers import (
    TRANSFER_SYNTAXES,
    find_dcmtk_program,
    run_dicom_server,
    run_storescu,
    run_tcp_proxy,
)
from pacs.orthanc import Orthanc, make_chest_scan, make_chest_study, wait_until
from pydicom import dcmread, uid
from pynetdicom import AE, evt
from scan.builders import assert_scans_equal, compress_datasets, make_dicom_slices, write_datasets

from napari_covid_severity import Scan, analyse, pacs, read_scan
from napari_covid_severity.errors import PacsError, UserError
from napari_covid_severity.export.result_directory import list_dicom_files
from napari_covid_severity.pacs import limits
from napari_covid_severity.pacs.listener import Listener
from napari_covid_severity.worklist import Worklist

# storescu's option for each of `TRANSFER_SYNTAXES`, if it has one.
SYNTAX_FLAGS = ("-xi", "-xe", "-xb", "-xd", "-xr", None, "-xs", "-xt", "-xv")


@pytest.fixture(autouse=True)
def _configure_environment(require_program, in_process_worker, caplog):
    require_program("dcmqrscp")
    caplog.set_level(logging.DEBUG)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def make_listener(output_directory):
    defaults = {"port": 0, "allow": ["SCANNER", "ORTHANC"], "quiet_seconds": 1}
    return lambda **options: Listener(**defaults | {"out": output_directory} | options)


@pytest.fixture
def store_only_port(make_listener):
    """The port of a listener that grades nothing during the test."""
    with make_listener(quiet_seconds=600) as listener:
        yield listener.port


@pytest.fixture(scope="module")
def write_files(tmp_path_factory):
    return lambda images: sorted(write_datasets(images, tmp_path_factory.mktemp("scan")).iterdir())


@pytest.fixture
def wait_for_log(caplog):
    return lambda text, count=1: wait_until(lambda: caplog.text.count(text) >= count)


@pytest.fixture(scope="module")
def expected():
    return analyse(make_chest_scan())


def list_received(output_directory):
    return list(output_directory.glob("received/*/*.dcm"))


def read_result(output_directory):
    (path,) = output_directory.glob("*/result.json")
    return json.loads(path.read_text())


def open_association(port, *syntax_proposals):
    ae = AE("SCANNER")
    for syntaxes in syntax_proposals:
        ae.add_requested_context(uid.CTImageStorage, syntaxes)
    return ae.associate("127.0.0.1", port, ae_title="COVIDSEV")


def store_images(port, images, syntax=uid.ExplicitVRLittleEndian):
    """Return each image's C-STORE status, or None if the connection was closed."""
    association = open_association(port, syntax)
    statuses = [association.send_c_store(image).get("Status") for image in images]
    association.release()
    return statuses


def wait_until_closed(connection):
    """Raise `TimeoutError` unless the peer closes `connection`."""
    with suppress(ConnectionError):
        while connection.recv(100):
            pass


@contextmanager
def capture_logs():
    """Like `caplog`, for a module-scoped fixture."""
    root, stream = logging.getLogger(), io.StringIO()
    handler, previous_level = logging.StreamHandler(stream), root.level
    root.addHandler(handler)
    root.setLevel(logging.DEBUG)
    try:
        yield stream
    finally:
        root.removeHandler(handler)
        root.setLevel(previous_level)


@contextmanager
def run_listen_command(output_directory):
    log_path = output_directory / "listen.log"

    def read_ports():
        log = log_path.read_text() if log_path.exists() else ""
        return re.findall(r"Listening .* on 127\.0\.0\.1, port (\d+)", log)

    start_count = len(read_ports())
    arguments = ["--port", "0", "--allow", "SCANNER", "--out", output_directory, "--send", "ward"]
    process = subprocess.Popen(
        [sys.executable, "-m", "napari_covid_severity", "listen", *arguments, "--quiet", "1"],
        stdout=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: len(read_ports()) > start_count)
        yield process, int(read_ports()[-1])
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def shuffled_study(require_program, orthanc, write_files, tmp_path_factory):
    """Send a study in random order and every syntax, one image per association, and forward it."""
    require_program("dcmqrscp")
    images, directory = make_chest_study(AccessionNumber="ACC-99"), tmp_path_factory.mktemp("out")
    for image, syntax in zip(images, TRANSFER_SYNTAXES, strict=False):
        compress_datasets([image], syntax)
    transfers = list(zip(write_files(images), [*SYNTAX_FLAGS, *["-xe"] * 11], strict=True))
    random.Random(0).shuffle(transfers)
    server = pacs.Server(name="ward", url=orthanc.web_url)
    with pytest.MonkeyPatch.context() as patch, capture_logs() as log:
        patch.setenv("COVID_SEVERITY_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr(
            f"{Listener.__module__}.open_batch_worker", lambda: nullcontext(operator.call)
        )
        listener = Listener(port=0, allow=["SCANNER"], out=directory, send=server, quiet_seconds=3)
        with listener:
            for path, flag in transfers:
                if flag:
                    assert run_storescu(listener.port, [path], "-R", flag).returncode == 0
                else:
                    assert store_images(listener.port, [dcmread(path)], uid.JPEGLossless) == [0]
            wait_until(lambda: "sent to ward" in log.getvalue())
        (row,) = Worklist().rows()
    return SimpleNamespace(directory=directory, row=row, log=log.getvalue())


@pytest.mark.slow
class TestShuffledStudy:
    def test_syntaxes_are_preserved(self, shuffled_study):
        datasets = map(dcmread, list_received(shuffled_study.directory))
        assert {item.file_meta.TransferSyntaxUID for item in datasets} == set(TRANSFER_SYNTAXES)

    def test_scan_is_reassembled(self, shuffled_study):
        assert_scans_equal(read_scan(shuffled_study.row.source), make_chest_scan())

    def test_grade_matches_analyse(self, shuffled_study, expected):
        record = read_result(shuffled_study.directory)
        assert shuffled_study.row.grade == record["grade"] == expected.grade

    def test_result_is_forwarded(self, shuffled_study, orthanc):
        row = shuffled_study.row
        paths = list_dicom_files(shuffled_study.directory / row.source.name)
        assert len(orthanc.get_results(row.exam.study_uid)) == len(paths)

    def test_identifiers_are_not_exposed(self, shuffled_study):
        exposed_text = shuffled_study.log + " ".join(map(str, shuffled_study.directory.rglob("*")))
        for identifier in ("Invented", "MADE-UP", "ACC-99", "20210304", uid.PYDICOM_ROOT_UID):
            assert identifier not in exposed_text

    def test_record_format(self, shuffled_study):
        record = json.loads(shuffled_study.row.source.with_suffix(".json").read_text())
        assert list(record) == ["state", "images", "since", "has_folder", "row", "delivered"]
        assert (record["state"], record["row"]) == ("done", shuffled_study.row.number)


def test_lossy_image_is_stored(store_only_port, output_directory, write_files, tmp_path):
    source, lossy_path = write_files(make_chest_study()[:1])[0], tmp_path / "lossy.dcm"
    subprocess.run([find_dcmtk_program("dcmcjpeg"), "+ee", source, lossy_path], check=True)
    assert run_storescu(store_only_port, [lossy_path], "-xx").returncode == 0
    (path,) = list_received(output_directory)
    assert dcmread(path).file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit


def test_lossless_syntax_is_preferred(store_only_port):
    syntaxes = uid.JPEGBaseline8Bit, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2KLossless
    lossy_first = [uid.JPEG2000, uid.ImplicitVRLittleEndian]
    association = open_association(store_only_port, *syntaxes, lossy_first)
    accepted = [context.transfer_syntax[0] for context in association.accepted_contexts]
    association.release()
    assert accepted == [*syntaxes, uid.ImplicitVRLittleEndian]


@pytest.mark.slow
def test_study_is_regraded_as_images_arrive(
    make_listener, output_directory, write_files, wait_for_log, orthanc, expected
):
    images, scan = make_chest_study(), make_chest_scan(right=0.2)
    paths, study_uid = write_files(images)[::-1], images[0].StudyInstanceUID  # superior first
    with make_listener(send=pacs.add_server("ward", orthanc.dicom_url), keep_days=1) as listener:
        with run_tcp_proxy(listener.port, after_bytes=11.5 * paths[0].stat().st_size) as port:
            assert run_storescu(port, paths, "-R").returncode
        wait_for_log("held back")
        assert len(list_received(output_directory)) == 11
        assert read_result(output_directory)["grade"] is None

        run_storescu(listener.port, paths[12:])
        wait_for_log("Images are missing")
        assert not list(output_directory.glob("*/result.json"))
        assert "missing" in Worklist().rows()[0].error
        assert orthanc.get_results(study_uid) == []

        run_storescu(listener.port, paths[11:12])
        wait_for_log("sent to ward")
        assert [row.grade for row in Worklist().rows()] == [expected.grade]
        first_object_count = len(orthanc.get_results(study_uid))

        thin_scan = Scan(scan.hu.repeat(2, axis=0), scan.affine * [0.5, 1, 1, 1])
        thin_images = make_chest_study(thin_scan, StudyInstanceUID=study_uid, SeriesNumber=6)
        run_storescu(listener.port, write_files(thin_images))
        wait_for_log("sent to ward", 2)
    assert len(orthanc.get_results(study_uid)) > first_object_count
    assert len(read_result(output_directory)["slices"]) == 40


@pytest.mark.slow
def test_series_ending_within_lungs_is_held(
    make_listener, output_directory, write_files, wait_for_log, expected
):
    lung_areas = expected.predictions.lung_pixels.sum(axis=1)
    last_index = np.flatnonzero(lung_areas > 0.3 * lung_areas.max())[-1]
    with make_listener() as listener:
        run_storescu(listener.port, write_files(make_chest_study())[::-1][: last_index + 1])
        wait_for_log("ends within the lungs")
    assert "may not have arrived" in read_result(output_directory)["warnings"][0]
    assert "may not have arrived" in Worklist().rows()[0].error
    assert not list(output_directory.glob("*/*.dcm"))


def test_evenly_subsampled_series_is_held(
    make_listener, output_directory, write_files, wait_for_log
):
    with make_listener() as listener:
        run_storescu(listener.port, write_files(make_chest_study())[::6])
        wait_for_log("Images are missing")
    assert not list(output_directory.glob("*/*.dcm"))


@pytest.mark.slow
def test_only_chest_series_is_graded(
    make_listener, output_directory, write_files, wait_for_log, expected
):
    chest = make_chest_scan()
    hu = chest.hu.repeat(2, axis=0)
    soft_tissue = np.where(hu[:1] > -500, hu[:1], -1000)  # the top slice has no lung
    lungless_scan = Scan(soft_tissue + hu % 7, chest.affine * [0.5, 1, 1, 1])
    study_tags = {"StudyInstanceUID": uid.generate_uid()}
    other_images = [
        *make_dicom_slices(lungless_scan, **study_tags),
        *make_chest_study(Modality="MR")[:2],
        *make_chest_study(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[:1],
        *make_chest_study(SeriesDescription="Abdomen")[:9],
        *make_chest_study(SeriesDescription="Head", PixelSpacing=None)[:2],
    ]
    with make_listener() as listener:
        run_storescu(listener.port, write_files(other_images))
        wait_for_log("not a chest", 5)
        assert len(list_received(output_directory)) == len(other_images)
        assert Worklist().rows() == []
        run_storescu(listener.port, write_files(make_chest_study(SeriesNumber=6, **study_tags)))
        wait_for_log(f"graded {expected.grade}")
    (row,) = Worklist().rows()
    assert_scans_equal(read_scan(row.source, **row.read_options), chest)


@pytest.mark.slow
def test_forwarding_pacs_causes_no_loop(
    make_listener, output_directory, wait_for_log, orthanc, caplog
):
    images = orthanc.store_datasets(make_chest_study())
    query = {"Level": "Study", "Query": {"StudyInstanceUID": images[0].StudyInstanceUID}}
    study_ids = orthanc.send_request("POST", "tools/find", json=query).json()
    with make_listener(send=pacs.add_server("ward", orthanc.dicom_url), port=orthanc.move_port):
        orthanc.send_request("POST", "modalities/client/store", json=study_ids)
        wait_for_log("sent to ward")
        orthanc.send_request("POST", "modalities/client/store", json=study_ids)
        time.sleep(2)
    assert (len(list_received(output_directory)), caplog.text.count("graded CT")) == (20, 1)


@pytest.mark.slow
def test_command_resumes_after_kills(
    output_directory, write_files, require_program, tmp_path, expected
):
    require_program("Orthanc")
    images, orthanc, log_path = (
        make_chest_study(),
        Orthanc(tmp_path),
        output_directory / "listen.log",
    )
    pacs.add_server("ward", orthanc.dicom_url)
    with run_listen_command(output_directory) as (_, port):
        assert run_storescu(port, write_files(images)).returncode == 0
    assert len(list_received(output_directory)) == 20
    with run_listen_command(output_directory):
        wait_until(lambda: "cannot be reached" in log_path.read_text())
    with run_listen_command(output_directory) as (process, _), ExitStack() as stack:
        orthanc.start()
        stack.callback(orthanc.stop)
        wait_until(lambda: "sent to ward" in log_path.read_text())
        assert len(orthanc.get_results(images[0].StudyInstanceUID)) >= 4
        process.terminate()
        assert process.wait(60) == 0
    assert [row.grade for row in Worklist().rows()] == [expected.grade]


@pytest.fixture
def synced_inodes(monkeypatch):
    inodes, fsync = set(), os.fsync

    def record_fsync(descriptor):
        inodes.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    return inodes


def test_image_is_synced_before_success(store_only_port, output_directory, synced_inodes):
    assert store_images(store_only_port, make_chest_study()[:1]) == [0]
    (image_path,) = list_received(output_directory)
    assert {path.stat().st_ino for path in (image_path, *image_path.parents[:2])} <= synced_inodes


@pytest.mark.slow
def test_recovery_from_full_disk(
    make_listener, output_directory, wait_for_log, synced_inodes, monkeypatch, expected
):
    def fail_fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with make_listener(quiet_seconds=2) as listener:
        assert store_images(listener.port, make_chest_study()) == [0] * 20
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_fsync)
            assert store_images(listener.port, make_chest_study()[:2]) == [0xA700] * 2
            wait_for_log("No space left on device. Trying again")
        wait_for_log(f"graded {expected.grade}")
    assert len(list(output_directory.glob("received/*/*"))) == 20
    result_paths = (output_directory, *output_directory.glob("study-*/**"))
    assert {path.stat().st_ino for path in result_paths} <= synced_inodes


@pytest.mark.slow
def test_only_finished_studies_expire(make_listener, output_directory, write_files, wait_for_log):
    archive = SimpleNamespace(status=0xA700)
    sop_classes = [uid.EncapsulatedPDFStorage, uid.SecondaryCaptureImageStorage]  # no SEG or SR
    images = make_chest_study() + make_chest_study()[8:] + make_chest_study(Modality="MR")[:1]
    with (
        run_dicom_server(sop_classes, {evt.EVT_C_STORE: lambda _: archive.status}) as url,
        make_listener(send=pacs.add_server("old", url), keep_days=0) as listener,
    ):
        run_storescu(listener.port, write_files(images))
        for text in ("held back", "out of room", "were deleted"):
            wait_for_log(text)
        assert (len(list_received(output_directory)), len(Worklist().rows())) == (32, 2)
        archive.status = 0
        wait_for_log("were deleted", 2)
    (row,) = Worklist().rows()
    assert len(read_scan(row.source).hu) == len(list_received(output_directory)) == 12
    assert len(list(output_directory.glob("*/result.json"))) == 2


def test_wrong_ae_titles_are_rejected(store_only_port, output_directory, write_files, wait_for_log):
    paths = write_files(make_chest_study()[:1])
    assert "Calling AE Title Not" in run_storescu(store_only_port, paths, calling="OTHER").stderr
    assert "Called AE Title Not" in run_storescu(store_only_port, paths, called="OTHER").stderr
    wait_for_log("Refused 'OTHER' at 127.0.0.1: its calling AE title is not allowed")
    assert list_received(output_directory) == []


def test_directory_in_use_error(store_only_port, make_listener):
    with pytest.raises(UserError, match="Another run"), make_listener():
        pass


def test_port_in_use_error(store_only_port, make_listener, tmp_path):
    listener = make_listener(port=store_only_port, out=tmp_path)
    with pytest.raises(PacsError, match="Cannot listen"), listener:
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": []}, "calling titles"),
        ({"keep_days": -1}, "keep_days is -1"),
        ({"inbox_gb": 0}, "inbox_gb is 0"),
    ],
)
def test_invalid_options(make_listener, options, message):
    with pytest.raises(PacsError, match=message):
        make_listener(**options)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_identifiers_do_not_name_files(store_only_port, output_directory, tmp_path):
    tags = dict.fromkeys(("StudyInstanceUID", "SOPInstanceUID", "PatientID"), "../../odd")
    assert store_images(store_only_port, make_chest_study(**tags)[:3]) == [0] * 3
    assert len(list_received(output_directory)) == 3
    assert not list(tmp_path.parent.rglob("odd*"))


def test_missing_uid_is_rejected(store_only_port, output_directory):
    assert store_images(store_only_port, make_chest_study(SeriesInstanceUID=None)[:1]) == [0xC000]
    assert list_received(output_directory) == []


def test_oversized_object_closes_connection(store_only_port, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 20_000)
    assert store_images(store_only_port, make_chest_study()[:1]) == [None]


def test_inflated_size_is_limited(store_only_port, monkeypatch, wait_for_log):
    image, syntax = make_chest_study()[0], uid.DeflatedExplicitVRLittleEndian
    image.PixelData = bytes(len(image.PixelData))
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 20_000)
    assert store_images(store_only_port, compress_datasets([image], syntax), syntax) == [0xC000]
    wait_for_log("too large")


def test_quota_tracks_deleted_files(make_listener, output_directory):
    images = make_chest_study()
    with make_listener(inbox_gb=100e3 / 1e9, quiet_seconds=600) as listener:
        assert store_images(listener.port, images[:3]) == [0, 0, 0xA700]
        list_received(output_directory)[0].unlink()
        assert store_images(listener.port, images[2:3]) == [0]


def test_idle_timeout_frees_connection_slots(make_listener, wait_for_log, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    with make_listener(idle_seconds=2, quiet_seconds=600) as listener, ExitStack() as stack:
        idle_association = open_association(listener.port, uid.ImplicitVRLittleEndian)
        assert idle_association.is_established
        address = "127.0.0.1", listener.port
        connections = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(3)]
        connections[0].sendall(b"\1\0\0")  # a partial A-ASSOCIATE-RQ
        wait_for_log("too many connections")
        for connection in connections:
            wait_until_closed(connection)
        wait_until(lambda: not idle_association.is_established)
        assert store_images(listener.port, make_chest_study()[:1]) == [0]
