"""Load a model directory: its settings, bundled examples and hashes."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from ..errors import ModelError
from .embedding import DIMENSIONS, FEATURE_MAP_SIZE
from .preprocessing import IMAGENET_SIZE, INPUT_SIZE

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
ANATOMY_DIRECTORY = Path(__file__).parent / "anatomy"  # networks that all models share
WEIGHTS_FILE, SETTINGS_FILE = "weights.safetensors", "settings.json"
EXAMPLES_FILE, FAST_NETWORK_FILE = "support.safetensors", "fast.onnx"
SEGMENTER_FILE = "segmenter.safetensors"
STAGING_CLASSIFIER_FILE, STAGING_DENSENET_FILE = "staging.onnx", "densenet.safetensors"
PLANES = ("axial", "coronal", "sagittal")  # normal to a scan's axes 0, 1 and 2
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Settings:
    """The contents of `settings.json`. The `repr` of this class is part of the model hash."""

    name: str
    classes: list[str]
    temperature: float  # of the softmax over squared distances
    floor_percent: float  # a scan whose worse lung is below this is CT-0
    lesion_threshold: float  # probability above which a lung pixel is lesion
    faintest_peak: float = 1.0  # lowest local peak of lesion probability that is rescaled to 1
    evidence_size: int = FEATURE_MAP_SIZE  # height and width of the feature maps
    fast_network_of: str = ""  # hash of the weights that fast.onnx was exported from
    encoder: str = ""  # encoder of a McS-Net that computes the embedding, if any
    segmenter: str = ""  # encoder of an E2.5D U-Net that computes the masks, if any
    segmenter_size: int = 128  # U-Net pixels across the body
    segmenter_planes: tuple[str, ...] = PLANES
    format_version: int = FORMAT_VERSION

    @property
    def embeds_masks(self) -> bool:
        """Whether the embedding is pooled under the final masks, rather than a network output."""
        return self.format_version > 1 and not self.encoder

    @property
    def input_size(self) -> int:
        """Height and width of the slice network's input."""
        return INPUT_SIZE if self.embeds_masks else IMAGENET_SIZE

    @property
    def mask_count(self) -> int:
        """Logit channels of the slice network. Format 3 added effusion and pleural air."""
        return 6 if self.format_version > 2 else 4

    @property
    def mask_size(self) -> int:
        """Height and width of the slice network's logits."""
        return INPUT_SIZE if self.format_version > 1 else IMAGENET_SIZE // 2


@dataclass(frozen=True, eq=False)
class Model:
    """The metadata that grading needs. Creating it does not load the network.

    Attributes:
        directory: The model directory.
        settings: Contents of its `settings.json`.
        hash: Hash of the settings, the examples and every network that may run.
        masks_hash: Hash that is equal for models that predict the same masks.
        has_fast_network: Whether an int8 export of the current weights exists.
        embeddings: Embeddings of the bundled examples, of shape (N, dimensions).
        labels: Class of each bundled example.
        feature_weights: Linear map from pooled features to the embedding, (dimensions, channels).
        percents: Ground-truth percent involvement of each example, if stored.
        mask_thumbnails: Masks of each example at `evidence_size` (1 lung, 2 lesion), if stored.
    """

    directory: Path
    settings: Settings
    hash: str
    masks_hash: str
    has_fast_network: bool
    embeddings: NDArray[np.float32] = field(repr=False)
    labels: list[str] = field(repr=False)
    feature_weights: NDArray[np.float32] = field(repr=False)
    percents: NDArray | None = field(default=None, repr=False)
    mask_thumbnails: NDArray[np.uint8] | None = field(default=None, repr=False)

    def __reduce__(self) -> tuple[Callable[[Path], "Model"], tuple[Path]]:
        return load_model, (self.directory,)  # another process reads the directory itself


def hash_file(path: Path) -> str:
    """Return the first 16 hex digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def load_model(source: "str | Path | Model | None" = None) -> Model:
    """Load a model directory. The result is cached until one of its files is modified.

    Args:
        source: A model directory, a `Model` to return as it is, or None for the bundled model.

    Raises:
        ModelError: If a file is missing or invalid, or the format version is too new.
    """
    if isinstance(source, Model):
        return source
    directory = BUNDLED_DIRECTORY if source is None else Path(source).expanduser().resolve()
    names = WEIGHTS_FILE, SETTINGS_FILE, EXAMPLES_FILE, FAST_NETWORK_FILE, SEGMENTER_FILE
    try:
        paths = [directory / name for name in names] + list_anatomy_networks()
        mtimes = tuple(path.stat().st_mtime_ns if path.exists() else 0 for path in paths)
        return _read_model(directory, mtimes)
    except (OSError, ValueError, TypeError, LookupError, SafetensorError) as error:
        raise ModelError(f"{directory} is not a usable model folder: {error}") from error


def list_anatomy_networks() -> list[Path]:
    """Return the sorted paths of the ONNX networks that all models share."""
    return sorted(ANATOMY_DIRECTORY.glob("*.onnx"))


@cache
def _read_model(directory: Path, _mtimes: tuple[int, ...]) -> Model:
    fields = json.loads((directory / SETTINGS_FILE).read_bytes())
    if fields["format_version"] > FORMAT_VERSION:
        raise ModelError(f"{directory} was made by a newer release. Upgrade napari-covid-severity.")
    settings = Settings(**fields)
    examples = load_file(directory / EXAMPLES_FILE)
    with safe_open(directory / WEIGHTS_FILE, "numpy") as weights:
        mask_layer = weights.get_tensor(
            "masks.masks.weight" if settings.encoder else "masks.weight"
        )
        feature_weights = (
            np.eye(len(DIMENSIONS))
            if settings.embeds_masks
            else weights.get_tensor("head.from_evidence.weight")
        ).astype(np.float32)
    masks_hash_input = mask_layer.tobytes()
    weights_hash, fast_path = hash_file(directory / WEIGHTS_FILE), directory / FAST_NETWORK_FILE
    hash_input = f"{weights_hash} {hash_file(directory / EXAMPLES_FILE)} {settings}"
    has_fast_network = settings.fast_network_of == weights_hash and fast_path.exists()
    hash_input += "".join(map(hash_file, [fast_path] * has_fast_network + list_anatomy_networks()))
    if settings.segmenter:
        hash_input += (segmenter_hash := hash_file(directory / SEGMENTER_FILE))
        masks_hash_input += segmenter_hash.encode()
        if not (planes := settings.segmenter_planes) or set(planes) - set(PLANES):
            raise ValueError(
                f"segmenter_planes must list some of {', '.join(PLANES)}; got {planes}"
            )
    return Model(
        directory,
        settings,
        hash=hashlib.sha256(hash_input.encode()).hexdigest()[:16],
        masks_hash=hashlib.sha256(masks_hash_input).hexdigest()[:16],
        has_fast_network=has_fast_network,
        embeddings=examples["embeddings"].astype(np.float32),
        labels=[settings.classes[index] for index in examples["classes"]],
        feature_weights=feature_weights,
        percents=examples.get("percents"),
        mask_thumbnails=examples.get("schematics"),
    )
