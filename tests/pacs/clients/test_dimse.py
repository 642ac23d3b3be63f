"""Association negotiation."""

import pytest
from pacs.mock_servers import run_dicom_server
from pynetdicom import evt
from pynetdicom.sop_class import Verification

from napari_covid_severity import pacs
from napari_covid_severity.errors import PacsError

PASSWORD = "s3cret-word"


@pytest.fixture
def echo_server(monkeypatch):
    """A server that offers only C-ECHO, and requires a password."""

    def check_identity(event):
        return (event.primary_field, event.secondary_field) == (b"ida", PASSWORD.encode()), None

    monkeypatch.setenv("COVID_SEVERITY_WARD_PASSWORD", PASSWORD)
    with run_dicom_server([Verification], {evt.EVT_USER_ID: check_identity}) as url:
        yield pacs.add_server("ward", url, user="ida")


def test_user_identity_is_checked(echo_server, monkeypatch):
    pacs.echo(echo_server)
    monkeypatch.setenv("COVID_SEVERITY_WARD_PASSWORD", "wrong")
    with pytest.raises(PacsError, match="refused the connection"):
        pacs.echo(echo_server)


def test_unsupported_service_error(echo_server):
    with pytest.raises(PacsError, match="does not offer C-FIND"):
        pacs.find(echo_server)


def test_wrong_called_ae_title_error(orthanc):
    with pytest.raises(PacsError, match=r"(?i)called AE title not recognised"):
        pacs.echo(pacs.add_server("wrong", orthanc.dicom_url.replace("ORTHANC", "OTHER")))
