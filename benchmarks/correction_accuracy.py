"""Measure the accuracy of the segmentation editing tools on real scans.

Usage: python -m benchmarks.correction_accuracy DATA, the directory of the labelled public data.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from napari_covid_severity import Result, analyse, read_scan
from napari_covid_severity.editing import brush
from napari_covid_severity.editing.brush import (
    BrushStroke,
    NothingToPaintError,
    Patch,
    compute_side_map,
)
from napari_covid_severity.editing.interpolation import interpolate_strokes
from napari_covid_severity.editing.region_growing import grow_region
from napari_covid_severity.scan.readers.masks import read_mask

from .timing import print_table

# The first two are validation scans. The third has the largest ground-truth solid mass.
_MASK_SUFFIXES = {"corona002": "lesion", "corona008": "lesion", "lung1-002": "tumour"}
_MAX_LESION_COUNT, _OUTSIDE_CLICK_COUNT = 6, 20


def find_innermost_voxel(mask: NDArray[np.bool_], spacing: tuple[float, ...]) -> NDArray[np.int_]:
    """Return the voxel of `mask` that is furthest from its boundary, given `spacing` in mm."""
    patch = Patch.from_volume(mask)
    assert patch
    depth = ndimage.distance_transform_edt(np.pad(patch.mask, 1), spacing)
    return np.add(np.unravel_index(depth.argmax(), depth.shape), patch.corner) - 1


def _grow_mask(result: Result, lungs: NDArray[np.uint8], voxel: NDArray) -> NDArray[np.bool_]:
    """Return an empty mask if the click is rejected."""
    mask = np.zeros(lungs.shape, bool)
    try:
        patch = grow_region(result.scan.hu, lungs, result.scan.spacing, voxel)
    except NothingToPaintError:
        return mask
    mask[patch.bounding_box] = patch.mask
    return mask


def _evaluate_region_growing(result: Result, truth: NDArray[np.bool_]) -> Iterator[str]:
    """Click once inside each of the largest lesions, then in soft tissue outside the lungs."""
    spacing, components = result.scan.spacing, ndimage.label(truth)[0]
    voxel_ml, sizes = np.prod(spacing) / 1000, np.bincount(components[truth])
    labels = np.argsort(-sizes)[:_MAX_LESION_COUNT]
    lesions = [components == label for label in labels if sizes[label] * voxel_ml >= 1]
    outside = (result.lungs == 0) & ~truth
    yield str(len(lesions))
    for is_missed in (False, True):
        masks = [
            _grow_mask(
                result,
                np.where(lesion & is_missed, 0, result.lungs),
                find_innermost_voxel(lesion, spacing),
            )
            for lesion in lesions
        ]
        recall = np.mean([mask[lesion].mean() for mask, lesion in zip(masks, lesions, strict=True)])
        precision = np.mean([truth[mask].mean() for mask in masks if mask.any()])
        leak_ml = max(np.count_nonzero(mask & outside) for mask in masks) * voxel_ml
        yield (
            f"recall {recall:.0%}, precision {precision:.0%}, {leak_ml:.0f} mL outside, "
            f"{sum(not mask.any() for mask in masks)} rejected"
        )
    distance_mm = ndimage.distance_transform_edt(outside, spacing)
    is_candidate = (distance_mm > 6) & (distance_mm < 30) & (np.abs(result.scan.hu - 30) < 90)
    clicks = np.random.default_rng(0).choice(np.argwhere(is_candidate), _OUTSIDE_CLICK_COUNT)
    rejected_count = sum(not _grow_mask(result, result.lungs, voxel).any() for voxel in clicks)
    yield f"{rejected_count} of {_OUTSIDE_CLICK_COUNT}"


def _evaluate_side_assignment(result: Result) -> str:
    """Erase and repaint each lobe and lung, and return the lowest accuracy of the side."""
    assert result.lobes is not None
    hu, lungs = result.scan.hu, result.lungs
    regions = [*(result.lobes == label for label in range(1, 6)), lungs == 1, lungs == 2]
    accuracy = min((compute_side_map(hu, lungs * ~mask) == lungs)[mask].mean() for mask in regions)
    return f"{accuracy:.1%}"


def _evaluate_interpolation(path: Path, gap_mm: int) -> Iterator[float]:
    """Yield each lobe's Dice between two ground-truth slices, `gap_mm` apart around its centre."""
    image = nib.as_closest_canonical(nib.load(path))
    lobes, spacing = np.asarray(image.dataobj).T, image.header.get_zooms()[::-1]
    for lobe in (lobes == label for label in range(1, 6)):
        first = round(ndimage.center_of_mass(lobe)[0] - gap_mm / spacing[0] / 2)
        last, filled = first + round(gap_mm / spacing[0]), np.zeros_like(lobe)
        ends = (Patch.from_volume(lobe[n : n + 1], (n, 0, 0)) for n in (first, last))
        strokes = [BrushStroke(brush.LUNG_AND_LESION, end) for end in ends if end]
        for _, patch in interpolate_strokes(strokes, lobe, lobe, spacing):
            filled[patch.bounding_box] |= patch.mask
        yield 2 * np.sum(filled & lobe) / (filled.sum() + lobe[first + 1 : last].sum())


def main(data_directory: Path) -> None:
    """Print the accuracy tables of docs/correcting.md, from the scans in `data_directory`."""
    rows = []
    for name, suffix in _MASK_SUFFIXES.items():
        result = analyse(read_scan(data_directory / "volumes" / f"{name}_ct.nii.gz"))
        truth = read_mask(data_directory / "volumes" / f"{name}_{suffix}.nii.gz", result.scan) > 0
        growing_cells = _evaluate_region_growing(result, truth)
        rows.append((name, *growing_cells, _evaluate_side_assignment(result)))
    headings = "Scan", "Lesions", "In the lung", "In missed lung", "Outside clicks rejected", "Side"
    print_table(headings, rows)
    paths, rows = sorted((data_directory / "lobes").glob("*[49]_lobes.nii.gz")), []
    for gap_mm in (20, 40):
        scores = [dice for path in paths for dice in _evaluate_interpolation(path, gap_mm)]
        rows.append((gap_mm, len(scores), f"{np.mean(scores):.2f}", f"{min(scores):.2f}"))
    print_table(("Gap, mm", "Lobes", "Mean Dice", "Lowest"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
