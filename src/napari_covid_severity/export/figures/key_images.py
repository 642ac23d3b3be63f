"""Selection and captions of the key images in a report."""

import numpy as np

from ...annotations import KeyImage
from ...measurement.regions import SIDE_NAMES, find_lung_span
from ...model.probability_maps import LEFT, RIGHT
from ...results.result import Result
from ...scan import Scan

AXIAL, CORONAL, SAGITTAL = range(3)
_DEFAULT_AXIAL_COUNT = 3
_MIN_CORONAL_LUNG_FRACTION = 0.6  # of the largest lung area; smaller sections show only the bases


def select_key_images(result: Result) -> list[KeyImage]:
    """Return the reader's key images in `result`, or default axial ones from apex to base.

    A coronal image is appended unless there is one already or the scan is a single slice.
    """
    key_images = list(result.opinion.report.key_images) or _select_axial_images(result)
    if result.scan.is_single_slice or any(image.plane == CORONAL for image in key_images):
        return key_images
    return [*key_images, _select_coronal_image(result)]


def _select_axial_images(result: Result) -> list[KeyImage]:
    """Select the slice with the largest lesion area in each zone, or else its middle slice."""
    apex, base = find_lung_span(result.predictions.lung_pixels.sum(axis=1))
    areas = result.predictions.lesion_pixels.sum(axis=1)
    zones = filter(len, np.array_split(np.arange(apex, base + 1), _DEFAULT_AXIAL_COUNT))
    # Trim each zone, so that two zones do not contribute adjacent slices.
    trimmed_zones = (zone[len(zone) // 5 : len(zone) - len(zone) // 5] for zone in zones)
    return [
        KeyImage(AXIAL, int(zone[areas[zone].argmax() if areas[zone].any() else len(zone) // 2]))
        for zone in trimmed_zones
    ]


def _select_coronal_image(result: Result) -> KeyImage:
    subsample = np.s_[:: len(result.lungs) // 60 + 1]
    lungs = result.lungs[subsample] > 0
    lung_areas = lungs.sum(axis=(0, 2))
    lesion_areas = (lungs & (result.predictions.lesions[subsample] > 0)).sum(axis=(0, 2))
    lesion_areas[lung_areas < _MIN_CORONAL_LUNG_FRACTION * lung_areas.max()] = 0
    return KeyImage(CORONAL, int((lesion_areas if lesion_areas.any() else lung_areas).argmax()))


def format_image_location(scan: Scan, key_image: KeyImage) -> str:
    """Format the location of `key_image` in `scan`: "axial image 79" or "coronal plane 250"."""
    if key_image.plane == AXIAL:
        return f"axial {scan.slice_name(key_image.position)}"
    return f"{'coronal' if key_image.plane == CORONAL else 'sagittal'} plane {key_image.position}"


def format_caption(result: Result, key_image: KeyImage) -> str:
    """Format the caption of `key_image` in `result`.

    A sagittal image has no left and right markers, so its caption names the lung.
    """
    location = format_image_location(result.scan, key_image).capitalize()
    if key_image.plane != SAGITTAL or not (lungs := result.lungs[:, :, key_image.position]).any():
        return location
    side = "right" if np.sum(lungs == RIGHT) >= np.sum(lungs == LEFT) else "left"
    return f"{location}, {SIDE_NAMES[side].lower()}"
