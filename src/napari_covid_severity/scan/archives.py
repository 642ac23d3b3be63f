"""Thread-safe access to the members of a zip or tar archive."""

import io
import tarfile
import zipfile
from collections.abc import Buffer, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import BinaryIO, NamedTuple, cast

from .compression import SeekableStream, check_compression_ratio, decompress_stream
from .dicom.preamble import has_dicom_prefix, read_prefix
from .errors import ScanError, make_corruption_error, translate_parser_errors

ARCHIVE_EXTENSIONS = (
    *(".zip", ".tar", ".tgz", ".tbz2", ".txz", ".tzst"),
    *(".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"),
)
MAX_MEMBER_COUNT = 200_000
ZIP_ENCRYPTED_FLAG = 1
TAR_SUBJECT = "The tar file"


class ArchiveMember(NamedTuple):
    """A file in an archive. Any thread may call `open` while the archive is open."""

    name: str
    size: int
    open: Callable[[], BinaryIO]


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip or tar, by its magic bytes or, if corrupt, its extension."""
    if has_dicom_prefix(prefix := read_prefix(path)):
        return False
    if prefix.startswith(b"PK") or path.name.lower().endswith(ARCHIVE_EXTENSIONS):
        return True
    size = path.stat().st_size
    with suppress(ScanError), path.open("rb") as raw, decompress_stream(raw, size) as stream:
        return stream.read(262)[257:] == b"ustar"
    return False


@contextmanager
def open_archive(path: Path) -> Generator[Iterator[ArchiveMember]]:
    """Open the zip or tar at `path`, and yield an iterator over its regular files."""
    size = path.stat().st_size
    if read_prefix(path).startswith(b"PK\3\4") or path.suffix.lower() == ".zip":
        with translate_parser_errors("The zip file"):
            archive = zipfile.ZipFile(path)
        with archive:
            yield _iter_zip_members(archive, size)
    else:
        with path.open("rb") as raw, decompress_stream(raw, size) as stream:
            yield _iter_tar_members(stream, size)


def _check_member_count(member_count: int) -> None:
    if member_count > MAX_MEMBER_COUNT:
        raise ScanError(
            f"The archive is too large: it holds over {MAX_MEMBER_COUNT:,} files. Extract it, and "
            "open one study's folder."
        )


def _iter_zip_members(archive: zipfile.ZipFile, archive_size: int) -> Iterator[ArchiveMember]:
    def open_member(info: zipfile.ZipInfo) -> BinaryIO:
        # Buffered, since every backward seek would otherwise decompress from the start.
        return io.BufferedReader(cast(zipfile.ZipExtFile, archive.open(info)), 2**15)

    _check_member_count(len(archive.infolist()))
    check_compression_ratio(sum(info.file_size for info in archive.infolist()), archive_size)
    for info in sorted(archive.infolist(), key=lambda info: info.filename):
        if info.flag_bits & ZIP_ENCRYPTED_FLAG:
            raise ScanError("The zip file has a password. Extract it, and open the folder.")
        if not info.is_dir():
            yield ArchiveMember(info.filename, info.file_size, partial(open_member, info))


def _iter_tar_members(stream: BinaryIO, archive_size: int) -> Iterator[ArchiveMember]:
    def open_member(info: tarfile.TarInfo) -> BinaryIO:
        member = cast(io.BufferedReader, archive.extractfile(info))
        return io.BufferedReader(_LockedStream(member, lock))

    lock, total_size = Lock(), 0
    try:
        archive = tarfile.TarFile(fileobj=stream)
        for member_count, info in enumerate(archive, start=1):
            _check_member_count(member_count)
            check_compression_ratio(total_size := total_size + info.size, archive_size)
            # Detect truncation here, so that it is attributed to the archive and not the member.
            stream.seek(archive.offset - 1)
            if not stream.read(1):
                raise make_corruption_error(TAR_SUBJECT)
            if info.isfile():
                yield ArchiveMember(info.name, info.size, partial(open_member, info))
    except (tarfile.TarError, ValueError) as error:
        raise make_corruption_error(TAR_SUBJECT) from error
    # tarfile treats an invalid or missing header as the end, which would silently drop slices.
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise make_corruption_error(TAR_SUBJECT)
    stream.seek(0, io.SEEK_END)  # verifies the checksum of a compressed tar


class _LockedStream(SeekableStream):
    """Serializes reads, since the members of a tar share one file object."""

    def __init__(self, member: io.BufferedReader, lock: Lock) -> None:
        self._member, self._lock = member, lock

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._member.seek(offset, whence)

    def readinto(self, buffer: Buffer) -> int:
        with self._lock:
            return self._member.readinto(buffer)
