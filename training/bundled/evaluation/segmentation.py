"""Compare predicted masks and heatmaps with the ground truth."""

from collections.abc import Iterator, Sequence

import numpy as np

from napari_covid_severity import Result
from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.training.metrics import compute_dice

from ...public_data import MaskedStack
from .tables import format_mean, format_table

type Case = tuple[MaskedStack, Result]

# A large lesion exceeds both this fraction of the slice's lung and this pixel count.
_LARGE_LESION_FRACTION, _LARGE_LESION_PIXELS = 0.05, 100
_MAX_THIN_SLICE_MM = 3.0
_HEADINGS = (
    *("Scan", "Grade", "Worse lung", "Lung slices above CT-0"),
    *("Lesion Dice", "Lung Dice", "Effusion"),
)


def create_table(volumes: Sequence[Case], slices: Sequence[Case]) -> str:
    """Report one row for each of `volumes` and one for all `slices`, followed by notes."""
    rows, lesion_scores = [], []
    for stack, result in volumes:
        lesion_dice = ""
        if stack.lesions is not None and stack.lesions.any():
            lesion_scores.append(compute_dice(result.lesions, stack.lesions))
            lesion_dice = f"{lesion_scores[-1]:.3f}"
        grades = result.model_classes
        max_percent = max(percent or 0 for percent in result.involvement_percent.values())
        effusion_ml = result.predictions.effusion_pixels.sum() * (result.voxel_ml or np.nan)
        rows.append(
            (
                *(stack.name, result.grade or "none", f"{max_percent:.1f}%"),
                f"{np.sum(grades > 0)} of {np.sum(grades >= 0)}",
                *(lesion_dice, _format_lung_dice(stack, result), f"{effusion_ml:.0f} mL"),
            )
        )
    rows.append(_create_slice_row(slices))
    mean_dice = format_mean(lesion_scores, range(len(lesion_scores)), ".3f")
    hits = [(hit, case[0].patient) for case in volumes for hit in _check_heatmap_peaks(*case)]
    hit_rate = format_mean([hit for hit, _ in hits], [patient for _, patient in hits], ".0%")
    notes = [
        f"Mean lesion Dice over the volumes is {mean_dice}.",
        *(note for case in volumes for note in _create_notes(*case)),
        f"Grad-CAM's peak lies on a ground-truth lesion in {hit_rate} of the {len(hits)} slices "
        "with a large one.",
    ]
    return format_table("Segmentation", _HEADINGS, rows) + "\n\n" + "\n".join(notes)


def _format_lung_dice(stack: MaskedStack, result: Result) -> str:
    if stack.lungs is None:
        return ""
    text = f"{compute_dice(result.lungs, stack.lungs):.3f}"
    if stack.lungs.max() == 2:
        right, left = (compute_dice(result.lungs == side, stack.lungs == side) for side in (1, 2))
        text += f" (right {right:.3f}, left {left:.3f})"
    return text


def _create_slice_row(slices: Sequence[Case]) -> tuple[str, ...]:
    lesion_scores, lung_scores, effusion_scores, effusion_patients = [], [], [], []
    false_positive_count = 0
    for stack, result in slices:
        assert stack.lesions is not None and stack.lungs is not None and stack.effusion is not None
        lesion_scores.append(compute_dice(result.lesions, stack.lesions))
        lung_scores.append(compute_dice(result.lungs, stack.lungs))
        effusion = result.predictions.get_effusion()
        if stack.effusion.any():
            effusion_scores.append(compute_dice(effusion, stack.effusion))
            effusion_patients.append(stack.patient)
        else:
            false_positive_count += bool(effusion.any())
    patients = [stack.patient for stack, _ in slices]
    return (
        *(f"{len(slices)} single slices", "", "", ""),
        *(format_mean(scores, patients, ".3f") for scores in (lesion_scores, lung_scores)),
        f"Dice {format_mean(effusion_scores, effusion_patients, '.3f')} on the "
        f"{len(effusion_scores)} with one; false positive on {false_positive_count} of the other "
        f"{len(slices) - len(effusion_scores)}",
    )


def _create_notes(stack: MaskedStack, result: Result) -> Iterator[str]:
    if stack.tumour is not None:
        fraction = result.lesions[stack.tumour].mean()
        yield f"{fraction:.0%} of the ground-truth tumour in {stack.name} is counted as lesion."
    if stack.spacing[0] <= _MAX_THIN_SLICE_MM and result.mask_grade != GRADES[0]:
        lesion = result.lesions > 0
        is_isolated = (lesion[1:-1] != lesion[:-2]) & (lesion[1:-1] != lesion[2:])
        fraction = is_isolated.sum() / max(lesion.sum(), 1)
        yield (
            f"In {stack.name}, at {stack.spacing[0]:.1f} mm, {fraction:.1%} of the lesion differs "
            "from both neighbouring slices."
        )


def _check_heatmap_peaks(stack: MaskedStack, result: Result) -> list[bool]:
    """Return whether the peak is on lesion, per slice with a large one. An empty map misses."""
    if stack.lesions is None:
        return []
    lung_pixels = result.predictions.lung_pixels.sum(axis=1)
    min_pixels = np.maximum(_LARGE_LESION_FRACTION * lung_pixels, _LARGE_LESION_PIXELS)
    indices = np.flatnonzero(stack.lesions.sum(axis=(1, 2)) > min_pixels)
    pairs = zip(result.heat(indices=indices), stack.lesions[indices], strict=True)
    return [bool(heatmap.any() and truth.flat[heatmap.argmax()]) for heatmap, truth in pairs]
