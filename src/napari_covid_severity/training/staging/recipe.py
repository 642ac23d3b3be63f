"""`covid-severity train staging`."""

import shutil
from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import Pipeline
from torch import nn
from tqdm import tqdm

from ...model import loading as files
from ...model.runtime.torch_backend import load_weights
from ...staging.classifier import (
    BUNDLED_CLASSIFIER,
    StagingClassifier,
    compute_densenet_fingerprint,
    find_densenet_weights,
)
from ...staging.crop import LungCrop
from ...staging.densenet import DenseNet201
from ...staging.pipeline import extract_fused_features
from ...staging.stages import STAGES, percent_to_stage
from .. import hardware, metrics
from ..data.case import Case, DataError, normalize_label
from ..data.slices import sample_evenly
from ..data.splits import get_patients
from ..loop import TrainingConfig, fit, make_cosine_schedule
from ..model_writer import write_settings, write_weights
from ..reports import BOOTSTRAP_RESAMPLES, ClassificationReport, write_report
from ..run import WORK_DIRECTORY, TrainingRun
from ..tables import format_markdown_table
from .classifiers import DEEP_FEATURES, build_classifiers, build_pipeline, write_classifier
from .crops import SegmentedSlices, augment_crop, segment_slices
from .inception import LabelledBatch, compute_softmax_loss

_FOLD_COUNT, _MIN_SLICE_COUNT, _CHUNK_SIZE = 3, 30, 64
_FINE_TUNE_BATCH_SIZE = 8


class Candidate(NamedTuple):
    name: str
    features: str
    kappa: float  # cross-validated by patient, within the training data
    pipeline: Pipeline


def run_command(options: Namespace) -> None:
    """Compare classifiers as the command-line `options` specify, and write the best one."""
    if options.bundle and (options.fine_tune or options.base):
        raise DataError("--bundle is for the bundled model and DenseNet201's ImageNet weights.")
    run, weights = TrainingRun(options), find_densenet_weights(options.densenet)
    if options.cases_per_patient:
        train_cases = _subsample_cases(run.split.train, options.cases_per_patient)
        run.split = replace(run.split, train=train_cases)
    train, validation, test = (
        segment_slices(run.reader.iter_slices(cases, STAGES, run.base), run.base)
        for cases in vars(run.split).values()
    )
    _validate_training_size(train)
    if options.fine_tune:
        weights = _fine_tune_densenet(weights, train, validation, run)
    rng = np.random.default_rng(options.seed)
    crops = [augment_crop(crop, rng) if rng.random() < 0.5 else crop for crop in train.crops]
    candidates = compare_classifiers(_extract_features(crops, weights), train, options)
    if not run.is_main_process:
        return
    best, directory = max(candidates, key=lambda candidate: candidate.kappa), run.output_directory
    classifier_path = directory / files.STAGING_CLASSIFIER_FILE
    name = f"{best.name} on {best.features} features"
    write_settings(directory, run.copy_base_model(directory, exclude=[files.STAGING_DENSENET_FILE]))
    if options.fine_tune:
        shutil.copyfile(weights, directory / files.STAGING_DENSENET_FILE)
    metadata = {"densenet": compute_densenet_fingerprint(weights), "masks": run.base.masks_hash}
    write_classifier(classifier_path, best.pipeline, {"name": name} | metadata)
    results = _write_reports(candidates, test, weights, directory) if test.crops else None
    reason = ", the best in cross-validation" if len(candidates) > 1 else ""
    method = (
        f"The base model with a staging classifier: {name}{reason}, from {len(train.labels)} "
        f"slices of {len(set(train.patients))} patients. Stages were derived from grades or "
        "percents, unless the labels named them."
    )
    run.write_model_card(directory, method, results)
    if options.bundle:
        shutil.copyfile(classifier_path, BUNDLED_CLASSIFIER)
    print(method, results or "", sep="\n\n")


def _subsample_cases(cases: list[Case], count: int) -> list[Case]:
    """Keep `count` cases a patient: neighbours are redundant, and each costs a DenseNet201 pass."""
    patients = sorted(get_patients(cases))
    groups = ([case for case in cases if case.patient == patient] for patient in patients)
    return [case for group in groups for case in sample_evenly(group, count)]


def _validate_training_size(train: SegmentedSlices) -> None:
    counts = {stage: len(set(train.patients[train.labels == n])) for n, stage in enumerate(STAGES)}
    if len(train.labels) < _MIN_SLICE_COUNT or min(counts.values()) < _FOLD_COUNT:
        summary = ", ".join(f"{count} {stage}" for stage, count in counts.items())
        raise DataError(
            f"Staging needs {_MIN_SLICE_COUNT} training slices with lung, and {_FOLD_COUNT} "
            f"patients of each stage. Got {len(train.labels)} slices; patients: {summary}."
        )


def _extract_features(crops: list[LungCrop], weights: Path) -> NDArray:
    starts = tqdm(range(0, len(crops), _CHUNK_SIZE), "features", leave=False, disable=None)
    device = hardware.get_device().type
    return np.vstack(
        [extract_fused_features(crops[n : n + _CHUNK_SIZE], weights, device) for n in starts]
    )


def compare_classifiers(
    features: NDArray, train: SegmentedSlices, options: Namespace
) -> list[Candidate]:
    """Cross-validate and fit each classifier and feature set that is requested.

    Args:
        features: Fused features of the training slices, of shape (N, feature_count).
        train: Those slices' labels and patients.
        options: Command-line options: classifiers, feature sets and seed.
    """
    folds = list(GroupKFold(_FOLD_COUNT).split(features, groups=train.patients))
    min_fold_size, candidates = min(len(rows) for rows, _ in folds), []
    feature_counts = {"deep": DEEP_FEATURES, "fused": features.shape[1]}
    seed, requested = options.seed, set(map(normalize_label, options.classifier))
    names = [name for name in build_classifiers(seed) if normalize_label(name) in requested]
    for name, feature_set in product(names, dict.fromkeys(options.features)):
        feature_count = feature_counts[feature_set]
        pipeline = build_pipeline(build_classifiers(seed)[name], feature_count, min_fold_size, seed)
        predicted = cross_val_predict(pipeline, features[:, :feature_count], train.labels, cv=folds)
        pipeline.fit(features[:, :feature_count], train.labels)
        candidates.append(
            Candidate(name, feature_set, metrics.compute_kappa(train.labels, predicted), pipeline)
        )
    return candidates


def predict_by_thresholds(slices: SegmentedSlices) -> NDArray:
    """Return the baseline stage of each of `slices`, from its involvement percent alone."""
    fractions = (crop.lesions.sum() / max(crop.lungs.sum(), 1) for crop in slices.crops)
    return np.array([percent_to_stage(100 * fraction) for fraction in fractions])


def compute_test_scores(
    test: SegmentedSlices, predicted: NDArray
) -> tuple[float, metrics.Estimate]:
    """Return the accuracy and the quadratic kappa of the `predicted` stages of `test`."""
    kappa = metrics.bootstrap_score(
        metrics.compute_kappa,
        test.patients,
        test.labels,
        predicted,
        resample_count=BOOTSTRAP_RESAMPLES,
    )
    return float(np.mean(predicted == test.labels)), kappa


def _write_reports(
    candidates: list[Candidate], test: SegmentedSlices, weights: Path, directory: Path
) -> str:
    features = _extract_features(test.crops, weights)
    rows = []
    for name, feature_set, kappa, pipeline in candidates:
        predicted = pipeline.predict(features[:, : pipeline.n_features_in_])
        rows.append([name, feature_set, kappa, *compute_test_scores(test, predicted)])
    baseline_scores = compute_test_scores(test, predict_by_thresholds(test))
    rows.append(["thresholds", "the masks' percent", "", *baseline_scores])
    headings = ["Classifier", "Features", "Cross-validated kappa", "Test accuracy", "Test kappa"]
    table = format_markdown_table(headings, rows)
    records = [dict(zip(headings, row, strict=True)) for row in rows]
    write_report(directory, "classifiers", table, records)
    classifier = StagingClassifier(directory / files.STAGING_CLASSIFIER_FILE)
    report = ClassificationReport(STAGES, test.patients, test.labels, classifier(features))
    report.write(directory)
    note = f"No lung was found in {test.rejected_count} more test slices, which have no stage."
    return f"{table}\n{note} The stored classifier, on {report.to_markdown()}"


def _fine_tune_densenet(
    weights: Path, train: SegmentedSlices, validation: SegmentedSlices, run: TrainingRun
) -> Path:
    """Train DenseNet201 through a linear layer on its 1000 outputs; return its weights file."""
    steps, seed = run.options.fine_tune, run.options.seed
    densenet = load_weights(DenseNet201(), weights)
    network = nn.Sequential(densenet, nn.Linear(DEEP_FEATURES, len(STAGES)))

    def get_batch(step: int) -> LabelledBatch:
        rng = np.random.default_rng([seed, step])
        rows = rng.integers(len(train.labels), size=_FINE_TUNE_BATCH_SIZE)
        images = np.stack([augment_crop(train.crops[row], rng).to_rgb() for row in rows])
        return LabelledBatch(torch.from_numpy(images), torch.from_numpy(train.labels[rows]))

    def validate(trained: nn.Module) -> float:
        images = np.stack([crop.to_rgb() for crop in validation.crops])
        logits = hardware.run_inference(trained, images)
        labels = torch.from_numpy(validation.labels)
        return float(nn.functional.cross_entropy(torch.from_numpy(logits), labels))

    optimiser = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    schedule = make_cosine_schedule(steps, 1 + steps // 20)
    config = TrainingConfig(steps, 100, schedule, patience=5, seed=seed)
    work_directory = run.output_directory / WORK_DIRECTORY
    validator = validate if validation.crops else None
    fit(network, compute_softmax_loss, optimiser, get_batch, config, work_directory, validator)
    # Each process writes its own copy, so that none waits for another.
    weights_path = work_directory / f"densenet-{hardware.get_rank()}.safetensors"
    work_directory.mkdir(parents=True, exist_ok=True)
    write_weights(weights_path, densenet)
    return weights_path
