"""The PACS button. Its dialogs, and the networking libraries, are imported on first use."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..session.display import ResultDisplay
from ..session.manager import SessionManager
from ..tasks import TaskRunner
from ..widgets.controls import PopupButton
from ..widgets.dialogs import Dialog
from ..worklist.model import WorklistModel
from ..worklist.navigator import WorklistNavigator

if TYPE_CHECKING:
    from .base_panel import PacsPanel


class PacsMenu:
    """Opens the search, priors and send dialogs from `button`.

    Args:
        display: Supplies the result to send.
        session_manager: Supplies the patient whose priors to find.
        model: Receives the fetched series.
        navigator: Opens the fetched priors.
        tasks: Runs the network requests.
    """

    def __init__(
        self,
        display: ResultDisplay,
        session_manager: SessionManager,
        model: WorklistModel,
        navigator: WorklistNavigator,
        tasks: TaskRunner,
    ) -> None:
        self._display, self._session_manager = display, session_manager
        self._model, self._navigator, self._tasks = model, navigator, tasks
        self._dialogs: dict[str, tuple[Dialog, PacsPanel]] = {}
        actions = {
            "Search the PACS…": self.show_search,
            "Priors from PACS…": self._show_priors,
            "Send to PACS…": self._show_send,
        }
        self.button = PopupButton("PACS", actions, "Search, fetch priors, or send the result")

    def show_search(self) -> None:
        """Open the search dialog."""
        from .search_panel import SearchPanel

        self._show_dialog("Search the PACS", (900, 460), partial(SearchPanel, self._model))

    def _show_priors(self) -> None:
        from .priors_panel import PacsPriorsPanel

        if (session := self._session_manager.active) and session.scan.exam.patient_id:
            create_panel = partial(PacsPriorsPanel, self._session_manager, self._navigator)
            self._show_dialog("Priors", (820, 320), create_panel)
        else:
            self._tasks.show_message("Open a DICOM scan with a patient ID to find its priors.")

    def _show_send(self) -> None:
        from .send_panel import SendPanel

        self._show_dialog("Send to PACS", (560, 220), partial(SendPanel, self._display))

    def _show_dialog(
        self, title: str, size: tuple[int, int], create_panel: Callable[[TaskRunner], "PacsPanel"]
    ) -> None:
        if title not in self._dialogs:
            panel = create_panel(self._tasks)
            self._dialogs[title] = Dialog(self.button, title, panel), panel
            self._dialogs[title][0].resize(*size)
        dialog, panel = self._dialogs[title]
        dialog.show_in_front()
        panel.on_shown()
