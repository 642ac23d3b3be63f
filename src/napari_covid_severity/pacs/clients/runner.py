"""Run a request in a background thread, so that cancellation never waits for the network."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress

from ...errors import PacsError
from ..privacy import suppress_library_logs
from ..servers import Server, server_named
from .base import PacsClient

type ProgressCallback = Callable[[int, int], None]


class CancelledError(PacsError):
    """The caller set the `cancel` event."""


def echo(server: str | Server, *, cancel: threading.Event | None = None) -> None:
    """Check that a server responds and accepts the credentials.

    Args:
        server: A server, or its name.
        cancel: Event that aborts the request with `CancelledError`.

    Raises:
        PacsError: If it does not.
    """
    run_request(server, lambda client, _: client.send_echo(), None, cancel)


def run_request[T](
    server: str | Server,
    request: Callable[[PacsClient, ProgressCallback], T],
    progress: ProgressCallback | None,
    cancel: threading.Event | None,
) -> T:
    """Return the result of `request`, or raise `PacsError` if the server is idle for too long.

    Args:
        server: A server, or its name.
        request: Called in a background thread with a client and a progress callback.
        progress: Receives the request's `(done, total)` in the calling thread.
        cancel: Event that aborts the request with `CancelledError`.
    """
    updates: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
    future: Future[T] = Future()

    def run_in_thread() -> None:
        try:
            future.set_result(request(client, lambda done, total: updates.put((done, total))))
        except Exception as error:
            future.set_exception(error)
        updates.put(None)

    raise_if_cancelled(cancel)
    server = server_named(server)
    with closing(_create_client(server)) as client:
        threading.Thread(target=run_in_thread, daemon=True).start()
        while True:
            raise_if_cancelled(cancel)
            with suppress(queue.Empty):
                if (update := updates.get(timeout=0.05)) is None:
                    return future.result()
                if progress:
                    progress(*update)
                continue
            if time.monotonic() - client.last_activity_time > server.timeout:
                raise PacsError(f"{server.name} was silent for {server.timeout:g} seconds.")


def raise_if_cancelled(cancel: threading.Event | None) -> None:
    """Raise `CancelledError` if `cancel` is set."""
    if cancel and cancel.is_set():
        raise CancelledError("Cancelled.")


def _create_client(server: Server) -> PacsClient:
    suppress_library_logs()
    if server.is_dicomweb:
        from .dicomweb import DicomWebClient

        return DicomWebClient(server)
    from .dimse import DimseClient

    return DimseClient(server)
