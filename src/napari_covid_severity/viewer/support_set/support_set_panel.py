"""Curation and sharing of the support set."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from magicgui.widgets import LineEdit

from ...classification.prototypes import Example, Prototypes
from ...store.support_set import SUFFIX
from ..editing.undo_panel import UndoPanel
from ..tasks import TaskRunner
from ..widgets import dialogs
from ..widgets.controls import Button, Dropdown, Panel, PlainLabel, create_row
from .controller import SupportSetController
from .gallery import Gallery, GalleryItem
from .settings_panel import SettingsPanel

_EXCLUDED_FILTER = ","  # a filter value that cannot be a class name
_PREVIEW_SIZE_PX = 448  # large enough to read burnt-in text


class SupportSetPanel(Panel):
    """The Support set tab.

    Args:
        support_sets: Holds the open set and applies the edits.
        tasks: Exports the set in the background.
        settings_panel: Embedded at the top.
        undo_panel: Embedded at the bottom.
        create_gallery: Returns a new gallery, optionally given a thumbnail size in pixels.
    """

    def __init__(
        self,
        support_sets: SupportSetController,
        tasks: TaskRunner,
        settings_panel: SettingsPanel,
        undo_panel: UndoPanel,
        create_gallery: Callable[..., Gallery],
    ) -> None:
        self._support_sets, self._tasks, self._create_gallery = support_sets, tasks, create_gallery
        self.settings_panel, self.undo_panel = settings_panel, undo_panel
        self.summary_label, self.gallery = PlainLabel(), create_gallery()
        self.exclusion_label = PlainLabel(style="font-style: italic")
        self.filter_menu = Dropdown(lambda _: self.refresh())
        self.relabel_menu = Dropdown(self._relabel_selected, "Regrade the selected examples")
        self.remove_button = Button("Remove", self._remove_selected, "Remove the selected examples")
        self.reset_button = Button("Reset…", self._reset_set, "Remove all of your examples")
        self.export_button = Button("Export…", self._export_set, "Copy the set for a colleague")
        self.import_button = Button("Import…", self._import_set, "Add a file as a separate set")
        self.merge_button = Button("Merge…", self._merge_set, "Add a file's examples to this set")
        set_buttons = self.export_button, self.import_button, self.merge_button, self.reset_button
        super().__init__(settings_panel, self.summary_label, self.filter_menu)
        self.add_widgets(self.gallery, stretch=1)
        self.add_widgets(self.exclusion_label, create_row(self.relabel_menu, self.remove_button))
        self.add_widgets(create_row(*set_buttons), undo_panel)
        support_sets.changed.connect(self.refresh)
        if selection := self.gallery.selectionModel():
            selection.selectionChanged.connect(lambda *_: self._refresh_exclusion_reason())

    def refresh(self) -> None:
        """Update every control, unless the panel is hidden."""
        if not self.visible:
            return
        self.settings_panel.refresh()
        support_set, prototypes = self._support_sets.support_set, self._support_sets.prototypes
        examples = support_set.examples() if support_set else []
        classes, excluded = support_set.classes if support_set else (), prototypes.set_aside
        self.summary_label.value = _format_summary(len(examples), prototypes)
        counts = Counter(example.label for example in examples)
        filters = [("All grades", ""), *((f"{name} ({counts[name]})", name) for name in classes)]
        filters += [(f"Excluded ({len(excluded)})", _EXCLUDED_FILTER)] if excluded else []
        self.filter_menu.set_options(filters, self.filter_menu.value)
        labels = [(name, name) for name in classes]
        self.relabel_menu.set_options([("Relabel as…", ""), *labels], "")
        can_share = not self._support_sets.is_practice_set
        self.export_button.enabled = self.merge_button.enabled = can_share
        examples.sort(key=lambda example: classes.index(example.label))
        self.gallery.set_items(_build_items(examples, prototypes, self.filter_menu.value))
        self._refresh_exclusion_reason()

    def _refresh_exclusion_reason(self) -> None:
        """Explain the first excluded example among the selected ones, or else among all."""
        reasons = self._support_sets.prototypes.set_aside
        selected = self.gallery.get_selected_keys()
        keys = selected or (item.example.key for item in self.gallery.items)
        reason = next((reasons[key] for key in keys if key in reasons), None)
        subject = "Excluded" if selected or len(reasons) == 1 else "The first is excluded"
        self.exclusion_label.value = f"{subject}: {reason}." if reason else ""
        self.exclusion_label.visible = bool(reason)

    def _relabel_selected(self, label: str) -> None:
        if label and (keys := self.gallery.get_selected_keys()):
            self._support_sets.relabel_examples(keys, label)
        self.relabel_menu.value = ""

    def _remove_selected(self) -> None:
        if keys := self.gallery.get_selected_keys():
            self._support_sets.remove_examples(keys)

    def _reset_set(self) -> None:
        prompt = "Remove all of your examples from this set? Undo brings them back."
        if dialogs.show_form(self, "Reset", prompt):
            self._support_sets.remove_all_examples()

    def _export_set(self) -> None:
        if not (support_set := self._support_sets.support_set):
            return
        preview = self._create_gallery(_PREVIEW_SIZE_PX)
        preview.setMinimumSize(720, 500)
        preview.set_items([GalleryItem(example) for example in support_set.examples()])
        prompt = "The file will hold these images. Check that no name is burnt into them."
        if dialogs.show_form(self, "Export", prompt, preview) and (
            path := dialogs.choose_save_file(self, "Export the set", support_set.path.name)
        ):
            self._tasks.run(partial(support_set.export, path))

    def _import_set(self) -> None:
        if path := dialogs.choose_open_file(self, "Choose a support set", SUFFIX):
            name = LineEdit(value=path.stem)
            if dialogs.show_form(self, "Import", "Name the imported set.", name):
                self._support_sets.import_set(name.value, path)

    def _merge_set(self) -> None:
        if path := dialogs.choose_open_file(self, "Choose a support set", SUFFIX):
            self._support_sets.merge_set(path)


def _format_summary(user_count: int, prototypes: Prototypes) -> str:
    bundled_count = sum(example.origin == "bundled" for example in prototypes.examples)
    agreement, excluded = prototypes.agreement, prototypes.set_aside
    suspect_count = len(prototypes.suspected_label_errors.keys() - excluded.keys())
    return (
        f"{user_count} of yours and {bundled_count} bundled. "
        + ("" if agreement is None else f"Leave-one-out agreement {agreement:.0%}. ")
        + (f"{len(excluded)} excluded. " if excluded else "")
        + (f"{suspect_count} may be mislabelled." if suspect_count else "")
    )


def _build_items(examples: list[Example], prototypes: Prototypes, label: str) -> list[GalleryItem]:
    """Annotate the examples that match `label`: a class, `_EXCLUDED_FILTER`, or "" for all."""
    notes = {key: f"⚠ looks like {name}" for key, name in prototypes.suspected_label_errors.items()}
    notes |= dict.fromkeys(prototypes.set_aside, "⚠ excluded")
    if label == _EXCLUDED_FILTER:
        examples = [example for example in examples if example.key in prototypes.set_aside]
    elif label:
        examples = [example for example in examples if example.label == label]
    return [GalleryItem(example, notes.get(example.key, "")) for example in examples]
