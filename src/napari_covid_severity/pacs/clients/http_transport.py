"""TLS settings and response filters, through the documented extension points of requests."""

import io
import ssl
from collections.abc import Iterator
from typing import Any

from requests import Response
from requests.adapters import HTTPAdapter


class TlsAdapter(HTTPAdapter):
    """A transport adapter whose connections use `tls_context`."""

    def __init__(self, tls_context: ssl.SSLContext) -> None:
        self._tls_context = tls_context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=self._tls_context, **kwargs)


def replace_body(response: Response, chunks: Iterator[bytes]) -> Response:
    """Return a copy of `response`, for a response hook, that streams its body from `chunks`."""
    copy = Response()
    for name in ("status_code", "reason", "headers", "encoding", "url", "request"):
        setattr(copy, name, getattr(response, name))
    copy.raw = _ChunkStream(response, chunks)
    return copy


class _ChunkStream(io.RawIOBase):
    def __init__(self, response: Response, chunks: Iterator[bytes]) -> None:
        self._response, self._chunks, self._pending = response, chunks, b""

    def read(self, size: int = -1, /) -> bytes:
        if size < 0:
            return self.readall()
        chunk = self._pending or next(self._chunks, b"")
        self._pending = chunk[size:]
        return chunk[:size]

    def close(self) -> None:
        self._response.close()
        super().close()
