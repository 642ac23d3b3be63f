"""Labelling of the current slice, with or without adding it to the support set."""

from ...errors import StorageError
from ...results.support_update import SupportUpdate
from ...store.support_set import SupportSet
from ..editing.undo_stack import UndoCommand, UndoStack
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from .controller import ExampleLabels, SupportSetController


class SliceLabeller:
    """Sets and clears the label of the axial slice at the crosshair.

    Args:
        display: Supplies the session and its result.
        crosshair: Supplies the slice index.
        support_sets: Receives the examples.
        undo_stack: Receives the commands and status messages.

    Attributes:
        adds_examples: Whether a labelled slice also becomes an example in the support set.
    """

    def __init__(
        self,
        display: ResultDisplay,
        crosshair: Crosshair,
        support_sets: SupportSetController,
        undo_stack: UndoStack,
    ) -> None:
        self.adds_examples = True
        self._display, self._crosshair = display, crosshair
        self._support_sets, self._undo_stack = support_sets, undo_stack

    @property
    def can_label(self) -> bool:
        """Whether the current slice has lung, or is an analysed single-slice scan."""
        result, session = self._display.result, self._display.session
        if not (result and session and session.reading and self._crosshair.layer):
            return False
        index = self._crosshair.slice_index
        is_single = session.scan.is_single_slice and session.predictions.processed[index]
        return bool(is_single or result.slice_has_lung[index])

    def label_slice(self, class_index: int) -> None:
        """Label the current slice with the class at `class_index`, if there is one."""
        session, classes = self._display.session, self._support_sets.prototypes.classes
        if session and self.can_label and class_index < len(classes):
            index, label = self._crosshair.slice_index, classes[class_index]
            undo_text = f"the label {label} on {session.scan.slice_name(index)}"
            apply_label = self._add_example if self.adds_examples else self._label_scan_only
            apply_label(session, index, label, undo_text)

    def clear_label(self) -> None:
        """Clear the label of the current slice, and remove the slice from the support set."""
        if not (session := self._display.session):
            return
        index = self._crosshair.slice_index
        key = session.get_slice_key(index)

        def remove(support_set: SupportSet) -> ExampleLabels:
            if any(example.key == key for example in support_set.examples()):
                support_set.remove([key])
            return {key: None}

        undo_text = f"clearing the label on {session.scan.slice_name(index)}"
        self._support_sets.apply_edit(undo_text, remove, session=session)

    def _add_example(self, session: ScanSession, index: int, label: str, undo_text: str) -> None:
        support_sets, key = self._support_sets, session.get_slice_key(index)
        if session.is_synthetic:
            support_sets.start_practice_set()
        before = session.create_result(support_sets.prototypes)

        def add(support_set: SupportSet) -> ExampleLabels:
            if label not in support_set.classes:
                raise StorageError(
                    "This model has classes of its own. To teach them, start a set with "
                    "New set… under Support set."
                )
            support_set.add_slice(before, index, label)
            return {key: label}

        def show_status() -> None:
            if session is self._display.session:
                update = SupportUpdate.from_prototypes(key, index, before, support_sets.prototypes)
                target = " to the practice set" if session.is_synthetic else ""
                name = session.scan.slice_name(index)
                self._undo_stack.set_status(f"Added {name}{target} as {label}. {update}")

        support_sets.apply_edit(undo_text, add, show_status, session)

    def _label_scan_only(
        self, session: ScanSession, index: int, label: str, undo_text: str
    ) -> None:
        key, examples = session.get_slice_key(index), self._support_sets.prototypes.examples
        status = f"{session.scan.slice_name(index).capitalize()} is {label} in this scan only."
        if match := next((example for example in examples if example.key == key), None):
            status += f" The set still has it as {match.label}."
        undo_label = session.set_labels({index: label})

        def undo() -> None:
            undo_label()
            session.slices_edited.emit([index])

        self._undo_stack.push(UndoCommand(undo_text, undo, session))
        self._undo_stack.set_status(status)
        session.slices_edited.emit([index])
