"""An immutable record of a scan's network outputs, masks and per-slice statistics."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..model.embedding import EARLY_TEXTURE_COUNT, TRAINED_TEXTURE_COUNT
from ..model.loading import Model
from ..model.preprocessing import BoundingBox
from ..model.probability_maps import LEFT, RIGHT
from ..scan import Scan
from .mask_volume import MaskVolume, make_read_only


class SliceMasks(NamedTuple):
    """One slice's lung mask (1 right, 2 left) and lesion mask."""

    lungs: NDArray[np.uint8]
    lesions: NDArray[np.uint8]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ScanPredictions:
    """A scan's segmentation at one revision. `SegmentationEditor` produces the next one.

    Every array is read-only, and every array and tuple has one item per slice. Pixel counts have
    shape (slice_count, 2), for the right and left lung.

    Attributes:
        scan: The CT volume.
        model: The model that made the predictions.
        complete: Whether inference and 3-D postprocessing have finished.
        device: The device that ran the last batch.
        revision: Counter that increases whenever a slice changes.
        processed: Whether the slice has been predicted or interpolated.
        corrected: Whether the slice's masks are the reader's.
        reverted: Whether a correction of the slice was undone.
        boxes: Body bounding box, which the slice's maps cover.
        confident_lung_fraction: Fraction of the box that is confidently lung.
        may_contain_lung: Whether any pixel could be lung.
        probability_maps: Maps of shape (size, size, 4), from `compute_probability_maps`.
        pleural_maps: Maps from `compute_pleural_maps`, or None.
        has_metal: Whether the box contains metal.
        consolidation_maps: Probability of consolidation given lesion, (size, size) in 0..255.
        textures: The network's texture maps.
        lung_volume: Storage behind `lungs`.
        lesion_volume: Storage behind `lesions`.
        effusion_volume: Storage behind `get_effusion`.
        embeddings: Array of shape (slice_count, dimensions).
        feature_maps: Maps that are pooled into the embedding, (channels, rows, columns).
        aerated_lung_hu: Median density of the lung outside the lesions.
        lung_pixels: Count of lung pixels.
        lesion_pixels: Count of lesion pixels inside the lungs.
        effusion_pixels: Count of pleural effusion pixels outside the lungs.
        pleural_air_pixels: Count of pleural air pixels.
        inferred_pixels: Count of lung pixels that only 3-D postprocessing predicts.
        dense_unlabelled_pixels: Count of lung pixels as dense as disease, outside the lesions.
        uncounted_lesion_pixels: Count of lesion pixels outside the lungs, of shape (slice_count,).
    """

    scan: Scan
    model: Model
    complete: bool = False
    device: str = ""
    revision: int = 0
    processed: NDArray[np.bool_]
    corrected: NDArray[np.bool_]
    reverted: NDArray[np.bool_]
    # Network outputs
    boxes: tuple[BoundingBox, ...]
    confident_lung_fraction: NDArray[np.float64]
    may_contain_lung: NDArray[np.bool_]
    probability_maps: tuple[NDArray[np.uint8], ...]
    pleural_maps: tuple[NDArray[np.uint8] | None, ...]
    has_metal: NDArray[np.bool_]
    consolidation_maps: tuple[NDArray[np.uint8], ...]
    textures: tuple[NDArray[np.float16], ...]
    # Masks, and what is derived from them
    lung_volume: MaskVolume
    lesion_volume: MaskVolume
    effusion_volume: MaskVolume
    embeddings: NDArray[np.float32]
    feature_maps: tuple[NDArray[np.float32], ...]
    aerated_lung_hu: NDArray[np.float64]
    lung_pixels: NDArray[np.int64]
    lesion_pixels: NDArray[np.int64]
    effusion_pixels: NDArray[np.int64]
    pleural_air_pixels: NDArray[np.float64]
    inferred_pixels: NDArray[np.float64]
    dense_unlabelled_pixels: NDArray[np.float64]
    uncounted_lesion_pixels: NDArray[np.int64]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray) and value.flags.writeable:
                object.__setattr__(self, name, make_read_only(value))

    @classmethod
    def create_empty(cls, scan: Scan, model: Model) -> "ScanPredictions":
        """Return the predictions of `model` for `scan` before any slice is processed."""
        count, (dimensions, channels) = len(scan.hu), model.feature_weights.shape
        mask_shape, map_shape = (model.settings.mask_size,) * 2, (model.settings.evidence_size,) * 2
        texture_shape = TRAINED_TEXTURE_COUNT + EARLY_TEXTURE_COUNT, *map_shape
        return cls(
            scan=scan,
            model=model,
            processed=np.zeros(count, bool),
            corrected=np.zeros(count, bool),
            reverted=np.zeros(count, bool),
            boxes=(BoundingBox(0, scan.hu.shape[1], 0, scan.hu.shape[2]),) * count,
            confident_lung_fraction=np.zeros(count),
            may_contain_lung=np.zeros(count, bool),
            probability_maps=(make_read_only(np.zeros((*mask_shape, 4), np.uint8)),) * count,
            pleural_maps=(None,) * count,
            has_metal=np.zeros(count, bool),
            consolidation_maps=(make_read_only(np.zeros(mask_shape, np.uint8)),) * count,
            textures=(make_read_only(np.zeros(texture_shape, np.float16)),) * count,
            lung_volume=MaskVolume(np.zeros(scan.hu.shape, np.uint8)),
            lesion_volume=MaskVolume(np.zeros(scan.hu.shape, np.uint8)),
            effusion_volume=MaskVolume(np.zeros(scan.hu.shape, np.uint8)),
            embeddings=np.zeros((count, dimensions), np.float32),
            feature_maps=(make_read_only(np.zeros((channels, *map_shape), np.float32)),) * count,
            aerated_lung_hu=np.zeros(count),
            lung_pixels=np.zeros((count, 2), np.int64),
            lesion_pixels=np.zeros((count, 2), np.int64),
            effusion_pixels=np.zeros((count, 2), np.int64),
            pleural_air_pixels=np.zeros((count, 2)),
            inferred_pixels=np.zeros((count, 2)),
            dense_unlabelled_pixels=np.zeros((count, 2)),
            uncounted_lesion_pixels=np.zeros(count, np.int64),
        )

    @property
    def lungs(self) -> NDArray[np.uint8]:
        """The lung mask (1 right, 2 left). The first access after an edit copies the volume."""
        return self.lung_volume.to_array()

    @property
    def lesions(self) -> NDArray[np.uint8]:
        """The lesion mask as it was painted. The first access after an edit copies the volume."""
        return self.lesion_volume.to_array()

    def get_masks(self, index: int) -> SliceMasks:
        """Return the masks of the slice at `index`, without copying anything."""
        return SliceMasks(self.lung_volume[index], self.lesion_volume[index])

    def get_effusion(self) -> NDArray[np.uint8]:
        """Return the pleural effusion mask (1 right, 2 left), outside the current lung mask."""
        effusion = np.zeros(self.scan.hu.shape, np.uint8)
        for index in np.flatnonzero(self.effusion_pixels.any(axis=1)).tolist():
            effusion[index] = self.effusion_volume[index] * (self.lung_volume[index] == 0)
        return make_read_only(effusion)

    def get_counted_lesions(self) -> NDArray[np.uint8]:
        """Return the lesion mask as it is measured: 0 or 1, and only inside the lungs."""
        if not self.corrected.any():
            return self.lesions
        is_lung = np.isin(self.lungs, (RIGHT, LEFT), kind="table")
        return make_read_only(((self.lesions > 0) & is_lung).view(np.uint8))
