"""Fit the decision thresholds between grades, which depend on lesion extent alone."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from ...classification.grades import GRADES
from ...classification.prototypes import Prototypes
from ...classification.thresholds import fit_prototype_extents
from ...model.embedding import extent_to_percent
from ...model.loading import Model
from ..data.slices import Examples
from ..mcs_net.episodes import sample_shots
from ..mcs_net.pair_training import Task
from ..model_writer import write_examples
from ..run import TrainingRun

_EFFECTIVE_COUNT_EXPONENT = 0.5  # n slices of a grade from one patient count as n to this power
_TEMPERATURE_BOUNDS = 0.1, 5.0


def fit_thresholds(run: TrainingRun, model: Model) -> str:
    """Write `model` with thresholds fitted to the data of `run`, and return a description."""
    task = Task.from_run(run, partial(run.reader.compute_embeddings, model=model), test=False)
    # There is no early stopping, so the validation patients are used for fitting too.
    parts = filter(None, (task.train, task.validation))
    slices = Examples(*map(np.concatenate, zip(*parts, strict=True)))
    grades, extents = np.array([GRADES.index(name) for name in task.classes]), slices.inputs[:, 0]
    order = np.argsort(grades)

    groups = np.column_stack([slices.patients, slices.labels])
    _, group, sizes = np.unique(groups, axis=0, return_inverse=True, return_counts=True)
    weights = sizes[group.ravel()] ** (_EFFECTIVE_COUNT_EXPONENT - 1)
    default_extents = _get_default_extents(model)[grades[order]]
    sorted_extents = fit_prototype_extents(
        default_extents, grades[order], extents, grades[slices.labels], weights
    )[0]
    prototype_extents = sorted_extents[np.argsort(order)]

    squared_distances = (extents[:, None] - prototype_extents) ** 2
    true_class_index = range(len(extents)), slices.labels
    temperature = minimize_scalar(
        lambda t: -weights @ log_softmax(-squared_distances / t, axis=1)[true_class_index],
        bounds=_TEMPERATURE_BOUNDS,
    ).x

    # A prototype is the mean of its examples, so shifting them all moves it to its fitted extent.
    support = sample_shots(slices, run.options.shots, np.random.default_rng(run.options.seed))
    means = np.bincount(support.labels, support.inputs[:, 0]) / np.bincount(support.labels)
    support.inputs[:, 0] += (prototype_extents - means)[support.labels]
    if run.is_main_process:
        changes = {"classes": list(task.classes), "temperature": round(float(temperature), 3)}
        settings = replace(run.copy_base_model(run.output_directory, model), **changes)
        write_examples(run.output_directory, settings, support.inputs, support.labels)

    new_thresholds, old_thresholds = (
        extent_to_percent((row[1:] + row[:-1]) / 2) for row in (sorted_extents, default_extents)
    )
    rows = zip(grades[order][1:], new_thresholds, old_thresholds, strict=True)
    summary = ", ".join(f"{GRADES[n]} from {new:.1f}% (was {old:.1f}%)" for n, new, old in rows)
    return f"The thresholds between slice grades were fitted to this data: {summary}."


def _get_default_extents(model: Model) -> NDArray:
    """Return the extents of the model's five prototypes, or 0 to 4 if it has other classes."""
    if tuple(model.settings.classes) == GRADES:
        extents = Prototypes.from_model(model).centres[:, 0]
        if (np.diff(extents) > 0).all():
            return extents
    return np.arange(len(GRADES), dtype=float)
