"""Measure how a simulated reader's support examples change other patients' slice grades."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from napari_covid_severity import Result
from napari_covid_severity.classification.grades import (
    GRADES,
    UPPER_BOUNDS_PERCENT,
    percent_to_grade,
)
from napari_covid_severity.classification.prototypes import Example, Prototypes

from ...public_data import PercentSlice
from .tables import format_table

SHOT_COUNT, TRIAL_COUNT = 5, 200


class _Scenario(NamedTuple):
    upper_bounds: tuple[float, ...] = UPPER_BOUNDS_PERCENT
    shot_count: int = 0
    label_error_count: int = 0
    healthy_as_ct2_count: int = 0


_SCENARIOS = {
    "Five per grade, stricter bounds (0, 10, 25, 50%)": _Scenario((0, 10, 25, 50), SHOT_COUNT),
    "Five per grade, default bounds": _Scenario(shot_count=SHOT_COUNT),
    "Five per grade, default bounds, one label error": _Scenario(
        shot_count=SHOT_COUNT, label_error_count=1
    ),
    "One label error only": _Scenario(label_error_count=1),
    "Five healthy slices labelled CT-2": _Scenario(healthy_as_ct2_count=SHOT_COUNT),
}


def create_table(slices: Sequence[PercentSlice], results: Sequence[Result]) -> str:
    """Report agreement with the reader on the `results` of `slices`, before and after an update."""
    rng, bundled = np.random.default_rng(0), results[0].prototypes
    patients = np.array([item.patient for item in slices])
    embeddings = np.concatenate([result.predictions.embeddings for result in results])
    initial_grades = bundled.compute_distances(embeddings).argmin(axis=1)

    def run_trial(scenario: _Scenario, labels: NDArray[np.int_]) -> tuple[float, float]:
        is_query, added = _sample_examples(scenario, labels, patients, rng)
        examples = [*bundled.examples, *(Example(str(n), GRADES[label]) for n, label in added)]
        vectors = np.vstack([bundled.embeddings, embeddings[[index for index, _ in added]]])
        updated = Prototypes(bundled.model, GRADES, examples, vectors)
        grades = updated.compute_distances(embeddings[is_query]).argmin(axis=1)
        return (initial_grades == labels)[is_query].mean(), (grades == labels[is_query]).mean()

    rows = []
    for name, scenario in _SCENARIOS.items():
        labels = np.array([percent_to_grade(s.percent, scenario.upper_bounds) for s in slices])
        before, after = np.mean([run_trial(scenario, labels) for _ in range(TRIAL_COUNT)], axis=0)
        rows.append((name, f"{before:.1%}", f"{after:.1%}"))
    return format_table(
        "Support set updates", ("Examples added", "Agreement before", "After"), rows
    )


def _sample_examples(
    scenario: _Scenario, labels: NDArray[np.int_], patients: NDArray[np.str_], rng: Generator
) -> tuple[NDArray[np.bool_], list[tuple[np.int_, np.int_]]]:
    """Split the patients in half. Return the query mask, and (index, label) support examples."""
    names, grades = np.unique(patients), range(len(GRADES))
    while True:  # until the support half has enough slices of every grade
        is_support = np.isin(patients, rng.permutation(names)[: len(names) // 2])
        pools = [np.flatnonzero(is_support & (labels == grade)) for grade in grades]
        if min(map(len, pools)) >= min(SHOT_COUNT, np.bincount(labels).min() // 4):
            break
    examples = [
        (index, labels[index])
        for pool in pools
        for index in rng.permutation(pool)[: scenario.shot_count]
    ]
    examples += [(index, 2) for index in rng.permutation(pools[0])[: scenario.healthy_as_ct2_count]]
    for index in rng.choice(np.flatnonzero(is_support), scenario.label_error_count):
        examples.append((index, rng.choice([grade for grade in grades if grade != labels[index]])))
    return ~is_support, examples
