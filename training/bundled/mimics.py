"""Synthesize anatomy, pleural disease and artifacts that resemble pneumonia.

Each function takes `image`, a float32 axial slice in the lung window's 0..255 (about 6 HU a
level), boolean masks of the same shape, and `rng`, the random generator.
"""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity.training.augmentation import SOFT_TISSUE_GREY, generate_smooth_noise

from .synthetic_lesions import sample_texture

AIR = 58.0


def add_expiratory_haze(image: NDArray, lungs: NDArray, rng: Generator) -> NDArray:
    """Raise the density of `lungs`, mostly posteriorly, as low lung volumes do."""
    rows = np.flatnonzero(lungs.any(axis=1))
    depth = np.interp(np.arange(len(image)), rows[[0, -1]], (0, 1))[:, None]
    haze = rng.uniform(0, 0.13) + rng.uniform(0.05, 0.22) * depth ** rng.uniform(1.2, 3)
    haze = haze * (1 + 0.2 * generate_smooth_noise(image.shape, 70, rng))
    haze = haze * (1 + rng.uniform(0, 0.15) * generate_smooth_noise(image.shape, 24, rng))
    return _blend(image, np.maximum(image, SOFT_TISSUE_GREY), haze * lungs, 0.8)


def add_stomach(image: NDArray, lungs: NDArray, rng: Generator) -> NDArray:
    """Add a large gas pocket, often with a fluid level, outside `lungs`."""
    clearance = cv2.distanceTransform(((image > 170) & ~lungs).view(np.uint8), cv2.DIST_L2, 3)
    if clearance.max() < 12:
        return image
    row, column = rng.choice(np.argwhere(clearance > 0.55 * clearance.max()))
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    height, width = clearance[row, column] * rng.uniform((0.5, 0.7), (1.1, 1.7))
    radius = np.hypot((y - row) / height, (x - column) / width)
    inside = radius + 0.12 * generate_smooth_noise(image.shape, 16, rng) < 1
    gas = inside & (clearance > 4) & (y < row + height * rng.uniform(-0.2, 1.4))
    return _blend(image, AIR, gas, 0.7)


def add_bowel_gas(image: NDArray, rng: Generator) -> NDArray:
    """Add bowel loops or sinuses to the soft tissue of `image`."""
    interior = cv2.erode((image > 170).view(np.uint8), np.ones((21, 21), np.uint8))
    score = generate_smooth_noise(image.shape, int(rng.integers(8, 24)), rng)
    gas = ((score > rng.uniform(0.7, 1.7)) & (interior > 0)).astype(np.float32)
    if rng.random() < 0.4:  # stool
        gas *= (0.75 + 0.3 * generate_smooth_noise(image.shape, 90, rng)).clip(0, 1)
    return _blend(image, AIR, gas, 0.8)


def add_aorta(image: NDArray, left_lung: NDArray, rng: Generator) -> tuple[NDArray, NDArray]:
    """Indent `left_lung` with a wide, unfolded aorta. Return the image and the aorta's mask."""
    rows = np.flatnonzero(left_lung.any(axis=1))
    row = rows[int(rng.uniform(0.6, 0.87) * len(rows))]
    width = rng.uniform(0.07, 0.13) * len(rows)
    column = np.flatnonzero(left_lung[row])[0] + rng.uniform(-0.2, 0.8) * width
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    # It runs anteromedially, towards the arch or the heart.
    length, slope = rng.uniform(1, 4) * width, rng.uniform(0.1, 0.6)
    along = np.where(y < row, (y - row) / length, (y - row) / width)
    radius = np.hypot(along, (x - column - slope * np.minimum(y - row, 0)) / width)
    aorta = radius + 0.04 * generate_smooth_noise(image.shape, 20, rng) < 1
    blood = sample_texture(image, left_lung, (0, 3), rng) + rng.choice((0, 20), p=(0.7, 0.3))
    return _blend(image, blood, aorta & (image < 250), 0.6).clip(0, 255), aorta


def add_effusion(image: NDArray, lung: NDArray, rng: Generator) -> tuple[NDArray, NDArray, NDArray]:
    """Fill the dependent part of one `lung` with fluid that has a meniscus.

    Returns:
        The image, the fluid's mask, and the mask of adjacent atelectasis, which may be empty.
    """
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    _, _, width, _ = cv2.boundingRect(lung.view(np.uint8))
    offset = x - np.nonzero(lung)[1].mean() - rng.normal(0, 0.08) * width
    depth = y + rng.uniform(0.3, 1.6) * offset**2 / width + rng.normal(0, 0.12) * offset
    depth = depth + rng.uniform(0, 1.2) * generate_smooth_noise(image.shape, 14, rng)
    depth -= np.quantile(depth[lung], 1 - rng.uniform(0.04, 0.6))
    pleura = _dilate(lung, 7) & (lung | (image < 208))
    atelectasis = np.zeros_like(lung)
    if rng.random() < 0.35:
        thickness = rng.uniform(2, 7) * (1 + generate_smooth_noise(image.shape, 14, rng))
        band = pleura & (depth > -thickness)
        image = _blend(image, sample_texture(image, lung, (0, 8), rng), 0.95 * band, 0.9)
        atelectasis = lung & band & (depth <= 0)
    fluid = sample_texture(image, lung, (-6.5, -2.5), rng)
    return _blend(image, fluid, pleura & (depth > 0), 0.6), lung & (depth > 0), atelectasis


def add_pneumothorax(image: NDArray, lung: NDArray, rng: Generator) -> tuple[NDArray, NDArray]:
    """Retract one `lung` posteromedially. Return the image and the pleural air's mask."""
    rows, columns = np.nonzero(lung)
    is_left = columns.mean() > image.shape[1] / 2
    medial_quantile = rng.uniform(0, 0.45)
    column = np.quantile(columns, medial_quantile if is_left else 1 - medial_quantile)
    row = np.quantile(rows, rng.uniform(0.55, 1))
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    radius = np.hypot((y - row) / rng.uniform(0.9, 1.6), x - column)
    radius = radius + rng.uniform(0, 2) * generate_smooth_noise(image.shape, 14, rng)
    air = lung & (radius > np.quantile(radius[lung], rng.uniform(0.1, 0.9)))
    visceral_pleura = lung & ~air & _dilate(air, 3)
    image = _blend(
        image, np.maximum(image, SOFT_TISSUE_GREY), rng.uniform(0.1, 0.55) * visceral_pleura, 0.5
    )
    return _blend(image, _sample_air(image, lung, rng), air, 0.6), air


def add_bullae(image: NDArray, lungs: NDArray, rng: Generator) -> tuple[NDArray, NDArray]:
    """Replace part of `lungs` with thin-walled air spaces. Return the image and their mask."""
    score = generate_smooth_noise(image.shape, int(rng.integers(5, 30)), rng)
    septa = np.abs(
        generate_smooth_noise(image.shape, int(rng.integers(12, 40)), rng)
    ) < rng.uniform(0.04, 0.12)
    region = ~_dilate(~lungs, 3) & (score > rng.uniform(-1.2, 0.8))
    image = _blend(
        image, np.maximum(image, SOFT_TISSUE_GREY), rng.uniform(0, 0.25) * (region & septa), 0.5
    )
    return _blend(image, _sample_air(image, lungs, rng), region & ~septa, 0.6), region


def add_metal_streaks(image: NDArray, lungs: NDArray, rng: Generator) -> NDArray:
    """Add an implant in the tissue outside `lungs`, and streaks that radiate from it."""
    if not len(candidates := np.argwhere((image > 190) & ~_dilate(lungs, 9))):
        return image
    row, column = rng.choice(candidates)
    y, x = np.ogrid[-row : image.shape[0] - row, -column : image.shape[1] - column]
    angles = np.linspace(0, np.pi, int(rng.integers(25, 140)))
    profile = np.interp(np.arctan2(y, x) % np.pi, angles, rng.standard_normal(len(angles)))
    streaks = profile * rng.uniform(400, 2000) / (np.hypot(y, x) + 14)
    implant = np.hypot(y / rng.uniform(2, 6), x / rng.uniform(2, 16)) < 1
    return np.where(implant, 255, image + streaks).clip(0, 255).astype(np.float32)


def _sample_air(image: NDArray, lungs: NDArray, rng: Generator) -> NDArray:
    level = min(AIR + 2, float(np.percentile(image[lungs], 2))) + rng.uniform(-1, 1.5)
    return level + rng.uniform(0.3, 3) * generate_smooth_noise(
        image.shape, int(rng.integers(120, 257)), rng
    )


def _dilate(mask: NDArray, width: int) -> NDArray[np.bool_]:
    return cv2.dilate(mask.view(np.uint8), np.ones((width, width), np.uint8)) > 0


def _blend(image: NDArray, target: NDArray | float, weight: NDArray, sigma: float) -> NDArray:
    weight = cv2.GaussianBlur(weight.astype(np.float32), (0, 0), sigma)
    return (image + weight * (target - image)).astype(np.float32)
