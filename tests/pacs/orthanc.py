"""A real PACS on loopback, with its own ports and directory, and small studies to store in it.

with run_orthanc(tmp_path) as pacs:
    pacs.store_datasets(make_chest_study(PatientID="7"))
    add_server("ward", pacs.dicom_url)  # or pacs.web_url
"""

import io
import json
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import cache

import requests
from pydicom import dcmread, uid
from scan.builders import make_dicom_slices

from napari_covid_severity.scan.sample import synthetic_scan

PLUGIN_PATH = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"
_READY_MESSAGE = "Orthanc has started"


def find_free_ports(count):
    with ExitStack() as stack:
        address = "127.0.0.1", 0
        sockets = [stack.enter_context(socket.create_server(address)) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was false for {timeout} s."
        time.sleep(0.05)
    return value


@cache
def make_chest_scan(right=0.45):
    return synthetic_scan((20, 128, 144), right=right, left=0.08, marked=False)


def make_chest_study(scan=None, **tags):
    """Return the datasets of a new study."""
    study = {"StudyInstanceUID": uid.generate_uid(), "SeriesDescription": "Chest"}
    return make_dicom_slices(scan or make_chest_scan(), **study | tags)


def encode_dataset(dataset):
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


class Orthanc:
    def __init__(self, directory, **settings):
        self.dicom_port, self.web_port, self.move_port = find_free_ports(3)
        uses_tls = settings.get("DicomTlsEnabled", False)
        self.dicom_url = (
            f"{'dicoms' if uses_tls else 'dicom'}://ORTHANC@127.0.0.1:{self.dicom_port}"
        )
        self._base_url = f"http://127.0.0.1:{self.web_port}"
        self.web_url = f"{self._base_url}/dicom-web"
        self._settings_path = directory / "orthanc.json"
        self._session = requests.Session()
        self._session.trust_env = False
        client = {"AET": "COVIDSEV", "Host": "127.0.0.1", "Port": self.move_port}
        defaults = {
            "StorageDirectory": str(directory / "orthanc"),
            "IndexDirectory": str(directory / "orthanc"),
            "RemoteAccessAllowed": False,
            "SyncStorageArea": False,
            "MaximumStorageCacheSize": 0,
            "DefaultEncoding": "Utf8",
            "DicomAet": "ORTHANC",
            "DicomPort": self.dicom_port,
            "DicomCheckCalledAet": True,
            "HttpPort": self.web_port,
            "HttpThreadsCount": 8,
            "DicomModalities": {"client": client | {"UseDicomTls": uses_tls}},
            "Plugins": [PLUGIN_PATH],
            "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
        }
        self._settings_path.write_text(json.dumps(defaults | settings))

    def start(self):
        log = self._settings_path.with_suffix(".log")
        with log.open("wb") as file:
            self._process = subprocess.Popen(
                ["Orthanc", self._settings_path], stdout=file, stderr=file
            )
        wait_until(lambda: self._process.poll() is not None or _READY_MESSAGE in log.read_text())
        assert self._process.poll() is None, log.read_text()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def send_request(self, method, path, **options):
        response = self._session.request(method, f"{self._base_url}/{path}", timeout=60, **options)
        response.raise_for_status()
        return response

    def store_datasets(self, datasets):
        for dataset in datasets:
            self.send_request("POST", "instances", data=encode_dataset(dataset))
        return datasets

    def delete_stored_file(self, dataset):
        """Delete the file of `dataset` without updating Orthanc's index."""
        files = (path for path in self._settings_path.with_suffix("").glob("*/*/*"))
        next(path for path in files if path.read_bytes() == encode_dataset(dataset)).unlink()

    def get_results(self, study_uid):
        """Return the objects in a study that this package generated."""
        query = {"StudyInstanceUID": study_uid, "Manufacturer": "napari-covid-severity"}
        ids = self.send_request(
            "POST", "tools/find", json={"Level": "Instance", "Query": query}
        ).json()
        files = (self.send_request("GET", f"instances/{id_}/file").content for id_ in ids)
        return [dcmread(io.BytesIO(file)) for file in files]


@contextmanager
def run_orthanc(directory, **settings):
    orthanc = Orthanc(directory, **settings)
    try:
        orthanc.start()
        yield orthanc
    finally:
        orthanc.stop()
