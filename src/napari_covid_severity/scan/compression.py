"""Lazy, seekable decompression of streams, with limits against decompression bombs."""

import io
import sys
from collections.abc import Buffer
from importlib import import_module
from tempfile import SpooledTemporaryFile
from typing import BinaryIO

from .dicom.preamble import PREFIX_BYTES, has_dicom_prefix
from .errors import ScanError, make_corruption_error, translate_system_errors

MAX_DECOMPRESSED_BYTES = 16 * 2**30
MAX_COMPRESSION_RATIO = 100  # CT compresses by a factor of 2 to 10
RATIO_CHECK_MIN_BYTES = 2**29
MAX_IN_MEMORY_BYTES = 2**24
_CHUNK_BYTES = 2**20
_MODULE_BY_MAGIC = {
    b"\x1f\x8b\x08": "isal.igzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\0": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}


def decompress_stream(stream: BinaryIO, size: int) -> BinaryIO:
    """Wrap a gzip, bzip2, xz or zstd stream in a decompressor. Return any other unchanged.

    Args:
        stream: Seekable stream at position 0.
        size: Its length in bytes, for the compression ratio limit.
    """
    prefix = stream.read(PREFIX_BYTES)
    stream.seek(0)
    for magic, module in _MODULE_BY_MAGIC.items():
        if prefix.startswith(magic) and not has_dicom_prefix(prefix):
            return io.BufferedReader(_CachingStream(import_module(module).open(stream), size))
    return stream


def check_compression_ratio(size: int, compressed_size: int) -> None:
    """Raise `ScanError` if `compressed_size` bytes expanding to `size` is implausible for CT."""
    if size > max(RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * compressed_size):
        raise ScanError(
            f"The file decompresses to over {MAX_COMPRESSION_RATIO} times its size, which is too "
            "large for CT. It may be damaged; copy or export the scan again."
        )


class SeekableStream(io.RawIOBase):
    """Base class for readable, seekable raw streams."""

    name = ""  # pydicom reads this attribute

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class _CachingStream(SeekableStream):
    """Caches a decompressor's output in an anonymous file, so that backward seeks are cheap."""

    def __init__(self, source: BinaryIO, compressed_size: int) -> None:
        self._source, self._compressed_size = source, compressed_size
        self._cache = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115, see `close`
        self._size = self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            while self._extend_cache(_CHUNK_BYTES):
                self._check_size(self._size)
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        self._check_size(self._position)
        end = self._position + min(len(memoryview(buffer)), _CHUNK_BYTES)
        while self._size <= self._position and self._extend_cache(end - self._size):
            pass
        self._cache.seek(self._position)
        byte_count = self._cache.readinto(buffer)
        self._position += byte_count
        return byte_count

    def close(self) -> None:
        self._cache.close()
        self._source.close()
        super().close()

    def _check_size(self, size: int) -> None:
        check_compression_ratio(size, self._compressed_size)
        if size > MAX_DECOMPRESSED_BYTES:
            raise ScanError(
                f"The file is too large: it decompresses to over {MAX_DECOMPRESSED_BYTES >> 30} "
                "GiB. Extract it, and open the folder."
            )

    def _extend_cache(self, byte_count: int) -> bool:
        """Decompress up to `byte_count` bytes, one chunk at most. Return False at the end."""
        try:
            with translate_system_errors("The compressed file"):
                data = self._source.read(min(byte_count, _CHUNK_BYTES))
        except ScanError:
            raise
        except Exception as error:  # each decompressor has its own exception types
            raise make_corruption_error("The compressed file") from error
        self._cache.seek(self._size)
        self._size += self._cache.write(data)
        return bool(data)
