"""Controls that open and select scans, and the progress of the analysis."""

from functools import partial

from ..widgets import dialogs
from ..widgets.controls import Banner, Button, Dropdown, Panel, Progress
from ..worklist.worklist_panel import WorklistPanel
from .display import ResultDisplay
from .loader import ScanLoader
from .manager import SessionManager
from .scan_session import ScanSession


class OpenPanel(Panel):
    """The area above the tabs.

    Args:
        display: Signals changes to the displayed scan, and questions about its orientation.
        session_manager: Holds the open scans.
        loader: Reads the paths that the user selects.
        worklist_panel: Embedded below the buttons, which include its toggle button.
        pacs_button: The last of the buttons.
    """

    def __init__(
        self,
        display: ResultDisplay,
        session_manager: SessionManager,
        loader: ScanLoader,
        worklist_panel: WorklistPanel,
        pacs_button: Button,
    ) -> None:
        self._session_manager, self._loader = session_manager, loader
        self.worklist_panel = worklist_panel
        tooltip = "Any slice of a DICOM series, an archive, NIfTI, NRRD, MetaImage or an image"
        self.open_file_button = Button("Open…", self._open_file, tooltip)
        tooltip = "A DICOM folder or disc, a folder of patients, or a cohort's results"
        self.open_directory_button = Button("Open folder…", self._open_directory, tooltip)
        self.scan_menu = Dropdown(self._activate_session, "The open scans")
        self.series_menu = Dropdown(self._open_series, "The series in this folder")
        self.progress_bar, self.banner = Progress(), Banner()
        self.cancel_button = Button("Cancel", self._cancel_analysis)
        self.resume_button = Button("", session_manager.resume_analysis, "Resume the analysis")
        self._progress_row, button_row = Panel(horizontal=True), Panel(horizontal=True)
        self._progress_row.add_widgets(self.progress_bar, stretch=3)
        self._progress_row.add_widgets(self.cancel_button, self.resume_button, stretch=1)
        button_row.add_widgets(self.open_file_button, stretch=6)
        button_row.add_widgets(self.open_directory_button, stretch=10)
        button_row.add_widgets(worklist_panel.toggle_button, stretch=11)
        button_row.add_widgets(pacs_button, stretch=5)
        super().__init__(button_row, worklist_panel, self.scan_menu, self.series_menu)
        self.add_widgets(self._progress_row, self.banner)
        loader.ambiguity_found.connect(partial(dialogs.resolve_ambiguity, self))
        display.orientation_questioned.connect(self._prompt_orientation)
        display.changed.connect(self._refresh)
        loader.changed.connect(self._refresh)

    def _open_file(self) -> None:
        if path := dialogs.choose_open_file(self, "Open a CT scan"):
            self._loader.open_path(path)

    def _open_directory(self) -> None:
        if path := dialogs.choose_directory(self, "Open a scan, or a folder of patients"):
            self._loader.open_path(path)

    def _open_series(self, series_key: str) -> None:
        session = self._session_manager.active
        if session and series_key != session.scan.series_key:
            options = {**session.loaded.read_options, "series": series_key, "true_axes": None}
            self._loader.open_path(session.scan.source, **options)

    def _activate_session(self, index: int) -> None:
        self._session_manager.activate(self._session_manager.sessions[index])

    def _cancel_analysis(self) -> None:
        if session := self._session_manager.active:
            session.cancel()

    def _prompt_orientation(self, session: ScanSession) -> None:
        if session.orientation_error:
            on_answer = partial(self._loader.reorient_scan, session)
            dialogs.resolve_ambiguity(self, session.orientation_error, on_answer)

    def _refresh(self) -> None:
        sessions, active = self._session_manager.sessions, self._session_manager.active
        scans = [(f"{i + 1}. {session.layer.name}", i) for i, session in enumerate(sessions)]
        self.scan_menu.set_options(scans, sessions.index(active) if active in sessions else None)
        self.scan_menu.visible = len(scans) > 1
        choices = active.scan.series_choices if active else []
        labels = active.loaded.series_labels if active else {}
        series = [(labels.get(choice.key, choice.label), choice.key) for choice in choices]
        self.series_menu.set_options(series, active and active.scan.series_key)
        self.series_menu.visible = len(series) > 1
        self._refresh_progress(active)

    def _refresh_progress(self, session: ScanSession | None) -> None:
        is_loading = self._loader.pending_count > 0
        is_running = bool(session and session.is_running)
        is_unfinished = bool(session and not session.is_editable)
        self._progress_row.visible = is_unfinished or is_loading
        self.cancel_button.visible = is_running
        self.resume_button.visible = is_unfinished and not is_running
        self.resume_button.text = "Answer…" if session and session.orientation_error else "Continue"
        # 3-D postprocessing follows the last slice, and has no steps to count.
        if is_loading or not session or (is_running and session.predictions.processed.all()):
            self.progress_bar.set_progress(0, 0)
        else:
            processed = session.predictions.processed
            self.progress_bar.set_progress(int(processed.sum()), len(processed))
