"""Uniform access to the files in a directory or an archive."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from unicodedata import normalize

from .archives import ArchiveMember, is_archive, open_archive
from .compression import decompress_stream


@dataclass(frozen=True)
class SourceFile:
    """A file on disk or in an archive.

    Attributes:
        path: The file, or the zip or tar that contains it.
        member: Name of the file within the archive.
        archive_member: Handle to that member, valid while the archive is open.
    """

    path: Path
    member: str | None = None
    archive_member: ArchiveMember | None = field(default=None, compare=False)

    @property
    def logical_path(self) -> Path | PurePosixPath:
        """The path on disk or, for an archive member, within the archive."""
        return self.path if self.member is None else PurePosixPath(self.member)

    @property
    def size(self) -> int:
        """The length in bytes of the stream that `open` returns."""
        return self.archive_member.size if self.archive_member else self.path.stat().st_size

    def open(self) -> BinaryIO:
        """Open the file as stored, without decompressing it."""
        return self.archive_member.open() if self.archive_member else self.path.open("rb")

    @contextmanager
    def open_decompressed(self) -> Generator[BinaryIO]:
        """Open the file, decompressing it if it is compressed like `1.dcm.gz`."""
        with self.open() as raw, decompress_stream(raw, self.size) as stream:
            yield stream


@contextmanager
def open_files(path: Path) -> Generator[tuple[Iterator[SourceFile], SourceFile | None]]:
    """List the files to search for a scan.

    Args:
        path: A directory, a DICOMDIR, an archive, or one file of a series.

    Yields:
        The files and, if `path` is one file of a series, that file.
    """
    if path.is_dir():
        yield _walk_directory(path), None
    elif path.name.upper().startswith("DICOMDIR"):
        # A DICOMDIR is often stale, or has names in the wrong case, so search its directory.
        yield _walk_directory(path.parent), None
    elif is_archive(path):
        with open_archive(path) as members:
            files = (SourceFile(path, member.name, member) for member in members)
            yield (file for file in files if not _is_apple_double(file.logical_path.name)), None
    else:
        yield _iter_with_siblings(path), SourceFile(path)


def _walk_directory(root: Path) -> Iterator[SourceFile]:
    next(root.iterdir(), None)  # raises the PermissionError that os.walk would ignore
    visited = set()
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories.sort()
        paths = (Path(directory, name) for name in sorted(names))
        yield from map(SourceFile, filter(_is_data_file, paths))


def _iter_with_siblings(opened: Path) -> Iterator[SourceFile]:
    """Compare by name, since some network drives give every file the same inode."""
    yield SourceFile(opened)
    paths = sorted(opened.parent.iterdir())
    # On a case-insensitive file system, `opened` may differ from the listed name.
    name_key = str if opened in paths else lambda name: normalize("NFC", name).casefold()
    for path in paths:
        if _is_data_file(path) and path != opened and name_key(path.name) != name_key(opened.name):
            yield SourceFile(path)


def _is_data_file(path: Path) -> bool:
    # Regular files only: opening a FIFO would block indefinitely.
    return not _is_apple_double(path.name) and os.path.isfile(path)  # noqa: PTH113, never raises


def _is_apple_double(name: str) -> bool:
    """macOS stores a file's metadata in a sidecar file with this prefix."""
    return name.startswith("._")
