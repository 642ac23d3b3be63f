"""Time staging and training steps."""

from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch

from napari_covid_severity import Result
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.networks.severity import SeverityNetwork
from napari_covid_severity.model.networks.siamese import SubNetwork
from napari_covid_severity.model.networks.unet import UNet
from napari_covid_severity.model.preprocessing import IMAGENET_SIZE, preprocess_slice
from napari_covid_severity.model.segmenter import CubeTransform
from napari_covid_severity.staging.classifier import find_densenet_weights
from napari_covid_severity.staging.crop import LungCrop
from napari_covid_severity.staging.densenet import extract_deep_features
from napari_covid_severity.staging.pipeline import Stager, sample_slices
from napari_covid_severity.staging.texture import extract_texture_features
from napari_covid_severity.training.fine_tune.corrections import CorrectionBatch
from napari_covid_severity.training.fine_tune.masks import (
    DistillationNetwork,
    compute_correction_losses,
)
from napari_covid_severity.training.loop import TrainingConfig, fit
from napari_covid_severity.training.mcs_net.episodes import PairSampler
from napari_covid_severity.training.mcs_net.pair_training import compute_contrastive_loss
from napari_covid_severity.training.unet.planes import PlaneSampler, TrainingVolume
from napari_covid_severity.training.unet.recipe import compute_mask_losses

from .timing import Cases

_STEP_COUNT = 10


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Return staging and training calls on `result`, with checkpoints in `work_directory`."""
    indices = sample_slices(result.predictions.lung_pixels.sum(axis=1))
    crops = [LungCrop.from_result(result, index) for index in indices]
    crop_images = np.stack([crop.to_rgb() for crop in crops])
    stager, weights, run_numbers = Stager(), find_densenet_weights(None), count()

    scan = result.scan
    pair_images = np.stack(
        [preprocess_slice(scan.hu[index], IMAGENET_SIZE)[0] for index in indices]
    )
    pairs = PairSampler(pair_images, np.arange(len(indices)) % 2, seed=0)
    transform = CubeTransform.from_volume(scan.hu, scan.spacing, size=128)
    cube = TrainingVolume.from_frame(transform, scan.hu, result.lungs > 0, result.lesions > 0)
    planes = PlaneSampler([cube], seed=0, augmented=True)
    siamese, unet = SubNetwork("resnet18"), UNet("resnet18")
    pair_loss = partial(compute_contrastive_loss, margin=2)

    images = torch.from_numpy(
        np.stack([preprocess_slice(scan.hu[index])[0] for index in indices[:8]])
    )
    empty_targets = torch.zeros(len(images), 4, *images.shape[2:])
    corrections = CorrectionBatch(images, empty_targets)
    student = DistillationNetwork(SeverityNetwork(load_model().settings.mask_count))

    def train_network(network: torch.nn.Module, objective: Callable, get_batch: Callable) -> None:
        optimiser = torch.optim.Adam(network.parameters(), 1e-4, fused=True)
        run_directory = work_directory / f"training-{next(run_numbers)}"  # reuse would resume
        fit(
            network,
            objective,
            optimiser,
            get_batch,
            TrainingConfig(_STEP_COUNT, _STEP_COUNT),
            run_directory,
        )

    description = f"{_STEP_COUNT} steps and a checkpoint"
    return {
        "stage a scan": lambda: stager.stage(result),
        "stage a slice": lambda: stager.stage(result, indices[len(indices) // 2]),
        "staging: DenseNet201, 16 slices": lambda: extract_deep_features(
            weights, "auto", crop_images
        ),
        "staging: textures, 16 slices": lambda: [extract_texture_features(crop) for crop in crops],
        f"train McS-Net, {description}": lambda: train_network(siamese, pair_loss, pairs),
        f"train the U-Net, {description}": lambda: train_network(unet, compute_mask_losses, planes),
        f"learn corrections, {description}": lambda: train_network(
            student, compute_correction_losses, lambda _: corrections
        ),
        f"U-Net: sample {_STEP_COUNT} batches": lambda: [
            planes(step) for step in range(_STEP_COUNT)
        ],
    }
