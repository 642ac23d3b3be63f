"""Error types with messages for the user, and the log of all other exceptions, which are bugs."""

import platform
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from traceback import walk_tb

from .filesystem import get_data_directory


class UserError(Exception):
    """Base class of errors whose message is written for the user, including `ScanError`."""


class ModelError(UserError):
    """A model cannot be loaded or run."""


class StorageError(UserError):
    """A support set or a reading cannot be read or changed. The file is left unmodified."""


class ExportError(StorageError):
    """A result cannot be written in the requested format."""


class PacsError(UserError):
    """A server is misconfigured, unreachable or failed a request. The message names no patient."""


class CrashError(UserError):
    """A worker process died while it graded a scan."""


class BugError(UserError):
    """Replaces a bug that is already logged. Unlike a traceback, it can be pickled."""


USER_ERRORS = (UserError, OSError)


def to_user_error(error: Exception) -> Exception:
    """Return `error` if its message is for the user; otherwise log it and return a `BugError`."""
    if isinstance(error, MemoryError):
        return UserError("There is too little free memory. Close other programs, and try again.")
    return error if isinstance(error, USER_ERRORS) else BugError(log_bug(error))


def format_error(error: Exception) -> str:
    """Return the message to show for `error`, and log it if it is a bug."""
    return str(to_user_error(error))


def get_bug_log_path() -> Path:
    """Return the path of the bug log."""
    return get_data_directory() / "bugs.log"


def log_bug(error: BaseException) -> str:
    """Append the stack frames of `error` to the bug log, and return a message for the user.

    The log holds no exception message, value or path, since any of them can identify a patient.
    """
    heading = (
        f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC, release {version('napari-covid-severity')}, "
        f"Python {platform.python_version()} on {platform.system()}"
    )
    frames, path = "\n".join(_format_frames(error)), get_bug_log_path()
    summary = (
        f"A part of the installation does not load ({_format_type(error)}). Install it again."
        if isinstance(error, ImportError)
        else f"This is a bug in napari-covid-severity ({_format_type(error)})."
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as log:
            log.write(f"{heading}\n{frames}\n\n")
    except OSError:
        return f"{summary} The log {path} cannot be written, so here is what to report:\n{frames}"
    return f"{summary} To report it, send the log {path}, which names no patient."


def _format_frames(error: BaseException) -> Iterator[str]:
    """Yield the type and frames of `error`, then of each exception in its cause chain."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for exception in chain:
        yield ("" if exception is error else "after ") + _format_type(exception)
        for frame, line in walk_tb(exception.__traceback__):
            yield f"  {frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_qualname}"


def _format_type(error: BaseException) -> str:
    module = error.name if isinstance(error, ImportError) else None
    return type(error).__name__ + (f": {module}" if module else "")
