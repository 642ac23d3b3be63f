"""`covid-severity train unet`."""

from argparse import Namespace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from ...model import loading as files
from ...model.loading import load_model
from ...model.networks.unet import UNet
from ..data.case import DataError
from ..evaluate import evaluate_masks
from ..loop import TrainingConfig, fit, make_cosine_schedule, make_validator
from ..model_writer import write_settings, write_weights
from ..pretrained import apply_encoder_weights, load_initial_weights
from ..run import STAGING_FILES, WORK_DIRECTORY, TrainingRun
from .planes import PlaneBatch, PlaneSampler, TrainingVolume

_CHECKPOINT_INTERVAL, _PATIENCE, _VALIDATION_BATCHES = 250, 8, 16


def compute_mask_losses(
    logits: Tensor, batch: PlaneBatch, _progress: float = 0
) -> dict[str, Tensor]:
    """Return the cross-entropy plus Dice loss of `logits` against each mask of `batch`.

    The lesion loss covers only the lung, and only volumes that have a lesion mask.
    """
    lung = batch.masks[:, 0]
    lesion = (batch.masks[:, 1] / lung.clamp(min=1e-3)).clamp(max=1)
    lesion_weight = lung * batch.lesions_known[:, None, None]
    return {
        "lung": _compute_mask_loss(logits[:, 0], lung, torch.ones_like(lung)),
        "lesion": _compute_mask_loss(logits[:, 1], lesion, lesion_weight),
    }


def _compute_mask_loss(logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")
    probabilities = logits.sigmoid() * weight
    overlap = (probabilities * target).sum()
    dice = (2 * overlap + 20) / (probabilities.sum() + (target * weight).sum() + 20)
    return entropy / (weight.sum() + 100) + 1 - dice


def run_command(options: Namespace) -> None:
    """Train and evaluate a U-Net as the command-line `options` specify."""
    run = TrainingRun(options, with_masks=True)
    initial_weights = load_initial_weights(options.encoder, options.weights)
    initialize = partial(apply_encoder_weights, weights=initial_weights)
    network = UNet(options.encoder, initialize_encoder=initialize)
    load_volume = partial(TrainingVolume.from_case, reader=run.reader, size=options.size)
    train, validation = (
        list(map(load_volume, tqdm(cases, "loading", disable=None)))
        for cases in (run.split.train, run.split.validation)
    )
    if not any(volume.lesions_known for volume in train):
        raise DataError("No training scan has a lesion mask. Give them in a 'lesion' column.")
    validation_batches = PlaneSampler(validation, options.seed, augmented=False)

    validate = make_validator(compute_mask_losses, validation_batches, _VALIDATION_BATCHES)
    # Layers without pretrained weights get a higher learning rate.
    pretrained, untrained = [], []
    for name, parameter in network.named_parameters():
        is_pretrained = name.startswith("encoder.") and "transfer" not in name
        (pretrained if is_pretrained else untrained).append(parameter)
    groups = [{"params": pretrained, "lr": 4e-4}, {"params": untrained, "lr": 2e-3}]
    optimiser = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    schedule = make_cosine_schedule(options.steps, 1 + options.steps // 30)
    config = TrainingConfig(
        options.steps, _CHECKPOINT_INTERVAL, schedule, 5, patience=_PATIENCE, seed=options.seed
    )
    batches, directory = PlaneSampler(train, options.seed, augmented=True), run.output_directory
    work_directory = directory / WORK_DIRECTORY
    validator = validate if validation else None
    fit(network, compute_mask_losses, optimiser, batches, config, work_directory, validator)
    if not run.is_main_process:
        return
    settings = run.copy_base_model(
        directory, exclude=STAGING_FILES, segmenter=options.encoder, segmenter_size=options.size
    )
    write_weights(directory / files.SEGMENTER_FILE, network)
    write_settings(directory, settings)
    test = run.split.test
    results = evaluate_masks(load_model(directory), test, run.reader, directory) if test else None
    slice_note = "follow these masks too" if settings.embeds_masks else "are the base model's"
    method = (
        f"An E2.5D U-Net with a {options.encoder} encoder draws the masks, and so sets the scan's "
        f"grade. The slices' grades {slice_note}."
    )
    run.write_model_card(directory, method, results)
    print(results or f"Written to {directory}")
