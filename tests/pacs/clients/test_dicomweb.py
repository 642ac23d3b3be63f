"""Invalid responses, and the behaviour of requests and dicomweb-client that the client needs."""

import json
import threading
from contextlib import closing
from urllib.parse import urlsplit

import pytest
import requests
from pacs.mock_servers import run_http_server
from pacs.orthanc import encode_dataset, make_chest_study

from napari_covid_severity import pacs
from napari_covid_severity.errors import PacsError
from napari_covid_severity.pacs import limits
from napari_covid_severity.pacs.clients.dicomweb import DicomWebClient
from napari_covid_severity.pacs.clients.http_transport import replace_body

JSON_HEADERS = {"Content-Type": "application/dicom+json"}
MULTIPART_HEADERS = {"Content-Type": "multipart/related; boundary=b"}
PART_HEADER = b"--b\r\nContent-Type: application/dicom\r\n\r\n"


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {}, b""), "COVID_SEVERITY_WARD_TOKEN"),
        ((404, {}, b""), "its DICOMweb service"),
        ((500, {}, b""), "status 500"),
        ((200, {"Content-Type": "text/html"}, b"<p>"), "not DICOMweb"),
        ((200, JSON_HEADERS, b"[1, 2]"), "not DICOMweb"),
        ((200, JSON_HEADERS, b"[{"), "not DICOMweb"),
        ((200, JSON_HEADERS, b" " * 2000), "too large"),
    ],
)
def test_invalid_response_error_omits_patient(response, message, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 1000)
    with (
        run_http_server(lambda _: response) as url,
        pytest.raises(PacsError, match=message) as error,
    ):
        pacs.find(pacs.add_server("ward", url), patient="MADE-UP-7")
    assert "MADE-UP" not in str(error.value) + caplog.text


def test_truncated_last_image_is_rejected(tmp_path):
    image = make_chest_study()[0]
    series = image.group_dataset(0x20)
    series.NumberOfSeriesRelatedInstances = 1

    def respond(request):
        if "?" in request.path:
            return 200, JSON_HEADERS, json.dumps([series.to_json_dict()]).encode()
        return 200, MULTIPART_HEADERS, PART_HEADER + encode_dataset(image)[:-99]

    with run_http_server(respond) as url, pytest.raises(PacsError, match="broke off"):
        pacs.fetch(pacs.add_server("ward", url), image.SeriesInstanceUID, tmp_path)


def test_series_is_streamed():
    part = PART_HEADER + encode_dataset(make_chest_study()[0]) + b"\r\n"
    has_instance, was_streamed = threading.Event(), []

    def generate_body():
        yield part * 4
        was_streamed.append(has_instance.wait(30))
        yield b"--b--"

    with (
        run_http_server(lambda _: (200, MULTIPART_HEADERS, generate_body())) as url,
        closing(DicomWebClient(pacs.Server(name="ward", url=url))) as client,
    ):
        client.retrieve_series("1.2", "1.3", lambda _: has_instance.set())
    assert was_streamed == [True]


@pytest.fixture
def received_headers():
    """Yield a client, and the headers of each request that its server receives."""
    headers = []

    def respond(request):
        headers.append(request.headers)
        return 204, {"Set-Cookie": "node=2"}, b""

    with (
        run_http_server(respond) as url,
        closing(DicomWebClient(pacs.Server(name="ward", url=url))) as client,
    ):
        yield client, headers


def test_host_header_includes_port(received_headers):
    client, headers = received_headers
    client.send_echo()
    assert headers[0]["Host"] == urlsplit(client.server.url).netloc


def test_cookies_persist(received_headers):
    client, headers = received_headers
    for _ in range(2):
        client.send_echo()
    assert [request["Cookie"] for request in headers] == [None, "node=2"]


@pytest.mark.parametrize("url", ["http://[::1]:8042/web", "HTTP://[::1]/dicom-web"])
def test_ipv6_url_is_accepted(url, monkeypatch):
    urls = []

    def record_url(_adapter, request, **_):  # replaces the transport, so nothing is sent
        urls.append(request.url)
        raise requests.ConnectionError

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", record_url)
    with pytest.raises(PacsError, match="cannot be reached"):
        pacs.echo(pacs.Server(name="ward", url=url))
    assert urls[0].startswith(f"{url.lower()}/studies?")


def test_replaced_body_respects_chunk_size():
    with run_http_server(lambda _: (200, {}, b"unused")) as url, requests.Session() as session:
        session.trust_env = False
        response = replace_body(session.get(url, stream=True), iter([b"abcde", b"f"]))
        assert list(response.iter_content(2)) == [b"ab", b"cd", b"e", b"f"]
