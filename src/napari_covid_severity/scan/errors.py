"""Exceptions raised while loading a scan, and translation of parser and system errors."""

import errno
import struct
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

from ..errors import UserError

_PARSER_MODULES = {
    *("gzip", "igzip_lib", "tarfile", "zipfile", "zlib"),
    *("imagecodecs", "nibabel", "PIL", "pydicom", "python_calamine", "SimpleITK", "tifffile"),
}
# What this package's own parsers raise on truncated or invalid input.
_PARSE_ERROR_TYPES = (ValueError, IndexError, OverflowError, EOFError, OSError, struct.error)


class ScanError(UserError):
    """A scan cannot be used. The message gives the cause and the remedy, and contains no path."""


@dataclass(frozen=True)
class Choice:
    """One way to resolve an `AmbiguousScanError`.

    Attributes:
        label: Text to show in a dialog.
        options: Keyword arguments to add to the `read_scan` call.
    """

    label: str
    options: dict[str, Any]


class AmbiguousScanError(ScanError):
    """The scan can be read once the user supplies an option.

    Args:
        message: Text for the command line, which names the option.
        question: Text for a dialog.
        choices: The answers to `question`.
    """

    def __init__(self, message: str, question: str, choices: Sequence[Choice]) -> None:
        super().__init__(message)
        self.question = question
        self.choices = list(choices)

    def __reduce__(self) -> tuple[type, tuple[str, str, list[Choice]]]:
        return type(self), (self.args[0], self.question, self.choices)


def make_corruption_error(subject: str) -> ScanError:
    """Build the error for a corrupt file. `subject` starts the message, as in "The zip file"."""
    return ScanError(f"{subject} is damaged or truncated. Copy, download or export the scan again.")


def is_corruption_error(error: Exception) -> bool:
    """Return whether corrupt input explains `error`, raised while parsing. If not, it is a bug."""
    if isinstance(error, ImportError | NameError):
        return False
    # The parser libraries raise arbitrary types, so the traceback's modules decide.
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    packages = {name.partition(".")[0] for name in (*modules, type(error).__module__)}
    return isinstance(error, _PARSE_ERROR_TYPES) or bool(packages & _PARSER_MODULES)


@contextmanager
def translate_parser_errors(subject: str, replacement: ScanError | None = None) -> Generator[None]:
    """Raise `ScanError` if corrupt input or a system error stops the enclosed parser.

    The parser's message is omitted, since it can contain patient identifiers.

    Args:
        subject: Start of the message, such as "The NIfTI file".
        replacement: Error to raise for corrupt input instead of the generic one.
    """
    try:
        with translate_system_errors(subject):
            yield
    except ScanError:
        raise
    except Exception as error:
        if not is_corruption_error(error):
            raise
        raise replacement or make_corruption_error(subject) from error


@contextmanager
def translate_system_errors(subject: str) -> Generator[None]:
    """Convert memory and I/O errors to a `ScanError` that names `subject` instead of a path."""
    try:
        yield
    except MemoryError as error:
        raise ScanError(
            "This scan is too large for the free memory. Close other programs, or open a series "
            "with thicker slices."
        ) from error
    except PermissionError as error:
        raise ScanError(
            f"{subject} cannot be opened: permission was denied. Ask for read access, or copy it."
        ) from error
    except OSError as error:
        if error.errno in (None, errno.EINVAL):  # from a parser, or a seek to a corrupt offset
            raise
        raise ScanError(f"{subject} cannot be read: {error.strerror}.") from error
