"""Examples for the 3-D network: CT with a slice network's real predictions, and lobe masks."""

from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from napari_covid_severity.model.prediction import Backend
from napari_covid_severity.model.preprocessing import BoundingBox, preprocess_slice, resize_volume
from napari_covid_severity.model.probability_maps import (
    compute_pleural_maps,
    compute_probability_maps,
)
from napari_covid_severity.model.shape import INPUT_CHANNELS, ShapeInput
from napari_covid_severity.segmentation.map_volumes import MapVolumes, stack_maps
from napari_covid_severity.segmentation.morphology import downsample_volume

from .. import public_data
from .sources import Source
from .synthetic_volumes import LabelledVolume, sample_volume

_STORED_VOXEL_MM = 4.5  # interpolation to the network's grid adds the rest of its blur
_FAINTEST_PEAK = 0.3


class Channel(IntEnum):
    """Channels of an example: the network's input, then its targets."""

    RIGHT = 0
    LEFT = 1
    CONSOLIDATION = 2
    INSIDE_SCAN = 3
    EFFUSION = 4
    TISSUE = 6
    LOBES = len(INPUT_CHANNELS)  # five; without lobe labels each lung is its upper lobe
    TRUE_EFFUSION = LOBES + 5
    UNKNOWN = LOBES + 6


class ShapeExample(NamedTuple):
    """A chest of `extent_mm`, as uint8 `channels` of shape (channels, slices, rows, columns)."""

    channels: NDArray[np.uint8]
    extent_mm: NDArray
    has_lobes: bool


def load_lobe_examples(data_directory: Path) -> list[ShapeExample]:
    """Return the training patients' lobe masks in `data_directory`, which have no CT."""
    examples = []
    for labels, spacing in public_data.load_lobe_masks(data_directory, validation=False):
        voxels = np.argwhere(labels)
        labels = np.pad(labels[tuple(map(slice, voxels.min(0), voxels.max(0) + 1))], 3)
        lobes = [(labels == label) * np.uint8(255) for label in range(1, 6)]
        inputs = ShapeInput(lobes[2] | lobes[3] | lobes[4], lobes[0] | lobes[1]).compute_channels()
        channels = [*inputs, *lobes, *np.zeros((2, *labels.shape), np.uint8)]
        examples.append(_create_example(channels, np.multiply(labels.shape, spacing), True))
    return examples


def create_ct_example(
    sources: Sequence[Source], backend: Backend, size: int, seed: int
) -> ShapeExample:
    """Run a slice network on a synthetic variant of a scan.

    Args:
        sources: Volumes with lung, of which `seed` selects one.
        backend: The slice network.
        size: Its input size in pixels.
        seed: Random seed.
    """
    has_pleural_output = backend(np.zeros((1, 2, size, size), np.uint8)).logits.shape[1] > 4
    rng = np.random.default_rng([3, seed])
    volume = sample_volume(sources[seed % len(sources)], has_pleural_output, rng)
    maps, box = _predict_maps(volume, backend, size)
    extent_mm = np.multiply((len(volume.hu), *box.shape), volume.spacing)
    # As in postprocessing, the input channels are derived on a 3 mm grid.
    shape = tuple(np.clip(extent_mm // 3, 1, maps.lung.shape).astype(int).tolist())
    inputs = MapVolumes._make(downsample_volume(v, shape) for v in maps).to_shape_input()
    empty, lung, left = np.zeros_like(volume.lung), volume.lung, volume.left
    masks = lung & left, empty, lung & ~left, empty, empty, volume.effusion, ~volume.known
    labels = [mask[:, *box.region] * np.uint8(255) for mask in masks]
    return _create_example([*inputs.compute_channels(), *labels], extent_mm, False)


def _predict_maps(
    volume: LabelledVolume, backend: Backend, size: int
) -> tuple[MapVolumes, BoundingBox]:
    images, boxes = zip(
        *(preprocess_slice(hu, size) for hu in volume.hu.astype(np.int16)), strict=True
    )
    logits = [backend(image[None]).logits[0] for image in images]
    maps = [
        compute_probability_maps(slice_logits, image[1], _FAINTEST_PEAK)
        for slice_logits, image in zip(logits, images, strict=True)
    ]
    box = BoundingBox.enclose([boxes[i] for i in np.flatnonzero(volume.lung.any(axis=(1, 2)))])
    return stack_maps(maps, list(map(compute_pleural_maps, logits)), boxes, box), box


def _create_example(
    channels: Sequence[NDArray], extent_mm: NDArray, has_lobes: bool
) -> ShapeExample:
    shape = tuple(np.rint(extent_mm / _STORED_VOXEL_MM).astype(int).tolist())
    return ShapeExample(np.stack([resize_volume(v, shape) for v in channels]), extent_mm, has_lobes)
