"""The user data directory, path helpers, and atomic, durable writes."""

import errno
import json
import os
import secrets
import sys
from collections.abc import Generator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_data_path


def get_data_directory() -> Path:
    """Return `COVID_SEVERITY_HOME` if it is set, or else the platform's user data directory."""
    if override := os.environ.get("COVID_SEVERITY_HOME"):
        return Path(override)
    return user_data_path("napari-covid-severity", appauthor=False)


def make_absolute(path: str | Path) -> Path:
    """Expand `~` and `..` in `path` and make it absolute, without resolving symbolic links."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def path_exists(path: Path) -> bool:
    """Return whether `path` exists.

    Raises:
        OSError: If that cannot be determined, a case in which `Path.exists` returns False.
    """
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the same directory as `path`."""
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.part")


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None) -> Generator[Path]:
    """Yield a temporary path to write, then sync it to disk and rename it to `path`.

    After an exception, a kill or a power failure, `path` is the old file or the complete new one.

    Args:
        path: File to create or replace.
        temporary_directory: Directory for the temporary file, on the same file system as `path`.
            Defaults to the directory of `path`.
    """
    temporary_path = make_temporary_path((temporary_directory or path.parent) / path.name)
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.filename == str(temporary_path):  # report the path that the user knows
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory_entry(path)


def sync_file(path: Path) -> None:
    """Flush the contents of the file at `path` to disk."""
    _sync_path(path, os.O_RDWR)  # Windows flushes only a handle that is open for writing


def sync_directory_entry(path: Path) -> None:
    """Flush the directory entry of `path`, a new file or directory, to disk."""
    if sys.platform != "win32":
        with suppress(PermissionError):  # a write-only directory cannot be opened
            _sync_path(path.parent, os.O_RDONLY)
    elif path.is_file():
        # Windows cannot open a directory. Flushing a file commits the journal up to its rename.
        sync_file(path)


def _sync_path(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network drives have no fsync
            raise
    finally:
        os.close(descriptor)


def remove_file(path: Path) -> None:
    """Delete `path` if it exists, and any of its temporary files that a killed process left."""
    for file in (path, *path.parent.glob(f".{path.name[:40]}.*.part")):
        file.unlink(missing_ok=True)


def write_json(path: Path, record: Mapping[str, object]) -> None:
    """Atomically write `record` to `path` as JSON. NaN and infinity raise `ValueError`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record, allow_nan=False))
