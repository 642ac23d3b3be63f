"""Synthesize a raised diaphragm, severe disease and pleural disease in whole scans."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity.model.preprocessing import resize_volume

from .sources import Source
from .targets import Target

_AIR_HU = -1000


@dataclass
class LabelledVolume:
    """A scan and its labels, on the axes of `Scan.hu`. `known` is where `lung` is reliable."""

    hu: NDArray[np.float32]
    spacing: tuple[float, ...]
    lung: NDArray[np.bool_]
    left: NDArray[np.bool_]
    known: NDArray[np.bool_]
    effusion: NDArray[np.bool_]

    def compute_coordinates(self) -> list[NDArray[np.float32]]:
        """Return broadcastable coordinates in mm, relative to the lungs' centroid."""
        centroid = np.argwhere(self.lung[:, ::4, ::4]).mean(axis=0) * (1, 4, 4)
        indices = np.indices(self.hu.shape, np.float32, sparse=True)
        return [
            (index - np.float32(centre)) * np.float32(mm)
            for index, centre, mm in zip(indices, centroid, self.spacing, strict=True)
        ]


def sample_volume(source: Source, with_pleural_disease: bool, rng: Generator) -> LabelledVolume:
    """Return a random variant of a scan.

    Args:
        source: A volume that shows lung.
        with_pleural_disease: Whether an effusion or a pneumothorax may be added.
        rng: Random generator.
    """
    volume = _resample_slices(source, rng)
    if rng.random() < 0.62:
        _add_opacity(volume, rng)
    if with_pleural_disease and (variant := rng.random()) < 0.3:
        (_add_effusion if variant < 0.24 else _add_pneumothorax)(volume, rng)
    if rng.random() < 0.3:  # another calibration, or an 8-bit export with another window
        volume.hu += rng.normal(0, 20) + rng.normal(0, 0.03) * volume.hu
    return volume


def _resample_slices(source: Source, rng: Generator) -> LabelledVolume:
    """Resample to slices of 5 to 7 mm, often with one or both hemidiaphragms raised."""
    slice_count, row_count, column_count = source.hu.shape
    slice_mm, _, column_mm = source.spacing
    step_mm = max(slice_mm, rng.uniform(5, 7))
    positions = np.arange(rng.uniform(0, slice_mm), (slice_count - 1) * slice_mm, step_mm)
    lung = source.get_mask(Target.LUNG)[:, ::4, ::4]
    apex_mm = np.flatnonzero(lung.any(axis=(1, 2)))[0] * slice_mm
    offset_mm = (np.arange(column_count) - 4 * np.nonzero(lung)[2].mean()) * column_mm
    shift_mm = np.zeros(column_count)
    if rng.random() < 0.55:
        side_weight = 0.5 + 0.5 * np.tanh(rng.choice((-1, 1)) * offset_mm / rng.uniform(15, 50))
        shift_mm += rng.uniform(20, 95) * side_weight + rng.uniform(0, 30) * rng.integers(2)
    ramp = ((positions - apex_mm - rng.uniform(0, 50)) / rng.uniform(70, 160)).clip(0, 1)
    indices = (positions[:, None] + ramp[:, None] * shift_mm) / slice_mm
    # Below the scan the last slice repeats, so keep little of that.
    indices = indices[indices.min(axis=1) < slice_count + 1].clip(0, slice_count - 1.001)
    lower, rows, columns = indices.astype(int)[:, None], *np.ogrid[:row_count, :column_count]
    fraction = (indices[:, None] - lower).astype(np.float32)
    hu = source.hu[lower, rows, columns] * (1 - fraction)
    hu += source.hu[lower + 1, rows, columns] * fraction
    bits = source.bits[lower + (fraction > 0.5), rows, columns]
    masks = (bits & (1 << target) > 0 for target in (Target.LUNG, Target.LEFT, Target.LUNG_WEIGHT))
    return LabelledVolume(hu, (step_mm, *source.spacing[1:]), *masks, np.zeros(hu.shape, bool))


def _add_opacity(volume: LabelledVolume, rng: Generator) -> None:
    """Add consolidation, or less often ground glass: beyond a plane, as a mass or as patches."""
    z, y, x = volume.compute_coordinates()
    sides = [volume.lung & volume.left, volume.lung & ~volume.left]
    region = np.zeros_like(volume.lung)
    shape_index = rng.choice(4, p=(0.55, 0.18, 0.17, 0.1))
    mean_direction = ((1, 0, 0), (1, 1, 0), (0.2, 1, 0), (-1, -0.4, 0))[rng.choice(4)]
    for side_index in rng.permutation(2)[: rng.integers(1, 3)]:
        if not (lung := sides[side_index]).any():
            continue
        score = rng.uniform(0, 14) * _generate_noise(lung.shape, int(rng.integers(5, 14)), rng)
        fraction = rng.uniform(0.08, 0.8)
        if shape_index == 0:
            a, b, c = rng.normal(mean_direction, 0.25).tolist()
            score += a * z + b * y + c * x
        elif shape_index == 1:
            k, row, column = np.unravel_index(rng.choice(np.flatnonzero(lung)), lung.shape)
            score = score / 3 - np.sqrt(
                (z - z[k]) ** 2 + (y - y[:, row]) ** 2 + (x - x[0, 0, column]) ** 2
            )
            fraction = rng.uniform(0.02, 0.4)
        elif shape_index == 2:
            score += y * np.float32(rng.uniform(0, 0.2))
        else:
            fraction = 1
        region |= lung & (score >= np.quantile(score[lung][::7], 1 - fraction))
    tissue_fraction = 1 if rng.random() < 0.8 else rng.uniform(0.35, 0.9)
    _blend_region(volume, region, rng.uniform(25, 60), tissue_fraction, rng)


def _add_effusion(volume: LabelledVolume, rng: Generator) -> None:
    z, y, x = volume.compute_coordinates()
    for is_left in rng.permutation([True, False])[: rng.integers(1, 3)]:
        if (lung := volume.lung & (volume.left == is_left)).any():
            offset = x - np.broadcast_to(x, lung.shape)[lung].mean()
            depth = y + rng.uniform(0, 0.3) * z + offset**2 / rng.uniform(80, 300)
            fluid = lung & (depth > np.quantile(depth[lung][::7], 1 - rng.uniform(0.04, 0.5)))
            _blend_region(volume, fluid, rng.uniform(-3, 18), 1, rng, replace=True)
            volume.lung &= ~fluid
            volume.effusion |= fluid


def _add_pneumothorax(volume: LabelledVolume, rng: Generator) -> None:
    z, y, x = volume.compute_coordinates()
    if (lung := volume.lung & (volume.left == rng.integers(2))).any():
        radius = (z / rng.uniform(1.2, 2)) ** 2 + (y - rng.uniform(10, 60)) ** 2 + x**2
        air = lung & (radius > np.quantile(radius[lung][::7], rng.uniform(0.2, 0.9)))
        volume.hu[air] = _AIR_HU + rng.normal(0, 10, np.count_nonzero(air))
        volume.lung &= ~air


def _blend_region(
    volume: LabelledVolume,
    region: NDArray[np.bool_],
    target_hu: float,
    fraction: float,
    rng: Generator,
    *,
    replace: bool = False,
) -> None:
    """Move `region` and the adjacent partial volume `fraction` of the way to `target_hu`.

    Denser voxels, such as vessels, are kept unless `replace` is set.
    """
    kernel = np.ones((int(rng.choice((3, 5))),) * 2, np.uint8)
    noise_hu, margin_max_hu = rng.uniform(3, 20), rng.choice((0, -130))
    for index in np.flatnonzero(region.any(axis=(1, 2))):
        hu, lung = volume.hu[index], volume.lung[index]
        near = cv2.dilate(region[max(index - 1, 0) : index + 2].any(axis=0).view(np.uint8), kernel)
        mask = region[index] | ((near > 0) & ~lung & (hu < margin_max_hu))
        weight = fraction * cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.6)
        difference = target_hu + noise_hu * rng.standard_normal(hu.shape, np.float32) - hu
        hu += weight * difference * (replace or hu < target_hu - 30)


def _generate_noise(shape: tuple[int, ...], size: int, rng: Generator) -> NDArray[np.float32]:
    return resize_volume(rng.standard_normal((size,) * 3, np.float32), shape)
