"""Ranking, labelling and selection of stacks. It never selects between patients."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from ..errors import AmbiguousScanError, Choice, ScanError
from ..provenance import SeriesInfo, format_series_list
from ..redaction import RedactableMessage
from .coverage import LungCoverage, estimate_coverage
from .stacks import Stack

type SeriesOptions = dict[Stack, SeriesInfo]

CHEST_PATTERN = re.compile(r"chest|thora|torax|lung|pulm|poumon|hrct|грудн|легк|胸|肺", re.I)
OTHER_BODY_PART_PATTERN = re.compile(r"head|brain|skull|neck|abd|pelvi|liver|spine|extrem", re.I)
PROJECTION_PATTERN = re.compile(r"(?<![a-z])(mip|min[ _-]?ip|maximum|minimum|vrt)(?![a-z])", re.I)
EXPIRATION_PATTERN = re.compile(
    r"(?<![a-z])(exs?p(?![a-z])|e(xs?|s)pir|exhal)|выдох|呼[气気]", re.I
)
MIN_VOLUME_SLICES = 8
MIN_EQUIVALENT_RATIO = 0.9  # sampled reconstructions of one acquisition agree more closely
MAX_BOWEL_GAS_ML = 200
LUNG_HEIGHT_MM = 250
MIN_LENGTH_RATIO = 0.7


def build_series_options(stacks: list[Stack]) -> SeriesOptions:
    """Assign a key and a label to each of `stacks`, and order them best first."""
    max_length_mm = max((stack.length_mm for stack in stacks if stack.is_axial), default=0)
    min_length_mm = MIN_LENGTH_RATIO * min(max_length_mm, LUNG_HEIGHT_MM)
    ranked = sorted(stacks, key=lambda stack: _score_header(stack, min_length_mm), reverse=True)
    volumes = [s for s in ranked if len(s.frames) >= MIN_VOLUME_SLICES and not _is_projection(s)]
    volume_counts = Counter(map(_get_patient_key, volumes))
    coverages = {s: estimate_coverage(s) for s in volumes if volume_counts[_get_patient_key(s)] > 1}
    patients = _assign_numbers(map(_get_patient_key, stacks))
    studies = _assign_numbers(stack.image.series.study_uid for stack in stacks)
    number_counts = Counter(stack.image.series_number for stack in stacks)
    occurrences: Counter[int] = Counter()
    options = {}
    for stack in ranked:
        number = stack.image.series_number
        occurrences[number] += 1
        key = str(number) if number_counts[number] == 1 else f"{number}-{occurrences[number]}"
        suffix = ""
        if len(patients) > 1:
            suffix += f" (patient {patients[_get_patient_key(stack)]}/{len(patients)})"
        if len(studies) > len(patients):
            suffix += f" (study {studies[stack.image.series.study_uid]}/{len(studies)})"
        label = _describe_stack(stack).wrap(f"Series {key}: ", suffix)
        coverage = coverages.get(stack)
        options[stack] = SeriesInfo(key, label, coverage is not None and not coverage.is_complete)
    return {stack: options[stack] for stack in _rank_by_coverage(volumes, coverages)} | options


def find_stacks(options: SeriesOptions, series: str) -> list[Stack]:
    """Return the stacks in `options` whose key, or else series number or UID, equals `series`."""
    matches = [stack for stack, info in options.items() if info.key == series] or [
        s for s in options if series in (str(s.image.series_number), s.image.series.uid)
    ]
    if not matches:
        choices = format_series_list(options.values())
        raise ScanError(choices.wrap("There is no such series. Give --series one of: ", "."))
    return matches


def select_stack(options: SeriesOptions, candidates: list[Stack]) -> Stack:
    """Return the first candidate, or raise `AmbiguousScanError` if they have several patients.

    Args:
        options: Supplies the keys and labels for the error.
        candidates: Stacks, best first.
    """
    if len(set(map(_get_patient_key, candidates))) == 1:
        return candidates[0]
    problem = "These files hold CT scans of several patients, or of studies that name no patient."
    infos = [options[stack] for stack in candidates]
    raise AmbiguousScanError(
        format_series_list(infos).wrap(f"{problem} Choose one with --series N: ", "."),
        f"{problem} Which series should be opened?",
        [Choice(info.label, {"series": info.key}) for info in infos],
    )


def _rank_by_coverage(
    volumes: list[Stack], coverages: dict[Stack, LungCoverage | None]
) -> list[Stack]:
    """Sort stably, starting with stacks that show both complete lungs at inspiration."""
    # Gas volumes are compared only within a study: between studies, less gas means more disease.
    # A derived series may be a minimum projection, so it is a reference only if all are derived.
    derived: dict[Hashable, list[LungCoverage]] = defaultdict(list)
    original: dict[Hashable, list[LungCoverage]] = defaultdict(list)
    for stack, coverage in coverages.items():
        if coverage:
            groups = derived if _is_derived(stack) else original
            groups[_get_study_key(stack), coverage.is_complete].append(coverage)
    references = derived | original

    def score_stack(stack: Stack) -> tuple[bool, ...]:
        description = stack.image.description
        may_be_chest = not is_other_body_part(description, stack.image.body_part)
        # A corrupt stack has no coverage. It keeps its header's rank, so its error is reported.
        is_complete, is_inflated, extent = stack.is_axial and may_be_chest, True, 1.0
        if coverage := coverages.get(stack):
            is_complete = coverage.is_complete
            peers = references[_get_study_key(stack), is_complete]
            max_gas_ml, _, max_extent_mm = map(max, zip(*peers, strict=True))
            has_equal_gas = coverage.gas_ml >= MIN_EQUIVALENT_RATIO * max_gas_ml
            is_inflated = has_equal_gas or max_gas_ml < MAX_BOWEL_GAS_ML
            extent = coverage.extent_mm / float(np.clip(max_extent_mm, 1, LUNG_HEIGHT_MM))
        if is_complete:
            is_inspiration = not EXPIRATION_PATTERN.search(description)
            is_long, is_longest = extent >= MIN_LENGTH_RATIO, extent >= MIN_EQUIVALENT_RATIO
            return True, is_long, is_inspiration, is_inflated, is_longest
        is_axial_chest = stack.is_axial and bool(CHEST_PATTERN.search(description))
        return False, may_be_chest, is_inflated, is_axial_chest

    return sorted(volumes, key=score_stack, reverse=True)


def _is_projection(stack: Stack) -> bool:
    text = f"{stack.image.description} {stack.frames[0].image_type}"
    return bool(PROJECTION_PATTERN.search(text))


def _is_derived(stack: Stack) -> bool:
    return stack.frames[0].image_type.startswith("DERIVED")


def _score_header(stack: Stack, min_length_mm: float) -> tuple[float, ...]:
    return (
        len(stack.frames) >= MIN_VOLUME_SLICES,
        not _is_projection(stack),
        not is_other_body_part(stack.image.description, stack.image.body_part),
        stack.is_axial,
        stack.length_mm >= min_length_mm,
        not _is_derived(stack),
        len(stack.frames),
        -stack.image.series_number,
    )


def is_other_body_part(*descriptions: str) -> bool:
    """Return whether the first of `descriptions` to name a body part does not name the chest."""
    for description in descriptions:
        if CHEST_PATTERN.search(description):
            return False
        if OTHER_BODY_PART_PATTERN.search(description):
            return True
    return False


def _get_patient_key(stack: Stack) -> Hashable:
    """Each study without a patient name or ID counts as a separate patient."""
    series = stack.image.series
    name_parts = series.patient_name.casefold().replace("^", " ").split()
    if not series.patient_id and not name_parts:
        return series.study_uid or stack.image.file.logical_path.parent
    return series.patient_id, *name_parts, series.birth_date


def _get_study_key(stack: Stack) -> Hashable:
    return _get_patient_key(stack), stack.image.series.study_uid


def _assign_numbers(keys: Iterable[Hashable]) -> dict[Hashable, int]:
    return {key: number for number, key in enumerate(dict.fromkeys(keys), start=1)}


def _describe_stack(stack: Stack) -> RedactableMessage:
    slice_count, series = len(stack.frames), stack.image.series
    description = stack.image.description[:64]
    # Descriptions are free text, and sometimes contain the patient's name or ID.
    for identifier in (series.patient_id, *re.split(r"[\^= ]", series.patient_name)):
        if len(identifier) > 2 and not CHEST_PATTERN.search(identifier):
            pattern = rf"(?i)(?<![^\W_]){re.escape(identifier)}(?![^\W_])"
            description = re.sub(pattern, "*", description)
    plane = ("sagittal", "coronal", "axial")[abs(stack.normal).argmax()]
    summary = f"1 {plane} slice"
    if slice_count > 1:
        step_mm = stack.length_mm / (slice_count - 1)
        summary = f"{slice_count} {plane} slices, {step_mm:.3g} mm apart"
    return RedactableMessage(f"{description}, {summary}" if description else summary, summary)
