"""The support set that the viewer grades with, and edits to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from psygnal import Signal

from ...analysis import load_prototypes
from ...classification.grades import GRADES
from ...classification.prototypes import Example, Prototypes
from ...errors import StorageError
from ...model.runtime.executors import get_model_worker
from ...store.provenance import find_outdated_examples
from ...store.support_set import DEFAULT_NAME, SUFFIX, SupportSet
from ...store.support_tables import SliceImage
from ..editing.undo_stack import UndoCommand, UndoStack
from ..preferences import get_setting, set_setting
from ..session.manager import SessionManager
from ..session.model_selection import ModelSelection
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner

ExampleLabels = dict[str, str | None]  # label by example key; None for a cleared label


class _EmbeddingRequiredError(Exception):
    """An example has no cached embedding, and inference is too slow for the GUI thread."""


def _reject_embedding(_images: Sequence[SliceImage]) -> NoReturn:
    raise _EmbeddingRequiredError


@dataclass
class _LoadedSet:
    support_set: SupportSet | None
    prototypes: Prototypes
    request_id: int = 0  # the results of older requests are discarded


class SupportSetController:
    """Loads and edits the support set, and keeps its prototypes current.

    Labelling the synthetic chest starts a practice set, which is never used for other scans.

    Args:
        model_selection: Model and device that embed the examples.
        session_manager: Supplies the sessions whose labels track the set.
        undo_stack: Receives a command for each edit.
        tasks: Runs slow loads and shows errors.
    """

    changed = Signal()

    def __init__(
        self,
        model_selection: ModelSelection,
        session_manager: SessionManager,
        undo_stack: UndoStack,
        tasks: TaskRunner,
    ) -> None:
        self._model_selection, self._session_manager = model_selection, session_manager
        self._undo_stack, self._tasks = undo_stack, tasks
        self._clinical = _LoadedSet(None, Prototypes.from_model(model_selection.model))
        self._practice: _LoadedSet | None = None
        self._load_request_id = 0
        self._open_last_set()

    @property
    def prototypes(self) -> Prototypes:
        """Prototypes for the active session. They are the model's own while no set is open."""
        return self.get_prototypes(self._session_manager.active)

    @property
    def support_set(self) -> SupportSet | None:
        """Support set for the active session, or None while none is open."""
        return self._get_set(self._session_manager.active).support_set

    @property
    def clinical_set(self) -> SupportSet | None:
        """Support set for patients' scans, whichever session is active."""
        return self._clinical.support_set

    @property
    def is_practice_set(self) -> bool:
        """Whether `support_set` is the practice set."""
        return self.support_set is not self.clinical_set

    @property
    def name(self) -> str:
        """Name of `support_set`, or "" unless it is one of the user's named sets."""
        path = self.support_set and self.support_set.path
        directory, names = SupportSet.get_default_directory(), SupportSet.list_names()
        return next((name for name in names if directory / f"{name}{SUFFIX}" == path), "")

    def get_prototypes(self, session: ScanSession | None) -> Prototypes:
        """Return the prototypes that grade `session`."""
        return self._get_set(session).prototypes

    def has_example(self, example: Example) -> bool:
        """Return whether `example` is in the current set. A gallery may show an older set."""
        return example.key in self.prototypes.unused_examples or any(
            other.key == example.key for other in self.prototypes.examples
        )

    def _get_set(self, session: ScanSession | None) -> _LoadedSet:
        is_synthetic = session and session.is_synthetic
        return self._practice if self._practice and is_synthetic else self._clinical

    # Loading

    def open_named_set(
        self, name: str, open_set: Callable[[Path], SupportSet] = SupportSet
    ) -> None:
        """Load the set `name` by calling `open_set` with its path, and make it the default."""
        self._load_set(lambda: open_set(SupportSet.path_of(name)), name)

    def use_set(self, support_set: SupportSet) -> None:
        """Load `support_set` without making it the default."""
        self._load_set(lambda: support_set)

    def create_set(self, name: str, classes: str) -> None:
        """Create and load the set `name`, with the comma-separated `classes`."""
        self.open_named_set(name.strip(), lambda path: SupportSet.create(path, classes))

    def import_set(self, name: str, path: Path) -> None:
        """Copy the set at `path` to a new set `name`, and load that."""
        self.open_named_set(name.strip(), lambda target: SupportSet.existing(path).export(target))

    def start_practice_set(self) -> None:
        """Create the practice set with the clinical set's classes, unless it exists."""
        if not self._practice:
            clinical, model = self.clinical_set, self._model_selection.model
            settings = (clinical.classes, clinical.uses_bundled) if clinical else (GRADES, True)
            practice = SupportSet.practice(*settings)
            self._practice = _LoadedSet(practice, practice.prototypes(model, _reject_embedding))

    def reload_prototypes(self) -> None:
        """Recompute the prototypes after a change of model or device."""
        self._load_request_id += 1
        for loaded in filter(None, (self._clinical, self._practice)):
            loaded.prototypes = Prototypes.from_model(self._model_selection.model)
            self._update_prototypes(loaded)
        if not self.clinical_set:
            self._open_last_set()

    def _open_last_set(self) -> None:
        name = get_setting("support_set", DEFAULT_NAME)

        def open_set() -> SupportSet:
            exists = name in SupportSet.list_names()
            return SupportSet(SupportSet.path_of(name if exists else DEFAULT_NAME))

        self._load_set(open_set)

    def _load_set(self, open_set: Callable[[], SupportSet], name: str | None = None) -> None:
        request_id = self._load_request_id = self._load_request_id + 1
        model, device = self._model_selection.model, self._model_selection.device

        def load() -> _LoadedSet:
            support_set = open_set()
            prototypes = load_prototypes(model, support_set, device, get_model_worker())
            return _LoadedSet(support_set, prototypes)

        def on_result(loaded: _LoadedSet) -> None:
            if request_id == self._load_request_id:
                self._clinical, self._practice = loaded, None
                if name:
                    set_setting("support_set", name)

        self._tasks.run(load, on_result, on_finished=self.changed.emit)

    def _update_prototypes(
        self, loaded: _LoadedSet, on_updated: Callable[[], object] = lambda: None
    ) -> None:
        """Synchronous if all embeddings are cached; otherwise emits `changed` when done."""
        if not (support_set := loaded.support_set):
            return
        request_id = loaded.request_id = loaded.request_id + 1
        model, device = self._model_selection.model, self._model_selection.device

        def on_result(prototypes: Prototypes) -> None:
            if request_id == loaded.request_id:
                loaded.prototypes = prototypes
                on_updated()

        try:
            on_result(support_set.prototypes(model, _reject_embedding))
        except StorageError as error:
            self._tasks.show_message(str(error))
        except _EmbeddingRequiredError:
            self._tasks.run(
                lambda: load_prototypes(model, support_set, device, get_model_worker()),
                on_result,
                on_finished=self.changed.emit,
            )

    def _update_all_prototypes(self) -> None:
        for loaded in filter(None, (self._clinical, self._practice)):
            self._update_prototypes(loaded)
        self.changed.emit()

    # Editing

    def apply_edit(
        self,
        undo_text: str,
        edit: Callable[[SupportSet], ExampleLabels | None],
        on_updated: Callable[[], object] = lambda: None,
        session: ScanSession | None = None,
    ) -> None:
        """Edit the set as one undo command, and update the prototypes.

        Args:
            undo_text: Name of the undo command.
            edit: Changes the set, and returns any labels that open scans should adopt.
            on_updated: Called once the prototypes reflect the edit.
            session: Owner of the undo command, if the edit labels one of its slices.
        """
        try:
            if self.support_set is None:
                raise StorageError("No support set is open. Choose or make one under Support set.")
            labels = edit(handle := self.support_set.for_one_change())
        except StorageError as error:
            self._tasks.show_message(str(error))
        else:
            self._record_edit(undo_text, handle, labels or {}, session)
            self._update_prototypes(self._get_set(self._session_manager.active), on_updated)
        self.changed.emit()

    def sync_example_masks(self, session: ScanSession) -> bool:
        """Update the examples from `session` to its current masks; return whether any changed."""
        loaded = self._get_set(session)
        if not (loaded.support_set and session.is_editable):
            return False
        prototypes, get_key = loaded.prototypes, session.get_slice_key
        if not find_outdated_examples(prototypes.examples, session.predictions, get_key):
            return False
        try:
            loaded.support_set.follow_masks(session.create_result(prototypes), get_key)
        except StorageError as error:
            self._tasks.show_message(f"Your examples do not follow these corrections. {error}")
            return False
        self._update_prototypes(loaded)
        return True

    def relabel_examples(self, keys: list[str], label: str) -> None:
        """Assign `label` to the examples with `keys`, and to their slices in open scans."""

        def relabel(support_set: SupportSet) -> ExampleLabels:
            support_set.relabel(keys, label)
            return dict.fromkeys(keys, support_set.class_named(label))

        self.apply_edit(f"relabelling {_format_example_count(keys)} as {label}", relabel)

    def remove_examples(self, keys: list[str]) -> None:
        """Remove the examples with `keys`."""
        undo_text = f"removing {_format_example_count(keys)}"
        self.apply_edit(undo_text, lambda support_set: support_set.remove(keys))

    def remove_all_examples(self) -> None:
        """Remove all of the user's examples."""
        self.apply_edit("removing all examples", SupportSet.reset)

    def set_uses_bundled(self, uses_bundled: bool) -> None:
        """Include the model's bundled examples if `uses_bundled`, or exclude them."""
        undo_text = f"{'using' if uses_bundled else 'leaving out'} the bundled examples"

        def edit(support_set: SupportSet) -> None:
            def undo() -> None:
                support_set.uses_bundled = not uses_bundled
                self._update_all_prototypes()

            support_set.uses_bundled = uses_bundled
            self._undo_stack.push(UndoCommand(undo_text, undo))  # not in the set's own history

        self.apply_edit(undo_text, edit)

    def merge_set(self, path: Path) -> None:
        """Add the examples of the set at `path` to the clinical set, in the background."""
        loaded = self._clinical
        if not loaded.support_set:
            return
        handle = loaded.support_set.for_one_change()

        def on_result(counts: tuple[int, int]) -> None:
            added_count, conflict_count = counts
            self._record_edit("the merge", handle, {}, None)
            self._update_prototypes(loaded)
            if conflict_count:
                self._tasks.show_message(
                    f"Added {added_count}. On {conflict_count} that differ, your label stays."
                )

        self._tasks.run(
            lambda: handle.merge(SupportSet.existing(path)),
            on_result,
            on_finished=self.changed.emit,
        )

    def _record_edit(
        self, undo_text: str, handle: SupportSet, labels: ExampleLabels, session: ScanSession | None
    ) -> None:
        """Apply `labels` to the open scans, and push a command that undoes the edit in `handle`."""
        undo_labels = session.set_labels(session.index_labels(labels)) if session else None
        self._propagate_labels(labels)

        def undo() -> str | None:
            change_count = handle.change_count
            restored = handle.undo(only_own=True) if change_count else {}
            if undo_labels:
                undo_labels()
            titles = self._propagate_labels(restored, excluded=session) if labels else []
            self._update_all_prototypes()
            if change_count and not restored:
                return "The set has changed since, and stays as it is."
            return f"Your labels on {', '.join(titles)} changed too." if titles else None

        if session or handle.change_count:
            self._undo_stack.push(UndoCommand(undo_text, undo, session))

    def _propagate_labels(
        self, labels: ExampleLabels, excluded: ScanSession | None = None
    ) -> list[str]:
        """Apply `labels` to the open scans, and return the titles of changed inactive scans."""
        titles = []
        for session in self._session_manager.sessions:
            new, current = session.index_labels(labels), session.annotations.labels
            if session is not excluded and any(current.get(i) != new[i] for i in new):
                session.set_labels(new)
                if session is not self._session_manager.active:
                    titles.append(session.scan.title)
        return titles


def _format_example_count(keys: list[str]) -> str:
    return "an example" if len(keys) == 1 else f"{len(keys)} examples"
