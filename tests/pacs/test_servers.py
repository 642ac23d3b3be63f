"""Server settings and secrets."""

import io
import json
import socket
import subprocess
import sys
from base64 import b64encode

import keyring
import pytest
from keyring.backend import KeyringBackend
from keyring.backends import fail
from pacs.mock_servers import run_http_server

from napari_covid_severity import pacs
from napari_covid_severity.cli import main
from napari_covid_severity.errors import PacsError

SECRET = "s3cret-word"


class MemoryKeyring(KeyringBackend):
    priority = -1

    def __init__(self):
        self.secrets = {}

    def get_password(self, *key):
        return self.secrets.get(key)

    def set_password(self, service, account, secret):
        self.secrets[service, account] = secret

    def delete_password(self, *key):
        del self.secrets[key]


@pytest.fixture
def memory_keyring(monkeypatch):
    monkeypatch.setattr(keyring.core, "_keyring_backend", backend := MemoryKeyring())
    return backend


@pytest.fixture
def authorizations():
    """The Authorization header of each request to `web_url`."""
    return []


@pytest.fixture
def web_url(authorizations):
    """A DICOMweb server with no studies."""

    def respond(request):
        authorizations.append(request.headers["Authorization"])
        return 204, {}, b""

    with run_http_server(respond) as url:
        yield url


@pytest.fixture
def logged_in(web_url, memory_keyring, monkeypatch):
    pacs.add_server("ward", web_url)
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{SECRET}\n"))
    assert main(["pacs", "login", "ward"]) == 0


@pytest.fixture
def offline_servers(monkeypatch, capsys):
    """Add two servers, with networking disabled."""
    monkeypatch.delattr(socket, "socket")
    assert main(["pacs", "add", "ward", "dicom://WARD@localhost:104", "--move-port", "11113"]) == 0
    assert main(["pacs", "add", "web", "https://localhost/dicom-web/"]) == 0
    capsys.readouterr()


def test_list_omits_removed_server(offline_servers, capsys):
    assert main(["pacs", "remove", "ward"]) == 0
    capsys.readouterr()
    assert main(["pacs", "list"]) == 0
    assert capsys.readouterr().out == "web  https://localhost/dicom-web\n"


def test_duplicate_name_is_rejected(offline_servers, capsys):
    assert main(["pacs", "add", "WEB", "https://localhost:8443"]) == 1
    assert "already" in capsys.readouterr().err


def test_unknown_name_lists_servers(offline_servers, capsys):
    pacs.remove_server("ward")
    assert main(["pacs", "echo", "ward"]) == 1
    assert "These are known: web." in capsys.readouterr().err


def test_settings_file_format(home):
    pacs.add_server("ward", "dicom://WARD@localhost:104", move_port=11113)
    expected = {"name": "ward", "url": "dicom://WARD@localhost:104", "own_title": "COVIDSEV"}
    expected |= {"move_port": 11113}
    expected |= dict.fromkeys(("move_from", "user", "ca_file", "certificate", "key"))
    expected |= {"timeout": 60.0, "in_keyring": False}
    assert (home / "pacs.json").read_text() == json.dumps({"servers": [expected]})


@pytest.mark.parametrize(
    "url",
    [
        f"https://ida:{SECRET}@localhost/web",
        f"https://{SECRET}@localhost/web",
        f"https://localhost/web?token={SECRET}",
        f"dicom://WARD:{SECRET}@localhost:104",
        f"https://ida:{SECRET}/@localhost",
        "dicom://localhost:104",
        "dicom://WARD@localhost",
        "dicom://A_TITLE_THAT_IS_TOO_LONG@localhost:104",
        "file:///tmp",
        "localhost:104",
    ],
)
def test_invalid_url_error_omits_secret(url, home):
    with pytest.raises(PacsError) as error:
        pacs.add_server("ward", url)
    assert SECRET not in str(error.value)
    assert list(home.iterdir()) == []


def test_corrupt_settings_are_not_overwritten(home):
    (home / "pacs.json").write_text("{")
    with pytest.raises(PacsError, match="damaged"):
        pacs.add_server("ward", "http://localhost")
    assert (home / "pacs.json").read_text() == "{"


def test_secret_goes_only_to_its_server(web_url, authorizations, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("COVID_SEVERITY_WARD_1_TOKEN", SECRET)
    monkeypatch.setenv("COVID_SEVERITY_WARD_2_PASSWORD", "pä ss")
    with run_http_server(lambda _: (502, {}, b"")) as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "")
        for name, user in (("ward-1", None), ("ward-2", "ida"), ("ward-3", None)):
            pacs.echo(pacs.add_server(name, web_url, user=user))
    credentials = b64encode("ida:pä ss".encode()).decode()
    assert authorizations == [f"Bearer {SECRET}", f"Basic {credentials}", None]


def test_bulk_data_uri_is_not_requested(web_url, authorizations, monkeypatch):
    monkeypatch.setenv("COVID_SEVERITY_WARD_TOKEN", SECRET)
    study = {"0020000D": {"vr": "UI", "Value": ["1.2"]}}
    study["00081030"] = {"vr": "LO", "BulkDataURI": web_url}
    response = 200, {"Content-Type": "application/dicom+json"}, json.dumps([study]).encode()
    with run_http_server(lambda _: response) as url:
        assert pacs.find(pacs.add_server("ward", url)) == []
    assert authorizations == []


def test_redirect_is_not_followed(web_url, authorizations, monkeypatch):
    monkeypatch.setenv("COVID_SEVERITY_WARD_TOKEN", SECRET)
    with (
        run_http_server(lambda _: (307, {"Location": web_url}, b"")) as url,
        pytest.raises(PacsError, match="never followed"),
    ):
        pacs.find(pacs.add_server("ward", url))
    assert authorizations == []


@pytest.mark.parametrize("url", ["http://pacs.invalid/web", "dicom://WARD@pacs.invalid:104"])
def test_remote_secret_requires_tls(url, monkeypatch):
    monkeypatch.setenv("COVID_SEVERITY_WARD_TOKEN", SECRET)
    with pytest.raises(PacsError, match="unencrypted"):
        pacs.add_server("ward", url).get_secret()  # every client calls this before connecting


def test_login_stores_secret_only_in_keyring(logged_in, web_url, authorizations, home):
    pacs.echo(pacs.add_server("ward", web_url, timeout=9))
    assert authorizations == [f"Bearer {SECRET}"]
    assert SECRET not in (home / "pacs.json").read_text()


def test_edited_url_loses_secret(logged_in, authorizations, home):
    path = home / "pacs.json"
    path.write_text(path.read_text().replace("/web", "/other"))
    with pytest.raises(PacsError, match="pacs login"):
        pacs.echo("ward")
    assert authorizations == []


def test_remove_deletes_secret(logged_in, memory_keyring):
    pacs.remove_server("ward")
    assert memory_keyring.secrets == {}


def test_missing_keyring_error(web_url, monkeypatch):
    monkeypatch.setattr(keyring.core, "_keyring_backend", fail.Keyring())
    with pytest.raises(PacsError, match="keyring is missing"):
        pacs.save_secret(pacs.add_server("ward", web_url).name, SECRET)


def test_list_command_defers_imports():
    code = (
        "import sys; from napari_covid_severity.cli import main; main(['pacs', 'list']); "
        "assert not {'pydicom', 'requests', 'keyring', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
