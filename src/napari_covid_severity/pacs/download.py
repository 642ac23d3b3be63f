"""Fetch a series. Its directory appears only when every expected image has been received."""

import shutil
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from ..errors import PacsError
from ..export.path_validation import check_output_directory
from ..scan.dicom.preamble import PREFIX_BYTES
from ..scan.dicom.tags import get_string
from . import limits
from .clients.base import PacsClient, TooManyMatchesError
from .clients.runner import ProgressCallback, run_request
from .privacy import compute_digest
from .query import Series, is_uid
from .search import locate_series
from .servers import Server, server_named
from .validation import check_free_space, compute_instance_name, parse_header

_PARTIAL_PREFIX = ".fetching-"
_MAX_PARTIAL_AGE_SECONDS = 24 * 3600


def fetch(
    server: str | Server,
    series: Series | str,
    out: str | Path,
    *,
    study_uid: str = "",
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
) -> Path:
    """Download a series into its own directory, and return that directory.

    A download that fails or is cancelled leaves no files.

    Args:
        server: A server, or its name.
        series: A result of `find`, or a Series Instance UID.
        out: Parent of the series' directory.
        study_uid: Study Instance UID, if `series` is a UID and the server requires both.
        progress: Called with the numbers of received and expected images.
        cancel: Event that aborts the download with `CancelledError`.
    """
    server, output_directory = server_named(server), Path(out).expanduser()
    series_uid = series.strip() if isinstance(series, str) else series.series_uid
    study_uid = study_uid.strip() if isinstance(series, str) else series.exam.study_uid
    if not is_uid(series_uid) or (study_uid and not is_uid(study_uid)):
        raise PacsError("That is not a UID. Take a series_uid from: covid-severity pacs find")
    check_output_directory(output_directory)

    def download_series(client: PacsClient, report_progress: ProgressCallback) -> str:
        parent_uid, expected_count = locate_series(client, series_uid, study_uid)
        if expected_count > limits.MAX_IMAGES:
            raise TooManyMatchesError(limits.MAX_IMAGES)

        def save_instance(data: bytes) -> bool:
            header = parse_header(data)
            uids = get_string(header, "StudyInstanceUID"), get_string(header, "SeriesInstanceUID")
            if uids != (parent_uid, series_uid):
                return False
            image_count = download.add_image(compute_instance_name(header), data)
            report_progress(image_count, max(image_count, expected_count))
            return True

        report_progress(0, expected_count)
        reported_count = client.retrieve_series(parent_uid, series_uid, save_instance)
        expected_count = max(reported_count, expected_count)
        if download.image_count < max(expected_count, 1):
            raise PacsError(
                f"Only {download.image_count} of the {expected_count} images that {server.name} "
                "announced have arrived, so the series was not kept. Try again."
            )
        return f"series-{compute_digest(server.url, parent_uid, series_uid)}"

    with closing(_PartialDownload(output_directory)) as download:
        series_directory = output_directory / run_request(server, download_series, progress, cancel)
        download.commit_to(series_directory)
    return series_directory


class _PartialDownload:
    """Images without their DICM prefix until committed, so a killed download cannot be graded."""

    def __init__(self, output_directory: Path) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        for stale_directory in output_directory.glob(f"{_PARTIAL_PREFIX}*"):
            with suppress(OSError):
                if time.time() - stale_directory.stat().st_mtime > _MAX_PARTIAL_AGE_SECONDS:
                    shutil.rmtree(stale_directory)
        self._directory = Path(tempfile.mkdtemp(prefix=_PARTIAL_PREFIX, dir=output_directory))
        self._names: set[str] = set()
        self._lock = threading.Lock()

    @property
    def image_count(self) -> int:
        return len(self._names)

    def add_image(self, name: str, data: bytes) -> int:
        with self._lock:
            if self.image_count == limits.MAX_IMAGES:
                raise PacsError(f"The series has more than {limits.MAX_IMAGES} images.")
            check_free_space(self._directory, len(data))
            with (self._directory / name).open("wb") as file:
                file.writelines((bytes(PREFIX_BYTES), memoryview(data)[PREFIX_BYTES:]))
            self._names.add(name)
            return self.image_count

    def commit_to(self, target: Path) -> None:
        with self._lock:
            for name in self._names:
                with (self._directory / name).open("r+b") as file:
                    file.write(b"DICM".rjust(PREFIX_BYTES, b"\0"))
                (self._directory / name).rename(self._directory / f"image-{name}.dcm")
            if not target.exists():
                self._directory.rename(target)
                return
            paths = {path.replace(target / path.name) for path in list(self._directory.iterdir())}
            for obsolete_path in set(target.glob("image-*.dcm")) - paths:
                obsolete_path.unlink()

    def close(self) -> None:
        with self._lock:
            shutil.rmtree(self._directory, ignore_errors=True)
