"""Undoable, persistent edits to the masks of one scan."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ...editing.brush import BrushStroke
from ...scan import Scan
from ...segmentation.editor import SegmentationEditor
from ...store.database import compress_array, decompress_array
from ...store.reading import Reading, SliceEdit
from ..session.reading_writer import ReadingWriter
from ..tasks import TaskRunner
from .undo_stack import UndoCommand

StackedMasks = NDArray[np.uint8]  # lungs and lesions, of shape (2, rows, columns)
MaskChanges = dict[int, tuple[bytes, bytes]]  # compressed masks before and after, by slice index


def format_slice_range(scan: Scan, indices: Iterable[int]) -> str:
    """Return text such as "slices 3 to 7" for the non-empty `indices`, numbered as in `scan`."""
    indices = sorted(set(indices))
    (noun, first), (_, last) = (scan.slice_name(indices[end]).split() for end in (0, -1))
    first, last = sorted((first, last), key=int)  # instance numbers may start at the feet
    return f"{noun} {first}" if len(indices) == 1 else f"{noun}s {first} to {last}"


class MaskEditor:
    """Applies each mask edit to the segmentation, saves it and creates its undo command.

    Args:
        editor: Owner of the masks, whose analysis must be complete.
        writer: Writes to the scan's reading.
        tasks: Delivers edits that other viewers made to the same reading.
        on_command: Receives each undo command.
        on_edited: Receives the slice indices of every change, including undos.

    Attributes:
        is_locked: True while a background thread may call `load`.
    """

    def __init__(
        self,
        editor: SegmentationEditor,
        writer: ReadingWriter,
        tasks: TaskRunner,
        on_command: Callable[[UndoCommand], object],
        on_edited: Callable[[list[int]], object],
    ) -> None:
        self.is_locked = False
        self._editor, self._writer, self._tasks = editor, writer, tasks
        self._on_command, self._on_edited = on_command, on_edited
        self._scan = editor.predictions.scan
        # Compressed masks of each edited slice: the current ones, and those last saved.
        self._current: dict[int, bytes] = {}
        self._saved: dict[int, bytes] = {}

    def set_masks(
        self, undo_text: str, masks: Mapping[int, StackedMasks], strokes: Sequence[BrushStroke] = ()
    ) -> list[int]:
        """Replace the masks of some slices as one undo command, and return their indices.

        Args:
            undo_text: Name of the action, such as "the stroke".
            masks: New masks by slice index. Masks equal to the automatic ones are not a correction.
            strokes: The manual strokes that made the edit, kept for interpolation.
        """
        if changes := self._apply(masks):
            text = f"{undo_text} on {format_slice_range(self._scan, changes)}"
            self._on_command(self.create_command(text, changes, strokes))
            self._publish(changes)
        return list(changes)

    def reset(self, indices: Iterable[int]) -> list[int]:
        """Restore the automatic masks on `indices`, and return those that had corrections."""
        corrected = self._editor.predictions.corrected
        masks = {i: np.stack(self._editor.get_automatic_masks(i)) for i in indices if corrected[i]}
        return self.set_masks("the reset", masks)

    def load(self, reading: Reading) -> MaskChanges:
        """Apply the masks of `reading`, which count as saved, and return the changes."""
        changes: MaskChanges = {}
        for index, lungs, lesions in reading.masks():
            before = self._compress_slice(index)
            self._editor.correct({index: (lungs, lesions)})
            after = compress_array(np.stack([lungs, lesions]), np.uint8)
            self._saved[index] = self._current[index] = after
            if before != after:
                changes[index] = before, after
        return changes

    def create_command(
        self, text: str, changes: MaskChanges, strokes: Sequence[BrushStroke] = ()
    ) -> UndoCommand:
        """Return a command named `text` that undoes `changes`, made by the manual `strokes`."""

        def undo() -> None:
            self._replay(
                SliceEdit(index, self._decompress(after), self._decompress(before))
                for index, (before, after) in changes.items()
            )

        size_bytes = sum(len(before) + len(after) for before, after in changes.values())
        size_bytes += sum(stroke.patch.mask.nbytes for stroke in strokes)
        return UndoCommand(text, undo, size_bytes=size_bytes, strokes=tuple(strokes))

    def save(self) -> None:
        """Queue a write of all unsaved slices."""
        self._writer.submit(self._write)

    def _write(self, reading: Reading) -> None:
        """Runs on the writer thread."""
        unsaved = {
            i: blob for i, blob in self._current.copy().items() if blob is not self._saved[i]
        }
        if not unsaved:
            return
        shared_indices = reading.paint(
            (
                SliceEdit(index, self._decompress(self._saved[index]), self._decompress(blob))
                for index, blob in unsaved.items()
            ),
            self._is_automatic,
        )
        self._saved |= unsaved
        # Adopt what other viewers painted on the same slices.
        if edits := [
            SliceEdit(index, self._decompress(unsaved[index]), merged)
            for index in shared_indices
            if (merged := reading.masks_of(index)) is not None
        ]:
            self._tasks.post(lambda: None if self.is_locked else self._replay(edits))

    def _replay(self, edits: Iterable[SliceEdit]) -> None:
        """Apply `edits`, except to pixels that have changed since."""
        masks = {}
        for index, before, after in edits:
            current = np.stack(self._editor.predictions.get_masks(index))
            if not np.array_equal(merged := np.where(current == before, after, current), current):
                masks[index] = merged
        if changes := self._apply(masks):
            self._publish(changes)

    def _apply(self, masks: Mapping[int, StackedMasks]) -> MaskChanges:
        changes: MaskChanges = {}
        for index, slice_masks in masks.items():
            changes[index] = self._compress_slice(index), compress_array(slice_masks, np.uint8)
            self._saved.setdefault(index, changes[index][0])
            self._current[index] = changes[index][1]
        if reverted := [index for index in masks if self._is_automatic(index, masks[index])]:
            self._editor.revert(reverted)
        if corrected := {index: masks[index] for index in masks if index not in reverted}:
            self._editor.correct(corrected)
        return changes

    def _publish(self, changes: MaskChanges) -> None:
        self.save()
        self._on_edited(list(changes))

    def _is_automatic(self, index: int, masks: StackedMasks) -> bool:
        return all(map(np.array_equal, masks, self._editor.get_automatic_masks(index)))

    def _compress_slice(self, index: int) -> bytes:
        masks = self._editor.predictions.get_masks(index)
        return self._current.get(index) or compress_array(np.stack(masks), np.uint8)

    def _decompress(self, blob: bytes) -> StackedMasks:
        return decompress_array(blob, np.uint8, (2, *self._scan.hu.shape[1:]))
