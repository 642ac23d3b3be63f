"""Redaction of DICOM free text, which may identify the patient, from messages."""

import warnings
from collections.abc import Generator
from contextlib import contextmanager


class RedactableMessage(str):
    """A message that contains free text from a header.

    Every warning or `ScanError` message with such text must have this type. Pass it on unchanged,
    since string operations return a plain `str`.

    Args:
        message: The full message.
        redacted: The same message without the free text.
    """

    redacted: str

    def __new__(cls, message: str, redacted: str = "") -> "RedactableMessage":
        self = super().__new__(cls, message)
        self.redacted = redacted
        return self

    def wrap(self, prefix: str, suffix: str) -> "RedactableMessage":
        """Add `prefix` and `suffix` to both the full and the redacted text."""
        return RedactableMessage(prefix + self + suffix, prefix + self.redacted + suffix)


def redact_message(message: str) -> str:
    """Return `message` without any free text from a header."""
    return message.redacted if isinstance(message, RedactableMessage) else message


@contextmanager
def suppress_header_warnings() -> Generator[None]:
    """Suppress pydicom's warnings about non-conformant values, which include the value."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom|napari_covid_severity")
        yield
