"""Evaluate on synthetic severe disease. Training uses other generators."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_covid_severity import Result, Scan, analyse
from napari_covid_severity.classification.grades import GRADES, percent_to_grade
from napari_covid_severity.model.loading import Model

from .tables import format_table

_TISSUE_HU = 35


class SyntheticScan(NamedTuple):
    """A named scan, and the true involvement of its right and left lung."""

    name: str
    scan: Scan
    percents: tuple[float, float]


def create_table(model: Model, healthy_results: Mapping[str, Result]) -> str:
    """Report the errors of `model` on severe variants of `healthy_results`, by scan name."""
    cells = defaultdict(list)
    accurate_count = undergraded_count = 0
    for seed, healthy in enumerate(healthy_results.values()):
        for name, scan, true_percents in generate_severe_scans(healthy, seed):
            result = analyse(scan, model=model, device="cpu")
            percents = [result.involvement_percent[side] or 0 for side in ("right", "left")]
            error = max(np.subtract(percents, true_percents).tolist(), key=abs)
            cells[name].append(f"{error:+z.0f}" if result.grade else "no grade")
            if result.grade:
                true_grade = percent_to_grade(max(true_percents))
                accurate_count += abs(error) <= 10
                undergraded_count += GRADES.index(result.grade) <= true_grade - 2
    table = format_table(
        "Synthetic severe disease: the larger of the two lungs' errors, in percentage points",
        ("Disease", *healthy_results),
        [(name, *row) for name, row in cells.items()],
    )
    return (
        f"{table}\n\n{accurate_count} of {len(cells) * len(healthy_results)} synthetic scans are "
        f"graded and within 10 percentage points; {undergraded_count} are two or more grades too "
        "low."
    )


def generate_severe_scans(healthy: Result, seed: int = 0) -> Iterator[SyntheticScan]:
    """Yield ten variants of a scan, each with another pattern of severe disease.

    Args:
        healthy: Result of a scan without pneumonia. Its predicted lungs are the ground truth.
        seed: Seed of the lesions' shapes and noise.
    """
    rng, hu, spacing = np.random.default_rng(seed), healthy.scan.hu, healthy.scan.spacing
    right, left = healthy.lungs == 1, healthy.lungs == 2
    both = right | left
    z, y, x = (axis * mm for axis, mm in zip(np.indices(both.shape, "f4"), spacing, strict=True))
    coarse_noise = rng.standard_normal((7, 9, 9), np.float32)
    noise = ndimage.zoom(coarse_noise, np.divide(both.shape, coarse_noise.shape), order=1)
    oblique = z + 1.2 * y + 12 * noise  # increases across a major fissure
    depth = ndimage.distance_transform_edt(both, spacing)
    centre = np.array(ndimage.center_of_mass(right)) * spacing
    radius = np.sqrt((z - centre[0]) ** 2 + (y - centre[1] - 15) ** 2 + (x - centre[2]) ** 2)
    gradient = np.interp(y, np.quantile(y[both], (0.3, 0.75)), (0.35, 1))
    lower_lobes = _select_top(oblique, right, 0.5) | _select_top(oblique, left, 0.45)
    # Each pattern is a region, and the fraction of its air that becomes tissue.
    patterns: dict[str, tuple[NDArray[np.bool_], NDArray[np.floating] | float]] = {
        "Faint diffuse ground glass": (both, 0.3),
        "Mottled ground glass": (_select_top(noise, both, 0.85), 0.5 + 0.08 * noise),
        "Peripheral ground glass": (_select_top(3 * noise - depth, both, 0.65), 0.45),
        "Anteroposterior density gradient": (_select_top(y + 10 * noise, both, 0.85), gradient),
        "Both lower lobes consolidated": (lower_lobes, 1.0),
        "Left upper lobe consolidated": (_select_top(-oblique, left, 0.55), 1.0),
        "Both bases consolidated": (_select_top(z + 10 * noise, both, 0.6), 1.0),
        "Right base consolidated": (_select_top(z - 0.3 * x + 8 * noise, right, 0.65), 1.0),
        "Large round mass": (_select_top(6 * noise - radius, right, 0.45), 1.0),
        "Left lung consolidated": (left, 1.0),
    }
    for name, (region, tissue_fraction) in patterns.items():
        involved = region | (healthy.lesions > 0)
        percents = 100 * involved[right].mean(), 100 * involved[left].mean()
        dilated = ndimage.binary_dilation(region, np.ones((1, 3, 3))).astype(np.float32)
        weight = tissue_fraction * ndimage.gaussian_filter(dilated, (0, 0.7, 0.7)) * (hu < 0)
        tissue_hu = _TISSUE_HU + 15 * rng.standard_normal(hu.shape, np.float32)
        diseased_hu = (hu + weight * (tissue_hu - hu)).astype(np.int16)
        yield SyntheticScan(name, replace(healthy.scan, hu=diseased_hu), percents)


def _select_top(
    scores: NDArray[np.floating], mask: NDArray[np.bool_], fraction: float
) -> NDArray[np.bool_]:
    """Return the `fraction` of `mask` that has the highest `scores`."""
    return mask & (scores > np.quantile(scores[mask], 1 - fraction))
