"""Hold the training slices in memory with their targets."""

from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from napari_covid_severity.model.preprocessing import BoundingBox, find_body_box, resize_image
from napari_covid_severity.scan.sample import generate_chest

from .. import public_data
from ..public_data import ClassSlice, MaskedStack, PercentSlice
from . import targets
from .targets import Target

_CLASS_SLICE_SIZE = 224


@dataclass(frozen=True)
class Source:
    """One scan or slice.

    Attributes:
        hu: Array of shape (slices, rows, columns).
        bits: Packed targets of the same shape.
        probabilities: Sampling probability of each slice.
        spacing: Voxel size in mm.
        is_calibrated: Whether `hu` is in true Hounsfield units.
        is_cropped: Whether a tighter crop could remove lung.
    """

    hu: NDArray[np.int16]
    bits: NDArray[np.uint16]
    probabilities: NDArray
    spacing: tuple[float, ...] = (1, 1, 1)
    is_calibrated: bool = False
    is_cropped: bool = False

    def get_mask(self, target: Target) -> NDArray[np.bool_]:
        """Return the channel `target` for all slices."""
        return self.bits & (1 << target) > 0

    def compute_lung_box(self) -> BoundingBox:
        """Return the in-plane bounding box of the lungs."""
        lung = (self.bits[:: 1 + len(self.hu) // 12] & (1 << Target.LUNG)).any(axis=0)
        x, y, width, height = cv2.boundingRect(lung.view(np.uint8))
        return BoundingBox(y, y + height, x, x + width)


class TrainingSources:
    """The training split of the data in `data_directory`, by type of label."""

    def __init__(self, data_directory: Path) -> None:
        self.data_directory = data_directory
        with ProcessPoolExecutor() as executor:
            self._load(data_directory, executor)

    def _load(self, directory: Path, executor: Executor) -> None:
        stacks = public_data.load_volumes(directory, validation=False)
        stacks += public_data.load_other_volumes(directory, validation=False)
        volumes = executor.map(create_stack_source, map(_calibrate_air, stacks))
        self.percent_slices = public_data.load_percent_slices(directory, validation=False)
        percent = executor.map(_create_percent_source, self.percent_slices, chunksize=32)
        healthy = public_data.load_class_slices(directory, ["normal"], validation=False)
        self.healthy = list(executor.map(_create_healthy_source, healthy, chunksize=32))
        self.volumes = dict(zip((stack.name for stack in stacks), volumes, strict=True))
        self.percent = list(percent)
        diseased = public_data.load_class_slices(
            directory, ["covid", "pneumonia"], validation=False
        )
        self.diseased = [_crop_to_body(item.hu) for item in diseased]
        masked = public_data.load_masked_slices(directory, validation=False)
        self.masked_slices = [create_stack_source(stack) for stack in masked]
        self.phantoms = [create_stack_source(_create_phantom(seed)) for seed in range(1, 9)]


def create_stack_source(stack: MaskedStack) -> Source:
    """Derive the targets and sampling probabilities of `stack`."""
    bits = targets.compute_stack_targets(stack)
    lung, lesion = (bits & (1 << target) > 0 for target in (Target.LUNG, Target.LESION))
    area = lung.sum(axis=(1, 2))
    weights = 0.3 + 0.7 * (area > 0) + 0.9 * lesion.any(axis=(1, 2))
    # False positives concentrate where the outline changes quickly: the apex and the diaphragm.
    change = (lung ^ np.roll(lung, max(1, round(5 / stack.spacing[0])), 0)).sum(axis=(1, 2))
    weights += 0.7 * (change > 0.2 * area)
    if stack.lungs is not None and stack.lungs.max() == 2:  # some slices lack the left contour
        right, left = ((stack.lungs == side).sum(axis=(1, 2)) for side in (1, 2))
        missing = (left == 0) & (right > 500)
        weights[missing] = bits[missing] = 0
    return Source(stack.hu, bits, weights / weights.sum(), stack.spacing, stack.is_calibrated)


def create_slice_source(hu: NDArray, bits: NDArray) -> Source:
    """Wrap one cropped slice `hu` and its packed targets `bits`."""
    return Source(hu[None], bits[None], np.ones(1), is_cropped=True)


def _create_percent_source(item: PercentSlice) -> Source:
    return create_slice_source(item.hu, targets.compute_percent_targets(item.hu, item.percent))


def _create_healthy_source(item: ClassSlice) -> Source:
    hu = _crop_to_body(item.hu)
    return create_slice_source(hu, targets.compute_healthy_targets(hu))


def _crop_to_body(hu: NDArray) -> NDArray[np.int16]:
    return resize_image(hu[find_body_box(hu).region], _CLASS_SLICE_SIZE, _CLASS_SLICE_SIZE)


def _calibrate_air(stack: MaskedStack) -> MaskedStack:
    """Rescale a scan that was saved with another window so that air is -1000 HU."""
    middle = stack.hu[len(stack.hu) // 2]
    air_hu = np.median(middle[(middle < -900) & (middle > -1340)])
    if stack.is_calibrated or air_hu > -1060:
        return stack
    tissue_hu = np.percentile(middle[middle > -400], 65)
    hu = (stack.hu - air_hu) * 1040 / (tissue_hu - air_hu) - 1000
    return replace(stack, hu=hu.clip(-1100).astype(np.int16))


def _create_phantom(seed: int) -> MaskedStack:
    """Without synthetic chests in training, the network rejects the sample scan as a non-chest."""
    right, left = np.random.default_rng(seed).uniform(-0.3, 0.9, 2).clip(0)
    hu, lungs, lesions = generate_chest((30, 256, 256), right, left, seed)
    return MaskedStack(
        "phantom", "phantom", hu, (lungs > 0).view(np.uint8), lesions, (10, 1.5, 1.5)
    )
