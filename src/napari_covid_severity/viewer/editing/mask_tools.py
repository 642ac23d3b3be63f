"""Brushes and click tools that correct the masks of the active scan."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from psygnal import Signal

from ...editing import brush
from ...editing.brush import Brush, BrushStroke, NothingToPaintError, Patch
from ...editing.components import select_false_lung, select_lesion
from ...editing.interpolation import MAX_GAP_MM, interpolate_strokes
from ...editing.region_growing import grow_region
from ...rendering.display import LESION_COLOR
from ...segmentation.predictions import ScanPredictions
from ..planes.crosshair import Crosshair
from ..session.display import ResultDisplay
from ..session.scan_session import ScanSession
from ..tasks import TaskRunner
from .brush_layer import BrushLayer
from .mask_editor import format_slice_range
from .undo_stack import UndoCommand, UndoStack

_ERASER_COLOR = "white"
_FILL_HINT = "Paint every few slices, then Fill between."


class MaskTool(NamedTuple):
    """Definition of one tool.

    Attributes:
        brush: Values that the tool writes into the masks.
        hint: Instructions shown while it is active.
        shortcut: Key sequence that toggles it, if any.
        find_patch: For a click tool, computes the patch from the clicked voxel. None for a brush.
        undo_text: Name of its undo command.
    """

    brush: Brush
    hint: str
    shortcut: str = ""
    find_patch: Callable[[ScanPredictions, NDArray[np.int_]], Patch] | None = None
    undo_text: str = "the stroke"


TOOLS = {
    "Paint lesion": MaskTool(brush.LESION, f"It stays inside the lungs. {_FILL_HINT}"),
    "Paint lung and lesion": MaskTool(
        brush.LUNG_AND_LESION, f"A closed loop is filled. {_FILL_HINT}", "B"
    ),
    "Erase lesion": MaskTool(
        brush.NO_LESION, "Erase every few slices, then Fill between.", "Shift+B"
    ),
    "Grow from a click": MaskTool(
        brush.LUNG_AND_LESION,
        "Click in a missed opacity. Check its edges afterwards.",
        "C",
        lambda masks, voxel: grow_region(masks.scan.hu, masks.lungs, masks.scan.spacing, voxel),
        "the region growing",
    ),
    "Remove lesion by a click": MaskTool(
        brush.NO_LESION,
        "Click a false lesion. It is removed from every slice.",
        "D",
        lambda masks, voxel: select_lesion(masks.lesions, masks.scan.spacing, voxel),
        "the removal",
    ),
    "Remove false lung by a click": MaskTool(
        brush.NO_LUNG,
        "Click what is not lung. It is removed from every slice.",
        "Shift+D",
        lambda masks, voxel: select_false_lung(
            masks.lungs, masks.lesions, masks.scan.spacing, voxel
        ),
        "the removal",
    ),
    "Paint right lung": MaskTool(brush.RIGHT_LUNG, _FILL_HINT),
    "Paint left lung": MaskTool(brush.LEFT_LUNG, _FILL_HINT),
    "Erase lung": MaskTool(brush.NO_LUNG, "Lesions in it are erased too."),
}


class MaskTools:
    """Applies the active `MaskTool` to the active session.

    Args:
        display: Supplies the session and its mask buffer.
        crosshair: Tracks the active tool and the main plane.
        undo_stack: Supplies the strokes to interpolate, and can cancel a running tool.
        tasks: Runs the click tools and interpolation.

    Attributes:
        status_text: Outcome of the last operation, for display.
    """

    changed = Signal()

    def __init__(
        self, display: ResultDisplay, crosshair: Crosshair, undo_stack: UndoStack, tasks: TaskRunner
    ) -> None:
        self.brush = BrushLayer(crosshair.viewer, self._on_stroke)
        self.status_text = ""
        self._display, self._crosshair = display, crosshair
        self._undo_stack, self._tasks = undo_stack, tasks
        self._layers = crosshair.viewer.layers
        self._session: ScanSession | None = None
        self._pending_command: UndoCommand | None = None
        self._layers.selection.events.active.connect(self._on_layer_selected)
        display.detaching.connect(lambda: self._set_session(None))
        display.changed.connect(lambda: self._set_session(display.session))
        crosshair.tool_changed.connect(self._on_tool_changed)
        undo_stack.changed.connect(
            lambda: self._set_status(self.status_text if self._pending_command else "")
        )

    @property
    def is_enabled(self) -> bool:
        """Whether the active session's masks can be edited."""
        return bool(self._session and self._session.is_editable)

    @property
    def active_tool(self) -> MaskTool | None:
        """The active tool, if it is a mask tool."""
        return TOOLS.get(self._crosshair.active_tool or "")

    @property
    def has_corrections(self) -> bool:
        """Whether any slice of the active session has corrected masks."""
        return bool(self._session and self._session.predictions.corrected.any())

    def close(self) -> None:
        """Disconnect from the viewer and remove the brush layer."""
        self._layers.selection.events.active.disconnect(self._on_layer_selected)
        self.brush.deactivate()

    def activate_tool(self, name: str | None) -> None:
        """Activate the tool `name`, a key of `TOOLS`, and show the masks. None deactivates."""
        if self.is_enabled:
            if name and self._display.overlays:
                self._display.overlays.prepare_for_tool("lungs", "lesions")
            self._crosshair.set_active_tool(name)

    def handle_click(self, voxel: NDArray[np.int_]) -> None:
        """Apply the active click tool, if any, at `voxel`, as (slice, row, column)."""
        if (tool := self.active_tool) and (find_patch := tool.find_patch):
            self._run_tool(
                tool.undo_text,
                lambda predictions: [BrushStroke(tool.brush, find_patch(predictions, voxel))],
            )

    def interpolate_strokes(self) -> None:
        """Fill the slices between the recent manual strokes."""
        strokes = self._undo_stack.get_manual_strokes()

        def interpolate(predictions: ScanPredictions) -> list[BrushStroke]:
            lungs, lesions, spacing = (
                predictions.lungs,
                predictions.lesions,
                predictions.scan.spacing,
            )
            if strokes and (interpolated := interpolate_strokes(strokes, lungs, lesions, spacing)):
                return interpolated
            raise NothingToPaintError(
                f"Paint the same region on two slices first, up to {MAX_GAP_MM:.0f} mm apart."
            )

        self._run_tool("the interpolation", interpolate)

    def reset_masks(self, *, all_slices: bool = False) -> None:
        """Restore the automatic masks on the current axial slice, or on `all_slices`."""
        if self.is_enabled and (session := self._session) and session.mask_editor:
            indices = range(len(session.scan.hu)) if all_slices else [self._crosshair.slice_index]
            if changed := session.mask_editor.reset(indices):
                slices = format_slice_range(session.scan, changed)
                self._set_status(f"The segmentation is automatic again on {slices}.")
            else:
                slices = format_slice_range(session.scan, indices)
                self._set_status(f"Nothing is corrected on {slices}.")

    def _set_session(self, session: ScanSession | None) -> None:
        previous, self._session = self._session, session
        if session is not previous or not self.is_enabled:
            self._cancel_pending()
            if self.active_tool:
                self._crosshair.set_active_tool(None)
        self.changed.emit()

    def _on_tool_changed(self) -> None:
        tool, ct_layer, selection = self.active_tool, self._crosshair.layer, self._layers.selection
        if tool and not tool.find_patch and ct_layer:
            self.brush.activate(ct_layer, _ERASER_COLOR if tool.brush.erases else LESION_COLOR)
        elif self.brush.layer:
            if (
                selection.active in (None, self.brush.layer)
                and ct_layer
                and ct_layer in self._layers
            ):
                selection.active = ct_layer
            self.brush.deactivate()
        self._set_status("")

    def _on_layer_selected(self) -> None:
        def deactivate_if_deselected() -> None:
            if self.brush.layer not in (None, self._layers.selection.active):
                self._crosshair.set_active_tool(None)

        self._tasks.post(deactivate_if_deselected)  # napari is still changing its layers

    def _on_stroke(self, patch: Patch) -> None:
        if (tool := self.active_tool) and self.is_enabled and (overlays := self._display.overlays):
            if not tool.brush.erases:
                patch = patch.fill_holes(self._crosshair.main_plane)
            strokes = [BrushStroke(tool.brush, patch)]
            overlays.mask_buffer.paint(tool.undo_text, strokes, is_manual=True)

    def _run_tool(
        self, undo_text: str, compute_strokes: Callable[[ScanPredictions], list[BrushStroke]]
    ) -> None:
        """Compute strokes in the background, under a placeholder command so that Undo cancels."""
        if self._pending_command or not (self.is_enabled and (session := self._session)):
            return
        command = self._pending_command = UndoCommand(undo_text, self._cancel_pending, session)

        def finish(get_status: Callable[[], str]) -> None:
            if command is self._pending_command:
                self._cancel_pending()
                self._set_status(get_status())

        self._undo_stack.push(command)
        self._set_status("Working…")
        self._tasks.run(
            lambda: compute_strokes(session.predictions),
            lambda strokes: finish(lambda: self._apply_strokes(session, undo_text, strokes)),
            on_error=lambda message: finish(lambda: message),
        )

    def _cancel_pending(self) -> None:
        command, self._pending_command = self._pending_command, None
        if command:
            self._undo_stack.remove_command(command)

    def _apply_strokes(
        self, session: ScanSession, undo_text: str, strokes: list[BrushStroke]
    ) -> str:
        assert self._display.overlays is not None
        before, scan = session.predictions, session.scan
        if not (changed := self._display.overlays.mask_buffer.paint(undo_text, strokes)):
            return "The segmentation is unchanged."
        after, voxel_ml = session.predictions, np.prod(scan.spacing) / 1000
        lung_ml = (after.lung_pixels.sum() - before.lung_pixels.sum()) * voxel_ml
        lesion_ml = (after.lesion_pixels.sum() - before.lesion_pixels.sum()) * voxel_ml
        volumes = f": lung {lung_ml:+.0f} mL, opacities {lesion_ml:+.0f} mL"
        return (
            f"Changed {format_slice_range(scan, changed)}{volumes if scan.spacing_known else ''}."
        )

    def _set_status(self, text: str) -> None:
        self.status_text = text
        self.changed.emit()
