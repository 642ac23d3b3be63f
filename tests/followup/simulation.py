"""Simulated follow-up scans: a different inspiration, and synthetic disease progression."""

import numpy as np
from scipy import ndimage

from napari_covid_severity import Scan


def simulate_scaling(scan):
    """Enlarge `scan` by 7% along every axis, and translate it."""
    return _warp_scan(scan, lambda z, y, x: ((z - 6) / 1.07, (y - 4) / 1.07, (x + 5) / 1.07))


def simulate_deeper_inspiration(scan, seed=0):
    """Deform `scan` as by a deeper inspiration, and add noise generated from `seed`.

    The bases descend by up to 3 cm, most posteriorly, and the anterior wall rises. The patient is
    rolled by 4 degrees, and the lungs have a 3 mm sinusoidal deformation and a lower density.
    """

    def transform(z, y, x):
        depth = ((z + 100) / 200).clip(0, 1)
        z = z - depth**2 * (22 + y.clip(-80, 80) / 10) + 3 * np.sin(x / 35)
        y = y + 0.06 * (80 - y).clip(0) * (0.5 + depth / 2) + 3 * np.sin(z / 30)
        x = x * (1 - 0.04 * depth) + 3 * np.sin(y / 30)
        return z, y + 0.07 * x, x - 0.07 * y + 6

    warped = _warp_scan(scan, transform)
    density_loss = np.interp(warped.hu, [-1000, -800, -500, -100], [0, 25, 45, 0])
    noise = np.random.default_rng(seed).normal(0, 12, warped.hu.shape)
    return Scan((warped.hu - density_loss + noise).clip(-1024), warped.affine)


def _warp_scan(scan, transform):
    """Resample onto 10% more slices. `transform` maps output to input mm, both from the center."""
    count, rows, columns = scan.hu.shape
    hu = np.empty((round(1.1 * count), rows, columns), np.int16)
    spacing, center = np.array(scan.spacing), (np.array(scan.hu.shape) - 1) / 2
    y, x = (np.indices((rows, columns)) - center[1:, None, None]) * spacing[1:, None, None]
    for index, image in enumerate(hu):
        z = np.full_like(y, (index - (len(hu) - 1) / 2) * spacing[0])
        voxels = [mm / spacing[axis] + center[axis] for axis, mm in enumerate(transform(z, y, x))]
        ndimage.map_coordinates(scan.hu, voxels, image, order=1, mode="nearest")
    return Scan(hu, scan.affine)


def simulate_progression(result):
    """Add ground glass to the scan of `result`.

    Returns:
        The new scan and the labels of the added disease: 1 for a 5 mm rim around the lesions of
        the worse lung, and 2 for a sphere of 25 mm radius in the other lung's largest normal part.
    """
    scan, lesion = result.scan, result.lesions > 0
    worse = 1 + (result.involvement_percent["left"] > result.involvement_percent["right"])
    box = ndimage.find_objects((result.lungs > 0).view(np.uint8))[0]
    lungs, added = result.lungs[box] * ~lesion[box], np.zeros_like(result.lungs)
    distance = ndimage.distance_transform_edt(~lesion[box], scan.spacing)
    added[box][(lungs == worse) & (distance <= 5)] = 1
    depth = ndimage.distance_transform_edt(np.pad(lungs == 3 - worse, 1), scan.spacing)
    center = np.array(np.unravel_index(depth.argmax(), depth.shape)) - 1
    axes = np.ogrid[tuple(map(slice, distance.shape))]
    squares = sum(((a - c) * mm) ** 2 for a, c, mm in zip(axes, center, scan.spacing, strict=True))
    added[box][(lungs == 3 - worse) & (squares <= 25**2)] = 2
    return Scan(np.where(added, 0.6 * scan.hu + 16, scan.hu), scan.affine), added
