"""`covid-severity train mcs-net`."""

from argparse import Namespace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from ...classification.prototypes import Prototypes
from ...model import loading as files
from ...model.loading import load_model
from ...model.networks.siamese import POOLED_MAP_SIZE, PairedNetwork, SubNetwork
from ...model.runtime.torch_backend import load_network
from .. import hardware
from ..evaluate import evaluate_grades
from ..model_writer import write_examples, write_weights
from ..pretrained import apply_encoder_weights, load_initial_weights
from ..reports import SUMMARY_SCORES, ClassificationReport, write_report
from ..run import WORK_DIRECTORY, TrainingRun
from ..tables import format_markdown_table
from .pair_training import Task, TrialConfig, train_on_pairs

_TEMPERATURE = 1.0  # equation 8 has none


def run_command(options: Namespace) -> None:
    """Train a McS-Net for each encoder, shot count and trial in the command-line `options`."""
    run = TrainingRun(options)
    initial_weights = {
        encoder: load_initial_weights(encoder, options.weights) for encoder in options.encoder
    }
    task = Task.from_run(run, run.reader.load_preprocessed)
    is_study = len(options.encoder) * len(options.shots) * options.trials > 1
    rows: list[list] = []
    for encoder, shots in product(options.encoder, options.shots):
        scores = []
        for number in range(1, options.trials + 1):
            subdirectory = f"{encoder}-{shots}-shot-trial-{number}" if is_study else ""
            directory = run.output_directory / subdirectory
            trial = TrialConfig(shots, options.margin, _TEMPERATURE, options.seed + number - 1)
            torch.manual_seed(trial.seed)
            network = SubNetwork(encoder)
            apply_encoder_weights(network.encoder, initial_weights[encoder])
            if report := _run_trial(run, task, trial, encoder, network, directory):
                scores.append([report.overall[name].value for name in SUMMARY_SCORES])
                rows.append([encoder, shots, number, *scores[-1]])
        if len(scores) > 1:
            rows.append([encoder, shots, "mean", *np.mean(scores, axis=0)])
    if rows:
        headings = ["encoder", "shots", "trial", *SUMMARY_SCORES]
        records = [dict(zip(headings, row, strict=True)) for row in rows]
        write_report(run.output_directory, "trials", format_markdown_table(headings, rows), records)
        print(format_markdown_table(headings, rows))


def _run_trial(
    run: TrainingRun,
    task: Task,
    trial: TrialConfig,
    encoder: str,
    network: SubNetwork,
    directory: Path,
) -> ClassificationReport | None:
    support = train_on_pairs(network, task, trial, run.options, directory / WORK_DIRECTORY)
    if not run.is_main_process:
        return None
    settings = run.copy_base_model(
        directory,
        exclude=[files.WEIGHTS_FILE, files.FAST_NETWORK_FILE],
        classes=list(task.classes),
        temperature=trial.temperature,
        evidence_size=POOLED_MAP_SIZE,
        fast_network_of="",
        encoder=encoder,
    )
    base = load_network(run.base)
    mask_network = base.masks if isinstance(base, PairedNetwork) else base
    write_weights(directory / files.WEIGHTS_FILE, PairedNetwork(mask_network, network))
    embeddings = hardware.run_inference(network, support.inputs)
    write_examples(directory, settings, embeddings, support.labels)
    report = None
    if task.test:
        prototypes = Prototypes.from_model(load_model(directory))
        embeddings = hardware.run_inference(network, task.test.inputs)
        report = evaluate_grades(prototypes, task.test._replace(inputs=embeddings))
        report.write(directory)
    method = (
        f"A {trial.shots}-shot {len(task.classes)}-way McS-Net with a {encoder} encoder grades the "
        "slices. The masks, and so the scan's grade, are the base model's."
    )
    run.write_model_card(directory, method, report.to_markdown() if report else None)
    return report
