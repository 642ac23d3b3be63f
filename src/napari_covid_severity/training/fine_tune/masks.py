"""Train the decoder on readers' corrections, distilling the base model everywhere else."""

import copy
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...model.loading import WEIGHTS_FILE, Model, hash_file, load_model
from ...model.networks.severity import SeverityNetwork, SeverityOutput, extract_backbone_features
from ...model.runtime.torch_backend import load_weights
from .. import hardware
from ..data.case import DataError
from ..loop import TrainingConfig, fit, make_cosine_schedule, make_validator
from ..model_writer import write_network, write_settings
from ..run import STAGING_FILES, WORK_DIRECTORY, TrainingRun
from .corrections import CorrectionBatch, CorrectionSampler

_CHECKPOINT_INTERVAL, _VALIDATION_BATCHES, _CALIBRATION_BATCHES = 50, 4, 6
_CHANGED_WEIGHT = 12.0  # of the pixels that the reader changed, which are rare
_TEXTURE_WEIGHT = 0.05


class DistillationNetwork(nn.Module):
    """Returns the outputs of `network` and of a frozen copy. They share the frozen backbone."""

    def __init__(self, network: SeverityNetwork) -> None:
        super().__init__()
        self.network, self.start = network, copy.deepcopy(network).requires_grad_(False)
        network.trunk.requires_grad_(False)
        del self.start.trunk

    def train(self, mode: bool = True) -> Self:
        super().train(False)  # batch norm would adopt the statistics of a few scans
        return self

    def forward(self, images: Tensor) -> tuple[SeverityOutput, SeverityOutput]:
        features = extract_backbone_features(self.network.trunk, images)
        return self.network.decode(features), self.start.decode(features)


def compute_correction_losses(
    outputs: tuple[SeverityOutput, SeverityOutput], batch: CorrectionBatch, _progress: float = 0
) -> dict[str, Tensor]:
    """Return the losses of the student against the corrections and the teacher.

    Args:
        outputs: The student's and the teacher's outputs.
        batch: Batch with the corrected masks.
    """
    student, teacher = outputs
    probabilities = teacher.logits.sigmoid()
    lung, given_lung, changed = batch.masks.split([1, 2, 1], 1)
    conditional = (given_lung / lung.clamp(min=1e-3)).clamp(max=1)
    corrected_target = torch.cat([lung, conditional, probabilities[:, 3:]], 1)
    # Unchanged pixels keep the teacher's probabilities as soft targets.
    target = torch.lerp(probabilities, corrected_target, changed)
    lung, lesion = target[:, :1], target[:, :1] * target[:, 1:2]
    pleural_weight = torch.ones_like(target[:, 4:])
    weight = torch.cat([torch.ones_like(lung), lung, lung, lesion, pleural_weight], 1)
    # Subtracting the target's entropy makes the loss 0 where the student matches the teacher.
    entropy = functional.binary_cross_entropy(target, target, reduction="none")
    losses = functional.binary_cross_entropy_with_logits(student.logits, target, reduction="none")
    pixel_losses = weight * (losses - entropy)
    # The stored examples' embeddings remain valid only if the textures do not drift.
    drift = (student.textures - teacher.textures).square() * functional.avg_pool2d(lesion, 4)
    return {
        "corrected": _CHANGED_WEIGHT * (pixel_losses * changed).sum(1).mean(),
        "rest": (pixel_losses * (1 - changed)).sum(1).mean(),
        "textures": _TEXTURE_WEIGHT * drift.sum(1).mean(),
    }


def train_decoder(run: TrainingRun) -> tuple[Model, str]:
    """Train on the corrections of `run`; return the new model and a description."""
    options, split = run.options, run.split
    directory = run.output_directory / WORK_DIRECTORY / "masks"
    if not any(case.corrections for case in split.train):
        raise DataError(
            "No training scan has corrected masks. Correct some in the viewer, or name saved "
            "readings in a CSV's 'reading' column."
        )
    batches = CorrectionSampler(run, split.train)
    validation_batches = CorrectionSampler(run, split.validation)

    validate = make_validator(compute_correction_losses, validation_batches, _VALIDATION_BATCHES)
    network = DistillationNetwork(
        load_weights(
            SeverityNetwork(run.base.settings.mask_count), run.base.directory / WEIGHTS_FILE
        )
    )
    parameters = [weights for weights in network.parameters() if weights.requires_grad]
    optimiser = torch.optim.Adam(parameters, options.learning_rate, fused=True)
    schedule = make_cosine_schedule(options.steps, 1 + options.steps // 10)
    config = TrainingConfig(
        options.steps,
        _CHECKPOINT_INTERVAL,
        schedule,
        1,
        patience=options.patience,
        seed=options.seed,
    )
    validator = validate if validation_batches.corrected else None
    fit(network, compute_correction_losses, optimiser, batches, config, directory, validator)
    if run.is_main_process:
        settings = run.copy_base_model(directory, exclude=STAGING_FILES)
        calibration_batches = (
            batches(options.steps + n).images.numpy() for n in range(_CALIBRATION_BATCHES)
        )
        write_network(directory, network.network, calibration_batches)
        write_settings(
            directory, replace(settings, fast_network_of=hash_file(directory / WEIGHTS_FILE))
        )
    hardware.synchronize_processes()
    slice_count, scan_count = sum(map(len, batches.corrected)), len(batches.corrected)
    method = f"The masks learnt from {slice_count} corrected slices of {scan_count} scans."
    return load_model(directory), method
