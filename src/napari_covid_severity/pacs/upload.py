"""Send the DICOM objects of a result directory."""

import threading
from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset, dcmread

from ..errors import ExportError, PacsError
from ..export.dicom import is_generated_object
from ..scan.errors import is_corruption_error
from .clients.base import PacsClient, StoreFailure
from .clients.runner import ProgressCallback, run_request
from .privacy import suppress_library_logs
from .servers import Server, server_named


class RefusedError(PacsError):
    """A server did not store every object.

    Args:
        server: The server's name.
        stored: Names of the files that it stored.
        refused: The failure of each other file, by name.
    """

    def __init__(self, server: str, stored: list[str], refused: dict[str, StoreFailure]) -> None:
        super().__init__(server, stored, refused)
        self.stored, self.refused = stored, refused

    def __str__(self) -> str:
        refused = "; ".join(f"{name} ({failure.reason})" for name, failure in self.refused.items())
        stored = f" It stored {', '.join(self.stored)}." if self.stored else ""
        return f"{self.args[0]} refused {refused}.{stored}"


def send(
    server: str | Server,
    folder: str | Path,
    *,
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
) -> list[str]:
    """Send a result's SEG, SR, PDF and key images, and return their file names.

    Their UIDs are derived from the result, so sending twice adds nothing.

    Args:
        server: A server, or its name.
        folder: A result directory. If it has no DICOM objects, they are generated, provided that
            grading its scan again gives the same result.
        progress: Called with the number of objects attempted and their total.
        cancel: Event that aborts the upload with `CancelledError`.

    Raises:
        RefusedError: If the server rejected any object. Every object is attempted first.
    """
    from .result_files import open_dicom_files  # it imports the model's libraries

    server = server_named(server)
    with open_dicom_files(Path(folder).expanduser(), cancel) as paths:
        return send_files(server, paths, progress, cancel)


def send_files(
    server: Server,
    paths: Sequence[Path],
    progress: ProgressCallback | None,
    cancel: threading.Event | None,
) -> list[str]:
    """Send the result objects at `paths`. `server`, `progress` and `cancel` are as for `send`."""
    datasets = {path.name: read_result_object(path) for path in paths}

    def store_datasets(client: PacsClient, report_progress: ProgressCallback) -> list[str]:
        failures = {}
        for done_count, (name, dataset) in enumerate(datasets.items(), start=1):
            if failure := client.store_instance(dataset):
                failures[name] = failure
            report_progress(done_count, len(datasets))
        stored_names = [name for name in datasets if name not in failures]
        if failures:
            raise RefusedError(server.name, stored_names, failures)
        return stored_names

    return run_request(server, store_datasets, progress, cancel)


def read_result_object(path: Path) -> Dataset:
    """Read the DICOM file at `path`, or raise `ExportError` unless this package generated it."""
    suppress_library_logs()
    message = f"{path.name} is damaged, or is not a result. Write the folder again."
    try:
        dataset = dcmread(path)
    except Exception as error:
        if not is_corruption_error(error) or getattr(error, "errno", None):
            raise
        raise ExportError(message) from None
    if is_generated_object(dataset) and "SOPInstanceUID" in dataset and "SOPClassUID" in dataset:
        return dataset
    raise ExportError(message)
