"""Split cases by patient."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from ...classification.grades import percent_to_grade
from ...scan.readers.table import normalize_heading
from .case import Case, DataError, normalize_identifier, normalize_label
from .readings import attach_corrections
from .sources import UNKNOWN_PATIENT, read_cases


@dataclass(frozen=True)
class Split:
    """Training, validation and test cases, with no patient in more than one."""

    train: list[Case]
    validation: list[Case]
    test: list[Case]

    def __post_init__(self) -> None:
        if not self.train:
            raise DataError("No patient is left to train on.")
        for (name, cases), (other_name, other_cases) in combinations(vars(self).items(), 2):
            if shared_patients := get_patients(cases) & get_patients(other_cases):
                raise DataError(
                    f"These patients are in both the {name} and the {other_name} data: "
                    f"{', '.join(sorted(shared_patients)[:10])}. Keep each patient on one side."
                )


def get_patients(cases: Sequence[Case]) -> set[str]:
    """Return the patient identifiers of `cases`."""
    return {case.patient for case in cases}


def partition_by_rule(cases: list[Case], rule: str) -> tuple[list[Case], list[Case]]:
    """Return the `cases` that do not match the `rule` COLUMN=VALUE,VALUE, and those that do."""
    heading, _, value_list = rule.partition("=")
    column, requested = (
        normalize_heading(heading),
        {normalize_identifier(value) for value in value_list.split(",")},
    )
    if not value_list or (column != "patient" and column not in cases[0].cells):
        raise DataError(f"Expected a column of the data and its values, as in fold=4; got {rule}.")
    values = [
        case.patient if column == "patient" else normalize_identifier(case.cells[column])
        for case in cases
    ]
    if missing := requested - set(values):
        raise DataError(f"No case has the {heading} {', '.join(sorted(missing))}.")
    pairs = list(zip(cases, values, strict=True))
    return [case for case, value in pairs if value not in requested], [
        case for case, value in pairs if value in requested
    ]


def hold_out_patients(
    cases: list[Case], fraction: float, seed: int
) -> tuple[list[Case], list[Case]]:
    """Hold out random patients, stratified by severity.

    Args:
        cases: Cases to split.
        fraction: Fraction of the patients to hold out.
        seed: Random seed.

    Returns:
        The remaining cases, and the held-out cases.
    """
    max_severity: dict[str, str] = defaultdict(str)
    for case in cases:
        severity = normalize_label(case.label) or str(percent_to_grade(case.percent or 0))
        # Corrected scans are a stratum of their own, so that every split gets some.
        max_severity[case.patient] = max(
            max_severity[case.patient], "~" if case.corrections else severity
        )
    max_severity.pop(UNKNOWN_PATIENT, None)
    names = sorted(max_severity)
    np.random.default_rng(seed).shuffle(names)
    names.sort(key=max_severity.__getitem__)
    count = round(fraction * len(names))
    held_out = {names[int((n + 0.5) * len(names) / count)] for n in range(count)}
    # A stratum's only patient stays in the training split.
    held_out -= {
        name for name in held_out if list(max_severity.values()).count(max_severity[name]) == 1
    }
    return [case for case in cases if case.patient not in held_out], [
        case for case in cases if case.patient in held_out
    ]


def split_cases(options: Namespace, *, with_masks: bool = False) -> Split:
    """Read and split the data as `options` specify; `with_masks` drops cases without masks."""

    def read_matching_cases(path: Path) -> list[Case]:
        if not (cases := [case for case in read_cases(path) if case.has_masks or not with_masks]):
            raise DataError(
                f"{path} has no masks. Name them in a CSV's 'lesion' and 'lung' columns."
            )
        if options.use_readings:
            return attach_corrections(cases, lung_window=options.lung_window)
        return cases

    cases = read_matching_cases(options.data)
    if options.test and options.test_data:
        raise DataError("Give --test or --test-data, not both.")
    if options.test_data:
        rest, test = cases, read_matching_cases(options.test_data)
    elif options.test:
        rest, test = partition_by_rule(cases, options.test)
    else:
        rest, test = hold_out_patients(cases, options.test_share, options.seed)
    return Split(*hold_out_patients(rest, options.validation_share, options.seed), test)
