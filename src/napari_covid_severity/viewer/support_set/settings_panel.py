"""Selection of the model, the device and the support set."""

from functools import partial

from magicgui.widgets import CheckBox, LineEdit

from ...model.loading import load_model
from ...store.support_set import SupportSet
from ..session.display import ResultDisplay
from ..session.model_selection import DEVICE_NAMES, ModelSelection
from ..tasks import TaskRunner
from ..widgets import dialogs
from ..widgets.controls import Button, Dropdown, Panel, PlainLabel, create_row
from .controller import SupportSetController

_DEVICE_OPTIONS = [(caption, device) for device, caption in DEVICE_NAMES.items()]


class SettingsPanel(Panel):
    """The top of the Support set tab.

    Args:
        display: Supplies the device that produced the displayed result.
        model_selection: Holds the model and the requested device.
        support_sets: Opens and creates support sets.
        tasks: Loads a model in the background.
    """

    def __init__(
        self,
        display: ResultDisplay,
        model_selection: ModelSelection,
        support_sets: SupportSetController,
        tasks: TaskRunner,
    ) -> None:
        self._display, self._model_selection = display, model_selection
        self._support_sets, self._tasks = support_sets, tasks
        self.model_label, self.device_label = PlainLabel(wrap=False), PlainLabel(wrap=False)
        self.model_button = Button("Model…", self._choose_model, "Use a model folder of your own")
        self.device_menu = Dropdown(
            lambda device: model_selection.select_model(model_selection.model, device),
            "Where the networks run. Changing it analyses the open scans again",
        )
        self.set_menu = Dropdown(self._open_set, "Your support sets")
        self.new_set_button = Button("New set…", self._create_set)
        self.bundled_checkbox = CheckBox(text="Use the bundled examples too")
        self.bundled_checkbox.changed.connect(support_sets.set_uses_bundled)
        super().__init__(
            create_row(self.model_label, self.model_button),
            create_row(self.device_label, self.device_menu),
            create_row(self.set_menu, self.new_set_button),
            self.bundled_checkbox,
        )
        display.changed.connect(self._refresh_device)

    def refresh(self) -> None:
        """Update the model's name and the menu of support sets."""
        support_set, current_name = self._support_sets.support_set, self._support_sets.name
        options = [(name, name) for name in SupportSet.list_names()]
        if not current_name:
            caption = str(support_set.path) if support_set else "No set is open"
            caption = "Practice set" if self._support_sets.is_practice_set else caption
            options.insert(0, (caption, ""))
        self.set_menu.set_options(options, current_name)
        with self.bundled_checkbox.changed.blocked():
            self.bundled_checkbox.value = not support_set or support_set.uses_bundled
        self.model_label.value = f"Model: {self._model_selection.model.settings.name}"

    def _refresh_device(self) -> None:
        self.device_menu.set_options(_DEVICE_OPTIONS, self._model_selection.device)
        result = self._display.result
        device_name = result and DEVICE_NAMES.get(result.predictions.device)
        self.device_label.value = f"Ran on: {device_name}" if device_name else "Device"

    def _choose_model(self) -> None:
        if directory := dialogs.choose_directory(self, "Choose a model folder"):
            self._tasks.run(partial(load_model, directory), self._model_selection.select_model)

    def _open_set(self, name: str) -> None:
        if name:  # empty for a set outside the data directory
            self._support_sets.open_named_set(name)

    def _create_set(self) -> None:
        default_classes = ", ".join(self._model_selection.model.settings.classes)
        name, classes = LineEdit(tooltip="Name"), LineEdit(value=default_classes, tooltip="Classes")
        prompt = "Name the set and its classes. If one is healthy lung, put it first."
        if dialogs.show_form(self, "New support set", prompt, name, classes):
            self._support_sets.create_set(name.value, classes.value)
