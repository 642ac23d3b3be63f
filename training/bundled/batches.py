"""Sample augmented batches for the slice network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from napari_covid_severity.classification.grades import percent_to_grade
from napari_covid_severity.model.preprocessing import (
    BoundingBox,
    apply_lung_window,
    find_body_box,
    resize_image,
    stack_input_channels,
)
from napari_covid_severity.training.augmentation import augment_acquisition

from . import augmentation, mimics
from .sources import Source, TrainingSources, create_slice_source
from .synthetic_lesions import PATTERNS, add_lesion
from .targets import Target, unpack_targets

# Slices of each label type in a batch of scale 1.
_MASKED_COUNT, _PERCENT_COUNT, _DISEASED_COUNT = 10, 5, 1
_UNKNOWN_PATTERN = (np.nan,) * len(PATTERNS)
_MIN_LUNG_PIXELS = 1000  # an opacity in less lung is indistinguishable from partial volume


class Batch(NamedTuple):
    """Masked slices, then slices with a percent, then slices only known to show a lesion."""

    images: Tensor  # uint8, (slices, 2, size, size)
    targets: Tensor  # uint8, (slices, len(Target), size, size), 0..255
    patterns: Tensor  # (masked slices, len(PATTERNS)); NaN if unknown
    percents: Tensor  # (percent slices,)


@dataclass
class _Sample:
    """A slice during augmentation."""

    image: NDArray
    targets: NDArray[np.uint8]  # (rows, columns, len(Target))
    box: BoundingBox  # of the body
    pattern: tuple[float, ...] = _UNKNOWN_PATTERN

    def get_mask(self, target: Target) -> NDArray[np.bool_]:
        return self.targets[..., target] > 127

    def label_as_background(self, region: NDArray, target: Target | None = None) -> None:
        """Label `region` as not lung, and as `target` if one is given."""
        self.targets[region] *= np.arange(len(Target)) == Target.LEFT
        for channel in (Target.LUNG_WEIGHT, Target.LESION_WEIGHT, Target.EFFUSION_WEIGHT, target):
            if channel is not None:
                self.targets[region, channel] = 255


class _Pool(NamedTuple):
    sources: list[Source]
    weight: float
    lesion_probability: float  # of adding a synthetic lesion


class BatchSampler:
    """Maps a step to a batch deterministically, so that a run can resume.

    Args:
        sources: Training data.
        sizes: Image sizes in pixels, which alternate from step to step.
        scale: Batch size in multiples of 16.
        seed: Random seed.
    """

    def __init__(
        self, sources: TrainingSources, sizes: Sequence[int], scale: int = 1, seed: int = 0
    ) -> None:
        self.sources, self._sizes, self._scale, self._seed = sources, sizes, scale, seed
        grades = np.array([percent_to_grade(item.percent) for item in sources.percent_slices])
        weights = np.bincount(grades)[grades] ** -0.35
        self._percent_probabilities = weights / weights.sum()
        volumes = sources.volumes.values()
        self._diseased_volumes = [v for v in volumes if v.get_mask(Target.LESION).any()]
        clear = [v for v in volumes if not v.get_mask(Target.LESION).any()]
        pools = [
            _Pool(self._diseased_volumes, 0.38, 0.13),
            _Pool([v for v in clear if v.get_mask(Target.LUNG).any()], 0.23, 0.38),
            _Pool(sources.healthy, 0.21, 0.25),
            _Pool(
                [s for s in sources.percent if s.get_mask(Target.LESION_WEIGHT).any()], 0.06, 0.6
            ),
            _Pool(sources.masked_slices, 0.1, 0),
            _Pool([v for v in clear if not v.get_mask(Target.LUNG).any()], 0.01, 0),
            _Pool(sources.phantoms, 0.012, 0),
        ]
        self._pools = [pool for pool in pools if pool.sources]
        weights = np.array([pool.weight for pool in self._pools])
        self._pool_probabilities = weights / weights.sum()

    def __call__(self, step: int) -> Batch:
        rng, size = np.random.default_rng([self._seed, step]), self._sizes[step % len(self._sizes)]
        masked = [self._sample_masked(size, rng) for _ in range(self._scale * _MASKED_COUNT)]
        indices = rng.choice(
            len(self.sources.percent), self._scale * _PERCENT_COUNT, p=self._percent_probabilities
        )
        weak = [self.sources.percent[index] for index in indices]
        for index in rng.integers(len(self.sources.diseased), size=self._scale * _DISEASED_COUNT):
            hu = self.sources.diseased[index]
            weak.append(create_slice_source(hu, np.zeros(hu.shape, np.uint16)))
        rendered = [_render(_sample_slice(source, rng), source, size, rng) for source in weak]
        images, targets, patterns = zip(*masked, *rendered, strict=True)
        return Batch(
            torch.from_numpy(np.stack([stack_input_channels(image) for image in images])),
            torch.from_numpy(np.stack(targets)),
            torch.tensor(patterns[: len(masked)], dtype=torch.float32),
            torch.tensor([self.sources.percent_slices[index].percent for index in indices]),
        )

    def sample_source(self, rng: Generator) -> tuple[Source, float]:
        """Return a masked source drawn with `rng`, and its probability of a synthetic lesion."""
        pool = self._pools[rng.choice(len(self._pools), p=self._pool_probabilities)]
        return pool.sources[rng.integers(len(pool.sources))], pool.lesion_probability

    def _sample_masked(self, size: int, rng: Generator) -> tuple[NDArray, NDArray, tuple]:
        if (variant := rng.random()) < 0.025:
            if variant < 0.017:
                image = augmentation.sample_non_chest(rng)
            else:
                volume = self._diseased_volumes[rng.integers(len(self._diseased_volumes))]
                image = augmentation.project_radiograph(volume.hu, rng)
            targets = np.zeros((len(Target), size, size), np.uint8)
            targets[[Target.LUNG_WEIGHT, Target.LESION_WEIGHT, Target.EFFUSION_WEIGHT]] = 255
            image = augment_acquisition(resize_image(image, size, size), rng, size=size)
            return image, targets, _UNKNOWN_PATTERN
        source, lesion_probability = self.sample_source(rng)
        sample = _sample_slice(source, rng)
        _add_parenchymal_change(sample, lesion_probability, rng)
        if lesion_probability:
            _add_mimic(sample, rng)
        return _render(sample, source, size, rng)


def _sample_slice(source: Source, rng: Generator) -> _Sample:
    """Cut a plain, thick or oblique slice from `source`."""
    index, variant = rng.choice(len(source.hu), p=source.probabilities), rng.random()
    if len(source.hu) == 1 or variant < 0.58:
        hu, targets = source.hu[index], unpack_targets(source.bits[index])
    elif variant < 0.76:
        count = max(2, round(rng.uniform(5, 10) / source.spacing[0]))
        slab = slice(max(index - (count - 1) // 2, 0), index + count // 2 + 1)
        hu = source.hu[slab].mean(axis=0).astype(np.int16)
        targets = unpack_targets(source.bits[slab])
        targets = (targets.sum(axis=0, dtype=np.uint16) // len(targets)).astype(np.uint8)
    else:
        hu, targets = _cut_raised_diaphragm(source, rng)
    image = apply_lung_window(hu)
    if source.is_cropped:
        image = augmentation.normalize_window(image, rng)
    return _Sample(image, targets, find_body_box(hu))


def _cut_raised_diaphragm(source: Source, rng: Generator) -> tuple[NDArray, NDArray]:
    """Take one side of a basal slice from 15 to 90 mm lower, with a sigmoid across the midline."""
    slice_count, _, column_count = source.hu.shape
    levels = np.flatnonzero((source.bits[:, ::8, ::8] & (1 << Target.LUNG)).any(axis=(1, 2)))
    levels = levels if len(levels) else np.arange(slice_count)
    index = np.interp(rng.uniform(0.35, 0.9), (0, 1), levels[[0, -1]])
    offset_mm = (np.arange(column_count) - column_count / 2) * source.spacing[2] + rng.normal(0, 12)
    side_weight = 0.5 + 0.5 * np.tanh(rng.choice((-1, 1)) * offset_mm / rng.uniform(15, 60))
    position = index + side_weight * rng.uniform(15, 90) / source.spacing[0]
    position, columns = position.clip(0, slice_count - 1.001), np.arange(column_count)
    lower = position.astype(int)
    fraction = (position - lower).astype(np.float32)[:, None]
    hu = source.hu[lower, :, columns] * (1 - fraction) + source.hu[lower + 1, :, columns] * fraction
    bits = source.bits[np.rint(position).astype(int), :, columns]
    return np.ascontiguousarray(hu.T, np.int16), unpack_targets(np.ascontiguousarray(bits.T))


def _add_parenchymal_change(sample: _Sample, lesion_probability: float, rng: Generator) -> None:
    """Add a synthetic lesion, expiratory haze, bullae or abdominal gas, or nothing."""
    lungs, lesion = sample.get_mask(Target.LUNG), sample.get_mask(Target.LESION)
    targets, lung_area = sample.targets, np.count_nonzero(lungs)
    if (labelled := targets[..., Target.CONSOLIDATION_WEIGHT] > 0).any():
        fraction = float(sample.get_mask(Target.CONSOLIDATION)[labelled].mean())
        sample.pattern = fraction, *_UNKNOWN_PATTERN[1:]
    if lung_area > _MIN_LUNG_PIXELS and rng.random() < lesion_probability:
        synthetic = add_lesion(sample.image, lungs, sample.get_mask(Target.LEFT), rng)
        sample.image, added = synthetic.image, synthetic.lesion & ~lesion
        is_dominant = synthetic.lesion.sum() > 4 * lesion.sum()
        sample.pattern = synthetic.pattern if is_dominant else _UNKNOWN_PATTERN
        # Hilar vessels have no lung label, so next to a lesion they have no lesion label either.
        near = cv2.dilate(synthetic.lesion.view(np.uint8), np.ones((5, 5), np.uint8)) > 0
        targets[near & ~sample.get_mask(Target.LUNG_WEIGHT), Target.LESION_WEIGHT] = 0
        targets[synthetic.lesion, Target.LESION] = targets[synthetic.lesion, Target.LUNG]
        targets[added, Target.CONSOLIDATION] = 255 * synthetic.consolidation[added]
        targets[added, Target.CONSOLIDATION_WEIGHT] = 100  # less than a radiologist's label
    elif not lung_area:
        if rng.random() < 0.3 and sample.get_mask(Target.LUNG_WEIGHT).all():
            sample.image = mimics.add_bowel_gas(sample.image, rng)
    elif lesion.sum() < 0.1 * lung_area:
        variant = rng.random()
        if variant < 0.2 and np.median(sample.image[lungs]) < 92:  # -810 HU: full inspiration
            sample.image = mimics.add_expiratory_haze(sample.image, lungs, rng)
        elif variant > 0.93 and not lesion.any():
            sample.image, _ = mimics.add_bullae(sample.image, lungs, rng)


def _add_mimic(sample: _Sample, rng: Generator) -> None:
    """Add extrapulmonary anatomy, pleural disease or an artifact, or nothing."""
    lungs, left = sample.get_mask(Target.LUNG), sample.get_mask(Target.LEFT)
    sides = [side for side in (lungs & left, lungs & ~left) if side.sum() > _MIN_LUNG_PIXELS]
    variant = rng.random()
    if variant < 0.14:
        if (lungs & left).mean() > 0.03:
            sample.image, aorta = mimics.add_aorta(sample.image, lungs & left, rng)
            sample.label_as_background(aorta)
    elif variant < 0.22:
        for lung in rng.permutation(sides)[: rng.integers(1, 3)]:
            sample.image, fluid, atelectasis = mimics.add_effusion(sample.image, lung, rng)
            sample.label_as_background(fluid, Target.EFFUSION)
            sample.targets[atelectasis, Target.LESION] = 255
            sample.pattern = _UNKNOWN_PATTERN
    elif variant < 0.26:
        for lung in rng.permutation(sides)[:1]:
            sample.image, air = mimics.add_pneumothorax(sample.image, lung, rng)
            sample.label_as_background(air, Target.PLEURAL_AIR)
    elif variant < 0.31:
        sample.image = mimics.add_metal_streaks(sample.image, lungs, rng)
    elif variant < 0.5 and len(sides) < 2 and sample.get_mask(Target.LUNG_WEIGHT).mean() > 0.9:
        sample.image = mimics.add_stomach(sample.image, sample.targets[..., Target.LUNG] > 0, rng)


def _render(
    sample: _Sample, source: Source, size: int, rng: Generator
) -> tuple[NDArray, NDArray, tuple]:
    """Crop, deform and mirror `sample`, and simulate another scanner."""
    if source.is_cropped:  # zoom out only, since removing lung would change the percent
        grid = augmentation.sample_grid(sample.box, (0.99, rng.choice((1.05, 1.4))), size, rng)
    elif rng.random() < 0.2 and min((lung_box := source.compute_lung_box()).shape) > 0:
        grid = augmentation.sample_grid(lung_box, (1.0, 1.25), size, rng)
    else:
        oblique = rng.random() < 0.22
        grid = augmentation.sample_grid(sample.box, (0.92, 1.1), size, rng, oblique=oblique)
    is_mirrored = rng.random() < 0.35
    if is_mirrored:
        grid = grid[:, ::-1]
    # Anterior opacities are rare in the data. An effusion is always posterior.
    if rng.random() < 0.02 and not sample.targets[..., Target.EFFUSION].any():
        grid = grid[::-1]
    grid = np.ascontiguousarray(grid)
    targets = augmentation.resample_targets(sample.targets, grid)
    if is_mirrored:
        targets[Target.LEFT] = 255 - targets[Target.LEFT]
    # Density is the only sign of diffuse ground glass, so calibrated values are perturbed less.
    strength = 0.3 if source.is_calibrated and rng.random() < 0.75 else 0.8
    image = augment_acquisition(
        augmentation.resample_image(sample.image, grid), rng, strength, size
    )
    return image, targets, sample.pattern
