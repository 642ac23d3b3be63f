"""Measure how involvement changes under simulated differences in scanner and protocol."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_covid_severity import Result, Scan, analyse
from napari_covid_severity.model.loading import Model

from .inference import compute_max_change
from .tables import format_table

_AIR_HU, _MIN_HU = -1000, -1350


def create_table(model: Model, results: Mapping[str, Result]) -> str:
    """Apply every variation to the scans of `results`, by name, and analyse them with `model`."""

    def format_change(result: Result, transform: Callable[[Result], Scan]) -> str:
        varied = analyse(transform(result), model=model, device="cpu")
        return f"{compute_max_change(result, varied):.1f}"

    rows = [
        (name, *(format_change(result, transform) for result in results.values()))
        for name, transform in VARIATIONS.items()
    ]
    title = "Largest change in a lung's involvement, in percentage points"
    return format_table(title, ("Variation", *results), rows)


def _replace_hu(scan: Scan, hu: NDArray[np.number], slice_scale: float = 1) -> Scan:
    affine = scan.affine @ np.diag([slice_scale, 1, 1, 1])
    return replace(scan, hu=hu, affine=affine, source_grid=None)


def _blur_slices(hu: NDArray[np.int16], sigma_pixels: float) -> NDArray[np.float32]:
    return ndimage.gaussian_filter(hu.astype(np.float32), (0, sigma_pixels, sigma_pixels))


def _thicken_slices(result: Result) -> Scan:
    scan, scale = result.scan, 8 / result.scan.spacing[0]
    edges = np.arange(int(len(scan.hu) / scale) + 1)[:, None] * scale
    weights = np.diff((edges - np.arange(len(scan.hu))).clip(0, 1), axis=0) / scale
    return _replace_hu(scan, np.tensordot(weights.astype(np.float32), scan.hu, 1), scale)


def _add_noise(result: Result) -> Scan:
    noise = np.random.default_rng(0).standard_normal(result.scan.hu.shape, np.float32)
    return _replace_hu(result.scan, (result.scan.hu + 50 * noise).clip(_MIN_HU))


def _sharpen_kernel(result: Result) -> Scan:
    hu = result.scan.hu
    return _replace_hu(result.scan, (2.0 * hu - _blur_slices(hu, 1)).clip(_MIN_HU))


def _soften_kernel(result: Result) -> Scan:
    return _replace_hu(result.scan, _blur_slices(result.scan.hu, 0.7))


def _crop_to_lungs(result: Result) -> Scan:
    rows, columns = (np.flatnonzero(result.lungs.any(axis=axes)) for axes in ((0, 2), (0, 1)))
    region = (slice(max(indices[0] - 6, 0), indices[-1] + 7) for indices in (rows, columns))
    return _replace_hu(result.scan, result.scan.hu[:, *region])


def _widen_field_of_view(result: Result) -> Scan:
    margins = (0, 0), (70, 70), (70, 70)
    return _replace_hu(result.scan, np.pad(result.scan.hu, margins, constant_values=_AIR_HU))


def _pad_corners(result: Result, padding_hu: int) -> Scan:
    """Fill the pixels outside a circular field of view."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in result.scan.hu.shape[1:]), indexing="ij")
    return _replace_hu(result.scan, np.where(np.hypot(x, y) > 1, padding_hu, result.scan.hu))


def _rotate_slices(result: Result) -> Scan:
    """Rotate in the axial plane, enlarging the image so that nothing is cropped."""
    hu = ndimage.rotate(result.scan.hu, 35, axes=(1, 2), order=1, cval=_AIR_HU)
    return _replace_hu(result.scan, hu)


def _simulate_prone(result: Result) -> Scan:
    """Move the table in front of the chest, where it is after a prone scan is reoriented."""
    hu = result.scan.hu.copy()
    tissue = ndimage.binary_opening(hu > -450, np.ones((1, 5, 5), bool)) | (result.lungs > 0)
    for image, mask in zip(hu, tissue, strict=True):
        body = ndimage.binary_dilation(ndimage.binary_fill_holes(mask), iterations=3)
        if len(rows := np.flatnonzero(body.any(axis=1))):
            mirrored_rows = (rows[0] + rows[-1] - np.arange(len(image))).clip(0, len(image) - 1)
            image[~body] = np.where(body, _AIR_HU, image)[mirrored_rows][~body]
    return _replace_hu(result.scan, hu)


def _join_lungs(result: Result) -> Scan:
    """Replace the anterior tissue between the lungs with lung, where they are within 15 mm."""
    scan, lungs = result.scan, result.lungs
    kernel = np.ones((1, 1, 2 * round(7.5 / scan.spacing[2]) + 3), bool)
    gap = ndimage.binary_dilation(lungs == 1, kernel) & ndimage.binary_dilation(lungs == 2, kernel)
    gap[:, round(ndimage.center_of_mass(lungs > 0)[1]) :] = False
    gap = ndimage.binary_dilation(gap, kernel)
    return _replace_hu(scan, np.where(gap, np.median(scan.hu[lungs > 0]), scan.hu))


VARIATIONS: dict[str, Callable[[Result], Scan]] = {
    "8 mm slices": _thicken_slices,
    "Noise of 50 HU": _add_noise,
    "Sharp kernel": _sharpen_kernel,
    "Soft kernel": _soften_kernel,
    "Tight field of view": _crop_to_lungs,
    "Wide field of view": _widen_field_of_view,
    "Padding of -3024 HU": partial(_pad_corners, padding_hu=-3024),
    "Padding of 0 HU": partial(_pad_corners, padding_hu=0),
    "Rotated by 35 degrees": _rotate_slices,
    "Prone": _simulate_prone,
    "Lungs touching anteriorly": _join_lungs,
}
