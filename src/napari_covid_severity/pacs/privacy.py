"""Keep patient identifiers out of logs, and received text out of paths."""

import hashlib
import logging
import warnings

_LIBRARIES = ("dicomweb_client", "highdicom", "pydicom", "pynetdicom", "retrying", "urllib3")


def suppress_library_logs() -> None:
    """Disable the DICOM and HTTP libraries' logs and warnings, which quote queries and UIDs.

    The change is permanent, because their threads outlive a request.
    """
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module="|".join(_LIBRARIES))


def compute_digest(*values: object) -> str:
    """Hash `values`, as strings, to 20 hexadecimal digits for a file name or a log line."""
    return hashlib.sha256(ascii(tuple(map(str, values))).encode()).hexdigest()[:20]
