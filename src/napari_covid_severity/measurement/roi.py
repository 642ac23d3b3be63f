"""Length, area and density of the reader's rulers and elliptical ROIs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..annotations import RULER, Measurement
from ..scan import Scan


class DensityStatistics(NamedTuple):
    """Statistics of the voxels in an ROI, in HU."""

    mean: float
    standard_deviation: float


def get_slice_index(measurement: Measurement) -> int:
    """Return the index of the slice that contains `measurement`, along the axis of its plane."""
    return round(measurement.start[measurement.plane])


def measure_length_mm(scan: Scan, ruler: Measurement) -> float | None:
    """Return the length of `ruler`, or None if the spacing of `scan` is unknown."""
    return float(np.linalg.norm(_measure_box_mm(scan, ruler))) if scan.spacing_known else None


def measure_area_mm2(scan: Scan, ellipse: Measurement) -> float | None:
    """Return the area of `ellipse`, or None if the spacing of `scan` is unknown."""
    return float(np.pi / 4 * _measure_box_mm(scan, ellipse).prod()) if scan.spacing_known else None


def measure_density(scan: Scan, ellipse: Measurement) -> DensityStatistics:
    """Measure the voxels of `scan` centered inside `ellipse`, or the nearest if there are none."""
    image = np.moveaxis(scan.hu, ellipse.plane, 0)[get_slice_index(ellipse)]
    start, end = np.delete([ellipse.start, ellipse.end], ellipse.plane, axis=1)
    center, radii = (start + end) / 2, np.maximum(np.abs(end - start) / 2, 1e-6)
    rows, columns = (np.arange(image.shape[axis]) - center[axis] for axis in range(2))
    inside = np.add.outer((rows / radii[0]) ** 2, (columns / radii[1]) ** 2) <= 1
    inside[np.abs(rows).argmin(), np.abs(columns).argmin()] = True  # no-op unless it is empty
    values = image[inside]
    return DensityStatistics(float(values.mean()), float(values.std()))


def format_measurement(scan: Scan, measurement: Measurement) -> str:
    """Format a `measurement` of `scan`, as in "34.2 mm" or "mean -612 HU, SD 85, 140 mm²"."""
    if measurement.kind == RULER:
        length = measure_length_mm(scan, measurement)
        return "no scale" if length is None else f"{length:.1f} mm"
    density, area = measure_density(scan, measurement), measure_area_mm2(scan, measurement)
    text = f"mean {round(density.mean)} HU, SD {density.standard_deviation:.0f}"
    return text if area is None else f"{text}, {area:.0f} mm²"


def compute_outline(measurement: Measurement) -> NDArray[np.float64]:
    """Return the polyline of `measurement` in voxel coordinates, with shape (point_count, 3)."""
    endpoints = np.array([measurement.start, measurement.end])
    if measurement.kind == RULER:
        return endpoints
    angles = np.linspace(0, 2 * np.pi, 65)
    circle = np.insert([np.cos(angles), np.sin(angles)], measurement.plane, 0, axis=0).T
    return endpoints.mean(axis=0) + circle * (endpoints[1] - endpoints[0]) / 2


def _measure_box_mm(scan: Scan, measurement: Measurement) -> NDArray[np.float64]:
    size_mm = np.abs(np.subtract(measurement.end, measurement.start)) * scan.spacing
    return np.delete(size_mm, measurement.plane)
