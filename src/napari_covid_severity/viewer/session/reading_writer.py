"""Asynchronous writes from a session to its reading file."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ...annotations import Annotations
from ...errors import StorageError
from ...scan import Scan
from ...store.reading import Reading

# One thread for all scans, so that edits reach the disk in order. Python joins it on exit.
_write_executor = ThreadPoolExecutor(1)


def wait_for_writes() -> None:
    """Block until all queued writes have finished."""
    _write_executor.submit(lambda: None).result()


class ReadingWriter:
    """Queues writes to the reading of one scan.

    Args:
        scan: Scan whose reading is written.
        on_error: Receives each failure, on any thread.
    """

    def __init__(self, scan: Scan, on_error: Callable[[Exception], None]) -> None:
        self._scan, self._on_error = scan, on_error
        self._last_saved: Annotations | None = None  # set only while writes are failing

    def open_reading(self) -> Reading:
        """Open the scan's reading, or a temporary one if that is corrupt. Blocks."""
        wait_for_writes()  # an earlier session of this scan may have queued some
        try:
            self._reading = Reading(self._scan)
            self._reading.check()
        except StorageError as error:
            advice = " Until then, use Save reading to keep your corrections to this scan."
            self._on_error(StorageError(f"{error}{advice}"))
            self._temporary_directory = TemporaryDirectory()
            self._reading = Reading(self._scan, Path(self._temporary_directory.name, "reading"))
        return self._reading

    def submit(self, write: Callable[[Reading], object]) -> None:
        """Queue `write` to be called with the reading on the writer thread."""

        def run_write() -> None:
            try:
                write(self._reading)
            except Exception as error:  # including bugs, which the executor would swallow
                self._on_error(error)

        _write_executor.submit(run_write)

    def save_annotations(self, before: Annotations, after: Annotations) -> None:
        """Queue the changes from `before` to `after` in fissure points, measurements and report.

        Only the difference is written, which preserves edits made in another viewer.
        """

        def write(reading: Reading) -> None:
            saved = self._last_saved = self._last_saved or before
            if saved.clicks != after.clicks:
                reading.change_clicks(saved.clicks, after.clicks)
                self._last_saved = replace(saved, clicks=after.clicks)
            if saved.measures != after.measures:
                reading.change_measures(saved.measures, after.measures)
            if saved.report != after.report:
                reading.change_report(saved.report, after.report)
            self._last_saved = None

        self.submit(write)

    def merge_reading(self, other: Reading) -> Annotations:
        """Merge `other` into the scan's reading, and return the merged annotations. Blocks."""
        wait_for_writes()
        self._reading.take_in(other)
        self._last_saved = None
        return self._reading.load_annotations()
