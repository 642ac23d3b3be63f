"""TLS with a private certificate authority: to Orthanc over both protocols, and from DCMTK."""

import socket
import subprocess

import pytest
from pacs.mock_servers import run_storescu, run_tcp_proxy
from pacs.orthanc import make_chest_scan, make_chest_study, run_orthanc
from scan.builders import assert_scans_equal, write_datasets

from napari_covid_severity import pacs, read_scan
from napari_covid_severity.errors import PacsError
from napari_covid_severity.pacs.listener import Listener
from napari_covid_severity.pacs.tls import create_server_context


@pytest.fixture(scope="module")
def pem_files(require_program, tmp_path_factory):
    """Paths by name: the authorities `ca` and `untrusted`; `pacs` and `local`, signed by `ca`."""
    require_program("openssl")
    directory = tmp_path_factory.mktemp("pem")
    leaf = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    leaf += " -addext basicConstraints=critical,CA:FALSE"
    root = "-addext keyUsage=critical,keyCertSign"
    for name, extensions in (("ca", root), ("untrusted", root), ("pacs", leaf), ("local", leaf)):
        options = f"-subj /CN={name} -keyout {name}.key -out {name}.crt {extensions}"
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 {options}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return {path.name: str(path) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def tls_options(pem_files):
    names = {"ca_file": "ca.crt", "certificate": "local.crt", "key": "local.key"}
    return {option: pem_files[name] for option, name in names.items()}


@pytest.fixture(scope="module")
def tls_orthanc(pem_files, require_program, tmp_path_factory):
    require_program("Orthanc")
    ca_file, certificate, key = (pem_files[name] for name in ("ca.crt", "pacs.crt", "pacs.key"))
    settings = {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": certificate,
        "DicomTlsPrivateKey": key,
        "DicomTlsTrustedCertificates": ca_file,
    }
    # Debian's Orthanc 1.10 crashes on any HTTPS request, so a proxy terminates TLS.
    context = create_server_context(ca_file, certificate, key)
    with (
        run_orthanc(tmp_path_factory.mktemp("tls"), **settings) as server,
        run_tcp_proxy(server.web_port, tls=context) as port,
    ):
        server.web_url = f"https://127.0.0.1:{port}/dicom-web"
        yield server


@pytest.fixture(scope="module")
def series_uid(tls_orthanc):
    return tls_orthanc.store_datasets(make_chest_study())[0].SeriesInstanceUID


@pytest.mark.parametrize("method", ["web", "get", "move"])
def test_fetch_over_tls(tls_orthanc, series_uid, tls_options, tmp_path, method):
    url = tls_orthanc.web_url if method == "web" else tls_orthanc.dicom_url
    move_port = tls_orthanc.move_port if method == "move" else None
    server = pacs.add_server("ward", url, move_port=move_port, **tls_options)
    assert_scans_equal(read_scan(pacs.fetch(server, series_uid, tmp_path)), make_chest_scan())


@pytest.mark.parametrize("url_attribute", ["web_url", "dicom_url"])
@pytest.mark.parametrize(
    ("host", "overrides", "message"),
    [
        ("127.0.0.1", {"ca_file": None}, "not trusted"),
        ("127.0.0.1", {"ca_file": "untrusted.crt"}, "not trusted"),
        ("localhost", {}, "not trusted: Hostname mismatch"),
        ("127.0.0.1", {"certificate": None, "key": None}, "certificate from this computer"),
        ("127.0.0.1", {"key": "pacs.key"}, "cannot be read"),
    ],
)
def test_certificate_errors(
    tls_orthanc, tls_options, pem_files, url_attribute, host, overrides, message
):
    url = getattr(tls_orthanc, url_attribute).replace("127.0.0.1", host)
    options = tls_options | {option: pem_files.get(name) for option, name in overrides.items()}
    with pytest.raises(PacsError, match=message):
        pacs.echo(pacs.Server(name="ward", url=url, **options))


def test_listener_requires_trusted_client_certificate(
    tls_options, pem_files, require_program, in_process_worker, tmp_path
):
    require_program("dcmqrscp")
    paths = list(write_datasets(make_chest_study()[:2], tmp_path / "scan").iterdir())

    def get_tls_flags(name):
        key, certificate = pem_files[f"{name}.key"], pem_files[f"{name}.crt"]
        return "+tls", key, certificate, "+cf", pem_files["ca.crt"]

    with (
        Listener(port=0, allow=["SCANNER"], out=tmp_path / "out", **tls_options) as listener,
        socket.create_connection(("127.0.0.1", listener.port)),  # never starts its handshake
    ):
        for flags in ((), get_tls_flags("untrusted")):
            assert run_storescu(listener.port, paths, *flags).returncode
        assert not list((tmp_path / "out").rglob("*.dcm"))
        assert run_storescu(listener.port, paths, *get_tls_flags("pacs")).returncode == 0
    assert len(list((tmp_path / "out").rglob("*.dcm"))) == 2
