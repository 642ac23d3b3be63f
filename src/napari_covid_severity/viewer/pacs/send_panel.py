"""The dialog that sends the displayed result to a server."""

from functools import partial

from ...export.dicom import NOT_DICOM_MESSAGE
from ..session.display import ResultDisplay
from ..tasks import TaskRunner
from ..widgets.controls import Button, PlainLabel, get_native
from .base_panel import PacsPanel
from .operations import is_final, send_result

_DESCRIPTION = "The segmentation, measurements, report and key images join the scan's study."
_SIGNED = "The report is signed."
_UNSIGNED = "The report is not signed, so it goes as preliminary."
_NO_RESULT = "There is no finished result to send."


class SendPanel(PacsPanel):
    """Describes what would be sent, and stays current while its dialog is visible.

    Args:
        display: Supplies the displayed result.
        tasks: Runs the transfer, and verifies the signature.
    """

    def __init__(self, display: ResultDisplay, tasks: TaskRunner) -> None:
        super().__init__(tasks)
        self._display = display
        self._described_state: tuple[object, ...] | None = None
        self.heading_label = PlainLabel(style="font-weight: bold")
        self.description_label, self.send_button = PlainLabel(), Button("Send", self._send_result)
        self.add_widgets(self.heading_label, self.description_label, self.server_row)
        self.add_widgets(self.task_panel, stretch=1)
        self.add_widgets(self.send_button)
        display.changed.connect(self._refresh)

    def _refresh(self) -> None:
        if not get_native(self).isVisible():
            return
        super()._refresh()
        session, result = self._display.session, self._display.finished_result
        self.heading_label.value = session.scan.title if session else "No scan is open."
        if not (session and session.is_editable and result and result.scan.dicom):
            is_not_dicom = session and not session.scan.dicom
            self.description_label.value = NOT_DICOM_MESSAGE if is_not_dicom else _NO_RESULT
            self.send_button.enabled, self._described_state = False, None
            return
        self.send_button.enabled, lobe_mask = bool(self.server), session.lobe_mask
        state = result.scan.fingerprint, result.predictions.revision, result.opinion, id(lobe_mask)

        def show_signature_status(is_signed: bool) -> None:
            if self._described_state is state:
                status = _SIGNED if is_signed else _UNSIGNED
                self.description_label.value = f"{_DESCRIPTION} {status}"

        if state != self._described_state:
            self._described_state, self.description_label.value = state, _DESCRIPTION
            self._tasks.run(partial(is_final, result, lobe_mask), show_signature_status)

    def _send_result(self) -> None:
        session, result = self._display.session, self._display.finished_result
        if session and result and (server := self.server):
            task = partial(send_result, server, result, session.lobe_mask)
            title = session.scan.title
            self.task_panel.start_task(f"Sending {title}…", task, str, subject=title)
