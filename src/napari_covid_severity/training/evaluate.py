"""`covid-severity train evaluate`: score a model directory with the production pipeline."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..analysis import load_prototypes
from ..classification.prototypes import Prototypes
from ..model.loading import PLANES, Model, load_model
from ..segmentation.predictions import ScanPredictions
from .data.case import Case, DataError
from .data.slices import CaseReader, Examples, read_ground_truth_mask
from .data.sources import read_cases
from .data.splits import get_patients, partition_by_rule
from .metrics import Estimate, bootstrap_score, compute_dice
from .reports import ClassificationReport, write_report
from .run import reject_seen_patients
from .tables import format_markdown_table


def run_command(options: Namespace) -> None:
    """Evaluate slice grades and masks as the command-line `options` specify."""
    model, cases = load_model(options.model), read_cases(options.data)
    if options.test:
        _, cases = partition_by_rule(cases, options.test)
    if not options.other_patients:
        hint = "Pick others with --test, or add --other-patients if only the names are alike."
        reject_seen_patients(model.directory, get_patients(cases), hint)
    reader = CaseReader(
        model, lung_window=options.lung_window, slices_per_scan=options.slices_per_scan
    )
    prototypes = load_prototypes(model, options.support_set)
    if graded_cases := [case for case in cases if case.is_graded or not case.has_masks]:
        examples = reader.compute_embeddings(graded_cases, prototypes.classes, model)
        if not len(examples.labels):
            raise DataError(f"No case has one of the classes {', '.join(prototypes.classes)}.")
        if reader.slice_keys & {example.key for example in prototypes.examples}:
            raise DataError("Some of these slices are in the support set. Test on other patients.")
        report = evaluate_grades(prototypes, examples)
        report.write(options.out)
        print(report.to_markdown())
    if masked_cases := [case for case in cases if case.has_masks]:
        print(evaluate_masks(model, masked_cases, reader, options.out))


def evaluate_grades(prototypes: Prototypes, examples: Examples) -> ClassificationReport:
    """Classify `examples`, whose inputs are embeddings, by the nearest of `prototypes`."""
    probabilities = prototypes.compute_probabilities(prototypes.compute_distances(examples.inputs))
    predicted = probabilities.argmax(axis=1)
    return ClassificationReport(
        prototypes.classes, examples.patients, examples.labels, predicted, probabilities
    )


def evaluate_masks(model: Model, cases: Sequence[Case], reader: CaseReader, directory: Path) -> str:
    """Score each of a model's mask sources against the ground truth, scan by scan.

    Args:
        model: Model to evaluate.
        cases: Cases with a lung mask, a lesion mask or both.
        reader: Reader of the cases.
        directory: Where masks.md and masks.json are written.

    Returns:
        The Markdown report.
    """
    variants, records = dict(_iter_model_variants(model)), []
    for case in cases:
        scan = reader.load_scan(case)
        lungs, lesions = (
            read_ground_truth_mask(path, scan) if path else None
            for path in (case.lung, case.lesion)
        )
        for source, variant in variants.items():
            scores = _compute_mask_scores(reader.predict_scan(case, variant), lungs, lesions)
            records.append({"masks": source, "patient": case.patient} | scores)
    score_names, rows = list(records[0])[2:], []
    for source in variants:
        source_records = [record for record in records if record["masks"] == source]
        rows.append([source, *(_estimate_mean(source_records, name) for name in score_names)])
    headings = [
        f"{name} (scans: {sum(not np.isnan(record[name]) for record in source_records)})"
        for name in score_names
    ]
    text = "Means over scans, with 95% intervals over patients.\n\n"
    text += format_markdown_table(["Masks", *headings], rows)
    write_report(directory, "masks", text, records)
    return text


def _estimate_mean(records: list[dict], name: str) -> Estimate | float:
    pairs = [(record["patient"], record[name]) for record in records if not np.isnan(record[name])]
    return bootstrap_score(np.mean, *zip(*pairs, strict=True)) if pairs else np.nan


def _iter_model_variants(model: Model) -> Iterator[tuple[str, Model]]:
    yield "shared trunk", replace(model, settings=replace(model.settings, segmenter=""))
    if model.settings.segmenter:
        for name, planes in (("U-Net, axial", PLANES[:1]), ("U-Net, three planes", PLANES)):
            yield name, replace(model, settings=replace(model.settings, segmenter_planes=planes))


def _compute_mask_scores(
    predictions: ScanPredictions, lungs: NDArray | None, lesions: NDArray | None
) -> dict[str, float]:
    is_healthy = lesions is not None and not lesions.any()
    lesion_percent = 100 * predictions.lesion_pixels.sum() / max(1, predictions.lung_pixels.sum())
    # Against an empty mask one false voxel makes Dice 0, so healthy scans are scored apart.
    has_lesions = lesions is not None and not is_healthy
    return {
        "lung Dice": np.nan if lungs is None else compute_dice(predictions.lungs, lungs),
        "lesion Dice": compute_dice(predictions.lesions, lesions) if has_lesions else np.nan,
        "percent found in healthy lungs": lesion_percent if is_healthy else np.nan,
    }
