"""Names of scans in the output: derived from the source path, or an anonymous alias."""

import hmac
import os
import re
import secrets
from pathlib import Path

from ..errors import BugError
from ..filesystem import get_data_directory, path_exists, write_atomically
from ..scan import Scan, ScanError
from ..scan.redaction import redact_message
from .path_validation import OptionalPaths

# Stripping more extensions would rename the existing directories that cohorts resume from.
_EXTENSION_PATTERN = re.compile(r"\.(?:nii|nrrd$|nhdr$|mha$|mhd$)")


def derive_output_name(source: str | Path, series: str | int | None, *, anonymous: bool) -> str:
    """Derive a deterministic directory name that is unique to a source and series.

    Args:
        source: Path of the scan.
        series: Series requested from `source`, if any.
        anonymous: Whether to omit the file name and key the hash with the user's secret.
    """
    path = Path(os.path.abspath(source))  # noqa: PTH100, a symbolic link is a distinct source
    key = _load_alias_secret() if anonymous else b""
    digest = hmac.new(key, os.fsencode(f"{path}\n{series}"), "sha256").hexdigest()[:12]
    stem = "scan" if anonymous else re.sub(r"[^\w-]+", "_", _EXTENSION_PATTERN.split(path.name)[0])
    return f"{stem[:40].lstrip('-') or 'scan'}-{digest}"


def get_output_name(scan: Scan, *, anonymous: bool) -> str:
    """Return the directory name for a loaded scan.

    Args:
        scan: The scan. If its source is not on disk, its fingerprint makes the name unique.
        anonymous: Whether to return an alias.
    """
    is_on_disk = scan.source and os.path.exists(scan.source)  # noqa: PTH110, never raises
    series = scan.requested_series if is_on_disk else scan.fingerprint
    return derive_output_name(scan.source or "scan", series, anonymous=anonymous)


def get_display_source(scan: Scan, *, anonymous: bool) -> str:
    """Return the source path of `scan`, or its alias if `anonymous`."""
    return get_output_name(scan, anonymous=True) if anonymous else scan.source


def redact_error_message(error: Exception, paths: OptionalPaths) -> str:
    """Return the message of `error` with header text and each of `paths` redacted."""
    if isinstance(error, ScanError | BugError):  # their messages contain no paths
        return redact_message(error.args[0])
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    for path in (Path(path).expanduser() for path in paths if path):
        for variant in (path.absolute(), path):
            message = re.sub(rf"(?<!\w){re.escape(str(variant))}(?!\w)", "(hidden)", message)
    return message


def _load_alias_secret() -> bytes:
    """Load or create the HMAC key, which prevents testing a guessed path against an alias."""
    path = get_data_directory() / "alias.secret"
    if not path_exists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(secrets.token_bytes(32))
    return path.read_bytes()
