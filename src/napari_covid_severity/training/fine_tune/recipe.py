"""`covid-severity train fine-tune`."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ...classification.grades import GRADES
from ...classification.prototypes import Example, Prototypes
from ...errors import ModelError
from ...model.loading import Model, load_model
from ..comparison import Comparison, write_comparisons
from ..data.classes import normalize_class_names
from ..evaluate import evaluate_grades
from ..mcs_net.episodes import sample_shots
from ..mcs_net.pair_training import Task
from ..model_writer import write_settings
from ..reports import ClassificationReport, compute_summary_scores
from ..run import TrainingRun
from . import head, masks, textures, thresholds
from .corrections import compare_masks


def run_command(options: Namespace) -> None:
    """Fine-tune a model as the command-line `options` specify, and compare it with its base."""
    _validate_base_model(load_model(options.base), options)
    run = TrainingRun(options)
    # Training uses the masks that each example's reader saw; testing uses the model's masks.
    train_cases = [replace(case, stored_masks=True) for case in run.split.train]
    run.split = replace(run.split, train=train_cases)
    model, methods, directory = run.base, [], run.output_directory
    has_labels = bool(run.filter_labelled(run.split.train))
    if has_labels:
        Task.validate_classes(run)
    if options.use_readings:
        model, method = masks.train_decoder(run)
        methods.append(method)
    if has_labels:
        methods.append(_select_trainer(model, options)(run, model))
    if not run.is_main_process:
        return
    if not has_labels:
        write_settings(directory, run.copy_base_model(directory, model))
    tuned, comparisons, results = load_model(directory), [], []
    if options.use_readings:
        if mask_comparison := compare_masks(run, tuned):
            comparisons.append(mask_comparison)
        else:
            results.append("**The new masks are untested:** no test patient has corrections.\n")
    if grade_results := _compare_grades(run, tuned):
        comparisons.append(grade_results[0])
        grade_results[1].write(directory)
        results.append(f"The new model, on {grade_results[1].to_markdown()}")
    if comparisons:
        results.insert(0, write_comparisons(directory, comparisons))
    text = "\n".join(results) or "**The new model is untested:** there were no test patients.\n"
    run.write_model_card(directory, " ".join(methods), text)
    print(*methods, text, f"Written to {directory}", sep="\n\n")


def _validate_base_model(base: Model, options: Namespace) -> None:
    if base.settings.encoder:
        raise ModelError(f"{base.directory} is a McS-Net. Train it again with the mcs-net command.")
    if options.use_readings and (base.settings.segmenter or not base.settings.embeds_masks):
        reason = "draws its masks with a U-Net" if base.settings.segmenter else "is of format 1"
        raise ModelError(
            f"{base.directory} {reason}, so it cannot learn from corrections. Leave out --base to "
            "start from the bundled model."
        )


def _select_trainer(model: Model, options: Namespace) -> Callable[[TrainingRun, Model], str]:
    """Return the function that writes the model directory and describes its training."""
    if not model.settings.embeds_masks:
        return head.train_embedding_head
    uses_grades = set(normalize_class_names(options.classes)) <= set(GRADES)
    return thresholds.fit_thresholds if uses_grades else textures.train_texture_head


def _compare_grades(
    run: TrainingRun, tuned: Model
) -> tuple[Comparison, ClassificationReport] | None:
    classes, base = tuned.settings.classes, run.base
    embed = partial(run.reader.compute_embeddings, classes=classes)
    cases = run.filter_labelled(run.split.test)
    if not len((test_examples := embed(cases, model=tuned)).labels):
        return None
    if set(classes) <= set(base.labels):
        rows = np.flatnonzero(np.isin(base.labels, classes))
        names, embeddings, note = [base.labels[n] for n in rows], base.embeddings[rows], ""
    else:
        train_examples = embed(run.filter_labelled(run.split.train), model=base)
        rng = np.random.default_rng(run.options.seed)
        shots = sample_shots(train_examples, run.options.shots, rng)
        names, embeddings = [classes[n] for n in shots.labels], shots.inputs
        note = "The starting model lacks these classes, so it was given the same examples."
    examples = [Example(f"bundled-{n}", name, "bundled") for n, name in enumerate(names)]
    base_prototypes = Prototypes(base, tuple(classes), examples, embeddings)
    reports = (
        evaluate_grades(base_prototypes, embed(cases, model=base)),
        evaluate_grades(Prototypes.from_model(tuned), test_examples),
    )
    before, after = (np.column_stack([report.truth, report.predicted]) for report in reports)
    patients = test_examples.patients
    comparison = Comparison.from_predictions(
        "slice grades", lambda rows: compute_summary_scores(*rows.T), patients, before, after, note
    )
    return comparison, reports[1]
