"""The findings of a result as report text."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ...annotations import KeyImage
from ...classification.grades import GRADES
from ...classification.prototypes import Prototypes
from ...lobes.estimation import LOBE_NAMES
from ...measurement.consolidation import CONSOLIDATION_HU
from ...measurement.regions import REGION_NAMES, SIDE_NAMES, Regions, measure_regions
from ...measurement.roi import format_measurement, get_slice_index
from ...results.result import SIDES, Result
from ...results.signature import get_mask_model
from ...scan import Scan
from ...signing import is_signed
from ..anonymization import anonymize_result
from ..figures.key_images import format_image_location
from .report import format_report_lines
from .tables import format_amount

RESEARCH_ONLY = "For research only; not a medical device."


def format_scan_grade(result: Result) -> str:
    """Format the scan grade of `result` with its source, or the reason that it has none."""
    if result.mask_grade:
        measured = f"{result.mask_grade}, from the segmentation of the worse lung"
    else:
        measured = f"none, because {result.no_grade_reason}"
    if result.reader_grade:
        return f"{result.reader_grade}, the reader's (measured: {measured})"
    return measured


def format_summary(
    result: Result, source: str | None = None, regions: Regions | None = None
) -> str:
    """Format a multi-line summary for a terminal.

    Args:
        result: Result to summarize.
        source: Text of the first line. Defaults to the scan's source path.
        regions: Regional measurements. If given, the CT severity score is included.
    """
    lines = [source or result.scan.source, f"Scan grade: {format_scan_grade(result)}"]
    for side in SIDES:
        if (percent := result.involvement_percent[side]) is not None:
            volume = f" ({result.involvement_ml[side]:.0f} mL)" if result.involvement_ml else ""
            lines.append(f"{SIDE_NAMES[side] + ':':11} {percent:5.1f}% involved{volume}")
    lines += describe_effusion(result)
    counts = Counter(slice_result.grade for slice_result in result.slices)
    grades = (grade for grade in (*result.prototypes.classes, None) if counts[grade])
    histogram = ", ".join(f"{counts[grade]} {grade or 'without lung'}" for grade in grades)
    lines.append(f"Slice grades: {histogram}")
    if regions and regions.severity_score is not None:
        lines.append(describe_severity_score(regions))
    lines += format_report_lines(result, regions)
    return "\n  ".join([*lines, *(f"Warning: {warning}" for warning in result.warnings)])


def findings_paragraph(
    result: Result, regions: Regions | None = None, *, anonymous: bool = False
) -> str:
    """Return the findings as one paragraph, to paste into a report.

    Args:
        result: Result to describe.
        regions: Regional measurements of `result`. Defaults to `measure_regions(result)`.
        anonymous: Whether to redact header text, such as a series description, in warnings.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> print(findings_paragraph(analyse(synthetic_scan())))
    Scan grade: CT-2, ... Right lung: ...% involved ...
    """
    regions = regions or measure_regions(result)
    result = anonymize_result(result) if anonymous else result
    sentences = [f"Scan grade: {format_scan_grade(result)}."]
    for side in SIDES:
        if (region := regions[side]).involvement_percent is not None:
            sentence = f"{SIDE_NAMES[side]}: {region.involvement_percent:.1f}% involved"
            if region.lung_ml is not None:
                sentence += f" ({region.involvement_ml:.0f} of {region.lung_ml:.0f} mL)"
            sentences.append(f"{sentence}.")
    if pattern := describe_pattern(result, regions):
        sentences += [*pattern, _describe_lobes(regions) or _describe_worst_zone(regions)]
    elif regions["both"].involvement_percent:
        floor_percent = result.predictions.model.settings.floor_percent
        sentences.append(f"Involvement under {floor_percent:g}% of a lung is graded CT-0.")
    if (mean_hu := regions["both"].lung_mean_hu) is not None:
        sentences.append(f"The lungs' mean density is {mean_hu:.0f} HU.")
    sentences += [describe_severity_score(regions), *describe_effusion(result)]
    sentences += describe_measurements(result)
    sentences += [*describe_reader_changes(result, regions), *get_report_warnings(result)]
    return " ".join(filter(None, [*sentences, RESEARCH_ONLY]))


def get_report_warnings(result: Result) -> list[str]:
    """Return the warnings of `result` that belong in its report, and the slices to check.

    A signed report shows no slice grades, so it omits warnings about the support set.
    """
    if is_signed(result):
        result = replace(result, prototypes=Prototypes.from_model(result.predictions.model))
    return result.cautions + describe_slices_to_check(result)


def _has_pattern(result: Result, regions: Regions) -> bool:
    return bool(regions["both"].involvement_percent) and result.mask_grade != GRADES[0]


def describe_pattern(result: Result, regions: Regions) -> list[str]:
    """Describe the composition and distribution of the opacities in both lungs.

    Args:
        result: Result to describe. One measured as CT-0 has no sentences.
        regions: Regional measurements of `result`.
    """
    if not _has_pattern(result, regions):
        return []
    both = regions["both"]
    threshold = f" ({CONSOLIDATION_HU} HU or more)" * (regions.consolidation_split == "density")
    sentences = [
        f"Opacities are {both.ground_glass_percent:.0f}% ground glass and "
        f"{both.consolidation_percent:.0f}% consolidation{threshold}, with a mean density of "
        f"{both.lesion_mean_hu:.0f} HU.",
        f"Consolidation fills {both.consolidation_of_lung_percent:.1f}% of the lungs.",
    ]
    if distribution := " and ".join(_describe_distribution(regions)):
        sentences.append(f"Opacities are {distribution}, where a uniform distribution gives 50%.")
    return sentences


def describe_pattern_briefly(result: Result, regions: Regions) -> str:
    """Describe the lung density and the opacity pattern in up to two short lines.

    Args:
        result: Result to describe.
        regions: Regional measurements of `result`.
    """
    both = regions["both"]
    lungs = "" if both.lung_mean_hu is None else f"Lungs: {both.lung_mean_hu:.0f} HU"
    if not _has_pattern(result, regions):
        return lungs
    pattern = ", ".join([f"{both.lesion_mean_hu:.0f} HU", *_describe_distribution(regions)])
    return f"{lungs}, {both.consolidation_of_lung_percent:.1f}% consolidated\nOpacities: {pattern}"


def _describe_distribution(regions: Regions) -> list[str]:
    both = regions["both"]
    percents = {"peripheral": both.peripheral_percent, "posterior": both.posterior_percent}
    return [f"{percent:.0f}% {name}" for name, percent in percents.items() if percent is not None]


def _describe_lobes(regions: Regions) -> str:
    phrases = [
        f"{name.lower().removesuffix(' lobe')} {percent:.1f}%"
        for key, name in LOBE_NAMES.items()
        if regions.has_lobes and (percent := regions[key].involvement_percent) is not None
    ]
    noun = "estimated lobe" if regions.lobes_estimated else "lobe"
    return f"Involvement by {noun}: {', '.join(phrases)}." if phrases else ""


def _describe_worst_zone(regions: Regions) -> str:
    if not (keys := [key for key in regions.by_key if key not in SIDES]):
        return ""
    percents = {REGION_NAMES[key].lower(): regions[key].involvement_percent or 0 for key in keys}
    name = max(percents, key=percents.__getitem__)
    return f"The {name} is the most involved ({percents[name]:.1f}%)."


def describe_consolidation_rule(regions: Regions) -> str:
    """Describe how `regions` divides opacities into ground glass and consolidation."""
    if regions.consolidation_split == "network":
        return "The model divides opacities into ground glass and consolidation."
    return f"Opacities of {CONSOLIDATION_HU} HU or more are consolidation, the rest ground glass."


def describe_severity_score(regions: Regions) -> str:
    """State the CT severity score of `regions`, or why there is none."""
    if regions.severity_score is None:
        return "There is no CT severity score, which needs five whole lobes and a measured grade."
    qualifier = ", from estimated lobes" * regions.lobes_estimated
    return f"CT severity score: {regions.severity_score} of 25{qualifier}."


def describe_effusion(result: Result) -> list[str]:
    """Return one sentence on the effusion in `result`, or none: its absence is never claimed."""
    sides = format_effusion_sides(result)
    return [f"Pleural effusion, estimated by the model: {sides}."] if sides else []


def format_effusion_sides(result: Result) -> str:
    """List the sides of `result` that have effusion, with any volume: "right 320 mL, left 4 mL"."""
    volumes, totals = result.effusion_ml, result.predictions.effusion_pixels.sum(axis=0)
    return ", ".join(
        # A few voxels round to 0.0 mL, which must read as "<1 mL".
        f"{side} {format_amount(max(volumes[side], 0.1), 0)} mL" if volumes else side
        for side, total in zip(("right", "left"), totals, strict=True)
        if total
    )


def describe_slices_to_check(result: Result) -> list[str]:
    """Return one sentence that lists the slices flagged in `result`, or none if there are none."""
    ranges = format_slice_ranges(result.slices_to_check, result.scan)
    return [f"Check the segmentation on {ranges}."] if ranges else []


def describe_measurements(result: Result) -> list[str]:
    """Return a sentence for each distinct ruler and ellipse in `result`, in spatial order."""
    scan, sentences = result.scan, []
    for roi in sorted(set(result.opinion.measures), key=lambda roi: (*roi[1:], roi.kind)):
        location = format_image_location(scan, KeyImage(roi.plane, get_slice_index(roi)))
        sentences.append(f"{roi.kind.capitalize()} on {location}: {format_measurement(scan, roi)}.")
    return sentences


def describe_reader_changes(result: Result, regions: Regions) -> list[str]:
    """Return sentences for the reader's scan grade, corrections, fissures and slice grades.

    Args:
        result: Result that contains the reader's annotations.
        regions: Regional measurements of `result`, which name the moved fissures.
    """
    changes, labels = [], result.opinion.labels
    if grade := result.reader_grade:
        measured = result.mask_grade or "no grade"
        changes.append(f"The reader graded the scan {grade}; the segmentation gives {measured}.")
    corrected_indices = np.flatnonzero(result.predictions.corrected).tolist()
    if ranges := format_slice_ranges(corrected_indices, result.scan):
        changes.append(f"The reader corrected the segmentation on {ranges}.")
    changes += [f"The reader moved the {name} fissure." for name in regions.moved_fissures]
    for label in sorted(set(labels.values())):
        indices = sorted(index for index in labels if labels[index] == label)
        changes.append(f"The reader graded {format_slice_ranges(indices, result.scan)} {label}.")
    return changes


def describe_provenance(result: Result) -> str:
    """Name the model of `result` and its support set, on which a signed report does not depend."""
    name, model_hash = get_mask_model(result.predictions, result.opinion)
    model, prototypes = f"Model {name} ({model_hash})", result.prototypes
    if is_signed(result):
        return f"{model}."
    details = f"{prototypes.hash}, {len(prototypes.examples)} examples"
    return f"{model}; support set {prototypes.name} ({details})."


def format_slice_ranges(indices: list[int], scan: Scan | None = None) -> str:
    """Format slice indices as ranges, such as "slices 3-5, 9".

    Args:
        indices: Slice indices in ascending order. An empty list gives an empty string.
        scan: If it has DICOM image numbers, they are shown instead: "images 4-6, 10".
    """
    if not indices:
        return ""
    numbers = scan.image_numbers if scan else None
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    bounds = sorted(sorted({numbers[i] if numbers else i for i in run[[0, -1]]}) for run in runs)
    ranges = ", ".join("-".join(map(str, pair)) for pair in bounds)
    return f"{'image' if numbers else 'slice'}{'s' * (not ranges.isdecimal())} {ranges}"
