"""Geometric and window augmentation, and images that are not chest CT slices.

Images are float32 in the lung window's 0..255.
"""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity.model.preprocessing import BoundingBox, resize_image
from napari_covid_severity.training.augmentation import SOFT_TISSUE_GREY, generate_smooth_noise

from .mimics import AIR, add_bowel_gas

_NON_CHEST_SIZE = 160


def sample_grid(
    box: BoundingBox,
    zoom_range: tuple[float, float],
    size: int,
    rng: Generator,
    *,
    oblique: bool = False,
) -> NDArray[np.float32]:
    """Return source (x, y) coordinates of shape (size, size, 2) for a random view of a box.

    Args:
        box: Region that the view covers at a zoom of 1.
        zoom_range: Range of the view's extent relative to `box`.
        size: Output rows and columns.
        rng: Random generator.
        oblique: Rotate by up to 50 degrees, instead of a few.
    """
    angle = rng.uniform(-0.87, 0.87) if oblique else rng.normal(0, 0.1)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    extent = np.array(box.shape[::-1])
    # The bounding box of the rotated ellipse, which is what preprocessing would crop to.
    view = np.sqrt(rotation**2 @ extent**2) * rng.uniform(*zoom_range)
    view = view * np.exp(rng.normal(0, 0.04, 2))
    centre = (box.left, box.top) + (extent - 1) / 2 + rng.normal(0, 0.015, 2) * extent
    steps = (np.arange(size) + 0.5) / size - 0.5
    x_axis, y_axis = (rotation * view).T
    grid = np.float32(centre + steps[:, None] * x_axis) + np.float32(steps[:, None, None] * y_axis)
    if rng.random() < 0.6:  # elastic deformation
        displacement = rng.normal(0, rng.uniform(0, 0.018) * extent, (5, 5, 2)).astype(np.float32)
        grid += cv2.resize(displacement, (size, size), interpolation=cv2.INTER_CUBIC)
    return grid


def resample_image(image: NDArray, grid: NDArray) -> NDArray:
    """Sample `image` at `grid`, with the antialiasing that preprocessing applies."""
    steps = np.hypot(*(grid[0, -1] - grid[0, 0])), np.hypot(*(grid[-1, 0] - grid[0, 0]))
    sigma = 0.36 * np.sqrt((np.square(np.divide(steps, len(grid))) - 1).clip(1e-3))
    image = cv2.GaussianBlur(image, (0, 0), sigma[0], sigmaY=sigma[1])
    return cv2.remap(image, grid, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def resample_targets(targets: NDArray, grid: NDArray) -> NDArray:
    """Sample `targets`, of shape (rows, columns, channels), at `grid`; channels come first."""
    planes = np.ascontiguousarray(targets.transpose(2, 0, 1))
    return np.stack([cv2.remap(plane, grid, None, cv2.INTER_LINEAR) for plane in planes])


def normalize_window(image: NDArray, rng: Generator) -> NDArray:
    """Usually map the air and soft tissue of `image`, whose window is unknown, to their levels."""
    if rng.random() < 0.3 or not (image > 150).any():
        return image
    air = min(float(np.percentile(image[::3, ::3], 3)), AIR)
    tissue = float(np.percentile(image[image > 150][::7], 65))
    return (AIR + (image - air) * (SOFT_TISSUE_GREY - AIR) / (tissue - air)).clip(0, 255)


def project_radiograph(hu: NDArray, rng: Generator) -> NDArray:
    """Project the volume `hu` frontally or laterally: it shows lungs, but is not a CT slice."""
    projection = (hu[:, ::2, ::2] + 1000).clip(0).mean(axis=1 if rng.random() < 0.8 else 2)
    top, left = (rng.uniform(0, 0.16, 2) * projection.shape).astype(int)
    projection = projection[top // 2 :, left : projection.shape[1] - left].astype(np.float32)
    image = np.interp(projection, np.percentile(projection, (rng.uniform(0, 20), 99)), (0, 1))
    image = (255 * image ** rng.uniform(0.45, 1.2)).astype(np.float32)
    image = resize_image(image, _NON_CHEST_SIZE, _NON_CHEST_SIZE)
    detail = image - cv2.GaussianBlur(image, (0, 0), 8)
    return (image + rng.uniform(0, 2) * detail).clip(0, 255)


def sample_non_chest(rng: Generator) -> NDArray:
    """Return noise, a blank, or a synthetic head or limb with air pockets, drawn from `rng`."""
    shape, variant = (_NON_CHEST_SIZE, _NON_CHEST_SIZE), rng.random()
    if variant < 0.3:
        noise = generate_smooth_noise(shape, int(np.exp(rng.uniform(1.5, 5.4))), rng)
        return (rng.uniform(30, 240) + noise * rng.uniform(0, 110)).clip(0, 255)
    y, x = np.meshgrid(*[np.linspace(-1, 1, _NON_CHEST_SIZE)] * 2, indexing="ij")
    radius = np.hypot(x / rng.uniform(0.7, 1), y / rng.uniform(0.7, 1))
    radius = radius + 0.03 * generate_smooth_noise(shape, 6, rng)
    bone_radius = rng.uniform(0.75, 0.92)
    image = np.select(
        [radius < bone_radius, radius < 0.95, radius < 1], [SOFT_TISSUE_GREY, 255, 222], AIR
    )
    image = image.astype(np.float32) + 20 * (generate_smooth_noise(shape, 20, rng) > 1) * (
        radius < 1
    )
    if variant < 0.7:  # paired sinuses and mastoid cells
        half = generate_smooth_noise(shape, int(rng.integers(7, 18)), rng)
        pockets = (half + half[:, ::-1] > rng.uniform(1, 2.5)) & (radius < 0.88)
        septa = generate_smooth_noise(shape, 70, rng) > rng.uniform(0.3, 3)
        image[cv2.dilate(pockets.view(np.uint8), np.ones((5, 5), np.uint8)) > 0] = 255
        image[pockets & ~septa] = AIR
    elif variant < 0.9:
        image = add_bowel_gas(image, rng)
    return cv2.GaussianBlur(image, (0, 0), 0.8).astype(np.float32)
