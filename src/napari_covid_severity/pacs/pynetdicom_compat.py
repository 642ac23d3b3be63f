"""All use of pynetdicom's internals. pyproject.toml bounds its version.

Its public API cannot limit a PDU's length or duration, limit connections before negotiation, or
close a connection without waiting for the peer.
"""

import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from socketserver import TCPServer
from typing import Any

from pynetdicom import AE, Association, _config, build_context, evt
from pynetdicom.transport import ThreadedAssociationServer

from . import limits

VERIFICATION_UID = "1.2.840.10008.1.1"
PREFERRED_PDU_BYTES = 2**17  # the announced maximum, which some peers exceed


def create_application_entity(ae_title: str, timeout: float) -> AE:
    """Create an AE named `ae_title` that logs no dataset and waits `timeout` seconds for a peer."""
    _config.LOG_HANDLER_LEVEL = "none"
    _config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
    ae = AE(ae_title)
    ae.connection_timeout = ae.acse_timeout = ae.network_timeout = timeout
    ae.dimse_timeout = None  # a large image takes long; idle peers are detected separately
    ae.maximum_pdu_size = PREFERRED_PDU_BYTES
    return ae


def limit_connection(event: evt.Event, timeout: float, on_activity: Callable[[], None]) -> None:
    """Make a connection close if a PDU is too long or too slow, or an object is too large.

    Args:
        event: The connection's `EVT_CONN_OPEN`.
        timeout: Seconds allowed for one PDU.
        on_activity: Called whenever data has been received.
    """
    transport: Any = event.assoc.dul.socket  # its `recv` is replaced
    connection: socket.socket = transport.socket
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(timeout)
    bytes_since_send = 0

    def receive_bytes(byte_count: int) -> bytearray:
        nonlocal bytes_since_send
        bytes_since_send += byte_count
        if byte_count > limits.MAX_PDU_BYTES or bytes_since_send > limits.MAX_OBJECT_BYTES:
            raise ConnectionAbortedError
        data, deadline = bytearray(), time.monotonic() + timeout
        while len(data) < byte_count and (chunk := connection.recv(byte_count - len(data))):
            data += chunk
            if time.monotonic() > deadline:
                raise TimeoutError
        if hasattr(socket, "TCP_QUICKACK"):  # or a peer that uses Nagle waits 40 ms per image
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        on_activity()
        return data

    def reset_byte_count(_: evt.Event) -> None:
        nonlocal bytes_since_send
        bytes_since_send = 0

    transport.recv = receive_bytes
    event.assoc.bind(evt.EVT_DATA_SENT, reset_byte_count)


def close_socket(association: Association) -> None:
    """Shut down the socket of `association`. Unlike `abort`, this never waits for the peer."""
    if (transport := association.dul.socket) and (connection := transport.socket):
        with suppress(OSError):
            socket.socket.shutdown(connection, socket.SHUT_RDWR)  # SSLSocket's would disable TLS


def disable_reactor_polling(association: Association) -> None:
    """Leave every DIMSE message of `association` to the blocking `send_*` call that awaits it.

    Between two quick requests, the reactor thread can otherwise dequeue a response and drop it.
    """
    provider: Any = association.dimse  # its `get_msg` is replaced
    get_message = provider.get_msg
    provider.get_msg = lambda block=False: get_message(block) if block else (None, None)


class BoundedServer(ThreadedAssociationServer):
    """A server that limits open connections, and does each TLS handshake in its own thread.

    Args:
        ae: The accepting application entity.
        address: Host and port to bind.
        tls_context: Server context, or None for plain TCP.
        handlers: Event handlers, as for `AE.start_server`.
        log_warning: Called with a message for each rejected connection.
    """

    daemon_threads, block_on_close, request_queue_size = True, False, 64

    def __init__(
        self,
        ae: AE,
        address: tuple[str, int],
        tls_context: ssl.SSLContext | None,
        handlers: list[evt.EventHandlerType],
        log_warning: Callable[[str], None],
    ) -> None:
        self._tls_context, self._log_warning = tls_context, log_warning
        self._slots, self._local = threading.Semaphore(limits.MAX_CONNECTIONS), threading.local()
        ae.maximum_associations = 2**16  # pynetdicom's own count includes closed connections
        contexts = [build_context(VERIFICATION_UID)]
        super().__init__(ae, address, ae.ae_title, contexts, evt_handlers=handlers)
        self.bind(evt.EVT_CONN_OPEN, lambda event: setattr(self._local, "association", event.assoc))

    def shutdown(self) -> None:
        TCPServer.shutdown(self)  # pynetdicom's fails unless `AE.start_server` made the server
        self.server_close()
        for association in self.active_associations:
            close_socket(association)

    def server_bind(self) -> None:
        self.allow_reuse_address = os.name != "nt"  # there it lets two programs share the port
        TCPServer.server_bind(self)

    def verify_request(self, request: object, client_address: Any) -> bool:
        if not (has_slot := self._slots.acquire(blocking=False)):
            self._log_warning(f"Refused {client_address[0]}: there are too many connections.")
        return has_slot

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(self.ae.network_timeout)
            if self._tls_context:
                request = self._tls_context.wrap_socket(request, server_side=True)
            self.finish_request(request, client_address)
            association: Association = self._local.association
            while association.is_alive() and association.dul.ident is None:
                time.sleep(0.001)
            while association.is_alive() and association.dul.is_alive():
                association.join(0.1)
        except OSError:
            if self._tls_context:
                self._log_warning(f"Refused {client_address[0]}: the TLS handshake failed.")
        finally:
            request.close()
            self._slots.release()
