"""The owner of a scan's masks. Network outputs and corrections both go through it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from threading import RLock
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..concurrency.threads import run_in_threads
from ..model.embedding import compute_feature_maps
from ..model.prediction import Prediction
from ..model.preprocessing import BoundingBox, crop_and_window
from ..model.probability_maps import (
    DENSITY,
    LEFT,
    RIGHT,
    binarize_masks,
    compute_confident_lung_fraction,
    compute_lesion_margin,
    compute_pleural_maps,
    compute_probability_maps,
    has_lung,
    logits_to_uint8,
    may_contain_lung,
    resample_to_box,
)
from .density import measure_aerated_lung
from .mask_volume import MaskVolume, make_read_only
from .postprocessing import MaskMaps, postprocess_masks
from .predictions import ScanPredictions, SliceMasks
from .tissues import contains_metal

type _SliceUpdate = dict[str, object]  # one slice's new values, by field of `ScanPredictions`
type _MasksByIndex = Mapping[int, tuple[ArrayLike, ArrayLike] | NDArray]


class SegmentationEditor:
    """Holds a scan's current `ScanPredictions`, and replaces them atomically on each edit.

    An edit copies its input, recomputes the counts and embeddings of the slices it changes, and
    returns the new predictions. Earlier predictions are unaffected. Threads may share an editor,
    but must not edit a slice while another adds or interpolates that slice.

    Args:
        predictions: The initial state.
    """

    def __init__(self, predictions: ScanPredictions) -> None:
        self._predictions, self._lock = predictions, RLock()
        # The automatic masks and inferred pixel counts of the corrected slices.
        self._automatic: dict[int, tuple[SliceMasks, NDArray]] = {}

    @property
    def predictions(self) -> ScanPredictions:
        """The current state."""
        return self._predictions

    # Corrections

    def correct(self, masks: _MasksByIndex) -> ScanPredictions:
        """Apply the reader's `masks`: (lungs, lesions) by slice index. Inference preserves them."""
        with self._lock:
            current, updates = self._predictions, {}
            for index, planes in masks.items():
                update = self._build_mask_update(index, planes)
                updates[index] = update | {"corrected": True, "inferred_pixels": 0}
            for index in updates.keys() - self._automatic.keys():
                inferred = current.inferred_pixels[index]
                self._save_automatic_masks(index, current.get_masks(index), inferred)
            return self._commit(updates)

    def revert(self, indices: Iterable[int]) -> ScanPredictions:
        """Undo this editor's corrections of the slices at `indices`."""
        with self._lock:
            current, updates = self._predictions, {}
            for index in set(indices):
                unchanged = current.get_masks(index), current.inferred_pixels[index]
                masks, inferred = self._automatic.pop(index, unchanged)
                flags = {"corrected": False, "reverted": True, "inferred_pixels": inferred}
                updates[index] = self._build_mask_update(index, masks) | flags
            return self._commit(updates)

    def get_automatic_masks(self, index: int) -> SliceMasks:
        """Return the masks that `revert` would restore on the slice at `index`."""
        with self._lock:
            saved = self._automatic.get(index)
            return saved[0] if saved else self._predictions.get_masks(index)

    def replace_masks(self, lungs: ArrayLike, lesions: ArrayLike) -> ScanPredictions:
        """Replace the automatic masks with the volumes `lungs` and `lesions`. Corrections stay."""
        shape = self._predictions.scan.hu.shape
        lungs = _copy_mask("lungs", lungs, shape)
        lesions = _copy_mask("lesions", np.asarray(lesions) > 0, shape)
        lesions &= lungs > 0
        return self._set_automatic_masks(lungs, lesions, np.zeros((len(lungs), 2)))

    def restore_masks(
        self, masks: _MasksByIndex, inferred_pixels: Mapping[int, ArrayLike]
    ) -> ScanPredictions:
        """Restore stored automatic masks on uncorrected slices.

        Args:
            masks: (lungs, lesions) by slice index.
            inferred_pixels: Inferred pixel counts (right, left) by slice index.
        """
        with self._lock:
            updates = {index: self._build_mask_update(index, masks[index]) for index in masks}
            for index, counts in inferred_pixels.items():
                updates.setdefault(index, {})["inferred_pixels"] = counts
            corrected = self._predictions.corrected
            return self._commit({n: update for n, update in updates.items() if not corrected[n]})

    def restore_pleural_space(
        self, effusion: NDArray[np.uint8], pleural_air_pixels: NDArray[np.float64]
    ) -> ScanPredictions:
        """Replace the predicted pleural findings with stored ones.

        Args:
            effusion: As for `replace_effusion`.
            pleural_air_pixels: Pixel counts of shape (slice_count, 2), for the right and left side.
        """
        with self._lock:
            self._commit({}, pleural_air_pixels=pleural_air_pixels)
            return self.replace_effusion(effusion)

    # Inference

    def add_slice(
        self, index: int, box: BoundingBox, image: NDArray, prediction: Prediction, *, preview: bool
    ) -> ScanPredictions:
        """Store the network's output for one slice.

        Args:
            index: Slice index.
            box: Body bounding box from `preprocess_slice`.
            image: Network input from `preprocess_slice`.
            prediction: Network output, without the batch axis.
            preview: Whether to give the slice provisional masks, which `postprocess` replaces.
        """
        settings, logits = self._predictions.model.settings, prediction.logits
        maps = compute_probability_maps(logits, image[1], settings.faintest_peak)
        if not has_lung(logits):
            maps[..., :2] = 0
        update: _SliceUpdate = {
            "boxes": box,
            "confident_lung_fraction": compute_confident_lung_fraction(logits[None])[0],
            "may_contain_lung": may_contain_lung(logits),
            "probability_maps": maps,
            "pleural_maps": compute_pleural_maps(logits),
            "has_metal": contains_metal(self._predictions.scan, index, box),
        }
        if settings.embeds_masks:
            update["consolidation_maps"] = logits_to_uint8(logits[3])
            update["textures"] = prediction.textures.astype(np.float16)
        else:
            update["embeddings"] = prediction.embedding
            update["feature_maps"] = prediction.evidence * prediction.slopes[:, None, None]
        return self._commit_outputs(index, update, preview)

    def interpolate_slice(
        self, index: int, before: int, after: int, *, preview: bool
    ) -> ScanPredictions:
        """Interpolate a slice's probabilities between two slices that the network has predicted.

        Args:
            index: Slice index.
            before: Index of the nearest predicted slice below `index`.
            after: Index of the nearest predicted slice above `index`.
            preview: As for `add_slice`.
        """
        current = self._predictions
        near, far = sorted((before, after), key=lambda other: abs(other - index))
        near_maps, far_maps = current.probability_maps[near], current.probability_maps[far]
        if (box := current.boxes[near]) != current.boxes[far]:
            far_maps = resample_to_box(far_maps, current.boxes[far], box, near_maps.shape[:2])
        weight = abs(near - index) / (after - before)
        maps = cv2.addWeighted(near_maps, 1 - weight, far_maps, weight, 0)
        windowed = crop_and_window(current.scan.hu[index], box, len(maps))
        maps[..., DENSITY] = cv2.convertScaleAbs(windowed)
        update: _SliceUpdate = {
            "boxes": box,
            "confident_lung_fraction": 0,
            "probability_maps": maps,
            "pleural_maps": current.pleural_maps[near],
            "has_metal": current.has_metal[near],
            "consolidation_maps": current.consolidation_maps[near],
            "textures": current.textures[near],
        }
        return self._commit_outputs(index, update, preview)

    def postprocess(self, executor: Executor | None = None) -> ScanPredictions:
        """Compute the automatic masks in 3-D from all slices, running networks in `executor`."""
        current = self._predictions
        lungs, lesions, effusion = (np.zeros(current.scan.hu.shape, np.uint8) for _ in range(3))
        inferred_pixels, pleural_air_pixels = np.zeros((2, len(lungs), 2))
        if volumes := postprocess_masks(current, executor):
            box = volumes.box

            def binarize_slice(offset: int) -> None:
                maps = MaskMaps._make(volume[offset] for volume in volumes.maps)
                index, scale = volumes.first_index + offset, np.prod(box.shape) / maps.lung.size
                if maps.lung.max() > 127:
                    masks = binarize_masks(maps.lung, maps.lesion, maps.left, box.shape)
                    lungs[index][box.region], lesions[index][box.region] = masks
                    is_left = maps.left[(maps.inferred > 127) & (maps.lung > 127)] > 127
                    inferred_pixels[index] = np.bincount(is_left, minlength=2) * scale
                if maps.effusion.max() > 127:
                    masks = binarize_masks(maps.effusion, maps.effusion, maps.left, box.shape)
                    effusion[index][box.region] = masks[0]
                if maps.pleural_air.max() > 127:
                    is_left = maps.left[(maps.pleural_air > 127) & (maps.lung <= 127)] > 127
                    pleural_air_pixels[index] = np.bincount(is_left, minlength=2) * scale

            run_in_threads(binarize_slice, range(len(volumes.maps.lung)))
        with self._lock:
            self._commit({}, pleural_air_pixels=pleural_air_pixels)
            self.replace_effusion(effusion)
            return self._set_automatic_masks(lungs, lesions, inferred_pixels)

    def replace_effusion(self, effusion: NDArray[np.uint8]) -> ScanPredictions:
        """Take ownership of `effusion`: 1 right, 2 left, in the shape of the scan."""
        with self._lock:
            current, pixels = self._predictions, np.zeros((len(effusion), 2), np.int64)
            for index in np.flatnonzero(effusion.any(axis=(1, 2))).tolist():
                pixels[index] = _count_effusion(effusion[index], current.lung_volume[index])
            return self._commit({}, effusion_volume=MaskVolume(effusion), effusion_pixels=pixels)

    def set_device(self, device: str) -> ScanPredictions:
        """Record the `device` that the network runs on."""
        return self._commit({}, device=device)

    def mark_complete(self) -> ScanPredictions:
        """Record that the automatic masks are final."""
        return self._commit({}, complete=True)

    def _commit_outputs(self, index: int, update: _SliceUpdate, preview: bool) -> ScanPredictions:
        """Store a slice's network outputs, then refresh what depends on them."""
        current, derived = self._commit({index: update}), {}
        if current.corrected[index]:
            derived = _measure_slice(current, index, *current.get_masks(index))
        elif preview:
            lung, lesion, left, _ = cv2.split(current.probability_maps[index])
            lesion = compute_lesion_margin(lung, lesion, current.model.settings.lesion_threshold)
            box, masks = current.boxes[index], np.zeros((2, *current.scan.hu.shape[1:]), np.uint8)
            masks[:, *box.region] = binarize_masks(lung, lesion, left, box.shape)
            derived = self._build_mask_update(index, masks)
        return self._commit({index: derived | {"processed": True}})

    def _set_automatic_masks(
        self, lungs: NDArray, lesions: NDArray, inferred_pixels: NDArray
    ) -> ScanPredictions:
        """Take ownership of new automatic volumes, and write the corrections over them."""
        with self._lock:
            current, updates = self._predictions, {}

            def update_slice(index: int) -> None:
                masks = lungs[index], lesions[index]
                if current.corrected[index]:
                    self._save_automatic_masks(index, masks, inferred_pixels[index])
                    lungs[index], lesions[index] = current.get_masks(index)
                    inferred_pixels[index] = 0
                elif current.lung_pixels[index].any() or lungs[index].any():
                    updates[index] = _measure_slice(current, index, *masks)

            run_in_threads(update_slice, range(len(lungs)))
            volumes = {"lung_volume": MaskVolume(lungs), "lesion_volume": MaskVolume(lesions)}
            return self._commit(updates, inferred_pixels=inferred_pixels, **volumes)

    def _save_automatic_masks(
        self, index: int, masks: Iterable[NDArray], inferred_pixels: NDArray
    ) -> None:
        copies = (make_read_only(mask.copy()) for mask in masks)  # a view would retain its volume
        self._automatic[index] = SliceMasks(*copies), inferred_pixels.copy()

    def _build_mask_update(self, index: int, masks: Iterable[ArrayLike]) -> _SliceUpdate:
        (lungs, lesions), shape = masks, self._predictions.scan.hu.shape[1:]
        lungs, lesions = _copy_mask("lungs", lungs, shape), _copy_mask("lesions", lesions, shape)
        statistics = _measure_slice(self._predictions, index, lungs, lesions)
        return statistics | {"lung_volume": lungs, "lesion_volume": lesions}

    def _commit(self, updates: Mapping[int, _SliceUpdate], **fields: object) -> ScanPredictions:
        """Publish predictions with per-slice `updates` applied and whole `fields` replaced."""
        items_by_field: dict[str, dict[int, object]] = defaultdict(dict)
        for index, update in updates.items():
            for name, item in update.items():
                items_by_field[name][index] = item
        with self._lock:
            current = self._predictions
            for name, items in items_by_field.items():
                fields[name] = _replace_items(getattr(current, name), items)
            self._predictions = replace(
                current, revision=current.revision + bool(updates), **fields
            )
            return self._predictions


def _replace_items(
    container: MaskVolume | NDArray | tuple[object, ...], items: Mapping[int, Any]
) -> MaskVolume | NDArray | tuple[object, ...]:
    """Return a copy of a per-slice `container` with `items` replaced."""
    if isinstance(container, MaskVolume):
        return container.replace_slices(items)
    copy = container.copy() if isinstance(container, np.ndarray) else list(container)
    for index, item in items.items():
        copy[index] = make_read_only(item) if isinstance(item, np.ndarray) else item
    return tuple(copy) if isinstance(copy, list) else copy


def _copy_mask(name: str, mask: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if np.shape(mask) != shape:
        raise ValueError(f"{name} has shape {np.shape(mask)}; expected {shape}.")
    return np.array(mask, np.uint8, order="C")


def _count_effusion(effusion: NDArray[np.uint8], lungs: NDArray[np.uint8]) -> NDArray[np.int_]:
    """Count each side's pixels outside `lungs`, so that painting lung corrects a false effusion."""
    if not effusion.any():
        return np.zeros(2, int)
    return np.bincount(effusion[(effusion > 0) & (lungs == 0)], minlength=3)[1:]


def _measure_slice(
    predictions: ScanPredictions, index: int, lungs: NDArray, lesions: NDArray
) -> _SliceUpdate:
    """Compute everything that is derived from one slice's masks."""
    is_lesion, sides = lesions > 0, (lungs == RIGHT, lungs == LEFT)
    lung_pixels = np.array([np.count_nonzero(side) for side in sides])
    lesion_pixels = np.array([np.count_nonzero(side & is_lesion) for side in sides])
    region = predictions.boxes[index].region
    masks = lungs[region], lesions[region]
    windowed = predictions.probability_maps[index][..., DENSITY].copy()
    aerated_hu, dense_fractions = measure_aerated_lung(*masks, windowed)
    update: _SliceUpdate = {
        "lung_pixels": lung_pixels,
        "lesion_pixels": lesion_pixels,
        "uncounted_lesion_pixels": np.count_nonzero(is_lesion) - lesion_pixels.sum(),
        "effusion_pixels": _count_effusion(predictions.effusion_volume[index], lungs),
        "aerated_lung_hu": aerated_hu,
        "dense_unlabelled_pixels": dense_fractions * lung_pixels,
    }
    if not predictions.model.settings.embeds_masks:
        return update
    if lesion_pixels.any():
        percent = 100 * lesion_pixels.sum() / lung_pixels.sum()
        maps = compute_feature_maps(*masks, percent, windowed, predictions.textures[index])
        update |= {"feature_maps": maps, "embeddings": maps.sum(axis=(1, 2))}
    elif predictions.embeddings[index].any():
        update |= {"feature_maps": np.zeros_like(predictions.feature_maps[index]), "embeddings": 0}
    return update
