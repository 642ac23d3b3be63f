"""Run the 3-D network that predicts whole lungs, lobes and pleural effusion."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..scan import LUNG_WINDOW
from .preprocessing import resize_volume
from .runtime.backends import run_anatomy_network

SHAPE_NETWORK_FILE = "shape.onnx"
GRID_SHAPE = (64, 48, 64)  # voxels towards inferior, posterior and left
VOXEL_MM = 6.0
INPUT_CHANNELS = (
    *("aerated right lung", "aerated left lung", "consolidated lung", "inside the scan"),
    *("effusion", "pleural air", "tissue", "fat", "soft-tissue window"),
)
# The last three channels, as lookup tables of the lung window's grey levels.
_LEVELS_HU = np.linspace(*LUNG_WINDOW, 256)
_CT_TABLES = [
    np.rint(255 * np.interp(_LEVELS_HU, hu, values)).astype(np.uint8)
    for hu, values in (
        ((-1000, 0), (0, 1)),
        ((-200, -140, -50, -20), (0, 1, 1, 0)),
        ((-30, 120), (0, 1)),
    )
]
_ADULT_WIDTH_RANGE_MM = 230.0, 340.0  # across both lungs; other chests are scaled into it
_ASPECT_RATIO_RANGE = 0.45, 1.3  # lung height over width
_MIN_ROTATION_RADIANS = np.radians(12)  # training covers smaller angles
_MIN_ELONGATION = 1.12  # a rounder cross-section has no reliable long axis


class ShapeInput(NamedTuple):
    """Volumes of one shape, as 0..255, on the axes of `Scan.hu`."""

    right: NDArray[np.uint8]  # aerated lung
    left: NDArray[np.uint8]
    consolidation: NDArray[np.uint8] | None = None  # non-aerated lung
    effusion: NDArray[np.uint8] | None = None
    pleural_air: NDArray[np.uint8] | None = None
    density: NDArray[np.uint8] | None = None  # the CT in the lung window

    def compute_channels(self) -> list[NDArray[np.uint8]]:
        """Return a volume for each of `INPUT_CHANNELS`; a missing input is zero."""
        zeros = np.zeros_like(self.right)
        *masks, density = (zeros if volume is None else volume for volume in self)
        ct = [table[density] for table in _CT_TABLES]
        return [*masks[:3], ~zeros, *masks[3:], *ct]


class ShapeLogits(NamedTuple):
    """Logits on a grid of about `VOXEL_MM` that covers the input volume exactly."""

    lung: NDArray[np.float32]
    effusion: NDArray[np.float32]
    lobes: NDArray[np.float32]  # (5, ...): left upper and lower; right upper, middle and lower


def infer_shape(
    volumes: ShapeInput, spacing: tuple[float, ...], executor: Executor | None = None
) -> ShapeLogits:
    """Rotate the chest upright, run the network, and rotate its logits back.

    Args:
        volumes: Network input, with some lung. If one lung is missing, the middle column is
            taken for the body's midline.
        spacing: Voxel size of `volumes` in mm.
        executor: Where the network runs.
    """
    channels, extent = volumes.compute_channels(), np.multiply(volumes.right.shape, spacing)
    outline = volumes.right | volumes.left if volumes.density is None else channels[6]
    if not (angle := _estimate_rotation(outline, spacing)):
        return _predict_upright(channels, extent, executor)
    canvas = np.array([extent[0], *[1.2 * extent[1:].max()] * 2])
    size = round(canvas[1] / min(spacing[1:]))
    channels = [_rotate(v, angle, extent, canvas, (size, size)) for v in channels]
    lung, effusion, lobes = _predict_upright(channels, canvas, executor)
    shape = np.rint(lung.shape[1:] * extent[1:] / canvas[1:]).clip(1).astype(int).tolist()
    lung, effusion, *lobes = (
        _rotate(logits, -angle, canvas, extent, shape) for logits in (lung, effusion, *lobes)
    )
    return ShapeLogits(lung, effusion, np.stack(lobes))


def _estimate_rotation(outline: NDArray[np.uint8], spacing: tuple[float, ...]) -> float:
    """Return the angle in radians from the column axis to the long axis of `outline`, or 0."""
    moments = cv2.moments((outline > 127).mean(axis=0, dtype=np.float32))
    _, row_mm, column_mm = spacing
    xx, yy = moments["mu20"] * column_mm**2, moments["mu02"] * row_mm**2
    xy = moments["mu11"] * row_mm * column_mm
    minor, major = np.linalg.eigvalsh([[xx, xy], [xy, yy]])
    angle = float(np.arctan2(2 * xy, xx - yy) / 2)
    # Beyond 55 degrees the long axis is more likely that of a single lung or a narrow crop.
    is_rotated = _MIN_ROTATION_RADIANS < abs(angle) < np.radians(55)
    return angle if is_rotated and major > _MIN_ELONGATION**2 * minor else 0.0


def _rotate(
    volume: NDArray,
    angle: float,
    extent: NDArray,
    target_extent: NDArray,
    target_shape: tuple[int, ...] | list[int],
) -> NDArray:
    """Resample each plane about its centre so that the direction `angle` becomes horizontal."""
    size, target_size = np.array(volume.shape[:0:-1]), np.array(target_shape[::-1])
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = (size / extent[:0:-1])[:, None] * rotation * (target_extent[:0:-1] / target_size)
    affine = np.column_stack([linear, (size - 1) / 2 - linear @ (target_size - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.stack([cv2.warpAffine(p, affine, target_size.tolist(), flags=flags) for p in volume])


@dataclass(frozen=True)
class _GridCrop:
    """Position of the network's grid in a volume resampled to `VOXEL_MM`."""

    volume_shape: tuple[int, ...]
    start: tuple[int, ...]

    @classmethod
    def centre_on_lungs(cls, lung_channels: list[NDArray], extent: NDArray) -> "_GridCrop":
        lung = np.maximum.reduce(lung_channels) > 127
        spans = np.array([_find_lung_span(lung, axis) for axis in range(3)])
        volumes = [float(side[::2, ::2, ::2].sum()) for side in lung_channels[:2]]
        if min(volumes) <= 0.3 * max(volumes):
            spans[2] = 0.5 + np.abs(spans[2] - 0.5).max() * np.array([-1, 1])
        height, _, width = np.ptp(spans, axis=1) * extent
        scale = np.full(3, np.clip(width, *_ADULT_WIDTH_RANGE_MM) / width)
        if spans[0, 0] > 0 and spans[0, 1] < 1:  # correct an implausible slice spacing
            scale[0] *= np.clip(height / width, *_ASPECT_RATIO_RANGE) * width / height
        shape = np.rint(extent * scale / VOXEL_MM).clip(1, 4 * max(GRID_SHAPE)).astype(int)
        start = np.rint(spans.mean(axis=1) * shape - np.divide(GRID_SHAPE, 2)).astype(int)
        return cls(tuple(shape.tolist()), tuple(start.tolist()))

    def crop_volume(self, volume: NDArray[np.uint8]) -> NDArray[np.uint8]:
        if not volume.any():
            return np.zeros(GRID_SHAPE, np.uint8)
        resized = resize_volume(volume, self.volume_shape)
        return _crop_or_pad(resized, self.start, GRID_SHAPE, "constant")

    def restore_volume(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        start = tuple(-offset for offset in self.start)
        return _crop_or_pad(resize_volume(logits, GRID_SHAPE), start, self.volume_shape, "edge")


def _predict_upright(
    channels: list[NDArray[np.uint8]], extent: NDArray, executor: Executor | None
) -> ShapeLogits:
    crop = _GridCrop.centre_on_lungs(channels[:3], extent)
    inputs = np.stack([crop.crop_volume(volume) for volume in channels]) / np.float32(255)
    inputs[3] = inputs[3].max(axis=(1, 2), keepdims=True)  # only the slice range is bounded
    masks, lobes = run_anatomy_network(SHAPE_NETWORK_FILE, inputs[None], executor)
    lung, effusion, *lobes = map(crop.restore_volume, (*masks[0], *lobes[0]))
    return ShapeLogits(lung, effusion, np.stack(lobes))


def _crop_or_pad(
    volume: NDArray,
    start: tuple[int, ...],
    shape: tuple[int, ...],
    mode: Literal["constant", "edge"],
) -> NDArray:
    end = np.add(start, shape)
    before, after = np.negative(start).clip(0), (end - volume.shape).clip(0)
    padded = np.pad(volume, np.column_stack([before, after]), mode)
    return padded[tuple(map(slice, start + before, end + before))]


def _find_lung_span(lung: NDArray[np.bool_], axis: int) -> NDArray:
    """Return the lungs' bounds along `axis` as fractions, ignoring small components."""
    profile = np.count_nonzero(lung, axis=tuple({0, 1, 2} - {axis}))
    indices = np.flatnonzero(profile >= 0.02 * profile.max())
    return np.array([indices[0], indices[-1] + 1]) / len(profile)
