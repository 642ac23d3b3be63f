"""Export of the displayed result, on a background thread."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from psygnal import Signal

from ...concurrency.worker import call_in_new_process
from ...errors import ExportError
from ...export.result_directory import RESULT_FILE, describe_backup
from ...export.text.findings import findings_paragraph
from ...job import write_folder
from ...measurement.lobe_mask import LobeMask, read_lobes
from ...measurement.regions import measure_regions
from ...results.result import Result
from ...signing import invalidate_signature, is_signed
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from ..widgets.dialogs import copy_findings


class ResultExporter:
    """Exports the displayed result, and loads the lobe mask that exports use.

    Args:
        display: Supplies the displayed session and its result.
        tasks: Runs the exports and reports their errors.

    Attributes:
        is_anonymous: Whether exports omit identifying information.
        status_text: State of the last task. It is cleared when another scan is displayed.
    """

    changed = Signal()

    def __init__(self, display: ResultDisplay, tasks: TaskRunner) -> None:
        self.is_anonymous, self.status_text = False, ""
        self._display, self._tasks, self._is_busy = display, tasks, False
        self._session: ScanSession | None = None
        display.changed.connect(self._sync_session)

    @property
    def has_result(self) -> bool:
        return self._display.finished_result is not None

    @property
    def can_export(self) -> bool:
        return self.has_result and not self._is_busy

    @property
    def has_lobe_mask(self) -> bool:
        return bool(self._session and self._session.lobe_mask)

    def copy_findings(self) -> None:
        """Put the findings paragraph on the clipboard."""
        task = partial(_format_findings, anonymous=self.is_anonymous)
        self._run_task("Copying…", task, copy_findings)

    def save_report(self, path: Path) -> None:
        """Write the PDF report to `path`."""
        self._run_task("Writing the report…", partial(_write_pdf, path, self.is_anonymous), str)

    def save_all(self, output_directory: Path) -> None:
        """Write the scan's result directory inside `output_directory`."""
        task = partial(write_all_formats, output_directory, self.is_anonymous)
        self._run_task("Writing the files…", task, str)

    def load_lobe_mask(self, path: Path) -> None:
        """Replace the estimated lobes with the mask at `path`."""
        if session := self._display.session:
            task = partial(_read_lobe_mask, path)
            self._run_task("Loading the lobes…", task, lambda read: _set_lobe_mask(session, *read))

    def remove_lobe_mask(self) -> None:
        """Revert to the estimated lobes."""
        if session := self._display.session:
            self._set_status(_set_lobe_mask(session, None, is_signed_mask=False))

    def _sync_session(self) -> None:
        previous_session, self._session = self._session, self._display.session
        self._set_status(self.status_text if previous_session is self._session else "")

    def _set_status(self, text: str) -> None:
        self.status_text = text
        self.changed.emit()

    def _run_task[T](
        self,
        progress_text: str,
        task: Callable[[Result, LobeMask | None], T],
        on_result: Callable[[T], str],
    ) -> None:
        """Run `task` in the background; `on_result` returns the final status text."""
        result, session = self._display.finished_result, self._display.session
        if not (result and session):
            return

        def handle_result(value: T) -> None:
            text = on_result(value)
            if session is self._display.session:
                self._set_status(text)

        def finish_task() -> None:
            self._is_busy = False
            # After an error the progress text is still set, and the banner gives the reason.
            self._set_status("" if self.status_text == progress_text else self.status_text)

        self._is_busy = True
        self._set_status(progress_text)
        task_call = partial(task, result, session.lobe_mask)
        self._tasks.run(task_call, handle_result, on_finished=finish_task)


def write_all_formats(
    output_directory: Path, anonymous: bool, result: Result, lobe_mask: LobeMask | None
) -> str:
    """Write a result directory with the PDF and, if possible, the DICOM objects.

    Args:
        output_directory: Parent of the result directory.
        anonymous: Omit identifying information, and therefore the DICOM objects.
        result: The result to write.
        lobe_mask: Replaces the estimated lobes.

    Returns:
        A status message for the user.
    """
    with_dicom = result.scan.dicom is not None and not anonymous
    exports = ["pdf", "dicom"] if with_dicom else ["pdf"]
    write = partial(
        write_folder, result, output_directory, exports, lobes=lobe_mask, anonymous=anonymous
    )
    # A thread is insufficient: highdicom loads its tables in single calls that hold the GIL.
    directory = call_in_new_process(write, ExportError, "export") if with_dicom else write()
    message = f"Saved in {directory.name}, {'with' if with_dicom else 'without'} DICOM objects."
    record = json.loads((directory / RESULT_FILE).read_bytes())
    return f"{message} {describe_backup(record)}".rstrip()


def _write_pdf(path: Path, anonymous: bool, result: Result, lobe_mask: LobeMask | None) -> str:
    from ...export.pdf.report import write_report

    write_report(result, path, regions=measure_regions(result, lobe_mask), anonymous=anonymous)
    return f"Saved {path.name}."


def _format_findings(result: Result, lobe_mask: LobeMask | None, *, anonymous: bool) -> str:
    return findings_paragraph(result, measure_regions(result, lobe_mask), anonymous=anonymous)


def _read_lobe_mask(path: Path, result: Result, _: LobeMask | None) -> tuple[LobeMask, bool]:
    """Return the mask, and whether the report was signed with that mask."""
    # Any one of TotalSegmentator's per-lobe files selects all five.
    mask = read_lobes(path.parent if path.match("lung_*_lobe_*") else path, result)
    return mask, is_signed(result) and is_signed(result, measure_regions(result, mask))


def _set_lobe_mask(session: ScanSession, mask: LobeMask | None, is_signed_mask: bool) -> str:
    if session.annotations.report.signature and not is_signed_mask:
        session.set_report(invalidate_signature(session.annotations.report))
    session.set_lobe_mask(mask)
    return "The lobe mask is in use for this scan." if mask else ""
