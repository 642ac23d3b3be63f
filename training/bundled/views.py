"""Train the network that tells an upright axial slice from a rotated, coronal or sagittal one."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from napari_covid_severity.model.networks.anatomy import ViewNetwork
from napari_covid_severity.model.preprocessing import (
    INPUT_SIZE,
    apply_lung_window,
    find_body_box,
    resize_image,
)
from napari_covid_severity.model.view_classifier import THUMBNAIL_SIZE, View
from napari_covid_severity.training.augmentation import augment_acquisition
from napari_covid_severity.training.loop import TrainingConfig, fit, make_cosine_schedule

from . import augmentation
from .batches import BatchSampler
from .sources import Source, TrainingSources
from .synthetic_lesions import add_lesion
from .targets import Target, unpack_targets

VIEW_STEPS = 2000
_BATCH_SIZE, _IMAGES_PER_STEP = 48, 5


class _Batch(NamedTuple):
    thumbnails: Tensor
    views: Tensor


def train_view_network(sources: TrainingSources, steps: int, run_directory: Path) -> ViewNetwork:
    """Train on `sources` for `steps` from random weights, with checkpoints in `run_directory`."""
    rng, sampler = np.random.default_rng(2), BatchSampler(sources, [INPUT_SIZE])
    samples = filter(None, (_sample_image(sampler, rng) for _ in range(_IMAGES_PER_STEP * steps)))
    images, views = zip(*samples, strict=True)
    thumbnails = [
        resize_image(augment_acquisition(image, rng, 1.3), THUMBNAIL_SIZE, THUMBNAIL_SIZE)
        for image in images
    ]

    def sample_batch(step: int) -> _Batch:
        rng = np.random.default_rng([2, step])
        indices = rng.integers(len(thumbnails), size=_BATCH_SIZE)
        rotations, mirrors = rng.integers(4, size=_BATCH_SIZE), rng.choice((1, -1), _BATCH_SIZE)
        images = [
            np.rot90(thumbnails[index][:, ::mirror], rotation)
            for index, rotation, mirror in zip(indices, rotations, mirrors, strict=True)
        ]
        labels = [views[index] or turn for index, turn in zip(indices, rotations, strict=True)]
        return _Batch(torch.tensor(np.stack(images)[:, None] / 255).float(), torch.tensor(labels))

    def compute_loss(logits: Tensor, batch: _Batch, _progress: float) -> dict[str, Tensor]:
        return {"view": functional.cross_entropy(logits.float(), batch.views, label_smoothing=0.01)}

    torch.manual_seed(0)
    network = ViewNetwork()
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05, fused=True)
    schedule = make_cosine_schedule(steps, warmup=max(1, steps // 50))
    config = TrainingConfig(steps, min(500, steps // 2), schedule)
    return fit(network, compute_loss, optimiser, sample_batch, config, run_directory)


def _sample_image(sampler: BatchSampler, rng: Generator) -> tuple[NDArray, View] | None:
    """Return an upright image and its view, or None if it shows too little lung to label."""
    variant, percent_slices = rng.random(), sampler.sources.percent_slices
    if variant < 0.03:
        return augmentation.sample_non_chest(rng), View.NO_LUNGS
    if variant < 0.28:
        hu = percent_slices[rng.integers(len(percent_slices))].hu
        return _crop_to_body(apply_lung_window(hu), hu, rng), View.BACK_DOWN
    source, _ = sampler.sample_source(rng)
    axis = 0 if variant < 0.68 or len(source.hu) == 1 else int(rng.integers(1, 3))
    hu, targets = _sample_plane(source, axis, rng)
    image, lungs = apply_lung_window(hu), targets[..., Target.LUNG] > 127
    fraction = lungs.sum() / np.prod(find_body_box(hu).shape)
    # A cropped slice without a lung mask is unlabelled, and may well show lung.
    if 0 < fraction < 0.06 or (source.is_cropped and not fraction):
        return None
    if fraction and rng.random() < 0.3:
        image = add_lesion(image, lungs, targets[..., Target.LEFT] > 127, rng).image
    view = View.NO_LUNGS if not fraction else View.FROM_FRONT_OR_SIDE if axis else View.BACK_DOWN
    return _crop_to_body(image, hu, rng), view


def _sample_plane(source: Source, axis: int, rng: Generator) -> tuple[NDArray, NDArray]:
    length = source.hu.shape[axis]
    if axis == 0:
        index = rng.choice(length, p=source.probabilities)
        return source.hu[index], unpack_targets(source.bits[index])
    index = int(rng.uniform(0.15, 0.85) * length)
    rows = slice(*np.rint(rng.uniform((0, 0.8), (0.12, 1)) * len(source.hu)).astype(int))
    region = (rows, index) if axis == 1 else (rows, slice(None), index)
    planes = source.hu[region], unpack_targets(source.bits[region])[..., : Target.LEFT + 1]
    hu, targets = (resize_image(np.ascontiguousarray(p), 192, p.shape[1]) for p in planes)
    return hu, targets


def _crop_to_body(image: NDArray, hu: NDArray, rng: Generator) -> NDArray:
    grid = augmentation.sample_grid(find_body_box(hu), (0.85, 1.15), INPUT_SIZE, rng)
    return augmentation.resample_image(image, grid)
