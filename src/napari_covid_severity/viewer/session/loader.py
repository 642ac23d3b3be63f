"""Loading scans in the background."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from psygnal import Signal

from ...job import Job
from ...scan import AmbiguousScanError, Scan
from ...scan.errors import Choice
from ...worklist.rows import WorklistEntry, get_study_key
from ..layers.ct_layer import LoadedScan, ReadOptions
from ..tasks import TaskRunner
from .manager import SessionManager
from .scan_session import ScanSession

_ORDINAL_SUFFIX = re.compile(r"( \((patient|study) \d+/\d+\))+$")
OnLoaded = Callable[[LoadedScan], object]
OnError = Callable[[str], object]


class ScanLoader:
    """Reads scans off the GUI thread, and reports ambiguities for the user to resolve.

    Args:
        session_manager: Receives the scans that are opened.
        tasks: Runs the reads.
    """

    changed = Signal()  # `pending_count` changed
    ambiguity_found = Signal(AmbiguousScanError, Callable[[ReadOptions], None])
    scans_listed = Signal(list[WorklistEntry])  # a directory holds several scans

    def __init__(self, session_manager: SessionManager, tasks: TaskRunner) -> None:
        self.pending_count = 0
        self._session_manager, self._tasks = session_manager, tasks

    def open_path(self, path: str | Path, **read_options: object) -> None:
        """Open a scan, or emit `scans_listed`. On failure the active scan stays open.

        Args:
            path: File or directory.
            **read_options: Passed to `read_scan`.
        """
        # Compared by identity, since an intercept may be 0.
        explicit = {k: v for k, v in read_options.items() if v is not None and v is not False}

        def read() -> list[WorklistEntry] | LoadedScan | AmbiguousScanError:
            if "series" not in explicit and Path(path).is_dir():
                from ...worklist.discovery import discover_entries

                if entries := discover_entries(Path(path), explicit):
                    return entries
            return _read_scan(path, read_options)

        def on_result(result: list[WorklistEntry] | LoadedScan | AmbiguousScanError) -> None:
            if isinstance(result, LoadedScan | AmbiguousScanError):
                self._on_read(
                    Path(path), read_options, self._session_manager.add_scan, None, result
                )
            else:
                self.scans_listed.emit(result)

        self._run_task(read, on_result)

    def load_scan(
        self,
        path: Path,
        read_options: ReadOptions,
        on_loaded: OnLoaded,
        on_error: OnError | None = None,
    ) -> None:
        """Read one scan without adding its layer.

        Args:
            path: File or directory.
            read_options: Passed to `read_scan`.
            on_loaded: Receives the scan, after the user has resolved any ambiguity.
            on_error: Receives a message if reading fails, or before an ambiguity is reported.
        """
        on_result = partial(self._on_read, path, read_options, on_loaded, on_error)
        self._run_task(lambda: _read_scan(path, read_options), on_result, on_error)

    def describe_scan(self, scan: Scan, read_options: ReadOptions, on_loaded: OnLoaded) -> None:
        """Label the series of `scan`, already read with `read_options`, then call `on_loaded`."""
        self._run_task(lambda: _describe_scan(scan, read_options), on_loaded)

    def reorient_scan(self, session: ScanSession, answer: ReadOptions) -> None:
        """Reopen the scan of `session` with the orientation in `answer["true_axes"]`."""
        read_options = session.loaded.read_options | answer

        def on_result(scan: Scan) -> None:
            if current := self._session_manager.find_by_layer(session.layer):
                self._session_manager.close_session(current)
                self._session_manager.add_scan(
                    replace(session.loaded, scan=scan, read_options=read_options, is_prior=False)
                )

        self._run_task(lambda: session.scan.with_true_axes(answer["true_axes"]), on_result)

    def _on_read(
        self,
        path: Path,
        read_options: ReadOptions,
        on_loaded: OnLoaded,
        on_error: OnError | None,
        result: LoadedScan | AmbiguousScanError,
    ) -> None:
        if isinstance(result, LoadedScan):
            on_loaded(result)
            return
        if on_error:
            on_error("It is not open until its question is answered.")
        self.ambiguity_found.emit(
            result, lambda answer: self.load_scan(path, read_options | answer, on_loaded, on_error)
        )

    def _run_task[T](
        self,
        task: Callable[[], T],
        on_result: Callable[[T], object],
        on_error: OnError | None = None,
    ) -> None:
        self._tasks.show_message("")
        self._add_pending(1)
        # Posted, so that the load stays pending until the new layer has its session.
        on_finished = partial(self._tasks.post, self._add_pending, -1)
        self._tasks.run(task, on_result, on_error=on_error, on_finished=on_finished)

    def _add_pending(self, delta: int) -> None:
        self.pending_count += delta
        self.changed.emit()


def add_patient_names(
    error: AmbiguousScanError, path: str | Path, read_options: ReadOptions
) -> AmbiguousScanError:
    """Add patient names and study dates to a choice of series. For display only, never for logs.

    Args:
        error: Modified in place and returned.
        path: Path whose reading raised `error`.
        read_options: Options of that reading.
    """
    choices = [choice for choice in error.choices if "series" in choice.options]
    labels = {choice.options["series"]: choice.label for choice in choices}
    if len(labels) == len(error.choices):
        labels = _name_series(labels, path, read_options)
        error.choices = [Choice(label, {"series": key}) for key, label in labels.items()]
    return error


def _read_scan(path: str | Path, read_options: ReadOptions) -> LoadedScan | AmbiguousScanError:
    try:
        scan = Job(read_options=read_options).read_scan(path)
    except AmbiguousScanError as error:
        return add_patient_names(error, path, read_options)
    return _describe_scan(scan, read_options)


def _describe_scan(scan: Scan, read_options: ReadOptions) -> LoadedScan:
    labels = {series.key: str(series.label) for series in scan.series_choices}
    return LoadedScan(scan, read_options, _name_series(labels, scan.source, read_options))


def _name_series(
    labels: dict[str, str], path: str | Path, read_options: ReadOptions
) -> dict[str, str]:
    """Replace suffixes such as "(patient 1/3)" with the patient's name and the study date."""
    if not any(map(_ORDINAL_SUFFIX.search, labels.values())):
        return labels
    from ...worklist.discovery import read_series_exams

    exams = read_series_exams(Path(path), read_options.get("orientation"))
    titles = {key: exam.title for key, exam in exams.items() if exam.title}
    # If two studies share a title, keep the suffixes to distinguish them.
    are_distinct = len(set(titles.values())) == len({get_study_key(exams[key]) for key in titles})
    return {
        key: f"{titles[key]} · {_ORDINAL_SUFFIX.sub('', label) if are_distinct else label}"
        if key in titles
        else label
        for key, label in labels.items()
    }
