"""New, resolved and persistent disease between two scans, labelled on each scan's own grid."""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ..concurrency.inline import INLINE_EXECUTOR
from ..lobes.estimation import LOBE_LABELS
from ..measurement.regions import ZONES, compute_zone_weights
from ..results.result import Result
from .downsampling import DownsampledVolume
from .registration import register_volumes

NEW, RESOLVED, PERSISTENT, NOT_COMPARED = 1, 2, 3, 4  # NOT_COMPARED: outside the other scan
VOLUME_KEYS = ("new_ml", "resolved_ml", "persistent_ml")
# Two masks of an unchanged lesion differ at the boundary, so change there needs a density increase.
_BOUNDARY_MM, _MIN_INCREASE_HU = 5.0, 60.0

PointTransform = Callable[[NDArray], NDArray]


class ChangeMap:
    """The lesion voxels of two scans, classified after registration.

    Args:
        first: Result of the earlier scan.
        last: Result of the later scan.
        executor: Runs the deformable registration.

    Attributes:
        labels: A label volume for each scan, with the shape of its `hu`. Both are all zero if
            `quality.failure` is set, and `registration` is then only affine.
        centre: Center of the last scan's lungs, in millimetres.
        extent: Size of the last scan's lungs, in millimetres.
        not_compared_ml: Volume of lesion in either scan that lies outside the other.
    """

    def __init__(self, first: Result, last: Result, executor: Executor = INLINE_EXECUTOR) -> None:
        self._results = first, last
        before, after = DownsampledVolume(first), DownsampledVolume(last)
        self.centre, self.extent = after.centre, after.extent
        self.registration, self.quality = register_volumes(before, after, executor)
        self.labels = [np.zeros(result.scan.hu.shape, np.uint8) for result in self._results]
        self.not_compared_ml = 0.0
        if self.quality.failure:
            self.registration = self.registration.drop_deformation()
            return
        for result, labels, volume, other, transform, change_label in (
            (first, self.labels[0], before, after, self.registration.map_to_last, RESOLVED),
            (last, self.labels[1], after, before, self.registration.map_to_first, NEW),
        ):
            lesions, box, voxel_ml = result.lesions, volume.bounding_box[1:], result.voxel_ml or 0
            coarse = _classify_lesions(volume, other, transform, change_label)
            for index, image in volume.upsample_labels(coarse):
                if result.predictions.lesion_pixels[index].any():
                    labels[index][box] = masked = image * (lesions[index][box] > 0)
                    self.not_compared_ml += np.count_nonzero(masked == NOT_COMPARED) * voxel_ml

    def measure_volumes(
        self, first_lobes: NDArray[np.uint8] | None, last_lobes: NDArray[np.uint8] | None
    ) -> dict[str, dict[str, float]]:
        """Measure each of `VOLUME_KEYS` by region. An unmeasurable volume has no regions.

        Args:
            first_lobes: Lobe labels of the first scan, if it has any.
            last_lobes: Lobe labels of the last scan, if it has any.
        """
        if self.quality.failure:
            return {key: {} for key in VOLUME_KEYS}
        before, after = map(_sum_volumes, self._results, self.labels, (first_lobes, last_lobes))
        sources = (after, NEW), (before, RESOLVED), (after, PERSISTENT)
        return {
            key: {region: round(float(ml[label]), 1) for region, ml in volumes.items()}
            for key, (volumes, label) in zip(VOLUME_KEYS, sources, strict=True)
        }


def _classify_lesions(
    volume: DownsampledVolume, other: DownsampledVolume, transform: PointTransform, label: int
) -> NDArray[np.uint8]:
    """Assign `label`, `PERSISTENT` or `NOT_COMPARED` to each lesion voxel of `volume`."""
    is_lesion = volume.lesion > 0
    points = transform(volume.get_coordinates(is_lesion))
    changed = np.ones(len(points), bool)
    if other.lesion.any():
        hu, other_hu = (v.compute_local_mean(v.hu, v.lung > 0.9, 2) for v in (volume, other))
        # A lower lung volume raises the density of the whole lung, so subtract that offset.
        aerated = volume.get_coordinates((volume.lung > 0.9) & (volume.lesion == 0))[::37]
        offsets = volume.sample(hu, aerated) - other.sample(other_hu, transform(aerated))
        offset = np.median(offsets) if aerated.size else 0
        increase = hu[is_lesion] - other.sample(other_hu, points) - offset
        distances = ndimage.distance_transform_edt(other.lesion == 0, other.spacing)
        changed = other.sample(other.lesion, points) <= 0.5
        changed &= (other.sample(distances, points) > _BOUNDARY_MM) | (increase > _MIN_INCREASE_HU)
    labels, is_outside = np.zeros(is_lesion.shape, np.uint8), ~other.contains_points(points)
    labels[is_lesion] = np.select([is_outside, changed], [NOT_COMPARED, label], PERSISTENT)
    return labels


def _sum_volumes(result: Result, labels: NDArray, lobes: NDArray | None) -> dict[str, NDArray]:
    """Return the volume of each change label in millilitres, by region."""
    if result.voxel_ml is None:
        return {}
    ml = np.zeros((len(labels), 2, len(LOBE_LABELS) + 1, NOT_COMPARED + 1))
    for index in np.flatnonzero(result.predictions.lesion_pixels.any(axis=1)):
        is_lesion = labels[index] > 0
        lobe = 0 if lobes is None else lobes[index][is_lesion]
        column = result.lungs[index][is_lesion] - 1
        bins = np.ravel_multi_index((column, lobe, labels[index][is_lesion]), ml.shape[1:])
        ml[index].flat = result.voxel_ml * np.bincount(bins, minlength=ml[index].size)
    by_key = {"both": ml.sum(axis=(0, 1, 2))}
    for column, side in enumerate(("right", "left")):
        by_slice = ml[:, column].sum(axis=1)
        by_zone = compute_zone_weights(result.predictions.lung_pixels[:, column]) @ by_slice
        by_key[side] = by_slice.sum(axis=0)
        by_key |= {f"{side}_{zone}_third": row for zone, row in zip(ZONES, by_zone, strict=True)}
    if lobes is not None:
        by_key |= {key: ml[:, :, label].sum(axis=(0, 1)) for key, label in LOBE_LABELS.items()}
    return by_key
