"""The form that grades a cohort from the viewer."""

from functools import partial
from threading import Event
from typing import TYPE_CHECKING, Any

from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox, Container, FileEdit, LineEdit, Widget

from ..session.model_selection import ModelSelection
from ..support_set.controller import SupportSetController
from ..tasks import TaskRunner
from ..widgets.controls import Button, Panel, PlainLabel, Progress, create_row
from ..widgets.dialogs import choose_open_file

if TYPE_CHECKING:
    from ...cohort.run import Progress as CohortProgress

_CHECKBOX_CAPTIONS = {
    "use_support": "Use my support set",
    "use_readings": "Use my corrections",
    "lung_window": "8-bit values are a lung window",
    "anonymous": "Anonymous: replace source paths and folder names",
    "pdf": "PDF reports",
    "dicom": "DICOM objects, which name the patient",
}


class CohortPanel(Panel):
    """Starts and stops a cohort run, which outlives its dialog but not the viewer.

    Args:
        model_selection: Supplies the model and the device.
        support_sets: Supplies the support set, if the user opts in.
        tasks: Runs the cohort in the background.
    """

    def __init__(
        self, model_selection: ModelSelection, support_sets: SupportSetController, tasks: TaskRunner
    ) -> None:
        self._model_selection, self._support_sets = model_selection, support_sets
        self._tasks, self._stop_event = tasks, Event()
        create_field = partial(FileEdit, FileDialogMode.EXISTING_DIRECTORY, nullable=True)
        fields: list[Widget] = [
            create_field(name="scans", label="Scans", tooltip="A folder or a list of studies"),
            create_field(name="out", label="Results"),
            LineEdit(name="scheduler", label="Dask scheduler", tooltip="Optional: tcp://HOST:8786"),
            *(CheckBox(name=name, text=caption) for name, caption in _CHECKBOX_CAPTIONS.items()),
        ]
        self.fields = Container(widgets=fields)
        self.fields.margins = (0, 0, 0, 0)
        self.list_button = Button("Scans from a list…", self._choose_list)
        self.start_button = Button("Start", self._start_run)
        self.stop_button = Button("Stop", self._stop_run)
        self.progress_bar, self.status_label = Progress(), PlainLabel()
        super().__init__(self.fields, self.progress_bar)
        self.add_widgets(self.status_label, stretch=1)
        self.add_widgets(create_row(self.list_button, self.start_button, self.stop_button))
        self.status_label.min_height = 54  # the summary has three lines
        self._set_status("A run into the same folder resumes where it stopped.")
        tasks.closing.connect(self._stop_event.set)

    def _choose_list(self) -> None:
        if path := choose_open_file(self, "List of scans"):
            self.fields.update(scans=path)

    def _start_run(self) -> None:
        options = self.fields.asdict()
        options |= {
            "support_set": self._support_sets.clinical_set if options.pop("use_support") else None,
            "scheduler": options["scheduler"].strip() or None,
            "model": self._model_selection.model,
            "device": self._model_selection.device,
            "progress": partial(self._tasks.post, self._show_progress),
            "stop": self._stop_event,
        }
        self._stop_event.clear()
        self.progress_bar.set_progress(0, 1)
        self._set_status("Finding the scans…", is_running=True)
        task = partial(_run_cohort, **options)
        self._tasks.run(task, self._set_status, on_error=self._set_status)

    def _stop_run(self) -> None:
        self._stop_event.set()
        self.status_label.value = "Stopping…"

    def _show_progress(self, progress: "CohortProgress") -> None:
        self.progress_bar.set_progress(progress.done, progress.total)
        self.status_label.value = str(progress)

    def _set_status(self, text: str, *, is_running: bool = False) -> None:
        self.status_label.value = text
        self.start_button.enabled, self.stop_button.enabled = not is_running, is_running


def _run_cohort(*, pdf: bool, dicom: bool, lung_window: bool, **options: Any) -> str:
    """Call `grade_cohort` with `options`, and return a status message."""
    from ...cohort.run import StoppedError, grade_cohort

    if not (options["scans"] and options["out"]):
        return "Choose the scans, and a folder for the results."
    exports = [name for name, is_enabled in (("pdf", pdf), ("dicom", dicom)) if is_enabled]
    try:
        cohort = grade_cohort(exports=exports, read_options={"lung_window": lung_window}, **options)
    except StoppedError:
        return "Stopped. Start again to resume."
    return cohort.format_summary()
