"""One open scan: its analysis and the reader's annotations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
from napari.layers import Image
from psygnal import Signal

from ...analysis import Analysis, create_backend
from ...annotations import Annotations, FissurePoint, Measurement, Report
from ...concurrency.threads import CPU_COUNT
from ...measurement.lobe_mask import LobeMask
from ...model.loading import Model
from ...model.runtime.executors import get_model_worker
from ...scan import AmbiguousScanError
from ...scan.watermark import is_synthetic
from ...segmentation.editor import SegmentationEditor
from ...segmentation.predictions import ScanPredictions
from ...store.database import compute_slice_key
from ...store.reading import Reading
from ..editing.mask_editor import MaskChanges, MaskEditor
from ..editing.undo_stack import UndoCommand
from ..layers.ct_layer import LoadedScan
from ..tasks import TaskRunner
from .reading_writer import ReadingWriter, wait_for_writes


class ScanSession(Analysis):
    """An analysis that runs in the background, and saves each edit to the scan's `Reading`.

    Args:
        layer: The scan's CT layer.
        loaded: The scan and how it was opened.
        model: Model to analyse it with.
        tasks: Runs the analysis and reports errors.

    Attributes:
        mask_editor: None until the analysis is complete.
        current_slice: Index of the axial slice last shown. Inference starts nearest to it.
        orientation_error: Set if the anatomy contradicts the orientation in the file.
    """

    slices_analysed = Signal(list[int])
    slices_edited = Signal(list[int])  # their masks or labels
    changed = Signal()  # any other input of the result
    command_executed = Signal(UndoCommand)
    orientation_questioned = Signal()  # the user must resolve `orientation_error`
    finished = Signal()  # a background run completed, failed or was cancelled
    closing = Signal()

    def __init__(self, layer: Image, loaded: LoadedScan, model: Model, tasks: TaskRunner) -> None:
        self.layer, self.loaded, self.scan = layer, loaded, loaded.scan
        super().__init__(self.scan, model)
        self.mask_editor: MaskEditor | None = None
        self.lobe_mask: LobeMask | None = None
        self.current_slice = len(self.scan.hu) // 2
        self.is_running = False
        self.is_synthetic = is_synthetic(self.scan.hu[0])
        self.orientation_error: AmbiguousScanError | None = None
        self._tasks, self._writer = tasks, ReadingWriter(self.scan, tasks.report_error)
        self._stop_event = Event()
        self._slice_keys: dict[int, str] = {}

    @property
    def is_editable(self) -> bool:
        """Whether the analysis is complete and no background run is changing the masks."""
        return bool(self.mask_editor) and not self.is_running

    def start(self, device: str) -> None:
        """Analyse the remaining slices on `device`, or repeat an unanswered orientation prompt."""
        if self.orientation_error:
            self._tasks.post(self.orientation_questioned.emit)
        elif not self.is_running:
            self._stop_event = Event()
            self._run_exclusively(lambda: self._analyse(device), self._on_analysed)

    def cancel(self) -> None:
        """Stop the analysis after the current batch."""
        self._stop_event.set()

    def close(self) -> None:
        """Cancel the analysis and save any pending mask edits."""
        self.cancel()
        self.closing.emit()
        if self.mask_editor and self.is_editable:
            self.mask_editor.save()  # retries a failed write

    def has_same_pixels(self, other: "ScanSession") -> bool:
        """Return whether `other` is the same scan. False until both have been hashed."""
        return bool(self.reading and other.reading and self.reading.path == other.reading.path)

    def apply_corrections(self, reading: Reading) -> None:
        """Load the masks of `reading`, once the automatic masks that they replace are complete."""
        if self.predictions.complete:
            self.mask_editor = self.mask_editor or MaskEditor(
                self.editor,
                self._writer,
                self._tasks,
                self.command_executed.emit,
                self.slices_edited.emit,
            )
            self._load_masks(self.mask_editor, reading)

    def _load_masks(self, mask_editor: MaskEditor, reading: Reading) -> MaskChanges:
        changes = mask_editor.load(reading)
        for index in changes:
            self.get_slice_key(index)  # fills the cache off the GUI thread
        return changes

    def _run_exclusively[T](self, task: Callable[[], T], on_result: Callable[[T], object]) -> None:
        """Run `task` in the background, with mask editing disabled."""

        def set_running(is_running: bool) -> None:
            self.is_running = is_running
            if self.mask_editor:
                self.mask_editor.is_locked = is_running

        def on_finished() -> None:
            set_running(False)
            self.finished.emit()

        set_running(True)
        if self.mask_editor:
            self.changed.emit()  # deactivates the tools
        self._tasks.run(task, on_result, on_finished=on_finished)

    def _analyse(self, device: str) -> AmbiguousScanError | None:
        backend = create_backend(self.predictions.model, device, get_model_worker())
        wait_for_writes()  # the saved masks will be applied to the predictions
        try:
            self.run(
                backend,
                self._writer.open_reading,
                get_focus_index=lambda: self.current_slice,
                on_batch=lambda batch: self._tasks.post(self.slices_analysed.emit, list(batch)),
                stop=self._stop_event,
                # Two threads saturate a CPU worker; a GPU needs more.
                thread_count=2 if backend.name.startswith("cpu") else CPU_COUNT,
            )
        except AmbiguousScanError as error:
            return error
        return None

    def _on_analysed(self, error: AmbiguousScanError | None) -> None:
        if error:
            # Discard the predictions so far, which may have left and right swapped.
            empty = ScanPredictions.create_empty(self.scan, self.predictions.model)
            self.orientation_error, self.editor = error, SegmentationEditor(empty)
            # Posted to follow `finished`, since the dialog blocks.
            self._tasks.post(self.orientation_questioned.emit)

    # Annotations

    def get_slice_key(self, index: int) -> str:
        """Return the support set key of slice `index`."""
        if index not in self._slice_keys:
            self._slice_keys[index] = compute_slice_key(self.scan.hu[index])
        return self._slice_keys[index]

    def index_labels(self, labels: Mapping[str, str | None]) -> dict[int, str | None]:
        """Return those `labels`, given by example key, that belong to this scan, by slice index."""
        keys = {i: self.get_slice_key(i) for i in {*self.annotations.labels, *self._slice_keys}}
        return {index: labels[key] for index, key in keys.items() if key in labels}

    def set_labels(self, labels: Mapping[int, str | None]) -> Callable[[], None]:
        """Set and save slice labels.

        Args:
            labels: Label by slice index. None clears the label.

        Returns:
            A function that undoes the change, except on slices relabelled since.
        """
        previous = self.annotations.labels
        merged = {index: label for index, label in {**previous, **labels}.items() if label}
        self.annotations = replace(self.annotations, labels=merged)
        self._writer.submit(lambda reading: reading.label(labels))

        def undo() -> None:
            current = self.annotations.labels
            self.set_labels({i: previous.get(i) for i in labels if current.get(i) == labels[i]})

        return undo

    def set_reader_grade(self, grade: str | None) -> None:
        """Override the scan's grade with `grade`. None removes the override."""
        self._update_undoably(
            f"your grade {grade}" if grade else "withdrawing your grade", grade=grade
        )

    def set_fissure_clicks(self, clicks: tuple[FissurePoint, ...]) -> None:
        """Replace the reader's fissure points with `clicks`."""
        is_added = len(clicks) > len(self.annotations.clicks)
        text = f"the click on the {clicks[-1].fissure} fissure" if is_added else "removing clicks"
        self._update_undoably(text, clicks=clicks)

    def set_measurements(self, measurements: tuple[Measurement, ...]) -> None:
        """Replace the reader's rulers and ellipses with `measurements`."""
        added = [item for item in measurements if item not in self.annotations.measures]
        text = f"the {added[-1].kind}" if added else "removing measurements"
        self._update_undoably(text, measures=measurements)

    def set_report(self, report: Report) -> None:
        """Replace the report with `report`. This is not undoable."""
        self._update_annotations(report=report)

    def set_lobe_mask(self, lobe_mask: LobeMask | None) -> None:
        """Take the lobes from `lobe_mask`, or estimate them if it is None."""
        self.lobe_mask = lobe_mask
        self.changed.emit()

    def _update_undoably(self, undo_text: str, **fields: object) -> None:
        previous = {name: getattr(self.annotations, name) for name in fields}
        if previous != fields:
            command = UndoCommand(undo_text, lambda: self._update_annotations(**previous))
            self.command_executed.emit(command)
        self._update_annotations(**fields)

    def _update_annotations(self, **fields: object) -> None:
        before = self.annotations
        after = self.annotations = replace(before, **fields)
        if "grade" in fields:
            self._writer.submit(lambda reading: reading.overrule(after.grade))
        self._writer.save_annotations(before, after)
        self.changed.emit()

    # Reading files

    def export_reading(self, path: Path) -> None:
        """Write the annotations and corrections in memory to `path`, even if autosave failed."""
        predictions = self.predictions
        indices = np.flatnonzero(predictions.corrected).tolist()
        masks = {index: predictions.get_masks(index) for index in indices}
        Reading.write(self.scan, path, self.annotations, masks)

    def merge_reading(self, path: Path) -> None:
        """Merge the reading file at `path` into this session, as one undo command."""
        before, mask_editor = self.annotations, self.mask_editor
        assert mask_editor is not None

        def merge() -> MaskChanges:
            other = Reading.existing(self.scan, path)
            self.annotations = self._writer.merge_reading(other)
            return self._load_masks(mask_editor, other)

        def on_result(changes: MaskChanges) -> None:
            command = mask_editor.create_command("loading the reading", changes)
            self.command_executed.emit(self._add_annotation_undo(command, before))

        self._run_exclusively(merge, on_result)

    def _add_annotation_undo(self, command: UndoCommand, before: Annotations) -> UndoCommand:
        labels = self.annotations.labels
        relabelled = [index for index in labels if before.labels.get(index) != labels[index]]

        def undo() -> None:
            command.undo()
            self.set_labels({index: before.labels.get(index) for index in relabelled})
            self._update_annotations(
                grade=before.grade, clicks=before.clicks, measures=before.measures
            )
            self.slices_edited.emit(relabelled)

        return replace(command, undo=undo)
