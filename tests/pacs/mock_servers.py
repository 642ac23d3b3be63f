"""DCMTK's programs, and mock servers with injectable faults. All listen on loopback."""

import math
import os
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from select import select
from shutil import which

from pacs.orthanc import find_free_ports, wait_until
from pydicom import Dataset, uid
from pynetdicom import AE, evt, sop_class
from scan.builders import write_datasets

TRANSFER_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
)


def find_dcmtk_program(name):
    """Look beside dcmqrscp, because pynetdicom installs scripts of the same names."""
    return Path(which("dcmqrscp")).with_name(name)


def run_storescu(port, files, *options, calling="SCANNER", called="COVIDSEV"):
    command = [
        find_dcmtk_program("storescu"),
        "-aet",
        calling,
        "-aec",
        called,
        "127.0.0.1",
        str(port),
    ]
    environment = os.environ | {"TCP_NODELAY": "1"}
    return subprocess.run(
        [*command, *options, *files], capture_output=True, text=True, timeout=120, env=environment
    )


def is_port_open(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def run_server_process(port, *command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: is_port_open(port), 30)
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_dcmtk_archive(directory, images):
    port, move_port = find_free_ports(2)
    (storage := directory / "archive").mkdir()
    (settings := directory / "dcmqrscp.cfg").write_text(
        f"NetworkTCPPort = {port}\nMaxPDUSize = 16384\nMaxAssociations = 8\n"
        f"HostTable BEGIN\nus = (COVIDSEV, 127.0.0.1, {move_port})\nHostTable END\n"
        f"AETable BEGIN\nARCHIVE {storage} RW (10, 100mb) ANY\nAETable END\n"
    )
    files = sorted(write_datasets(images, storage).iterdir())
    subprocess.run([find_dcmtk_program("dcmqridx"), storage, *files], check=True)
    with run_server_process(port, find_dcmtk_program("dcmqrscp"), "--check-find", "-c", settings):
        yield f"dicom://ARCHIVE@127.0.0.1:{port}", move_port


@contextmanager
def run_dicom_server(sop_classes, handlers, **roles):
    ae = AE("MOCK")
    for sop_class_uid in sop_classes:
        ae.add_supported_context(sop_class_uid, **roles)
    server = ae.start_server(("127.0.0.1", 0), block=False, evt_handlers=list(handlers.items()))
    try:
        yield f"dicom://MOCK@127.0.0.1:{server.server_address[1]}"
    finally:
        ae.shutdown()


def run_incomplete_archive(images, delivered_count):
    """Report every image but send only `delivered_count`, and reject relational queries."""

    def handle_find(event):
        query, match = event.identifier, Dataset()
        if query.QueryRetrieveLevel == "SERIES" and not query.StudyInstanceUID:
            yield 0xA900, None
            return
        match.StudyInstanceUID = images[0].StudyInstanceUID
        match.SeriesInstanceUID = images[0].SeriesInstanceUID
        match.NumberOfSeriesRelatedInstances = len(images)
        yield 0xFF00, match

    def handle_get(_):
        yield delivered_count
        yield from ((0xFF00, image) for image in images[:delivered_count])

    sop_classes = (
        sop_class.StudyRootQueryRetrieveInformationModelFind,
        sop_class.StudyRootQueryRetrieveInformationModelGet,
        uid.CTImageStorage,
    )
    handlers = {evt.EVT_C_FIND: handle_find, evt.EVT_C_GET: handle_get}
    return run_dicom_server(sop_classes, handlers, scu_role=True, scp_role=True)


@contextmanager
def run_http_server(respond):
    """Yield a URL. `respond` maps each request to a status, headers and bytes or chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/web"
        finally:
            server.shutdown()


@contextmanager
def run_tcp_proxy(target_port, *, after_bytes=math.inf, stall=False, tls=None):
    """Yield a port that forwards to `target_port`, then closes or stalls after `after_bytes`."""
    stop = threading.Event()

    def forward_data(client):
        with (
            suppress(OSError),
            tls.wrap_socket(client, server_side=True) if tls else client as client,
            socket.create_connection(("127.0.0.1", target_port)) as upstream,
        ):
            remaining_bytes = after_bytes
            while remaining_bytes > 0 and not stop.is_set():
                for source in select([client, upstream], [], [], 0.1)[0]:
                    if not (data := source.recv(2**16 if tls else 4096)):
                        return
                    (upstream if source is client else client).sendall(data)
                    remaining_bytes -= len(data)
            if stall:
                stop.wait()

    def accept_connections():
        while not stop.is_set():
            if select([server_socket], [], [], 0.05)[0]:
                threading.Thread(
                    target=forward_data, args=(server_socket.accept()[0],), daemon=True
                ).start()

    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        (accept_thread := threading.Thread(target=accept_connections)).start()
        try:
            yield server_socket.getsockname()[1]
        finally:
            stop.set()
            accept_thread.join()
