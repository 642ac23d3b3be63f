"""Registration of the lungs in two scans.

It is driven only by the lung outlines and by vessels outside the lesions of both scans. The field
is interpolated smoothly across lesions, so it has no incentive to warp one lesion onto another.
"""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..concurrency.inline import INLINE_EXECUTOR
from .downsampling import DownsampledVolume, interpolate_volume

_GRID_MM, _MAX_AXIS_LENGTH, _MARGIN_MM = 4.0, 128, 12.0
_MAX_VESSEL_WIDTH_MM, _MAX_VESSEL_CONTRAST_HU = 8.0, 150.0
_MIN_SHARED_FRACTION, _MIN_DICE, _MIN_CORRELATION = 0.4, 0.85, 0.2


@dataclass(frozen=True, eq=False)
class Registration:
    """An invertible transform between points in two scans, as `DownsampledVolume` defines them."""

    origin: NDArray  # of the displacement grid, in the last scan
    step: float  # grid spacing in mm
    scale: NDArray
    shift: NDArray
    field: NDArray  # displacement in mm before `scale` and `shift`, shape (3, *grid_shape)
    inverse: NDArray

    def map_to_first(self, points: NDArray) -> NDArray:
        """Map `points` of shape (..., 3) from the last scan to the first."""
        return self._displace(points, self.field) * self.scale + self.shift

    def map_to_last(self, points: NDArray) -> NDArray:
        """Map `points` of shape (..., 3) from the first scan to the last."""
        return self._displace((points - self.shift) / self.scale, self.inverse)

    def drop_deformation(self) -> Self:
        """Return the affine part of the transform."""
        return replace(self, field=np.zeros((3, 1, 1, 1)), inverse=np.zeros((3, 1, 1, 1)))

    def _displace(self, points: NDArray, field: NDArray) -> NDArray:
        indices = (points - self.origin) / self.step
        return points + np.stack([interpolate_volume(axis, indices) for axis in field], axis=-1)


@dataclass(frozen=True)
class RegistrationQuality:
    """Agreement between two scans after registration."""

    shared_lung: float  # the larger fraction of either scan's lungs inside the other scan
    lung_overlap: float  # Dice, within both scans
    vessel_likeness: float | None  # Pearson correlation; None if the lungs have no texture

    @property
    def failure(self) -> str | None:
        """The reason to reject the registration, if any."""
        if self.shared_lung < _MIN_SHARED_FRACTION:
            return "the scans show too little of the same lung"
        if self.lung_overlap < _MIN_DICE:
            return "the outlines of the lungs do not match"
        if self.vessel_likeness is not None and self.vessel_likeness < _MIN_CORRELATION:
            return "the vessels in the lungs do not match"
        return None


class _Features:
    """One scan's inputs to registration: a sample of lung points, and a vessel map."""

    def __init__(self, volume: DownsampledVolume) -> None:
        self.volume = volume
        self.points = volume.get_coordinates(volume.lung > volume.lung.max() / 2)[::7]
        width = np.rint(_MAX_VESSEL_WIDTH_MM / volume.spacing / 2).astype(int).clip(1) * 2 + 1
        top_hat = (ndimage.white_tophat(volume.hu, width) / _MAX_VESSEL_CONTRAST_HU).clip(0, 1)
        # The local mean is higher in disease and at the hilum.
        top_hat -= volume.compute_local_mean(top_hat, volume.lung, 5)
        self.vessels = volume.smooth(top_hat * volume.lung, 1.5)

    def sample_channels(self, points: NDArray) -> NDArray:
        """Return the lung, vessel and lesion channels at `points`."""
        volume = self.volume
        channels = volume.smooth(volume.lung, 1.5), self.vessels, volume.smooth(volume.lesion, 2)
        return np.stack([volume.sample(channel, points) for channel in channels])


def register_volumes(
    first: DownsampledVolume, last: DownsampledVolume, executor: Executor = INLINE_EXECUTOR
) -> tuple[Registration, RegistrationQuality]:
    """Align two scans' lungs by scale and translation, then refine with symmetric demons.

    Args:
        first: The moving scan.
        last: The fixed scan.
        executor: Runs SimpleITK, whose import would block a GUI.
    """
    moving, fixed = _Features(first), _Features(last)
    extent = last.extent + 2 * _MARGIN_MM
    step, origin = max(_GRID_MM, extent.max() / _MAX_AXIS_LENGTH), last.origin - _MARGIN_MM
    grid = origin + step * np.moveaxis(np.indices([int(mm / step) + 1 for mm in extent]), 0, -1)
    scale, shift = _estimate_affine(moving, fixed)
    moving_grid = grid * scale + shift
    target, source = fixed.sample_channels(grid), moving.sample_channels(moving_grid)
    # The lungs may extend beyond either scan. Equal values there produce no demons force.
    target = np.where(last.contains_points(grid), target, source)
    source = np.where(first.contains_points(moving_grid), source, target)
    field, inverse = executor.submit(_run_demons, target, source).result()
    registration = Registration(origin, step, scale, shift, step * field, step * inverse)
    return registration, _evaluate_registration(moving, fixed, registration)


def _run_demons(fixed: NDArray, moving: NDArray) -> list[NDArray[np.float32]]:
    from .demons import compute_displacements

    return compute_displacements(fixed, moving)


def _estimate_affine(moving: _Features, fixed: _Features) -> tuple[NDArray, NDArray]:
    """Return scale and shift: from moments for complete lungs, or else by a search along z."""
    first, last = moving.volume, fixed.volume
    if first.is_complete and last.is_complete:
        scale = moving.points.std(axis=0) / fixed.points.std(axis=0)
        return scale, moving.points.mean(axis=0) - scale * fixed.points.mean(axis=0)
    target, source = fixed.points[::5], moving.points[::5]

    def score_offset(z: float) -> tuple[float, NDArray]:
        shift = np.array([z, 0, 0])
        low, high = max(target[0, 0], source[0, 0] - z), min(target[-1, 0], source[-1, 0] - z)
        in_last = target[(target[:, 0] >= low) & (target[:, 0] <= high)]
        in_first = source[(source[:, 0] >= low + z) & (source[:, 0] <= high + z)]
        if min(len(in_last), len(in_first)) <= _MIN_SHARED_FRACTION * min(len(target), len(source)):
            return 0, shift
        shift[1:] = (in_first.mean(axis=0) - in_last.mean(axis=0))[1:]
        return _compute_dice(first, target + shift, last, source - shift), shift

    offsets = np.linspace(source[0, 0] - target[-1, 0], source[-1, 0] - target[0, 0], 100)
    return np.ones(3), max(map(score_offset, offsets), key=lambda candidate: candidate[0])[1]


def _evaluate_registration(
    moving: _Features, fixed: _Features, transform: Registration
) -> RegistrationQuality:
    first, last = moving.volume, fixed.volume
    in_first, in_last = transform.map_to_first(fixed.points), transform.map_to_last(moving.points)
    is_shared = first.contains_points(in_first)
    shared = float(max(is_shared.mean(), last.contains_points(in_last).mean()))
    # Exclude the lung boundary, which correlates even between different patients.
    interior = is_shared & (last.sample(last.smooth(last.lung, 4), fixed.points) > 0.97)
    target = last.sample(fixed.vessels, fixed.points[interior])
    source = first.sample(moving.vessels, in_first[interior])
    has_texture = interior.sum() > 100 and min(target.std(), source.std()) > 0.01
    correlation = round(float(np.corrcoef(target, source)[0, 1]), 3) if has_texture else None
    dice = _compute_dice(first, in_first, last, in_last)
    return RegistrationQuality(round(shared, 3), round(dice, 3), correlation)


def _compute_dice(
    first: DownsampledVolume, in_first: NDArray, last: DownsampledVolume, in_last: NDArray
) -> float:
    """Return Dice within both scans, given each scan's lung points mapped into the other."""

    def compute_precision(volume: DownsampledVolume, points: NDArray) -> float:
        is_lung = volume.sample(volume.lung, points[volume.contains_points(points)]) > 0.5
        return float(is_lung.mean()) if is_lung.any() else 0

    return harmonic_mean([compute_precision(first, in_first), compute_precision(last, in_last)])
