"""The staging classifier, stored as ONNX so that loading one cannot execute arbitrary code."""

import hashlib
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ..concurrency.inline import INLINE_EXECUTOR
from ..errors import ModelError
from ..filesystem import path_exists
from ..model.hub import HUB_FILE, fetch_imagenet_weights
from ..model.loading import STAGING_CLASSIFIER_FILE, Model, hash_file
from ..model.runtime.backends import create_onnx_session

BUNDLED_CLASSIFIER = Path(__file__).parent / STAGING_CLASSIFIER_FILE
# Classifiers for the masks of earlier bundled models, which users' model directories may hold.
_EARLIER_CLASSIFIERS = {"fcdb0d1f53d4643c": "format-1", "d8915a29c5371a1f": "format-2"}
INPUT, OUTPUT = "features", "label"
_ERROR_REASON = "is not a staging classifier"


class StagingClassifier:
    """Maps fused features to indices into `STAGES`.

    Args:
        path: The ONNX file.
        executor: Runs ONNX Runtime.

    Raises:
        ModelError: The file is not a staging classifier.
    """

    def __init__(self, path: Path, executor: Executor = INLINE_EXECUTOR) -> None:
        self._path, self._executor = path, executor
        metadata = executor.submit(_read_metadata, path).result()
        try:
            self.name, self.densenet_fingerprint = metadata["name"], metadata["densenet"]
        except KeyError as error:
            raise ModelError(f"{path} {_ERROR_REASON}: {error}") from error
        self.masks_hash = metadata.get("masks")  # the `Model.masks_hash` used in training
        self.hash = hash_file(path)

    def check_model(self, model: Model) -> None:
        """Raise `ModelError` unless trained on the masks of `model`; others would shift stages."""
        if model.masks_hash != self.masks_hash:
            raise ModelError(
                "The staging classifier was not made for the masks of the model "
                f"{model.settings.name!r}. Train one that is, and stage with FOLDER as the model: "
                f'covid-severity train staging DATA --base "{model.directory}" --out FOLDER'
            )

    def __call__(self, features: NDArray[np.float32]) -> NDArray[np.int_]:
        """Classify each row of `features`, as `extract_fused_features` returns them."""
        return self._executor.submit(_classify_features, self._path, features).result()


def _read_metadata(path: Path) -> dict[str, str]:
    return create_onnx_session(path, error_reason=_ERROR_REASON).get_modelmeta().custom_metadata_map


def _classify_features(path: Path, features: NDArray[np.float32]) -> NDArray[np.int_]:
    session = create_onnx_session(path, error_reason=_ERROR_REASON)
    feature_count = session.get_inputs()[0].shape[1]  # may cover only the leading deep features
    return np.asarray(session.run([OUTPUT], {INPUT: features[:, :feature_count]})[0])


def load_classifier(model: Model, executor: Executor = INLINE_EXECUTOR) -> StagingClassifier:
    """Load the classifier in a model's directory, or else the bundled one.

    Args:
        model: The model whose masks will be staged.
        executor: Runs ONNX Runtime.

    Raises:
        ModelError: The classifier was trained on another model's masks.
    """
    path = model.directory / STAGING_CLASSIFIER_FILE
    if not path_exists(path):
        path = BUNDLED_CLASSIFIER.with_stem(_EARLIER_CLASSIFIERS.get(model.masks_hash, path.stem))
    classifier = StagingClassifier(path, executor)
    if path != BUNDLED_CLASSIFIER:  # the first release did not record the masks hash
        classifier.masks_hash = classifier.masks_hash or model.masks_hash
    classifier.check_model(model)
    return classifier


def find_densenet_weights(source: str | Path | None) -> Path:
    """Return the path of DenseNet201's ImageNet weights.

    Args:
        source: The weights file or its directory, or None to fetch them from the hub.

    Raises:
        ModelError: The weights are missing or cannot be downloaded.
    """
    if source is None:
        return fetch_imagenet_weights("densenet201.tv_in1k", "name its folder, as --densenet does")
    path = Path(source).expanduser()
    path = path if path.is_file() else path / HUB_FILE
    if not path.is_file():
        raise ModelError(f"Expected DenseNet201's {HUB_FILE} in {source}, but it is not there.")
    return path


def compute_densenet_fingerprint(weights: Path) -> str:
    """Hash the last layer in the file `weights`, independently of how the file was serialized."""
    try:
        with safe_open(weights, "numpy") as file:
            last_layer = file.get_tensor("classifier.weight").astype(np.float16)
    except (SafetensorError, TypeError) as error:
        raise ModelError(f"{weights} does not hold DenseNet201's weights: {error}") from error
    return hashlib.sha256(last_layer.tobytes()).hexdigest()[:16]
