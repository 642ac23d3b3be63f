"""The staging dock widget."""

import napari
from magicgui.types import FileDialogMode
from magicgui.widgets import FileEdit

from ..errors import format_error
from .session.model_selection import DEVICE_NAMES
from .session.stager import ViewerStager
from .tasks import TaskRunner
from .widgets.controls import Button, Dropdown, Panel, PlainTextView, create_row, get_native
from .widgets.docks import shrink_dock

_IDLE_TEXT = (
    "Healthy, early (up to 25% of the lung involved), progressive (up to 50%) or severe. "
    "For research; not a medical device."
)


class StagingWidget(Panel):
    """Stages the displayed scan, or its current axial slice.

    Args:
        napari_viewer: The viewer, which napari injects by this parameter name.
    """

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        self._stager = ViewerStager(napari_viewer)
        self.scan_button = Button("Stage scan", lambda: self._run_staging(whole_scan=True))
        self.slice_button = Button(
            "Stage slice", lambda: self._run_staging(whole_scan=False), "The current axial slice"
        )
        self._buttons = create_row(self.scan_button, self.slice_button)
        self.output = PlainTextView()
        self.output.set_min_lines(3)
        self._reset_output()
        self.densenet_field = field = FileEdit(FileDialogMode.EXISTING_DIRECTORY, nullable=True)
        field.line_edit.native.setPlaceholderText("DenseNet201, or download 81 MB")
        field.tooltip = "DenseNet201's folder. Leave it empty to download it on first use."
        field.choose_btn.text = "Folder…"
        self.device_menu = Dropdown(lambda _: None, "Where staging runs")
        devices = ((caption, device) for device, caption in DEVICE_NAMES.items())
        self.device_menu.set_options([("Grading's device", ""), *devices], "")
        controls = Panel(horizontal=True)
        controls.add_widgets(self._buttons, field, stretch=3)
        controls.add_widgets(self.device_menu, stretch=2)
        super().__init__(controls, self.output)
        self.margins = (4, 4, 4, 4)
        self._tasks = TaskRunner(get_native(self))
        self._tasks.message_posted.connect(self._show_output)
        self._tasks.post(shrink_dock, self)
        self._stager.outdated.connect(self._reset_output)

    def _run_staging(self, *, whole_scan: bool) -> None:
        directory, device = self.densenet_field.value, self.device_menu.value
        assert not isinstance(directory, tuple)
        try:
            task = self._stager.create_task(directory, device, whole_scan=whole_scan)
        except Exception as error:
            self.output.set_text(format_error(error))
        else:
            self.output.set_text("Staging…")
            self._buttons.enabled = False
            self._tasks.run(task, self._show_output)

    def _show_output(self, message: str) -> None:
        self.output.set_text(message if self._stager.is_current else _IDLE_TEXT)
        self._buttons.enabled = True

    def _reset_output(self) -> None:
        self.output.set_text(_IDLE_TEXT)
