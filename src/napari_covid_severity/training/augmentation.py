"""Augmentations that simulate the scanners and the disease that the training data lacks.

Images are float32 in the lung window's 0..255, where one grey level is about 6 HU.
"""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..model.preprocessing import INPUT_SIZE, resize_image

SOFT_TISSUE_GREY = 235.0


def generate_smooth_noise(shape: tuple[int, ...], grid_size: int, rng: Generator) -> NDArray:
    """Return 2-D Gaussian noise of `shape`, upsampled from `grid_size` squared draws of `rng`."""
    coarse = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def augment_acquisition(
    image: NDArray, rng: Generator, strength: float = 1, size: int = INPUT_SIZE
) -> NDArray:
    """Randomly vary the reconstruction kernel, the resolution, the noise and the window.

    Args:
        image: Slice of shape (size, size).
        rng: Random generator.
        strength: Factor on the standard deviations of the gain, offset and gamma.
        size: Side of `image` in pixels.
    """
    selector, scale = rng.random(), size / INPUT_SIZE
    if selector < 0.2:
        image = cv2.GaussianBlur(image, (0, 0), scale * rng.uniform(0.3, 0.9))
    elif selector < 0.3:
        rows, columns = rng.integers(round(90 * scale), round(150 * scale), 2).tolist()
        image = resize_image(resize_image(image, rows, columns), size, size)
    elif selector < 0.55:
        blurred = cv2.GaussianBlur(image, (0, 0), scale * rng.uniform(0.6, 1.3))
        image = image + rng.uniform(0.3, 1.6) * (image - blurred)
    if rng.random() < 0.45:
        grid_size = int(rng.integers(round(100 * scale), size + 1))
        noise = generate_smooth_noise(image.shape, grid_size, rng)
        image = image + noise * rng.uniform(1, 11)
    gain, shift, gamma = rng.normal(0, strength * np.array([0.06, 5, 0.06])).tolist()
    image = ((image - 128) * (1 + gain) + 128 + shift).clip(0, 255)
    return 255 * (image / 255) ** float(np.exp(gamma))


def add_opacities(image: NDArray, lungs: NDArray, rng: Generator) -> tuple[NDArray, NDArray]:
    """Add synthetic ground glass and consolidation to the lungs.

    Args:
        image: 2-D slice.
        lungs: Boolean lung mask of the same shape.
        rng: Random generator.

    Returns:
        The new image, and the boolean mask of the opacities.
    """
    shape = image.shape
    depth = cv2.distanceTransform(lungs.view(np.uint8), cv2.DIST_L2, 3)
    field = generate_smooth_noise(shape, int(rng.integers(4, 14)), rng)
    field += 0.3 * generate_smooth_noise(shape, 36, rng) - depth * rng.uniform(0, 0.12)
    field += np.linspace(0, rng.uniform(0, 6), shape[0], dtype=np.float32)[:, None]
    field -= np.quantile(field[lungs], 1 - rng.uniform(0.03, 1))
    extent = (0.5 + field * rng.uniform(1.5, 6)).clip(0, 1)
    density = rng.uniform(0.3, 1.15) + 0.12 * generate_smooth_noise(shape, 9, rng) + 0.06 * field
    density += rng.uniform(0.01, 0.09) * generate_smooth_noise(shape, 100, rng)
    if rng.random() < 0.6:  # air bronchograms
        airways = np.abs(generate_smooth_noise(shape, 22, rng)) < 0.09
        density *= 1 - 0.7 * (airways & (generate_smooth_noise(shape, 26, rng) > 0.8) & (depth > 3))
    # Without dilation, a dark rim would reveal the pleura to the network.
    dilated_lungs = cv2.dilate(lungs.view(np.uint8), np.ones((5, 5), np.uint8))
    blend = cv2.GaussianBlur(
        (extent * density.clip(0.22, 1) * dilated_lungs).astype("f4"), (0, 0), 0.6
    )
    tissue_grey = (
        float(np.median(image[(image > 150) & ~lungs])) if (image > 150).any() else SOFT_TISSUE_GREY
    )
    return image + blend * (tissue_grey + 4 - image).clip(0), lungs & (field > 0)
