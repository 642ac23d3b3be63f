"""Writable copies of a scan's masks, for napari's Labels layers and the brushes."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...editing.brush import BrushStroke, apply_stroke, diff_to_strokes
from ..session.scan_session import ScanSession
from .mask_editor import StackedMasks

_MAX_STROKE_SLICES = 4  # a larger edit is not a stroke, and is too slow to convert to strokes


class MaskBuffer:
    """Mirrors the read-only masks of `session`. Painting reaches the session only when committed.

    Attributes:
        lungs: uint8 array shaped like the scan.
        lesions: uint8 array shaped like the scan.
    """

    def __init__(self, session: ScanSession) -> None:
        shape = session.scan.hu.shape
        self.lungs, self.lesions = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)
        self._session = session
        blank = np.zeros(shape[1:], np.uint8)
        self._loaded = [(blank, blank)] * shape[0]  # the session's masks at the last `load`
        self.load()

    def load(self) -> None:
        """Copy in the session's changes since the last call, keeping uncommitted painting."""
        predictions = self._session.predictions
        for index, old_masks in enumerate(self._loaded):
            new_masks = self._loaded[index] = predictions.get_masks(index)
            for volume, old, new in zip(
                (self.lungs, self.lesions), old_masks, new_masks, strict=True
            ):
                if not np.may_share_memory(old, new):  # unchanged slices share their storage
                    np.copyto(volume[index], new, where=new != old)

    def commit(self) -> None:
        """Commit what napari's own tools have painted, as one undo command."""
        if self._session.mask_editor and self._session.is_editable:
            self.load()
            edits = self._find_edits(range(len(self._loaded)))
            strokes = [
                stroke
                for index in (edits if len(edits) <= _MAX_STROKE_SLICES else ())
                for stroke in diff_to_strokes(index, np.stack(self._loaded[index]), edits[index])
            ]
            self._set_masks("the stroke", edits, strokes)

    def paint(
        self, undo_text: str, strokes: Sequence[BrushStroke], *, is_manual: bool = False
    ) -> list[int]:
        """Apply and commit strokes as one undo command, and return the changed slice indices.

        Args:
            undo_text: Name of the action, such as "the stroke".
            strokes: Strokes to apply, in order.
            is_manual: Whether the user drew them, so that they can be interpolated later.
        """
        self.load()
        for stroke in strokes:
            apply_stroke(stroke, self._session.scan.hu, self.lungs, self.lesions)
        edits = self._find_edits(sorted({i for stroke in strokes for i in stroke.patch.slices}))
        return self._set_masks(undo_text, edits, strokes if is_manual else ())

    def _find_edits(self, indices: Iterable[int]) -> dict[int, StackedMasks]:
        return {
            index: np.stack(masks)
            for index in indices
            for masks in [(self.lungs[index], self.lesions[index])]
            if not all(map(np.array_equal, masks, self._loaded[index]))
        }

    def _set_masks(
        self, undo_text: str, edits: dict[int, StackedMasks], strokes: Sequence[BrushStroke]
    ) -> list[int]:
        assert self._session.mask_editor is not None
        for index, (lungs, lesions) in edits.items():
            self._loaded[index] = lungs, lesions
        return self._session.mask_editor.set_masks(undo_text, edits, strokes)
