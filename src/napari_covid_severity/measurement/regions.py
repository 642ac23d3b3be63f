"""Involvement of each lung, zone and lobe."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from ..classification.grades import GRADES
from ..concurrency.threads import run_in_threads
from ..lobes.estimation import LOBE_LABELS, LOBE_NAMES, LOBES_BY_SIDE, compute_lobe_score
from ..model.probability_maps import LEFT, RIGHT
from ..results.result import SIDES, Result
from ..results.signature import parse_metadata, unpack_signed_lobes
from .consolidation import CONSOLIDATION_HU, classify_consolidation, predicts_consolidation
from .distribution import measure_distribution
from .lobe_mask import LobeMask

SIDE_NAMES = {"right": "Right lung", "left": "Left lung", "both": "Both lungs"}
ZONES = ("upper", "middle", "lower")  # equal thirds of a lung's height
REGION_NAMES = {
    "right": SIDE_NAMES["right"],
    **{f"right_{zone}_third": f"Right {zone} zone" for zone in ZONES},
    "left": SIDE_NAMES["left"],
    **{f"left_{zone}_third": f"Left {zone} zone" for zone in ZONES},
    "both": SIDE_NAMES["both"],
    **LOBE_NAMES,
}
WHOLE_LUNG_FIELDS = ("peripheral_percent", "posterior_percent")  # undefined for zones and lobes
_MIN_AREA_FRACTION = 0.01  # of a lung's largest slice; smaller slices do not extend its span


@dataclass(frozen=True)
class Region:
    """Measurements of one region. A value is None if it is unknown or its denominator is zero."""

    involvement_percent: float | None = None
    ground_glass_percent: float | None = None  # of the lesion
    consolidation_percent: float | None = None  # of the lesion
    lung_ml: float | None = None
    involvement_ml: float | None = None
    ground_glass_ml: float | None = None
    consolidation_ml: float | None = None
    consolidation_of_lung_percent: float | None = None
    lung_mean_hu: float | None = None  # including the lesion
    lesion_mean_hu: float | None = None
    peripheral_percent: float | None = None  # of the lesion
    posterior_percent: float | None = None  # of the lesion
    score: int | None = None  # 0 to 5, for a lobe

    def to_dict(self) -> dict[str, float | None]:
        """Serialize to JSON values. None is omitted, except for percentages of every region."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None or (name.endswith("_percent") and name not in WHOLE_LUNG_FIELDS)
        }


@dataclass(frozen=True)
class Regions:
    """The regional measurements of a scan, indexable by the keys of `REGION_NAMES`.

    Attributes:
        by_key: The regions. A single slice has no zones, and a partial chest has lobes only from
            an external lobe mask.
        consolidation_split: The method that separated consolidation from ground glass.
        severity_score: 0 to 25. Requires five lobes and a grade from the masks.
        lobe_source: Origin of the lobes, or None if there are none.
        moved_fissures: The estimated fissures that the reader edited.
        lobes: Lobe labels with the shape of `scan.hu`.
    """

    by_key: dict[str, Region]
    consolidation_split: Literal["network", "density"]
    severity_score: int | None = None
    lobe_source: Literal["estimated", "mask"] | None = None
    moved_fissures: tuple[str, ...] = ()
    lobes: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)

    def __getitem__(self, key: str) -> Region:
        return self.by_key[key]

    @property
    def has_lobes(self) -> bool:
        """Whether the lobes were measured."""
        return self.lobe_source is not None

    @property
    def lobes_estimated(self) -> bool:
        """Whether the lobes are estimates rather than an external mask."""
        return self.lobe_source == "estimated"

    def to_dict(self) -> dict[str, Any]:
        """Serialize everything except `lobes` to JSON values."""
        return {
            "regions": {key: region.to_dict() for key, region in self.by_key.items()},
            "consolidation_split": self.consolidation_split,
            "consolidation_threshold_hu": CONSOLIDATION_HU,
            "severity_score": self.severity_score,
            "lobe_source": self.lobe_source,
            "moved_fissures": list(self.moved_fissures),
        }

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Deserialize a `record` from `to_dict`."""
        return cls(
            {key: Region(**values) for key, values in record["regions"].items()},
            record["consolidation_split"],
            record["severity_score"],
            record["lobe_source"],
            tuple(record["moved_fissures"]),
        )


def measure_regions(result: Result, lobes: LobeMask | None = None) -> Regions:
    """Measure each lung, zone and lobe. Signed masks return the measurements that were signed.

    Args:
        result: Supplies the masks, including the reader's corrections.
        lobes: A mask from `read_lobes`. By default the result's estimated lobes are used.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> regions = measure_regions(analyse(synthetic_scan(right=0.4, left=0.1)))
    >>> regions["right"].involvement_percent > regions["left"].involvement_percent
    True
    >>> regions.lobe_source, regions.severity_score > 5
    ('estimated', True)
    """
    external, signed = lobes.assign_lobes(result.lungs) if lobes else None, _load_signed(result)
    if signed and (external is None or (signed.has_lobes and (external == signed.lobes).all())):
        return signed
    labels = result.lobes if external is None else external
    sums, voxel_ml = _accumulate_sums(result, labels), result.voxel_ml
    by_key, slice_sums = {}, sums.sum(axis=2)
    for column, side in enumerate(("right", "left")):
        by_key[side] = _build_region(slice_sums[:, column].sum(axis=0), voxel_ml)
        if not result.scan.is_single_slice:
            zone_sums = compute_zone_weights(slice_sums[:, column, 0]) @ slice_sums[:, column]
            for zone, totals in zip(ZONES, zone_sums, strict=True):
                by_key[f"{side}_{zone}_third"] = _build_region(totals, voxel_ml)
    by_key["both"] = _build_region(slice_sums.sum(axis=(0, 1)), voxel_ml)
    counts = measure_distribution(result.predictions)
    for side, (total, peripheral, posterior) in zip(SIDES, [*counts, counts.sum(0)], strict=True):
        by_key[side] = replace(
            by_key[side],
            peripheral_percent=_compute_ratio(100 * peripheral, total, 1),
            posterior_percent=_compute_ratio(100 * posterior, total, 1),
        )
    method = "network" if predicts_consolidation(result.predictions) else "density"
    if labels is None:
        return Regions(by_key, method)
    by_lobe = {
        key: _score_lobe(_build_region(sums[:, :, label].sum(axis=(0, 1)), voxel_ml), result)
        for key, label in LOBE_LABELS.items()
    }
    scores = [lobe.score for lobe in by_lobe.values() if lobe.score is not None]
    return Regions(
        by_key | by_lobe,
        method,
        severity_score=sum(scores) if len(scores) == len(by_lobe) else None,
        lobe_source="mask" if lobes else "estimated",
        moved_fissures=() if lobes else tuple(result.opinion.moved_fissures),
        lobes=labels,
    )


def _load_signed(result: Result) -> Regions | None:
    """Return the signed measurements if their inputs are unchanged."""
    signature = result.opinion.report.signature
    if signature is None or signature.inputs_digest != result.compute_digests()[1]:
        return None
    regions = Regions.from_dict(parse_metadata(signature)["measured"])
    lobes = unpack_signed_lobes(signature, result.scan.hu.shape) if regions.has_lobes else None
    return replace(regions, lobes=lobes)


def _score_lobe(lobe: Region, result: Result) -> Region:
    """Add the score, which is withheld with the grade and is 0 throughout a CT-0 scan."""
    if result.no_grade_reason or lobe.involvement_percent is None:
        return lobe
    score = 0 if result.grade == GRADES[0] else compute_lobe_score(lobe.involvement_percent)
    return replace(lobe, score=score)


def find_lung_span(lung_pixels: NDArray[np.int64]) -> tuple[int, int]:
    """Return a lung's first and last slice index, given `lung_pixels` for each slice."""
    indices = np.flatnonzero(lung_pixels >= _MIN_AREA_FRACTION * lung_pixels.max())
    return int(indices[0]), int(indices[-1])


def compute_zone_weights(lung_pixels: NDArray[np.int64]) -> NDArray[np.float64]:
    """Compute the fraction of each slice in each zone, with shape (3, slice_count).

    Args:
        lung_pixels: One lung's pixel count on each slice.
    """
    apex, base = find_lung_span(lung_pixels)
    boundaries = np.linspace(apex, base + 1, len(ZONES) + 1)
    boundaries[[0, -1]] = 0, len(lung_pixels)
    return np.diff((boundaries[:, None] - np.arange(len(lung_pixels))).clip(0, 1), axis=0)


def _accumulate_sums(result: Result, lobes: NDArray[np.uint8] | None) -> NDArray[np.float64]:
    """Return the five inputs of `_build_region`, indexed by slice, side and lobe label."""
    predictions = result.predictions
    sums = np.zeros((len(result.scan.hu), 2, len(LOBE_LABELS) + 1, 5))

    def sum_slice(index: int) -> None:
        lungs, lesions = predictions.get_masks(index)
        dense = classify_consolidation(predictions, index) if lesions.any() else lesions > 0
        for column, side in enumerate((RIGHT, LEFT)):
            lung = lungs == side
            x, y, width, height = cv2.boundingRect(lung.view(np.uint8))
            box = np.s_[y : y + height, x : x + width]
            hu, is_lesion = result.scan.hu[index][box], lesions[box] > 0
            for label in (0,) if lobes is None else (0, *LOBES_BY_SIDE[side]):
                region = lung[box] if lobes is None else lung[box] & (lobes[index][box] == label)
                if region.any():
                    lesion = region & is_lesion
                    count = np.count_nonzero(lesion & dense[box])
                    sums[index, column, label] = *_sum_hu(region, hu), *_sum_hu(lesion, hu), count

    run_in_threads(sum_slice, np.flatnonzero(predictions.lung_pixels.any(axis=1)).tolist())
    return sums


def _sum_hu(mask: NDArray[np.bool_], hu: NDArray[np.int16]) -> tuple[int, int]:
    """Return the pixel count of `mask` and the sum of `hu` within it."""
    count = int(np.count_nonzero(mask))
    return count, round(count * cv2.mean(hu, mask.view(np.uint8))[0]) if count else 0


def _compute_ratio(numerator: float, denominator: float, digits: int = 2) -> float | None:
    return round(float(numerator / denominator), digits) if denominator else None


def _build_region(sums: NDArray, voxel_ml: float | None) -> Region:
    lung, lung_hu, lesion, lesion_hu, consolidation = sums.tolist()

    def to_ml(voxel_count: float) -> float | None:
        return None if voxel_ml is None else round(voxel_count * voxel_ml, 1)

    return Region(
        involvement_percent=_compute_ratio(100 * lesion, lung),
        ground_glass_percent=_compute_ratio(100 * (lesion - consolidation), lesion),
        consolidation_percent=_compute_ratio(100 * consolidation, lesion),
        lung_ml=to_ml(lung),
        involvement_ml=to_ml(lesion),
        ground_glass_ml=to_ml(lesion - consolidation),
        consolidation_ml=to_ml(consolidation),
        consolidation_of_lung_percent=_compute_ratio(100 * consolidation, lung),
        lung_mean_hu=_compute_ratio(lung_hu, lung, 1),
        lesion_mean_hu=_compute_ratio(lesion_hu, lesion, 1),
    )
