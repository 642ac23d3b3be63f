"""Each test fails if pynetdicom changes an internal that `pynetdicom_compat` relies on."""

import socket
import struct
import threading
from contextlib import closing

import pytest
from pacs.mock_servers import run_dicom_server
from pacs.orthanc import wait_until
from pynetdicom import _config, evt
from pynetdicom.dimse import DIMSEServiceProvider

from napari_covid_severity import pacs
from napari_covid_severity.pacs import limits
from napari_covid_severity.pacs import pynetdicom_compat as compat
from napari_covid_severity.pacs.storage_scp import StorageScp


def open_association(port, *handlers):
    ae = compat.create_application_entity("SCU", 30)
    ae.add_requested_context(compat.VERIFICATION_UID)
    return ae.associate("127.0.0.1", port, ae_title="MOCK", evt_handlers=list(handlers))


def start_scp(**options):
    address = "127.0.0.1", 0
    scp = StorageScp(
        address, "MOCK", ["SCU"], lambda _: 0, tls_context=None, timeout=300, **options
    )
    return closing(scp)


@pytest.fixture
def port():
    with run_dicom_server([compat.VERIFICATION_UID], {}) as url:
        yield pacs.Server(name="mock", url=url).port


@pytest.mark.parametrize(
    "name", ["LOG_HANDLER_LEVEL", "LOG_REQUEST_IDENTIFIERS", "LOG_RESPONSE_IDENTIFIERS"]
)
def test_logging_option_exists(name):
    assert name in _config.__annotations__  # assigning an unknown option would be silent


def test_reads_use_replaced_recv(port):
    has_activity = threading.Event()
    handler = evt.EVT_CONN_OPEN, compat.limit_connection, [30, has_activity.set]
    association = open_association(port, handler)
    assert association.is_established
    assert has_activity.is_set()
    association.release()


def test_pdu_length_is_checked_before_reading():
    with start_scp() as scp, socket.create_connection(("127.0.0.1", scp.port), 30) as connection:
        connection.sendall(struct.pack(">BBL", 1, 0, limits.MAX_PDU_BYTES + 1))
        assert connection.recv(1) == b""


def test_response_resets_object_size(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OBJECT_BYTES", 500)
    with start_scp() as scp:
        association = open_association(scp.port)
        assert [association.send_c_echo().Status for _ in range(20)] == [0] * 20
        association.release()


def test_close_socket_ends_association(port):
    association = open_association(port)
    compat.close_socket(association)
    wait_until(lambda: association.is_aborted, 30)


def test_only_reactor_polls_without_blocking(port, monkeypatch):
    association, calls, get_message = open_association(port), set(), DIMSEServiceProvider.get_msg

    def record_call(provider, block=False):
        if provider is association.dimse:
            calls.add((threading.current_thread() is association, block))
        return get_message(provider, block)

    monkeypatch.setattr(DIMSEServiceProvider, "get_msg", record_call)
    wait_until(lambda: calls, 30)
    association.send_c_echo()
    association.release()
    assert calls == {(True, False), (False, True)}


def test_disabled_reactor_leaves_messages_queued(port):
    handler = evt.EVT_CONN_OPEN, lambda event: compat.disable_reactor_polling(event.assoc)
    association = open_association(port, handler)
    association.dimse.msg_queue.put(message := (1, object()))
    assert association.dimse.get_msg(block=False) == (None, None)
    assert association.dimse.get_msg(block=True) == message
    association.release()


def test_connection_holds_slot_until_released(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    warnings = []
    with start_scp(log_warning=warnings.append) as scp:
        association = open_association(scp.port)
        assert not open_association(scp.port).is_established
        assert "too many connections" in warnings[0]
        association.release()
        wait_until(lambda: open_association(scp.port).is_established, 30)


def test_shutdown_closes_associations():
    with start_scp() as scp:
        association = open_association(scp.port)
        assert association.is_established
    wait_until(lambda: association.is_aborted, 30)
