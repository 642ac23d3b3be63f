"""Run a model over a scan. The viewer, the command line and the Python API share this module."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from threading import Event, Lock
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from .annotations import Annotations
from .classification.prototypes import Prototypes
from .concurrency.inline import InlineExecutor
from .concurrency.threads import CPU_COUNT, run_in_threads
from .model.loading import Model, load_model
from .model.prediction import Backend
from .model.preprocessing import preprocess_slice
from .model.runtime.backends import load_backend
from .model.runtime.executors import get_default_executor
from .model.runtime.remote import WorkerBackend
from .model.segmenter import segment_with_unet
from .results.result import NO_LUNGS_MESSAGE, Result
from .results.signature import restore_signed_masks
from .scan import Scan, ScanError
from .segmentation.coverage import contains_lungs, describe_missing_part
from .segmentation.editor import SegmentationEditor
from .segmentation.orientation import check_axial_view, check_head_direction
from .segmentation.predictions import ScanPredictions
from .segmentation.sampling import get_required_slices
from .store.reading import Reading
from .store.support_set import SliceImage, SupportSet


def analyse(
    scan: Scan,
    support_set: SupportSet | str | Path | None = None,
    *,
    model: Model | str | Path | None = None,
    reading: Reading | str | Path | None = None,
    device: str = "auto",
    progress: Callable[[int, int], None] | None = None,
    executor: Executor | None = None,
) -> Result:
    """Segment and grade a scan and each of its slices.

    Args:
        scan: CT volume, or a single slice.
        support_set: Examples to classify the slices by, or their file. Defaults to the model's own.
        model: Model directory. Defaults to the bundled model.
        reading: The reader's corrections and annotations to apply, or their file.
        device: "auto", "cpu", "cpu-float", "cuda" or "mps".
        progress: Called with the number of processed slices and the total, from any thread.
        executor: Where the networks run. Defaults to the calling process or, inside napari, to a
            worker process.

    Raises:
        ScanError: If the scan contains no lungs.
        AmbiguousScanError: If the anatomy contradicts the orientation in the file.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> analyse(synthetic_scan(right=0.38, left=0.12)).grade
    'CT-2'
    """
    model = load_model(model)
    backend = create_backend(model, device, executor)
    prototypes = load_prototypes(model, support_set, device, backend.executor)
    analysis = Analysis(scan, model)
    saved_reading = None if reading is None else Reading.existing(scan, reading)

    def report_progress(_: Sequence[int]) -> None:
        if progress:
            progress(int(analysis.predictions.processed.sum()), len(scan.hu))

    analysis.run(backend, lambda: saved_reading, on_batch=report_progress, preview=False)
    result = analysis.create_result(prototypes)
    if not result.has_lungs:
        raise ScanError(scan.naming_other_series(NO_LUNGS_MESSAGE))
    return result


class InferenceOptions(TypedDict, total=False):
    """The keyword arguments of `run_inference`."""

    get_focus_index: Callable[[], int]
    on_batch: Callable[[Sequence[int]], None]
    stop: Event | None
    thread_count: int
    preview: bool


class Analysis:
    """The resumable analysis of `scan` by `model`, which can give a `Result` at any point."""

    def __init__(self, scan: Scan, model: Model) -> None:
        self.editor = SegmentationEditor(ScanPredictions.create_empty(scan, model))
        self.annotations = Annotations()
        self.reading: Reading | None = None

    @property
    def predictions(self) -> ScanPredictions:
        """The current state of `editor`."""
        return self.editor.predictions

    def run(
        self,
        backend: Backend,
        load_reading: Callable[[], Reading | None],
        **options: Unpack[InferenceOptions],
    ) -> None:
        """Predict the remaining slices, then apply the scan's reading.

        Args:
            backend: Backend for the model.
            load_reading: Returns the reading, if any. It runs concurrently with inference, since it
                may hash the whole scan, and is not called again once it has returned one.
            **options: Passed to `run_inference`.
        """

        def load_annotations() -> None:
            if self.reading is None and (reading := load_reading()):
                self.annotations, self.reading = reading.load_annotations(), reading

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(load_annotations)
            run_inference(self.editor, backend, **options)
        future.result()
        if self.reading:
            restore_signed_masks(self.editor, self.annotations)
            self.apply_corrections(self.reading)

    def apply_corrections(self, reading: Reading) -> None:
        """Apply the corrected masks in `reading`."""
        for index, lungs, lesions in reading.masks():
            self.editor.correct({index: (lungs, lesions)})

    def create_result(self, prototypes: Prototypes) -> Result:
        """Return the current state, classified against `prototypes`."""
        return Result(self.predictions, prototypes, self.annotations)


def create_backend(model: Model, device: str = "auto", executor: Executor | None = None) -> Backend:
    """Load `model` on `device` in `executor`, which defaults to `get_default_executor()`."""
    executor = executor or get_default_executor()
    if isinstance(executor, InlineExecutor):
        return load_backend(model, device)
    return WorkerBackend(model, device, executor)


def load_prototypes(
    model: Model,
    support_set: SupportSet | str | Path | None,
    device: str = "auto",
    executor: Executor | None = None,
) -> Prototypes:
    """Return the prototypes of `support_set` under `model`, or the model's own if it is None.

    The network is loaded, on `device` in `executor`, only if an example has no cached embedding.
    """
    if support_set is None:
        return Prototypes.from_model(model)
    return SupportSet.existing(support_set).prototypes(
        model, lambda slices: embed_slices(slices, model, create_backend(model, device, executor))
    )


def embed_slices(
    slices: Sequence[SliceImage], model: Model, backend: Backend
) -> NDArray[np.float32]:
    """Return the (N, dimensions) embeddings of unrelated `slices`, from `model` on `backend`."""

    def embed_batch(batch: Sequence[SliceImage]) -> list[NDArray[np.float32]]:
        return [item.embeddings[0] for item in predict_single_slices(batch, model, backend)]

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        batches = batched(slices, backend.batch_size, strict=False)
        return np.vstack([*chain(*pool.map(embed_batch, batches))])


def predict_single_slices(
    slices: Sequence[SliceImage], model: Model, backend: Backend
) -> list[ScanPredictions]:
    """Run `model` on `backend` over one batch of `slices`, treating each as a separate scan.

    Masks that come with a slice are applied as corrections.
    """
    inputs = [preprocess_slice(item.hu, model.settings.input_size) for item in slices]
    prediction, results = backend(np.stack([image for image, _ in inputs])), []
    for index, (item, (image, box)) in enumerate(zip(slices, inputs, strict=True)):
        editor = SegmentationEditor(ScanPredictions.create_empty(Scan.of_slice(item.hu), model))
        editor.add_slice(0, box, image, prediction.get_slice(index), preview=False)
        if item.masks is None:
            _compute_masks(editor, backend)
        else:
            editor.correct({0: item.masks})
        results.append(editor.mark_complete())
    return results


def run_inference(
    editor: SegmentationEditor,
    backend: Backend,
    *,
    get_focus_index: Callable[[], int] = lambda: 0,
    on_batch: Callable[[Sequence[int]], None] = lambda _: None,
    stop: Event | None = None,
    thread_count: int = CPU_COUNT,
    preview: bool = True,
) -> ScanPredictions:
    """Predict the remaining slices, compute the final masks, and return the predictions.

    Args:
        editor: Receives the network's outputs.
        backend: Backend for the editor's model.
        get_focus_index: Returns the slice on screen. The slices nearest to it are predicted first.
        on_batch: Called with the indices of each finished batch, from any thread.
        stop: Ends inference early when set. A later call resumes it.
        thread_count: Number of concurrent calls to `backend`.
        preview: Whether each slice gets provisional masks and a grade as soon as it is predicted.

    Raises:
        AmbiguousScanError: If the anatomy contradicts the orientation in the file.
    """
    initial = editor.set_device(backend.name)
    scan, size = initial.scan, initial.model.settings.input_size
    if not initial.processed.any():
        check_axial_view(scan, backend.executor)
    is_pending, lock, failed = ~initial.processed, Lock(), Event()

    def claim_batch() -> list[int]:
        with lock:
            if failed.is_set() or (stop and stop.is_set()):
                return []
            is_required, focus_index = get_required_slices(editor.predictions), get_focus_index()
            is_required[focus_index] = True
            remaining = np.flatnonzero(is_pending & is_required)
            batch = remaining[np.argsort(np.abs(remaining - focus_index))[: backend.batch_size]]
            is_pending[batch] = False
            return batch.tolist()

    def predict_batches() -> None:
        while indices := claim_batch():
            images, boxes = zip(*(preprocess_slice(scan.hu[n], size) for n in indices), strict=True)
            batch = backend(np.stack(images))
            for n, index in enumerate(indices):
                editor.add_slice(index, boxes[n], images[n], batch.get_slice(n), preview=preview)
            on_batch(indices)

    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for future in [pool.submit(predict_batches) for _ in range(thread_count)]:
                future.result()
        except BaseException:  # including Ctrl+C, since the pool waits for its threads
            failed.set()
            raise
    predictions = editor.set_device(backend.name)  # a GPU may have failed meanwhile
    is_required = get_required_slices(predictions)
    if predictions.complete or not predictions.processed[is_required].all():
        return predictions
    if interpolated := _interpolate_slices(editor, is_required, preview):
        on_batch(interpolated)
    predictions = _compute_masks(editor, backend)
    if contains_lungs(predictions) and not describe_missing_part(predictions):
        check_head_direction(predictions)
    return editor.mark_complete()


def _interpolate_slices(
    editor: SegmentationEditor, is_required: NDArray[np.bool_], preview: bool
) -> list[int]:
    """Include those predicted only for being on screen, so that the result is reproducible."""
    required, others = np.flatnonzero(is_required), np.flatnonzero(~is_required).tolist()

    def interpolate_slice(index: int) -> None:
        position = required.searchsorted(index)
        before, after = required[position - 1 : position + 1].tolist()
        editor.interpolate_slice(index, before, after, preview=preview)

    run_in_threads(interpolate_slice, others)
    return others


def _compute_masks(editor: SegmentationEditor, backend: Backend) -> ScanPredictions:
    predictions = editor.postprocess(backend.executor)
    masks = segment_with_unet(
        predictions.scan, predictions.model, predictions.lungs, backend.device, backend.executor
    )
    return editor.replace_masks(*masks) if masks else predictions
