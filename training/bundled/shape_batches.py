"""Sample batches for the 3-D network, and compute its loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from napari_covid_severity.model.networks.anatomy import ShapeOutput
from napari_covid_severity.model.shape import GRID_SHAPE, VOXEL_MM

from .shape_examples import Channel, ShapeExample

_COORDINATES_MM = torch.stack(
    torch.meshgrid(
        *((torch.arange(n) - (n - 1) / 2) * VOXEL_MM for n in GRID_SHAPE), indexing="ij"
    ),
    -1,
)
_LOBES = slice(Channel.LOBES, Channel.TRUE_EFFUSION)
_LOBE_WEIGHTS = (1, 1, 1, 1.4, 1)  # the middle lobe is the smallest and the least accurate


class ShapeBatch(NamedTuple):
    """Two chests on the network's grid, in 0..1."""

    inputs: Tensor  # (2, len(INPUT_CHANNELS), *GRID_SHAPE)
    targets: Tensor  # (2, 7, *GRID_SHAPE): the channels from `Channel.LOBES` on
    has_lobes: Tensor  # (2,)


class ShapeBatchSampler:
    """Maps a step to one of `ct_examples`, and to a second or one of `lobe_examples`."""

    def __init__(
        self, lobe_examples: Sequence[ShapeExample], ct_examples: Sequence[ShapeExample]
    ) -> None:
        self._lobe_examples, self._ct_examples = lobe_examples, ct_examples

    def __call__(self, step: int) -> ShapeBatch:
        rng = np.random.default_rng([1, step])
        pools = self._ct_examples, self._lobe_examples if step % 4 else self._ct_examples
        examples = [pool[int(rng.integers(len(pool)))] for pool in pools]
        volumes = torch.stack([_augment_example(example, rng) for example in examples])
        has_lobes = torch.tensor([example.has_lobes for example in examples])
        return ShapeBatch(volumes[:, : Channel.LOBES], volumes[:, Channel.LOBES :], has_lobes)


def compute_shape_losses(
    output: ShapeOutput, batch: ShapeBatch, _progress: float
) -> dict[str, Tensor]:
    """Return the weighted loss terms of the network's `output` for `batch`."""
    lobes, effusion, unknown = batch.targets[:, :5], batch.targets[:, 5], batch.targets[:, 6]
    lung, inputs = lobes.sum(1).clamp(max=1), batch.inputs
    lung_logit, effusion_logit = output.masks.float().unbind(1)
    known = (1 - unknown) * inputs[:, Channel.INSIDE_SCAN]
    # Postprocessing uses the output only where the aerated lung does not already decide.
    aerated = inputs[:, : Channel.CONSOLIDATION].sum(1).clamp(max=1)
    weight = 1 + 2 * (lung - aerated).abs() + 3 * inputs[:, Channel.CONSOLIDATION] * (1 - lung)
    log_lobes = functional.interpolate(output.lobes.float(), GRID_SHAPE, mode="trilinear")
    log_lobes = log_lobes.log_softmax(1)
    log_sides = torch.stack([log_lobes[:, :2].logsumexp(1), log_lobes[:, 2:].logsumexp(1)], 1)
    lobe_likelihood = (log_lobes * lobes).sum((2, 3, 4)) @ lobes.new_tensor(_LOBE_WEIGHTS)
    side_likelihood = (log_sides * lobes[:, [0, 2]]).sum((1, 2, 3, 4))
    cross_entropy = functional.binary_cross_entropy_with_logits
    return {
        "lung": 12 * cross_entropy(lung_logit, lung, weight * known),
        "effusion": 12 * cross_entropy(effusion_logit, effusion, known),
        "lobes": -torch.where(batch.has_lobes, lobe_likelihood, side_likelihood).sum() / lung.sum(),
    }


def _augment_example(example: ShapeExample, rng: Generator) -> Tensor:
    volume = _deform_example(example, rng)
    if example.has_lobes:
        volume[Channel.INSIDE_SCAN] = 1
        if rng.random() < 0.6:  # lobes are estimated from complete masks
            return volume
        _add_consolidation(volume, rng)
    else:  # as in the product, only the slice range is bounded
        volume[Channel.INSIDE_SCAN] = volume[Channel.INSIDE_SCAN, :, 20:28, 28:36].mean(
            (1, 2), True
        )
    if example.has_lobes or rng.random() < 0.5:
        _add_slice_errors(volume, not example.has_lobes, rng)
    if rng.random() < 0.12:  # part of the chest
        levels = np.flatnonzero(volume[_LOBES].sum((0, 2, 3)) > 1)
        level = int(np.interp(rng.uniform(0.2, 0.8), (0, 1), levels[[0, -1]]))
        volume[:, slice(level) if rng.random() < 0.5 else slice(level, None)] = 0
    # The product centres the grid on the lung that the slice network found.
    levels = np.flatnonzero(volume[: Channel.INSIDE_SCAN].sum((0, 2, 3)) > 1)
    shift = round((GRID_SHAPE[0] - 1 - levels[0] - levels[-1]) / 2) if len(levels) else 0
    return functional.pad(volume, (0, 0, 0, 0, shift, -shift)).clamp_(0, 1)


def _deform_example(example: ShapeExample, rng: Generator) -> Tensor:
    """Resample to the network's grid with a random body size, lung volume and position."""
    lung = example.channels[_LOBES].any(axis=0)
    bounds = [np.flatnonzero(lung.any(axis=axes))[[0, -1]] for axes in ((1, 2), (0, 2), (0, 1))]
    centre_mm = ((np.mean(bounds, axis=1) + 0.5) / lung.shape - 0.5) * example.extent_mm
    scale = np.exp(rng.normal(-0.02, 0.06) + rng.normal(0, 0.06, 3))
    scale[0] *= rng.uniform(0.72, 1) if rng.random() < 0.3 else 1
    linear = Rotation.from_rotvec(rng.normal(0, (0.1, 0.05, 0.05))).as_matrix()
    linear = (linear + rng.normal(0, 0.035, (3, 3))) / scale
    points = _COORDINATES_MM @ torch.tensor(linear.T).float()
    points += 6 * _generate_noise(4, rng, 3).permute(1, 2, 3, 0)
    # One dome is higher than the other.
    asymmetry = rng.normal(0, 0.1 if example.has_lobes else 0.06)
    points[..., 0] += asymmetry * (points[..., 0] + 80).clamp(0) * (points[..., 2] / 50).tanh()
    points += torch.tensor(centre_mm + rng.normal(0, (6, 12, 8))).float()
    grid = (2 * points / torch.tensor(example.extent_mm).float()).flip(-1)[None]
    used = np.flatnonzero(example.channels.any(axis=(1, 2, 3))).tolist()
    channels = torch.from_numpy(example.channels[used])[None] / 255
    volume = torch.zeros(len(example.channels), *GRID_SHAPE)
    volume[used] = functional.grid_sample(channels, grid, align_corners=False)[0]
    return volume


def _add_consolidation(volume: Tensor, rng: Generator) -> None:
    """Move part of the aerated lung, of an example without CT, to the consolidation channel."""
    lung = volume[_LOBES].sum(0)
    if rng.random() < 0.4:
        fraction = _sample_ball(lung > 0.5, rng.uniform(14, 55), rng)
    else:
        region = (lung, volume[Channel.RIGHT], volume[Channel.LEFT])[rng.integers(3)] > 0.02
        ramp = _COORDINATES_MM @ torch.tensor(rng.normal((0.3, 0.3, 0), 0.6)).float()
        ramp += rng.uniform(0, 12) * _generate_noise(7, rng)
        edge = ramp[region][::7].quantile(rng.uniform(0.3, 0.9))
        fraction = ((ramp - edge) / 4 + 0.5).clamp(0, 1) * region
    volume[Channel.CONSOLIDATION] = lung * fraction
    volume[: Channel.CONSOLIDATION] *= 1 - fraction


def _add_slice_errors(volume: Tensor, has_ct: bool, rng: Generator) -> None:
    """Add the errors that a slice network makes on new patients but not on its training scans."""
    lung, consolidation = volume[_LOBES].sum(0), volume[Channel.CONSOLIDATION]
    below = (lung.roll(1, 0) > 0.5) & (lung < 0.5)
    below_consolidation = below & (consolidation.roll(1, 0) > 0.5)
    if consolidation.sum() < 0.7 * lung.sum() and (variant := rng.random()) < 0.5:
        missed = consolidation * (1 if variant < 0.12 else _sample_flicker(rng))
        consolidation -= missed
        if has_ct and variant > 0.38:
            volume[Channel.EFFUSION] += missed * (_COORDINATES_MM[..., 1] > rng.uniform(0, 60))
    # False consolidation: most often a dome, the aorta or the stomach.
    tissue = (2 * volume[Channel.TISSUE] - 1).clamp(0) if has_ct else 1
    surface = (lung > 0.1) & (lung < 0.6)
    for seeds, probability in ((below, 0.5), (below_consolidation, 0.5), (surface, 0.35)):
        if rng.random() < probability:
            ball = _sample_ball(seeds, rng.uniform(12, 60), rng, 6) * _sample_flicker(rng)
            consolidation += ball * tissue * (1 - lung - volume[Channel.TRUE_EFFUSION]).clamp(0)
    if rng.random() < 0.4:  # gastric or bowel gas
        gas = _sample_ball(below.roll(5, 0), rng.uniform(8, 32), rng, 8)
        gas *= (1 - 3 * (lung + lung.roll(1, 0))).clamp(0, 1) * tissue
        volume[int(rng.random() < 0.8)] += gas * _sample_flicker(rng)
        volume[Channel.TISSUE : Channel.LOBES] *= 1 - gas


def _generate_noise(size: int | tuple[int, ...], rng: Generator, channel_count: int = 1) -> Tensor:
    noise = rng.standard_normal((1, channel_count, *np.broadcast_to(size, 3)), np.float32)
    return functional.interpolate(torch.from_numpy(noise), GRID_SHAPE, mode="trilinear")[0].squeeze(
        0
    )


def _sample_ball(seeds: Tensor, radius_mm: float, rng: Generator, jitter_mm: float = 0) -> Tensor:
    """Return an irregular ellipsoid around a random voxel of `seeds`."""
    if not len(points := _COORDINATES_MM[seeds]):
        return torch.zeros(GRID_SHAPE)
    centre = points[rng.integers(len(points))] + torch.tensor(rng.normal(0, jitter_mm, 3)).float()
    scale = torch.tensor(rng.uniform(0.75, 1.3, 3)).float()
    distance = ((_COORDINATES_MM - centre) * scale).square().sum(-1).sqrt()
    radius = radius_mm * (1 + 0.15 * _generate_noise(14, rng))
    return ((radius - distance) / VOXEL_MM + 0.5).clamp(0, 1)


def _sample_flicker(rng: Generator) -> Tensor:
    """Return values in 0..1 that vary between slices, as a slice network's uncertainty does."""
    noise = _generate_noise((int(rng.integers(10, GRID_SHAPE[0])), 2, 3), rng)
    return (2 * (noise + _generate_noise(9, rng) + rng.normal(0.1, 0.7))).clamp(0, 1)
