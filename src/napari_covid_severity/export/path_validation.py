"""Validation of output paths before a run. Messages omit paths, which may identify a patient."""

import os
from collections.abc import Hashable, Iterable
from pathlib import Path

from ..errors import ExportError

OptionalPaths = Iterable[str | Path | None]


def check_output_directory(directory: Path, description: str = "The output folder") -> None:
    """Raise `ExportError` unless a directory is writable or can be created.

    Args:
        directory: Directory to check. It need not exist.
        description: Subject of the error message.
    """
    ancestor = next(filter(os.path.lexists, (directory, *directory.absolute().parents)))
    if not ancestor.is_dir():
        raise ExportError(f"{description} cannot be made: a file or a broken link is in its place.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise ExportError(f"{description} cannot be written to. Ask for access, or choose another.")


def check_inputs_not_overwritten(
    outputs: Iterable[Path], inputs: OptionalPaths, description: str
) -> None:
    """Raise `ExportError` if an output is the same file as an input, directly or through a link.

    Args:
        outputs: Paths that will be written.
        inputs: Paths that will be read. None and empty entries are ignored.
        description: Subject of the error message.
    """
    identities = set(map(_get_file_identity, outputs)) - {None}
    if identities and any(_get_file_identity(path) in identities for path in inputs if path):
        raise ExportError(
            f"{description} would replace a file that is being read. Move that, or write elsewhere."
        )


def _get_file_identity(path: str | Path) -> Hashable:
    try:
        stat = (path := Path(path).expanduser()).stat()
    except (OSError, ValueError):
        return None
    # Some network file systems report inode 0 for every file.
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()
