"""Sample axial, coronal and sagittal images from annotated volumes."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from ...model.segmenter import CubeTransform
from .. import augmentation as augment
from ..data.case import Case, DataError
from ..data.slices import CaseReader, read_ground_truth_mask
from ..lung_masks import derive_lung_mask

BATCH_SIZE = 12
_AXIS_PROBABILITIES = (0.4, 0.3, 0.3)


class TrainingVolume(NamedTuple):
    """A scan resampled to the U-Net's isotropic grid. Masks are 0..255."""

    grey: NDArray[np.uint8]
    masks: NDArray[np.uint8]  # lung and lesion, along the last axis
    lesions_known: bool
    plane_probabilities: list[NDArray]  # of sampling each plane, for each axis

    @classmethod
    def from_case(cls, case: Case, reader: CaseReader, size: int) -> "TrainingVolume":
        """Load `case` with `reader` at `size` pixels across. A missing lung mask is derived."""
        scan = reader.load_scan(case)
        if scan.is_single_slice:
            raise DataError(f"{case.path} is a single slice, and the U-Net learns from volumes.")
        lesions = (
            read_ground_truth_mask(case.lesion, scan) > 0
            if case.lesion
            else np.zeros(scan.hu.shape, bool)
        )
        if case.lung:
            lungs = (read_ground_truth_mask(case.lung, scan) > 0) | lesions
        else:
            lungs = derive_lung_mask(scan.hu, lesions, scan.spacing)
        transform = CubeTransform.from_volume(scan.hu, scan.spacing, size)
        return cls.from_frame(transform, scan.hu, lungs, lesions)._replace(
            lesions_known=bool(case.lesion)
        )

    @classmethod
    def from_frame(
        cls, transform: CubeTransform, hu: NDArray, lungs: NDArray, lesions: NDArray
    ) -> "TrainingVolume":
        """Resample the volume `hu` and the boolean masks `lungs` and `lesions` by `transform`."""
        lung, lesion = (
            transform.resample_to_cube(mask.view(np.uint8) * np.uint8(255))
            for mask in (lungs, lesions)
        )
        weights = [
            0.3 + 0.7 * lung.any(other_axes) + lesion.any(other_axes)
            for other_axes in ((1, 2), (0, 2), (0, 1))
        ]
        probabilities = [weight / weight.sum() for weight in weights]
        return cls(transform.window_to_cube(hu), np.stack([lung, lesion], -1), True, probabilities)


class PlaneBatch(NamedTuple):
    images: Tensor  # (N, 1, size, size)
    masks: Tensor  # (N, 2, size, size): lung and lesion, 0..1
    lesions_known: Tensor


class PlaneSampler:
    """Maps a batch index to random planes.

    Args:
        volumes: Volumes to sample from.
        seed: Random seed.
        augmented: Whether to augment the planes; False for validation.
    """

    def __init__(self, volumes: list[TrainingVolume], seed: int, *, augmented: bool) -> None:
        self._volumes, self._seed, self._augmented = volumes, seed, augmented

    def __call__(self, step: int) -> PlaneBatch:
        rng = np.random.default_rng([self._seed, step])
        images, masks, lesions_known = zip(
            *(self._sample_plane(rng) for _ in range(BATCH_SIZE)), strict=True
        )
        return PlaneBatch(
            torch.tensor(np.stack(images)[:, None], dtype=torch.float32),
            torch.from_numpy(np.stack(masks)).permute(0, 3, 1, 2) / 255,
            torch.tensor(lesions_known),
        )

    def _sample_plane(self, rng: Generator) -> tuple[NDArray, NDArray, bool]:
        volume, axis = (
            self._volumes[rng.integers(len(self._volumes))],
            rng.choice(3, p=_AXIS_PROBABILITIES),
        )
        index = rng.choice(
            len(volume.plane_probabilities[axis]), p=volume.plane_probabilities[axis]
        )
        image, masks = (
            np.moveaxis(volume, axis, 0)[index] for volume in (volume.grey, volume.masks)
        )
        size = image.shape[1]
        rows = slice(top := rng.integers(len(image) - size + 1), top + size)
        image, masks = image[rows].astype(np.float32), masks[rows].copy()
        if self._augmented:
            image, masks = _augment_plane(image, masks, rng)
        return image, masks, volume.lesions_known


def _augment_plane(image: NDArray, masks: NDArray, rng: Generator) -> tuple[NDArray, NDArray]:
    size, lungs = len(image), masks[..., 0] > 127
    if lungs.sum() > 200 and rng.random() < 0.1:
        image, synthetic_mask = augment.add_opacities(image, lungs, rng)
        masks[synthetic_mask, 1] = 255
    centre = (size / 2 + rng.normal(0, size / 20, 2)).tolist()
    transform = cv2.getRotationMatrix2D(centre, rng.normal(0, 7), rng.uniform(0.85, 1.2))
    flip_step = rng.choice((1, -1))
    image, masks = (
        cv2.warpAffine(plane, transform, (size, size), borderMode=cv2.BORDER_REPLICATE)[
            :, ::flip_step
        ]
        for plane in (image, masks)
    )
    gain, shift, noise_sd = rng.normal(1, 0.06), rng.normal(0, 6), rng.uniform(0, 6)
    return rng.normal((image - 128) * gain + 128 + shift, noise_sd).clip(0, 255), masks
