"""A synthetic chest CT for demonstrations and tests. It is unsuitable for measuring accuracy."""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from .geometry import Array
from .volume import Scan
from .watermark import mark_as_synthetic

SAMPLE_NAME = "Synthetic chest (not a patient)"
_EXTENT_MM = np.array([300.0, 380.0, 380.0])


def synthetic_scan(
    shape: tuple[int, int, int] = (60, 256, 256),
    right: float = 0.38,
    left: float = 0.12,
    *,
    marked: bool = True,
) -> Scan:
    """Generate a chest scan with lesions.

    Args:
        shape: (slice_count, row_count, column_count).
        right: Involved fraction of the right lung, 0..1.
        left: Involved fraction of the left lung, 0..1.
        marked: Add the watermark, by which support sets reject its slices. Tests disable it.
    """
    hu, _, _ = generate_chest(shape, right, left, seed=0)
    if marked:
        mark_as_synthetic(hu)
    z_mm, y_mm, x_mm = _EXTENT_MM / shape
    affine = np.array([[0, 0, -x_mm, 190], [0, -y_mm, 0, 190], [-z_mm, 0, 0, 0], [0, 0, 0, 1]])
    return Scan(hu, affine, source=SAMPLE_NAME)


def generate_chest(
    shape: tuple[int, int, int], right: float, left: float, seed: int
) -> tuple[NDArray[np.int16], NDArray[np.uint8], NDArray[np.bool_]]:
    """Generate a chest volume with its ground truth, on axes inferior, posterior, left.

    Args:
        shape: (slice_count, row_count, column_count).
        right: Involved fraction of the right lung, 0..1.
        left: Involved fraction of the left lung, 0..1.
        seed: Seed for the body size, lesions, vessels and noise.

    Returns:
        The HU, the lung labels (1 right, 2 left) and the lesion mask, each of `shape`.
    """
    rng = np.random.default_rng(seed)
    # Millimetres from the centre of the chest.
    extents = zip(_EXTENT_MM, shape, strict=True)
    axes = (np.linspace(-mm / 2, mm / 2, size, dtype="f4") for mm, size in extents)
    z, y, x = np.meshgrid(*axes, indexing="ij", sparse=True)
    x, y = x * np.float32(rng.uniform(0.95, 1.08)), y * np.float32(rng.uniform(0.92, 1.1))

    def ellipse(centre_x: float, centre_y: float, radius_x: float, radius_y: float) -> Array:
        return ((x - centre_x) / radius_x) ** 2 + ((y - centre_y) / radius_y) ** 2 + 0 * z

    hu = np.full(shape, -1000, np.float32)
    outline = np.abs(x / 172) ** 2.5 + np.abs(y / 122) ** 2.5 + 0 * z
    hu[outline < 1] = -100
    hu[outline < 0.82] = 45
    hu[(np.abs(y - 142 + x**2 / 1500) < 2) & (outline > 1)] = 200  # the CT table

    taper = np.sqrt(((z + 135) / 130).clip(1e-4, 1))
    rib_cage = np.abs(x / (55 + 85 * taper)) ** 2.3 + np.abs(y / (30 + 64 * taper)) ** 2.3
    ribs = (np.abs(rib_cage - 1.17) < 0.07) & (np.sin((z + 0.45 * y) / 4.2) > 0.35)
    hu[ribs] = 600
    heart = ellipse(20, -28, 62, 54) + ((z - 45) / 75) ** 2 < 1
    mediastinum = (ellipse(0, 0, 24, 105) < 1) | (ellipse(24, 36, 16, 16) < 1) | heart
    spine = ellipse(0, 66, 30, 34) < 1
    diaphragm = z > 80 + 12 * (x > 0) + ((np.abs(x) - 65) ** 2 + (y + 15) ** 2) / 190
    is_lung = (rib_cage < 1) & (z > -135) & (z < 138) & ~mediastinum & ~spine & ~diaphragm
    sigma = (0, *(4 / (_EXTENT_MM / shape)[1:]))
    is_lung = ndimage.gaussian_filter(is_lung.astype("f4"), sigma) > 0.5
    lungs = (is_lung * np.where(x < 0, 1, 2)).astype(np.uint8)

    hu[ellipse(0, 64, 19, 17) < 1] = 350
    hu[ellipse(0, 92, 8, 8) < 1] = 20
    bronchus_x = ((z + 45) * 0.7).clip(0)
    hu[((np.abs(x) - bronchus_x) ** 2 + (y - 5) ** 2 < 64) & (z < -15)] = -990  # airways
    hu[is_lung] = (-860 + 0.25 * y + 0 * hu)[is_lung]

    lesions = np.zeros(shape, bool)
    lesion_score = _generate_noise(shape, 9, rng) + 1.6 * rib_cage + y / 90
    for label, fraction in ((1, right), (2, left)):
        if fraction > 0:
            threshold = np.quantile(lesion_score[lungs == label], 1 - fraction)
            severity = np.where(lungs == label, lesion_score - threshold, -1)
            lesions |= severity > 0
            hu += np.interp(severity, [-0.1, 0.1, 1, 2], [0, 300, 430, 760]).astype("f4")
    hu += is_lung * _generate_noise(shape, 60, rng) * (12 + 45 * lesions)
    hu = np.where(is_lung, np.maximum(hu, -900 + 900 * _generate_vessels(shape, rng)), hu)
    hu = ndimage.gaussian_filter(hu, (0, 0.6, 0.6)) + 12 * rng.standard_normal(shape, "f4")
    return hu.clip(-1024, 3071).astype(np.int16), lungs, lesions


def _generate_noise(shape: tuple[int, ...], size: int, rng: np.random.Generator) -> Array:
    """Upsample Gaussian noise from `size` points per axis to `shape`."""
    coarse = ndimage.zoom(rng.standard_normal((size,) * 3, "f4"), (shape[0] / size, 1, 1))
    return np.stack([cv2.resize(p, shape[:0:-1], interpolation=cv2.INTER_CUBIC) for p in coarse])


def _generate_vessels(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Grow a branching tree from each hilum, with intensities 0..1."""
    canvas = np.zeros(shape, np.uint8)
    voxels_per_mm = shape / _EXTENT_MM
    branches = [
        (np.array([-5.0, 10, 28 * side]), rng.normal((0, 0, side * 0.9), (1, 0.7, 0.3)), 4.5)
        for side in (-1, 1)
        for _ in range(14)
    ]
    while branches:
        start, direction, width = branches.pop()
        direction = direction / np.linalg.norm(direction)
        points = start + direction * np.linspace(0, rng.uniform(16, 32), 16)[:, None]
        for index, row, column in ((points + _EXTENT_MM / 2) * voxels_per_mm).astype(int).tolist():
            if 0 <= index < shape[0]:
                radius = int(width / 2 * voxels_per_mm[2])
                cv2.circle(canvas[index], (column, row), radius, min(255, int(width * 110)), -1)
        if width > 1.2:
            branches += [(points[-1], rng.normal(direction, 0.4), width * 0.7) for _ in range(2)]
    return canvas / np.float32(255)
