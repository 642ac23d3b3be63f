"""Segment a scan with the E2.5D U-Net, if the model has one."""

from concurrent.futures import Executor
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..scan import Scan
from .loading import PLANES, Model
from .preprocessing import (
    BoundingBox,
    apply_lung_window,
    find_body_box,
    resize_first_axis,
    resize_image,
)
from .runtime.executors import require_torch

_MARGIN_MM = 15.0  # searched above and below the slice network's lungs
_MIN_VOLUME_SLICES = 8  # with fewer, coronal and sagittal planes show no anatomy
_SIDE_STRIDE = 4


class CubeTransform(NamedTuple):
    """Resampling between the body box of a volume and a cube of nearly isotropic voxels."""

    box: BoundingBox
    size: int  # rows and columns of the cube
    depth: int  # planes of the cube that hold the volume

    @classmethod
    def from_volume(
        cls, hu: NDArray, spacing: tuple[float, ...] | None, size: int
    ) -> "CubeTransform":
        """Fit a cube of `size` to `hu`. If `spacing` (mm) is None, each slice is one plane."""
        box = find_body_box(hu[:: max(1, len(hu) // 16)].max(axis=0))
        if spacing is None:
            return cls(box, size, len(hu))
        voxel_mm = box.shape[1] * spacing[2] / size
        return cls(box, size, max(1, round(len(hu) * spacing[0] / voxel_mm)))

    def resample_to_cube(self, volume: NDArray) -> NDArray[np.uint8]:
        """Resample `volume`, in 0..255, and repeat its last plane up to a depth of `size`."""
        planes = [resize_image(plane[self.box.region], self.size, self.size) for plane in volume]
        cube = np.rint(resize_first_axis(np.stack(planes), self.depth)).astype(np.uint8)
        return np.pad(cube, ((0, max(0, self.size - self.depth)), (0, 0), (0, 0)), "edge")

    def window_to_cube(self, hu: NDArray) -> NDArray[np.uint8]:
        """Apply the lung window to the volume `hu`, and resample it to the cube."""
        planes = [cv2.convertScaleAbs(apply_lung_window(plane)) for plane in hu]
        return self.resample_to_cube(np.stack(planes))

    def paste_mask(self, probabilities: NDArray, out: NDArray) -> None:
        """Resample the cube's `probabilities` into the volume `out`, thresholded at 0.5."""
        resized = resize_first_axis(probabilities[: self.depth], len(out))
        for source, target in zip(resized, out, strict=True):
            target[self.box.region] = resize_image(source, *self.box.shape) > 0.5


def segment_with_unet(
    scan: Scan, model: Model, initial_lungs: NDArray, device: str, executor: Executor
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]] | None:
    """Return the lung and lesion masks, or None if there is no U-Net or no lung.

    Args:
        scan: CT volume.
        model: Model whose settings name the U-Net.
        initial_lungs: The slice network's lung mask (1 right, 2 left), which selects the slices to
            search and supplies the side labels.
        device: One of `DEVICES`.
        executor: Where to run the U-Net.
    """
    settings = model.settings
    if not settings.segmenter or not initial_lungs.any():
        return None
    require_torch("This model")
    lung_indices = np.flatnonzero(initial_lungs.any(axis=(1, 2)))
    margin = round(_MARGIN_MM / scan.spacing[0])
    slab = slice(max(0, lung_indices[0] - margin), lung_indices[-1] + margin + 1)
    hu = scan.hu[slab]
    is_volume = scan.spacing_known and len(hu) >= _MIN_VOLUME_SLICES
    spacing = scan.spacing if is_volume else None
    transform = CubeTransform.from_volume(hu, spacing, settings.segmenter_size)
    axes = [PLANES.index(plane) for plane in settings.segmenter_planes] if is_volume else [0]
    cube = transform.window_to_cube(hu)[: transform.depth if axes == [0] else None]
    probabilities = executor.submit(_run_unet, model, device, cube, axes).result()
    lungs, lesions = np.zeros_like(initial_lungs), np.zeros_like(initial_lungs)
    transform.paste_mask(probabilities[0], lungs[slab])
    transform.paste_mask(probabilities[1], lesions[slab])
    lesions &= lungs
    _label_sides(lungs[slab], initial_lungs[slab], scan.spacing)
    return lungs, lesions


def _run_unet(
    model: Model, device: str, cube: NDArray[np.uint8], axes: list[int]
) -> NDArray[np.float32]:
    from .runtime.unet_inference import predict_fused_probabilities

    return predict_fused_probabilities(model, device, cube, axes)


def _label_sides(lungs: NDArray, reference: NDArray, spacing: tuple[float, ...]) -> None:
    """Label `lungs` in place with the nearest side in `reference`; a sagittal plane has no side."""
    from scipy.ndimage import distance_transform_edt

    stride = _SIDE_STRIDE if reference[:, ::_SIDE_STRIDE, ::_SIDE_STRIDE].any() else 1
    coarse, sampling = reference[:, ::stride, ::stride], np.multiply(spacing, (1, stride, stride))
    nearest = distance_transform_edt(coarse == 0, sampling, False, return_indices=True)
    for plane, labels, coarse_sides in zip(lungs, reference, coarse[tuple(nearest)], strict=True):
        sides = cv2.resize(coarse_sides, plane.shape[::-1], interpolation=cv2.INTER_NEAREST)
        plane *= np.where(labels > 0, labels, sides)
