"""Synthesize the severe disease and the patterns that the labelled data lacks.

Images are float32 in the lung window's 0..255.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity.training.augmentation import SOFT_TISSUE_GREY, generate_smooth_noise

PATTERNS = ("consolidation", "crazy paving", "nodular", "air bronchograms")
_CONSOLIDATION_TISSUE_FRACTION = 0.68  # about -250 HU in a lung of -850 HU


class SyntheticLesion(NamedTuple):
    """An image with added disease, its masks, and the fraction of each of `PATTERNS`."""

    image: NDArray
    lesion: NDArray[np.bool_]
    consolidation: NDArray[np.bool_]
    pattern: tuple[float, ...]


def add_lesion(image: NDArray, lungs: NDArray, left: NDArray, rng: Generator) -> SyntheticLesion:
    """Add ground glass or consolidation of a random shape.

    Args:
        image: Axial slice.
        lungs: Boolean lung mask, not empty.
        left: Boolean mask of the patient's left half.
        rng: Random generator.
    """
    depth = cv2.distanceTransform(lungs.view(np.uint8), cv2.DIST_L2, 3)
    shape_index = rng.choice(4, p=(0.22, 0.3, 0.2, 0.28))
    sample_shape = (_sample_whole_lungs, _sample_lobes, _sample_mass, _sample_patches)[shape_index]
    distance = sample_shape(lungs, left, depth, rng)
    is_consolidation = rng.random() < (0.45, 0.65, 1, 0.3)[shape_index]
    density, pattern = _sample_density(depth, is_consolidation, rng)
    extent = (0.5 + distance * rng.uniform(0.5 if is_consolidation else 0.2, 1.2)).clip(0, 1)

    # Blend past the mask, or a dark rim would reveal the pleura.
    width = int(rng.choice((3, 5, 9), p=(0.3, 0.4, 0.3)))
    support = cv2.dilate(lungs.view(np.uint8), np.ones((width, width), np.uint8)).astype("f4")
    if width > 3:  # preserve the extrapleural fat
        support *= lungs | (image < 205)
    weight = cv2.GaussianBlur((extent * density * support).astype("f4"), (0, 0), 0.6)
    tissue = sample_texture(image, lungs, (-1.5, 4.5), rng)
    difference = tissue - image
    if rng.random() < 0.6:  # vessels remain visible
        difference = np.where(image < tissue.mean() - 5, difference, 0)
    lesion = lungs & (distance > 0)
    smoothed = cv2.GaussianBlur(density.astype("f4"), (0, 0), 2)
    consolidation = lesion & (smoothed > _CONSOLIDATION_TISSUE_FRACTION)
    pattern = consolidation.sum() / max(lesion.sum(), 1), *pattern
    return SyntheticLesion(
        (image + weight * difference).astype("f4"), lesion, consolidation, pattern
    )


def sample_texture(
    image: NDArray, lungs: NDArray, offset_range: tuple[float, float], rng: Generator
) -> NDArray:
    """Return a noisy image at the grey level of the soft tissue in `image`.

    Args:
        image: Axial slice.
        lungs: Boolean mask to exclude from the estimate.
        offset_range: Range of the random offset from that level, in grey levels.
        rng: Random generator.
    """
    body = image[(image > 150) & ~lungs][::7]
    level = np.percentile(body, 65) if len(body) else SOFT_TISSUE_GREY
    if abs(level - SOFT_TISSUE_GREY) < 14 and rng.random() < 0.8:  # the window is calibrated
        level = SOFT_TISSUE_GREY
    noise = generate_smooth_noise(image.shape, int(rng.integers(120, 257)), rng)
    return float(level + rng.uniform(*offset_range)) + rng.uniform(0.5, 4) * noise


# Each shape sampler returns the approximate signed distance in pixels, positive inside the lesion.


def _sample_whole_lungs(lungs: NDArray, left: NDArray, depth: NDArray, rng: Generator) -> NDArray:
    sides = (left | True, left, ~left)[rng.choice(3, p=(0.5, 0.25, 0.25))]
    return np.where(sides, 9.0, -9.0)


def _sample_lobes(lungs: NDArray, left: NDArray, depth: NDArray, rng: Generator) -> NDArray:
    """Select the lung beyond a curved line, most often posterior to it."""
    y, x = np.ogrid[: lungs.shape[0], : lungs.shape[1]]
    distance = np.full(lungs.shape, -9.0)
    for side in rng.permutation([left, ~left])[: rng.integers(1, 3)]:
        if (lungs & side).any():
            angle = rng.normal(0, 0.3) if rng.random() < 0.6 else rng.uniform(-3.2, 3.2)
            ramp = y * np.cos(angle) + x * np.sin(angle)
            ramp = ramp + rng.uniform(0, 7) * generate_smooth_noise(lungs.shape, 8, rng)
            ramp -= np.quantile(ramp[lungs & side], rng.uniform(0.05, 0.8))
            distance[side] = ramp[side]
    return distance


def _sample_mass(lungs: NDArray, left: NDArray, depth: NDArray, rng: Generator) -> NDArray:
    y, x = np.ogrid[: lungs.shape[0], : lungs.shape[1]]
    row, column = rng.choice(np.argwhere(depth > min(3, depth.max() - 1)))
    radius, aspect = rng.uniform(6, 27), rng.uniform(0.8, 1.25)
    distance = radius - np.hypot((y - row) * aspect, (x - column) / aspect)
    distance += radius * rng.uniform(0.03, 0.16) * generate_smooth_noise(lungs.shape, 22, rng)
    distance += rng.uniform(0, 1.5) * generate_smooth_noise(lungs.shape, 80, rng)  # spicules
    return np.where(left == left[row, column], distance, -9)


def _sample_patches(lungs: NDArray, left: NDArray, depth: NDArray, rng: Generator) -> NDArray:
    shape = lungs.shape
    score = generate_smooth_noise(shape, int(rng.integers(4, 18)), rng)
    score += 0.3 * generate_smooth_noise(shape, 36, rng) - depth * rng.uniform(-0.12, 0.25)
    score += np.linspace(0, rng.uniform(0, 6), shape[0], dtype=np.float32)[:, None]
    return 6 * (score - np.quantile(score[lungs], 1 - rng.uniform(0.03, 0.95)))


def _sample_density(
    depth: NDArray, is_consolidation: bool, rng: Generator
) -> tuple[NDArray, tuple[float, ...]]:
    """Return the fraction of air that tissue replaces, and the last three of `PATTERNS`."""
    shape = depth.shape
    heterogeneity = rng.choice((0.0, 1.0), p=(0.45, 0.55)) * rng.uniform(0.3, 1.3)
    level = rng.uniform(0.85, 1.3) if is_consolidation else rng.uniform(0.26, 0.66)
    density = level + heterogeneity * 0.1 * generate_smooth_noise(shape, 12, rng)
    density += heterogeneity * 0.05 * generate_smooth_noise(shape, 110, rng)
    density = density.clip(0.24, 1)
    has_septa = not is_consolidation and rng.random() < 0.22
    has_nodules = not is_consolidation and not has_septa and rng.random() < 0.17
    has_bronchi = rng.random() < 0.3
    if has_septa:
        septa = np.abs(generate_smooth_noise(shape, int(rng.integers(35, 65)), rng)) < 0.16
        density = density + septa * rng.uniform(0.2, 0.45)
    if has_nodules:
        nodules = generate_smooth_noise(shape, int(rng.integers(55, 100)), rng)
        density = 0.7 * density + (2 * nodules - 1).clip(0, 1) * rng.uniform(0.4, 0.6)
    if has_bronchi:
        lines = np.abs(generate_smooth_noise(shape, 22, rng)) < 0.09
        density *= 1 - 0.7 * (lines & (generate_smooth_noise(shape, 26, rng) > 0.6) & (depth > 3))
    return density.clip(0, 1), (float(has_septa), float(has_nodules), float(has_bronchi))
