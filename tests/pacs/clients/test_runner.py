"""Connection failures and cancellation, over both protocols."""

import socket
import threading

import pytest

from napari_covid_severity import pacs
from napari_covid_severity.errors import PacsError

pytestmark = pytest.mark.parametrize("url", ["http://127.0.0.1:{}", "dicom://MOCK@127.0.0.1:{}"])


def test_closed_port_error(url):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(PacsError, match="cannot be reached"):
            pacs.echo(pacs.Server(name="off", url=url.format(bound_socket.getsockname()[1])))


def test_cancel_interrupts_unresponsive_server(url):
    cancel, connections = threading.Event(), []

    def cancel_after_accept():
        connections.append(server_socket.accept()[0])
        cancel.set()

    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        threading.Thread(target=cancel_after_accept).start()
        server = pacs.add_server("mock", url.format(server_socket.getsockname()[1]), timeout=300)
        with pytest.raises(pacs.CancelledError):
            pacs.find(server, cancel=cancel)
        connections[0].close()
