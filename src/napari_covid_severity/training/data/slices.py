"""Load cases, and select the slices to which their labels apply."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ...analysis import create_backend, embed_slices, run_inference
from ...classification.grades import GRADES
from ...classification.prototypes import Prototypes
from ...model.loading import Model
from ...model.preprocessing import IMAGENET_SIZE, preprocess_slice
from ...results.result import NO_LUNGS_MESSAGE, Result
from ...scan import Scan
from ...scan.readers.masks import read_mask
from ...segmentation.editor import SegmentationEditor
from ...segmentation.predictions import ScanPredictions
from ...store.database import compute_slice_key
from ...store.support_set import SliceImage, SupportSet
from .case import Case, DataError
from .classes import get_class_index
from .sources import read_case_scan, wrap_scan_errors

_MIN_LUNG_FRACTION = 0.3  # of the largest lung area; the apex and base are uninformative
_CHUNK_SIZE = 16


class LabelledSlice(NamedTuple):
    image: SliceImage
    patient: str
    label: int


class Examples(NamedTuple):
    """One row for each slice: the input of a network or classifier, its class and its patient."""

    inputs: NDArray
    labels: NDArray[np.int_]
    patients: NDArray[np.str_]

    def select_rows(self, rows: NDArray) -> "Examples":
        """Return the examples at the indices `rows`."""
        return Examples(*(column[rows] for column in self))


class CaseReader:
    """Loads the cases of one run, and rejects a slice that appears under two patients.

    Args:
        model: Model that selects a graded scan's slices, so that all models get the same ones.
        lung_window: As for `read_scan`.
        slices_per_scan: Maximum number of slices selected from a graded volume.
    """

    def __init__(self, model: Model, *, lung_window: bool, slices_per_scan: int) -> None:
        self._model, self._lung_window, self._slices_per_scan = model, lung_window, slices_per_scan
        self._case_by_slice_key: dict[str, Case] = {}
        self._selected_indices: dict[tuple[Case, bool], list[int]] = {}
        # A table may list many slices of one scan.
        self._cached_scan: tuple[Path, Scan] | None = None
        self._cached_predictions: ScanPredictions | None = None

    @property
    def slice_keys(self) -> set[str]:
        """Support-set keys of the slices loaded so far."""
        return set(self._case_by_slice_key)

    def load_scan(self, case: Case) -> Scan:
        """Return the scan of `case`. The last scan is cached."""
        if not self._cached_scan or self._cached_scan[0] != case.path:
            self._cached_scan = case.path, read_case_scan(case, lung_window=self._lung_window)
        return self._cached_scan[1]

    def predict_scan(self, case: Case, model: Model) -> ScanPredictions:
        """Return the uncorrected predictions of `model` for the whole scan of `case`."""
        scan, predictions = self.load_scan(case), self._cached_predictions
        if not predictions or predictions.scan is not scan or predictions.model is not model:
            self._cached_predictions = predictions = None  # frees the previous scan's arrays first
            editor = SegmentationEditor(ScanPredictions.create_empty(scan, model))
            with wrap_scan_errors(case.path):
                predictions = run_inference(editor, create_backend(model), preview=False)
            self._cached_predictions = predictions
        return predictions

    def register_slice(self, case: Case, hu: NDArray) -> None:
        """Record that the slice `hu` belongs to `case`; raise `DataError` for a second patient."""
        first_case = self._case_by_slice_key.setdefault(compute_slice_key(hu), case)
        if first_case.patient != case.patient:
            raise DataError(
                f"{first_case.path} and {case.path} hold the same slice under two patients, "
                "so it could fall on both sides of the split."
            )

    def iter_slices(
        self, cases: Sequence[Case], classes: Sequence[str], model: Model | None = None
    ) -> Iterator[LabelledSlice]:
        """Yield the selected slices of each case.

        Args:
            cases: Labelled cases.
            classes: Class names; a case whose grade is not among them is skipped.
            model: If given, a volume's slices come with this model's masks of the whole volume.
        """
        # Every label is checked before the slow loading starts.
        labelled = [
            (case, n) for case in cases if (n := get_class_index(case, classes)) is not None
        ]
        for case, label in tqdm(labelled, "loading", unit="case", leave=False, disable=None):
            is_healthy = label == 0 and classes[0] not in GRADES[1:]
            for image in self._load_images(case, model, is_healthy):
                self.register_slice(case, image.hu)
                yield LabelledSlice(image, case.patient, label)

    def extract_features(
        self,
        cases: Sequence[Case],
        classes: Sequence[str],
        extract: Callable[[Sequence[SliceImage]], NDArray],
        model: Model | None = None,
    ) -> Examples:
        """Return a row for each selected slice, without holding all images in memory.

        Args:
            cases: Labelled cases.
            classes: Class names.
            extract: Maps a chunk of images to one row each.
            model: As for `iter_slices`.
        """
        slices, chunks = self.iter_slices(cases, classes, model), []
        for chunk in batched(slices, _CHUNK_SIZE, strict=False):
            images, patients, labels = zip(*chunk, strict=True)
            chunks.append((extract(images), labels, patients))
        if not chunks:
            return Examples(np.zeros(0), np.zeros(0, int), np.zeros(0, str))
        return Examples(*map(np.concatenate, zip(*chunks, strict=True)))

    def load_preprocessed(self, cases: Sequence[Case], classes: Sequence[str]) -> Examples:
        """Return the slices of `cases` in `classes` as network inputs of shape (N, 2, 224, 224)."""

        def preprocess(images: Sequence[SliceImage]) -> NDArray[np.uint8]:
            return np.stack([preprocess_slice(image.hu, IMAGENET_SIZE)[0] for image in images])

        return self.extract_features(cases, classes, preprocess)

    def compute_embeddings(
        self, cases: Sequence[Case], classes: Sequence[str], model: Model
    ) -> Examples:
        """Return the slices of `cases` in `classes` as `model` embeds them in production."""
        extract = partial(embed_slices, model=model, backend=create_backend(model))
        return self.extract_features(
            cases, classes, extract, model if model.settings.embeds_masks else None
        )

    def _load_images(self, case: Case, model: Model | None, is_healthy: bool) -> list[SliceImage]:
        if case.support_key:
            image = _open_support_set(case.path).load_image(case.support_key)
            return [image if case.stored_masks else SliceImage(image.hu)]
        scan = self.load_scan(case)
        if scan.is_single_slice:
            return [SliceImage(scan.hu[0])]
        if (key := (case, is_healthy)) not in self._selected_indices:
            self._selected_indices[key] = self._select_slice_indices(case, scan, is_healthy)
        predictions = self.predict_scan(case, model) if model else None
        return [
            SliceImage(
                scan.hu[n].copy(), np.stack(predictions.get_masks(n)) if predictions else None
            )
            for n in self._selected_indices[key]
        ]

    def _select_slice_indices(self, case: Case, scan: Scan, is_healthy: bool) -> list[int]:
        if case.slice is not None:
            if case.slice >= len(scan.hu):
                raise DataError(
                    f"{case.path} has slices 0 to {len(scan.hu) - 1}, not {case.slice}."
                )
            return [case.slice]
        predictions = self.predict_scan(case, self._model)
        if not Result(predictions, Prototypes.from_model(self._model)).has_lungs:
            raise DataError(f"{case.path}: {NO_LUNGS_MESSAGE}")
        lesions = read_ground_truth_mask(case.lesion, scan) if case.lesion else predictions.lesions
        lesion_pixels = None if is_healthy else np.count_nonzero(lesions, axis=(1, 2))
        lung_pixels = predictions.lung_pixels.sum(axis=1)
        return select_slices(lung_pixels, lesion_pixels, self._slices_per_scan).tolist()


def select_slices(lung_pixels: NDArray, lesion_pixels: NDArray | None, count: int) -> NDArray:
    """Return the indices of the slices that represent a scan's grade.

    Args:
        lung_pixels: Lung area of each slice.
        lesion_pixels: Lesion area of each slice, of which the largest are selected. None selects
            evenly spaced slices.
        count: Maximum number of slices.
    """
    candidates = np.flatnonzero(lung_pixels >= _MIN_LUNG_FRACTION * lung_pixels.max())
    if lesion_pixels is None:
        return np.array(sample_evenly(candidates.tolist(), count))
    if lesion_pixels[candidates].any():
        candidates = candidates[lesion_pixels[candidates] > 0]
    return np.sort(candidates[np.argsort(-lesion_pixels[candidates], kind="stable")[:count]])


def read_ground_truth_mask(path: Path, scan: Scan) -> NDArray[np.uint8]:
    """Read the mask at `path` on the grid of `scan`; raise `DataError` if it cannot be."""
    with wrap_scan_errors(path):
        return read_mask(path, scan)


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` evenly spaced `items`."""
    indices = ((np.arange(count) + 0.5) * len(items) / count).astype(int)
    return [items[n] for n in np.unique(indices)[: len(items)]]


@lru_cache(maxsize=1)
def _open_support_set(path: Path) -> SupportSet:
    return SupportSet(path)
