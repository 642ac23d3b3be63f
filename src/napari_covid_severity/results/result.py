"""A scan's grades, involvement and heatmaps, as every interface reports them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..annotations import Annotations
from ..classification.grades import GRADES, percent_to_grade
from ..classification.heatmaps import compute_embedding_gradients, compute_peak_intensities
from ..classification.prototypes import Prototypes
from ..lobes.estimation import segment_lobes
from ..lobes.fissure_detection import can_resolve_fissures
from ..model.gradcam import compute_grad_cam
from ..model.probability_maps import paste_into_box
from ..scan import Scan
from ..segmentation.coverage import contains_lungs, describe_missing_part
from ..segmentation.mask_volume import make_read_only
from ..segmentation.predictions import ScanPredictions
from ..segmentation.quality import QualityWarning, check_mask_quality
from .signature import (
    SignedAssessment,
    compute_signature_digests,
    load_signed_assessment,
    parse_metadata,
)

SIDES = ("right", "left", "both")
NO_LUNGS_MESSAGE = (
    "No lungs were found, or too little of them, so this does not look like a chest CT. Open an "
    "axial CT that shows the lungs."
)


@dataclass(frozen=True)
class SliceResult:
    """The result for one axial slice. Its grades and involvement are None if it has no lung."""

    index: int
    position_mm: float
    grade: str | None  # `reader_grade` if there is one, else `model_grade`
    model_grade: str | None
    reader_grade: str | None
    involvement_percent: float | None
    distances: dict[str, float]  # to each class that has examples
    probabilities: dict[str, float]


@dataclass(frozen=True, eq=False)
class Result:
    """A scan's segmentation, classified against a support set.

    A result is immutable and its arrays are read-only: a correction gives a new result. Creating
    one is cheap, because its attributes are computed on first use.

    Attributes:
        predictions: The masks, embeddings and per-slice statistics.
        prototypes: The support set's class prototypes.
        opinion: The reader's labels, measurements and report.
        lobe_mask_error: Why a lobe mask that was supplied with the scan was rejected.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> result = analyse(synthetic_scan())
    >>> result.lungs.shape == result.scan.hu.shape, result.slices[0].grade
    (True, None)
    """

    predictions: ScanPredictions = field(repr=False)
    prototypes: Prototypes
    opinion: Annotations = field(default_factory=Annotations)
    lobe_mask_error: str | None = None

    @property
    def scan(self) -> Scan:
        """The CT volume."""
        return self.predictions.scan

    @property
    def lungs(self) -> NDArray[np.uint8]:
        """The lung mask, in the shape of `scan.hu`: 1 for the right lung and 2 for the left."""
        return self.predictions.lungs

    @property
    def lesions(self) -> NDArray[np.uint8]:
        """The lesion mask, in the shape of `scan.hu`: 1 for lesion inside the lungs."""
        return self.predictions.get_counted_lesions()

    @cached_property
    def effusion(self) -> NDArray[np.uint8]:
        """The pleural effusion mask, in the shape of `scan.hu`: 1 right, 2 left. Never lung."""
        return self.predictions.get_effusion()

    @cached_property
    def lobes(self) -> NDArray[np.uint8] | None:
        """`estimate_lobes`, fitted to visible and clicked fissures. None for part of a chest."""
        if self.incomplete_reason:
            return None
        hu = self.scan.hu if can_resolve_fissures(self.scan) else None
        return make_read_only(segment_lobes(self.lungs, self.scan.spacing, self.opinion.clicks, hu))

    def snapshot(self) -> "Result":
        """Return this result, which later corrections cannot change."""
        return self

    # Scan-level results

    @cached_property
    def _signed_assessment(self) -> SignedAssessment | None:
        return load_signed_assessment(self.predictions, self.opinion)

    @cached_property
    def has_lungs(self) -> bool:
        """Whether the scan is a chest. If not, no slice has a grade."""
        if self._signed_assessment:
            return bool(self.predictions.lung_pixels.any())
        return contains_lungs(self.predictions)

    @cached_property
    def incomplete_reason(self) -> str | None:
        """Why the result does not cover a complete pair of lungs, or None if it does."""
        if not self.predictions.complete:
            return "the analysis is not finished"
        if not self.has_lungs:
            return "no lungs were found"
        if self.scan.is_single_slice:
            return "it is a single slice"
        if self._signed_assessment:
            return self._signed_assessment.incomplete_reason
        return describe_missing_part(self.predictions)

    @cached_property
    def concerns(self) -> list[QualityWarning]:
        """The failed quality checks of a complete chest. Any that withhold the grade are first."""
        if self.incomplete_reason:
            return []
        signed = self._signed_assessment
        failed = signed.concerns if signed else check_mask_quality(self.predictions)
        warnings = (warning._replace(image_numbers=self.scan.image_numbers) for warning in failed)
        return sorted(warnings, key=lambda warning: not warning.withholds_grade)

    @cached_property
    def no_grade_reason(self) -> str | None:
        """Why `mask_grade` is None."""
        reasons = (str(warning) for warning in self.concerns if warning.withholds_grade)
        return self.incomplete_reason or next(reasons, None)

    @property
    def slices_to_check(self) -> list[int]:
        """The sorted indices of the slices that the quality checks flagged."""
        return sorted({index for warning in self.concerns for index in warning.slices})

    @cached_property
    def mask_grade(self) -> str | None:
        """The grade from the involvement of the worse lung. The support set does not affect it."""
        if self._signed_assessment:
            return self._signed_assessment.mask_grade
        if self.no_grade_reason:
            return None
        max_percent = max(percent or 0 for percent in self.involvement_percent.values())
        floor = self.predictions.model.settings.floor_percent
        return GRADES[percent_to_grade(max_percent if max_percent >= floor else 0)]

    @property
    def reader_grade(self) -> str | None:
        """The grade that the reader gave the scan, if any."""
        return self.opinion.grade

    @property
    def grade(self) -> str | None:
        """The scan's grade: `reader_grade` if there is one, else `mask_grade`."""
        return self.reader_grade or self.mask_grade

    @cached_property
    def involvement_percent(self) -> dict[str, float | None]:
        """Percent of the scanned lung that is involved, for `right`, `left` and `both`."""
        lung = _sum_by_side(self.predictions.lung_pixels)
        lesion = _sum_by_side(self.predictions.lesion_pixels)
        return {
            side: round(100 * lesion[side] / lung[side], 2) if lung[side] else None
            for side in SIDES
        }

    @property
    def voxel_ml(self) -> float | None:
        """The volume of one voxel in mL. None for unknown spacing, or a single slice."""
        is_known = self.scan.spacing_known and not self.scan.is_single_slice
        return float(np.prod(self.scan.spacing)) / 1000 if is_known else None

    @property
    def involvement_ml(self) -> dict[str, float] | None:
        """Lesion volume in mL for `right`, `left` and `both`. None if `voxel_ml` is."""
        return self._convert_to_ml(self.predictions.lesion_pixels)

    @property
    def lung_ml(self) -> dict[str, float] | None:
        """Lung volume in mL for `right`, `left` and `both`. None if `voxel_ml` is."""
        return self._convert_to_ml(self.predictions.lung_pixels)

    @property
    def effusion_slices(self) -> list[int]:
        """The sorted indices of the slices that have pleural effusion."""
        return np.flatnonzero(self.predictions.effusion_pixels.any(axis=1)).tolist()

    @cached_property
    def is_effusion_assessed(self) -> bool:
        """Whether the masks come from a model that predicts effusion: format 3 or later."""
        if self.effusion_slices:
            return True
        if signature := self.opinion.report.signature:
            return parse_metadata(signature).get("effusion") is not None
        return self.predictions.complete and self.predictions.model.settings.mask_count > 4

    @property
    def effusion_ml(self) -> dict[str, float] | None:
        """Pleural effusion volume in mL, as `lung_ml`. Also None unless `is_effusion_assessed`."""
        pixels = self.predictions.effusion_pixels
        return self._convert_to_ml(pixels) if self.is_effusion_assessed else None

    def _convert_to_ml(self, pixel_counts: NDArray[np.int64]) -> dict[str, float] | None:
        if (voxel_ml := self.voxel_ml) is None:
            return None
        return {side: round(n * voxel_ml, 1) for side, n in _sum_by_side(pixel_counts).items()}

    @property
    def warnings(self) -> list[str]:
        """`cautions`, followed by `no_grade_reason` as a sentence."""
        reason = self.no_grade_reason
        return self.cautions + (
            [f"The scan has no grade from its segmentation: {reason}."] if reason else []
        )

    @cached_property
    def cautions(self) -> list[str]:
        """The warnings other than `no_grade_reason`."""
        messages = [*self.scan.warnings, *filter(None, [self.lobe_mask_error])]
        texts = (text for text in map(str, self.concerns) if text != self.no_grade_reason)
        messages += [f"{text[0].upper()}{text[1:]}." for text in texts]
        if self.predictions.uncounted_lesion_pixels.any():
            messages.append(
                "Opacities painted outside the lungs are not counted. Paint the lung there too."
            )
        if count := len(self.prototypes.set_aside):
            messages.append(f"Support examples excluded: {count}.")
        if not self.prototypes.has_examples.any():
            messages.append("The support set has no examples, so the slices have no grades.")
        return messages

    # Slice-level results

    @cached_property
    def slice_has_lung(self) -> NDArray[np.bool_]:
        """Whether each slice has been processed and contains lung."""
        has_pixels = self.predictions.lung_pixels.any(axis=1)
        return make_read_only(has_pixels & self.predictions.processed & self.has_lungs)

    @cached_property
    def slice_percent(self) -> NDArray[np.float64]:
        """Percent of both lungs that is involved on each slice; 0 for a slice without lung."""
        lung = self.predictions.lung_pixels.sum(axis=1)
        lesion = self.predictions.lesion_pixels.sum(axis=1)
        return make_read_only(100 * lesion / lung.clip(1) * self.slice_has_lung)

    @cached_property
    def distances(self) -> NDArray[np.floating]:
        """Distance from each slice to each prototype, of shape (slice_count, class_count)."""
        return make_read_only(self.prototypes.compute_distances(self.predictions.embeddings))

    @cached_property
    def probabilities(self) -> NDArray[np.floating]:
        """Class probabilities, of shape (slice_count, class_count)."""
        return make_read_only(self.prototypes.compute_probabilities(self.distances))

    @cached_property
    def model_classes(self) -> NDArray[np.int_]:
        """Each slice's nearest prototype, as an index into `prototypes.classes`; -1 for none."""
        is_graded = self.slice_has_lung & self.prototypes.has_examples.any()
        return make_read_only(np.where(is_graded, self.distances.argmin(axis=1), -1))

    @cached_property
    def slice_classes(self) -> NDArray[np.int_]:
        """`model_classes`, overridden by the reader's labels."""
        classes, names = self.model_classes.copy(), self.prototypes.classes
        for index, label in self.opinion.labels.items():
            if label in names:
                classes[index] = names.index(label)
        return make_read_only(classes)

    def get_slice(self, index: int) -> SliceResult:
        """Return the result for the slice at `index`, without computing all of `slices`."""
        names, nearest = self.prototypes.classes, self.model_classes[index]
        model_grade = names[nearest] if nearest >= 0 else None
        reader_grade = self.opinion.labels.get(index)
        columns = np.flatnonzero(self.prototypes.has_examples & (nearest >= 0))
        return SliceResult(
            index,
            round(float(self._positions_mm[index]), 3),
            reader_grade or model_grade,
            model_grade,
            reader_grade,
            round(float(self.slice_percent[index]), 2) if self.slice_has_lung[index] else None,
            {names[n]: round(float(self.distances[index, n]), 5) for n in columns},
            {names[n]: round(float(self.probabilities[index, n]), 7) for n in columns},
        )

    @cached_property
    def slices(self) -> list[SliceResult]:
        """The result for every slice, from head to foot."""
        return [self.get_slice(index) for index in range(len(self.scan.hu))]

    @cached_property
    def _positions_mm(self) -> NDArray[np.float64]:
        return self.scan.positions_mm

    # Grad-CAM

    def explained_classes(self, grade: str | None) -> NDArray[np.int_]:
        """Return the class that each slice's heatmap explains: `grade`, or else the slice's own."""
        if grade not in self.prototypes.classes:
            return self.slice_classes
        return np.full_like(self.slice_classes, self.prototypes.classes.index(grade))

    def heat_peaks(self, classes: NDArray[np.int_]) -> NDArray[np.float64]:
        """Return each heatmap's peak in 0..1, given `classes` from `explained_classes`."""
        peaks = compute_peak_intensities(self.prototypes, self.distances, classes)
        return peaks * self.slice_has_lung

    def heat(
        self,
        shape: tuple[int, ...] | None = None,
        *,
        grade: str | None = None,
        indices: NDArray[np.integer] | list[int] | None = None,
    ) -> NDArray[np.uint8]:
        """Return Grad-CAM heatmaps in 0..255, of shape (len(indices), *shape).

        Args:
            shape: Rows and columns of each heatmap. Defaults to those of the scan.
            grade: Class to explain. Defaults to each slice's own grade.
            indices: Slices to compute. Defaults to all.

        Raises:
            ValueError: If `grade` is not a class of the support set.
        """
        if grade not in (None, *self.prototypes.classes):
            raise ValueError(f"Expected one of {self.prototypes.classes} for grade; got {grade!r}.")
        predictions, slice_shape = self.predictions, self.scan.hu.shape[1:]
        classes = self.explained_classes(grade)
        requested = np.arange(len(classes)) if indices is None else np.asarray(indices, int)
        peaks = self.heat_peaks(classes)[requested]
        volume = np.zeros((len(requested), *(shape or slice_shape)), np.uint8)
        rows = np.flatnonzero(peaks)
        nonzero = requested[rows]
        gradients = compute_embedding_gradients(
            self.prototypes, predictions.embeddings[nonzero], classes[nonzero]
        )
        weights = gradients @ predictions.model.feature_weights
        for row, index, weight in zip(rows, nonzero, weights, strict=True):
            (heatmap,) = compute_grad_cam(predictions.feature_maps[index][None], weight[None])
            image = np.rint(255 * peaks[row] * heatmap).astype(np.uint8)
            paste_into_box(image, predictions.boxes[index], slice_shape, volume[row])
        return volume

    def compute_digests(self) -> tuple[str, str]:
        """Return the `annotations_digest` and `inputs_digest` of a signature of this result."""
        return compute_signature_digests(self.predictions, self.opinion, self.mask_grade)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `--json` and `result.json` that need no regional measurement."""
        model = self.predictions.model
        volumes = {"involvement_ml": self.involvement_ml, "lung_ml": self.lung_ml}
        return {
            "source": self.scan.source,
            "grade": self.grade,
            "mask_grade": self.mask_grade,
            "reader_grade": self.reader_grade,
            "no_grade_reason": self.no_grade_reason,
            "slices_to_check": self.slices_to_check,
            "involvement_percent": self.involvement_percent,
            **(volumes if self.voxel_ml else {}),
            **({"effusion_ml": self.effusion_ml} if self.effusion_ml else {}),
            **({"effusion_slices": self.effusion_slices} if self.is_effusion_assessed else {}),
            "corrected_slices": np.flatnonzero(self.predictions.corrected).tolist(),
            "warnings": self.warnings,
            **({"lobe_mask_error": self.lobe_mask_error} if self.lobe_mask_error else {}),
            "model": {
                "name": model.settings.name,
                "hash": model.hash,
                "device": self.predictions.device,
            },
            "support_set": {"name": self.prototypes.name, "hash": self.prototypes.hash},
            "slices": [vars(result) for result in self.slices],
        }


def _sum_by_side(pixel_counts: NDArray[np.int64]) -> dict[str, int]:
    right, left = pixel_counts.sum(axis=0).tolist()
    return {"right": right, "left": left, "both": right + left}
