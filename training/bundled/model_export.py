"""Write trained networks as a model directory: int8 export, bundled examples and settings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.decomposition import PCA
from torch.nn import functional

from napari_covid_severity.analysis import embed_slices, predict_single_slices
from napari_covid_severity.classification.grades import GRADES, percent_to_grade
from napari_covid_severity.classification.prototypes import Prototypes
from napari_covid_severity.model.embedding import DIMENSIONS, EARLY_TEXTURE_COUNT, FEATURE_MAP_SIZE
from napari_covid_severity.model.loading import Model, Settings, load_model
from napari_covid_severity.model.networks.anatomy import ShapeNetwork, ViewNetwork
from napari_covid_severity.model.networks.severity import SeverityNetwork, extract_backbone_features
from napari_covid_severity.model.preprocessing import resize_image
from napari_covid_severity.model.runtime.backends import load_backend
from napari_covid_severity.model.shape import GRID_SHAPE, INPUT_CHANNELS, SHAPE_NETWORK_FILE
from napari_covid_severity.model.view_classifier import THUMBNAIL_SIZE, VIEW_NETWORK_FILE
from napari_covid_severity.segmentation.predictions import ScanPredictions
from napari_covid_severity.store.support_set import SliceImage
from napari_covid_severity.training.model_writer import write_examples, write_network
from napari_covid_severity.training.onnx_export import export_onnx

from .. import public_data
from ..public_data import PercentSlice
from .batches import Batch, BatchSampler
from .sources import TrainingSources
from .support_examples import select_examples
from .targets import Target

# The floor, threshold and peak were chosen on the validation data; the model card has the reasons.
SETTINGS = Settings(
    "bundled",
    list(GRADES),
    temperature=1,
    floor_percent=1.0,
    lesion_threshold=0.55,
    faintest_peak=0.3,
)
_CANDIDATES_PER_GRADE = 120


def compute_grades(slices: Sequence[PercentSlice]) -> NDArray[np.int_]:
    """Return the index in `GRADES` that the labelled percent of each of `slices` implies."""
    return np.array([percent_to_grade(item.percent) for item in slices])


def write_anatomy_network(network: ShapeNetwork | ViewNetwork, directory: Path) -> None:
    """Export `network` as ONNX to its file in `directory`."""
    name, input_shape = VIEW_NETWORK_FILE, (1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    if isinstance(network, ShapeNetwork):
        name, input_shape = SHAPE_NETWORK_FILE, (len(INPUT_CHANNELS), *GRID_SHAPE)
    directory.mkdir(parents=True, exist_ok=True)
    export_onnx(network.cpu(), directory / name, torch.zeros(1, *input_shape))


def write_model(
    network: SeverityNetwork, sources: TrainingSources, directory: Path, batch_count: int
) -> None:
    """Write a complete model directory.

    Args:
        network: Trained slice network, whose texture heads are standardized in place.
        sources: Training data, which supplies the calibration images and the examples.
        directory: Output directory.
        batch_count: Batches from which the texture statistics are estimated.
    """
    batches = list(map(BatchSampler(sources, [SETTINGS.input_size], seed=2), range(batch_count)))
    _standardize_textures(network.cpu().eval(), batches)
    calibration = (batch.images.numpy()[start::4] for batch in batches[:10] for start in range(4))
    write_network(directory, network, calibration)
    # Placeholder examples, so that the directory loads and can embed the real ones.
    write_examples(
        directory, SETTINGS, np.eye(len(GRADES), len(DIMENSIONS)), np.arange(len(GRADES))
    )
    embeddings, grades, extra_arrays = _create_examples(
        load_model(directory), sources.percent_slices
    )
    write_examples(directory, SETTINGS, embeddings, grades, **extra_arrays)
    temperature = _fit_temperature(load_model(directory), sources.data_directory)
    settings = replace(SETTINGS, temperature=temperature)
    write_examples(directory, settings, embeddings, grades, **extra_arrays)


def _create_examples(
    model: Model, slices: Sequence[PercentSlice]
) -> tuple[NDArray, NDArray, dict[str, NDArray]]:
    rng, grades, backend = (
        np.random.default_rng(0),
        compute_grades(slices),
        load_backend(model, "cpu"),
    )
    pools = (rng.permutation(np.flatnonzero(grades == grade)) for grade in range(len(GRADES)))
    candidates = [
        slices[index] for pool in pools for index in pool[:_CANDIDATES_PER_GRADE].tolist()
    ]
    predictions = [predict_single_slices([SliceImage(s.hu)], model, backend)[0] for s in candidates]
    embeddings = np.concatenate([item.embeddings for item in predictions])
    percents = np.array([item.percent for item in candidates], np.float32)
    indices = select_examples(embeddings[:, 0], percents)
    thumbnails = np.stack([_create_mask_thumbnail(predictions[index]) for index in indices])
    extra_arrays: dict[str, NDArray] = {"percents": percents[indices], "schematics": thumbnails}
    return embeddings[indices], compute_grades(candidates)[indices], extra_arrays


def _fit_temperature(model: Model, data_directory: Path) -> float:
    """Return the softmax temperature that maximizes the likelihood of the validation slices."""
    slices = public_data.load_percent_slices(data_directory, validation=True)
    embeddings = embed_slices([SliceImage(s.hu) for s in slices], model, load_backend(model, "cpu"))
    distances = Prototypes.from_model(model).compute_distances(embeddings)
    labels = np.arange(len(slices)), compute_grades(slices)
    optimum = minimize_scalar(
        lambda temperature: -log_softmax(-(distances**2) / temperature, axis=1)[labels].mean(),
        bounds=(0.01, 10),
    )
    return round(optimum.x, 3)


@torch.no_grad()
def _standardize_textures(network: SeverityNetwork, batches: Iterable[Batch]) -> None:
    """Give each texture zero mean and unit variance over lesions, and fit the early ones by PCA."""
    rows = []
    for batch in batches:
        lesion = functional.avg_pool2d(batch.targets[:, Target.LESION, None] / 255, 4)
        has_lesion = lesion.sum((1, 2, 3)) > 4
        features = extract_backbone_features(network.trunk, batch.images[has_lesion])
        maps, lesion = (
            torch.cat([features[1], network.decode(features).textures], 1),
            lesion[has_lesion],
        )
        rows.append((maps * lesion).sum((2, 3)) / lesion.sum((2, 3)))
    early, trained = torch.cat(rows).split(network.early_textures.in_channels, 1)
    trained = trained[:, : network.textures.out_channels]
    deviation = early.std(0) + 1e-3
    pca = PCA(EARLY_TEXTURE_COUNT, svd_solver="full").fit((early / deviation).numpy())
    axes = torch.tensor(pca.components_ / np.sqrt(pca.explained_variance_)[:, None]) / deviation
    weights = network.state_dict()
    weights["early_textures.weight"].copy_(axes[..., None, None])
    weights["early_textures.bias"].copy_(-axes @ early.mean(0))
    weights["textures.weight"].div_(trained.std(0)[:, None, None, None])
    weights["textures.bias"].sub_(trained.mean(0)).div_(trained.std(0))


def _create_mask_thumbnail(predictions: ScanPredictions) -> NDArray[np.uint8]:
    """Downsample the predicted masks. No pixel of the image is stored."""
    region, size = predictions.boxes[0].region, FEATURE_MAP_SIZE
    lung, lesion = (
        resize_image((mask[region] > 0).astype(np.float32), size, size)
        for mask in predictions.get_masks(0)
    )
    return ((lung > 0.5) * (1 + (lesion > lung / 2))).astype(np.uint8)
