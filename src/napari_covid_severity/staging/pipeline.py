"""Staging of an analysed scan, shared by the command line and the widget."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelError
from ..filesystem import path_exists
from ..model.loading import STAGING_DENSENET_FILE, Model, load_model
from ..model.runtime.executors import get_default_executor, require_torch
from ..results.result import NO_LUNGS_MESSAGE, Result
from ..scan import ScanError
from .classifier import (
    StagingClassifier,
    compute_densenet_fingerprint,
    find_densenet_weights,
    load_classifier,
)
from .crop import LungCrop
from .stages import STAGES, combine_stages
from .texture import extract_texture_features

SAMPLED_SLICE_COUNT = 16


@dataclass(frozen=True)
class StagingResult:
    """The stage of a scan or of one slice, and the stage of each sampled slice by index."""

    result: Result
    classifier: StagingClassifier
    stage: str
    slices: dict[int, str]
    warnings: list[str]

    def format_summary(self) -> str:
        """Describe the stage and the warnings in a few lines of text."""
        if len(self.slices) == 1:
            name = self.result.scan.slice_name(next(iter(self.slices)))
            lines = [f"Stage of {name}: {self.stage}"]
        else:
            counts = Counter(self.slices.values())
            text = ", ".join(f"{counts[stage]} {stage}" for stage in STAGES if counts[stage])
            lines = [f"Stage of the scan: {self.stage}", f"Sampled slices: {text}"]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `--json` prints."""
        record = self.result.to_dict()
        return {
            "source": record["source"],
            "stage": self.stage,
            "slices": [
                {"index": n, "position_mm": record["slices"][n]["position_mm"], "stage": stage}
                for n, stage in self.slices.items()
            ],
            "warnings": self.warnings,
            "model": record["model"],
            "classifier": {"name": self.classifier.name, "hash": self.classifier.hash},
        }


class Stager:
    """Stages results with a model directory's classifier, or else the bundled one.

    Args:
        model: The model that produces the masks, or its directory; by default the bundled one.
        densenet: DenseNet201's weights file or its directory; by default fetched from the hub.
        device: Name of the torch device, or "auto".
        executor: Runs the networks. The default is a worker process inside napari, and the
            calling thread elsewhere.

    Raises:
        ModelError: torch is missing, or the classifier does not match the model or the weights.
    """

    def __init__(
        self,
        model: Model | str | Path | None = None,
        densenet: str | Path | None = None,
        device: str = "auto",
        *,
        executor: Executor | None = None,
    ) -> None:
        require_torch("Staging")
        model = load_model(model)
        self._device, self._executor = device, executor or get_default_executor()
        self._classifier = load_classifier(model, self._executor)
        fine_tuned = model.directory / STAGING_DENSENET_FILE
        self._weights = fine_tuned if path_exists(fine_tuned) else find_densenet_weights(densenet)
        if compute_densenet_fingerprint(self._weights) != self._classifier.densenet_fingerprint:
            raise ModelError(
                f"{self._weights} is not the DenseNet201 that the staging classifier was trained "
                "with. The bundled classifier needs timm/densenet201.tv_in1k."
            )

    def stage(self, result: Result, index: int | None = None) -> StagingResult:
        """Stage a scan, or one of its slices.

        Args:
            result: The analysed scan.
            index: The slice to stage, or None for the whole scan.

        Raises:
            ScanError: `index` is out of range, or there is no lung to stage.
            ModelError: The classifier was trained on another model's masks.
        """
        self._classifier.check_model(result.predictions.model)
        if not result.has_lungs:
            raise ScanError(result.scan.naming_other_series(NO_LUNGS_MESSAGE))
        warnings = list(result.scan.warnings)
        if index is None:
            sampled = sample_slices(result.predictions.lung_pixels.sum(axis=1))
            if result.no_grade_reason and not result.scan.is_single_slice:
                warnings.append(f"The stage is of what the scan shows: {result.no_grade_reason}.")
        elif not 0 <= index < len(result.scan.hu):
            raise ScanError(f"Expected a slice from 0 to {len(result.scan.hu) - 1}, got {index}.")
        elif not result.slice_has_lung[index]:
            raise ScanError(f"Slice {index} shows no lung, so it has no stage. Choose another.")
        else:
            sampled = [index]
        indices = sorted(set(sampled))
        crops = [LungCrop.from_result(result, n) for n in indices]
        task = self._executor.submit(extract_fused_features, crops, self._weights, self._device)
        stages = dict(zip(indices, self._classifier(task.result()).tolist(), strict=True))
        overall = combine_stages([stages[n] for n in sampled])
        if len(indices) > 1 and _is_below_floor(result):
            overall = 0
        names = {n: STAGES[stage] for n, stage in stages.items()}
        return StagingResult(result, self._classifier, STAGES[overall], names, warnings)


def _is_below_floor(result: Result) -> bool:
    """Apply the grade's floor, since small false positives stage some healthy slices as early."""
    floor = result.predictions.model.settings.floor_percent
    return all((percent or 0) < floor for percent in result.involvement_percent.values())


def sample_slices(lung_pixels: NDArray[np.int64]) -> list[int]:
    """Select slice indices at equal quantiles of lung volume. In a short scan some repeat.

    DenseNet201 dominates the run time, so a fixed count makes it independent of slice thickness.

    Args:
        lung_pixels: Lung pixel count of each slice.
    """
    quantiles = (np.arange(SAMPLED_SLICE_COUNT) + 0.5) / SAMPLED_SLICE_COUNT
    return np.searchsorted(lung_pixels.cumsum(), quantiles * lung_pixels.sum()).tolist()


def extract_fused_features(crops: Sequence[LungCrop], weights: Path, device: str) -> NDArray:
    """Return DenseNet201's 1000 logits followed by the texture features. This imports torch.

    Args:
        crops: One crop for each row of the result.
        weights: DenseNet201's safetensors file.
        device: Name of the torch device, or "auto".
    """
    from .densenet import extract_deep_features

    deep = extract_deep_features(weights, device, np.stack([crop.to_rgb() for crop in crops]))
    return np.hstack([deep, np.stack([extract_texture_features(crop) for crop in crops])])
