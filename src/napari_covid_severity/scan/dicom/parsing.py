"""pydicom's parser, with guards against runs of zeros and decompression bombs.

pydicom parses every eight zero bytes as an empty element, and inflates a deflated dataset of any
size. The guards call only public API, but they rely on how pydicom reads its stream: each element
header with `read(8)`, and a deflated dataset with one `read()`. No other module depends on pydicom
internals, and tests/scan/dicom/test_parsing.py fails if these change.
"""

from collections.abc import Callable
from typing import BinaryIO, cast

from isal import isal_zlib
from pydicom import FileDataset
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag

from ..compression import check_compression_ratio
from ..errors import ScanError

PIXEL_DATA_TAG = 0x7FE00010
EMPTY_ELEMENT = bytes(8)
MAX_EMPTY_TAGS = 8  # consecutive
_CHUNK_BYTES = 2**14


def parse_dataset(
    stream: BinaryIO,
    should_stop: Callable[[int, int], bool],
    tags: list[BaseTag | int] | None = None,
    *,
    max_inflated_bytes: int | None = None,
) -> FileDataset:
    """Parse a DICOM file, with or without a preamble.

    Args:
        stream: Seekable stream at the start of the file.
        should_stop: Called with each top-level element's tag and length; True ends parsing.
        tags: Tags to keep, or None for all.
        max_inflated_bytes: Size limit for a deflated dataset, in addition to the ratio limit.

    Raises:
        ScanError: If a deflated dataset exceeds either limit.
    """
    guarded = _GuardedStream(stream, max_inflated_bytes)

    def stop_when(tag: BaseTag, vr: str | None, length: int) -> bool:
        if not tag:  # pydicom parses a deflated dataset from a copy, which bypasses `guarded`
            guarded.count_empty_tag()
        return should_stop(int(tag), length)

    return read_partial(cast(BinaryIO, guarded), stop_when, force=True, specific_tags=tags)


class _GuardedStream:
    def __init__(self, stream: BinaryIO, max_inflated_bytes: int | None) -> None:
        self._read, self.seek, self.tell = stream.read, stream.seek, stream.tell
        self._max_inflated_bytes, self._empty_tag_count = max_inflated_bytes, 0

    def read(self, size: int = -1) -> bytes:
        data = self._read(size)
        if size < 0:
            self._check_inflated_size(data)
        elif data == EMPTY_ELEMENT:
            self.count_empty_tag()
        elif size == len(EMPTY_ELEMENT):
            self._empty_tag_count = 0
        return data

    def count_empty_tag(self) -> None:
        self._empty_tag_count += 1
        if self._empty_tag_count > MAX_EMPTY_TAGS:
            raise ValueError(f"The header has over {MAX_EMPTY_TAGS} consecutive empty elements.")

    def _check_inflated_size(self, data: bytes) -> None:
        """Inflate `data` in chunks, discarding the output."""
        inflater, size = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS), 0
        for start in range(0, len(data), _CHUNK_BYTES):
            size += len(inflater.decompress(data[start : start + _CHUNK_BYTES]))
            if (limit := self._max_inflated_bytes) is not None and size > limit:
                raise ScanError(f"The DICOM file is too large: it inflates to over {limit} bytes.")
            check_compression_ratio(size, len(data))
            if inflater.eof:
                return
