"""Estimation of the five lobes from the lung shape, and the lobar CT severity score."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..annotations import FISSURES, HORIZONTAL, LEFT_OBLIQUE, RIGHT_OBLIQUE, FissurePoint
from ..concurrency.threads import run_in_threads
from ..model.probability_maps import LEFT, RIGHT
from ..model.shape import ShapeInput, infer_shape
from .fissure_detection import detect_fissure_points
from .fissures import HORIZONTAL_NORMAL, OBLIQUE_NORMAL, Fissure

# Labels follow lungmask; the order follows radiology reports.
LOBE_LABELS = {
    "right_upper_lobe": 3,
    "right_middle_lobe": 4,
    "right_lower_lobe": 5,
    "left_upper_lobe": 1,
    "left_lower_lobe": 2,
}
LOBE_NAMES = {key: key.replace("_", " ").capitalize() for key in LOBE_LABELS}
LOBES_BY_SIDE = {RIGHT: (3, 4, 5), LEFT: (1, 2)}
# (lung label, label of the lobe below) for each fissure. Later entries take precedence.
LOBE_BELOW_FISSURE = {LEFT_OBLIQUE: (LEFT, 2), HORIZONTAL: (RIGHT, 4), RIGHT_OBLIQUE: (RIGHT, 5)}
_MAX_SAMPLE_SHAPE = 96, 112, 112  # about twice the resolution of the shape network
_MAX_LUNG_WIDTH_MM = 230.0


def compute_lobe_score(percent: float) -> int:
    """Score an involvement `percent`: 0 none, 1 below 5, 2 to 25, 3 below 50, 4 to 75, 5 above."""
    return sum((percent > 0, percent >= 5, percent > 25, percent >= 50, percent > 75))


def estimate_lobes(
    lungs: ArrayLike, spacing: Sequence[float], *, executor: Executor | None = None
) -> NDArray[np.uint8]:
    """Estimate the lobes of complete lungs from their shape alone, without detecting fissures.

    Args:
        lungs: 3-D mask with 1 for the right lung and 2 for the left, on the axes of `Scan.hu`:
            towards the feet, the back and the patient's left.
        spacing: Voxel spacing in millimetres along those axes.
        executor: Runs the shape network. The default is a worker process inside napari, and the
            calling thread elsewhere.

    Returns:
        Labels with the shape of `lungs`: 1 and 2 for the left upper and lower lobes, and 3, 4
        and 5 for the right upper, middle and lower lobes.

    Raises:
        ValueError: `lungs` or `spacing` does not follow these conventions.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> result = analyse(synthetic_scan())
    >>> lobes = estimate_lobes(result.lungs, result.scan.spacing)
    >>> sorted(set(lobes[result.lungs == 1].tolist()))
    [3, 4, 5]
    """
    spacing, mask = _validate_spacing(spacing), _validate_lungs(lungs)
    _check_sides(_downsample_mask(mask, (24, 48, 64)), mask.shape[2] * spacing[2])
    return segment_lobes(mask, spacing, executor=executor)


def segment_lobes(
    lungs: NDArray[np.uint8],
    spacing: Sequence[float],
    points: Sequence[FissurePoint] = (),
    hu: NDArray[np.int16] | None = None,
    executor: Executor | None = None,
) -> NDArray[np.uint8]:
    """Estimate the lobes without input validation, and refine the fissures.

    Args:
        lungs: Lung labels, as for `estimate_lobes`.
        spacing: Voxel spacing in millimetres.
        points: The reader's fissure points, oldest first. They override detected fissures.
        hu: Thin-slice CT volume in which to detect the fissures, or None to skip detection.
        executor: As for `estimate_lobes`.
    """
    sample = _downsample_mask(lungs, _MAX_SAMPLE_SHAPE)
    right, left = ((sample == side) * np.uint8(255) for side in (RIGHT, LEFT))
    sample_spacing = np.multiply(spacing, lungs.shape) / sample.shape
    logits = infer_shape(ShapeInput(right, left), tuple(sample_spacing), executor).lobes
    # Level-set functions, each positive below its fissure.
    fields = {
        LEFT_OBLIQUE: logits[1] - logits[0],
        RIGHT_OBLIQUE: logits[4] - np.maximum(logits[2], logits[3]),
        HORIZONTAL: logits[3] - logits[2],
    }
    if points or hu is not None:
        _refine_fissures(fields, lungs, points, hu)
    return _rasterize_lobes(fields, lungs)


def find_lung_columns(lungs: NDArray[np.uint8], side: int) -> range:
    """Return the sagittal indices that intersect one lung, ignoring small components.

    Args:
        lungs: Lung labels with the shape of `scan.hu`.
        side: Label of the lung.
    """
    sample = lungs[:: len(lungs) // 40 + 1, ::4]
    counts = np.count_nonzero(sample == side, axis=(0, 1))
    columns = np.flatnonzero(counts > 0.05 * counts.max())
    return range(columns[0], columns[-1] + 1) if columns.size else range(0)


def _refine_fissures(
    fields: dict[str, NDArray], lungs: NDArray, points: Sequence[FissurePoint], hu: NDArray | None
) -> None:
    """Deform `fields` in place through the detected points, and then through `points`."""
    sides = lungs[np.ix_(*map(_compute_bin_centers, lungs.shape, fields[HORIZONTAL].shape))]
    is_anterior = fields[RIGHT_OBLIQUE] < 0

    def refine_fissure(name: str) -> None:
        side, _ = LOBE_BELOW_FISSURE[name]
        if name == HORIZONTAL:
            fissure = Fissure(fields[name], (sides == side) & is_anterior, HORIZONTAL_NORMAL)
        else:
            fissure = Fissure(fields[name], sides == side, OBLIQUE_NORMAL)
        if hu is not None and len(detected := detect_fissure_points(fissure, hu, lungs, side)):
            fissure.deform_through(detected)
        if voxels := [point[1:] for point in points if point.fissure == name]:
            fissure.deform_through(fissure.map_to_local(voxels, lungs.shape))
        if fissure.is_deformed:
            fields[name] = fissure.to_field()

    run_in_threads(refine_fissure, FISSURES)


def _rasterize_lobes(fields: dict[str, NDArray], lungs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Upsample `fields` to labels. This is the only full-resolution step, so crop to each lung."""
    lobes, projection = np.zeros(lungs.shape, np.uint8), np.bitwise_or.reduce(lungs, axis=0)
    weights = list(map(_build_interpolation_matrix, lungs.shape, fields[HORIZONTAL].shape))

    def rasterize_slices(side: int, slices: NDArray) -> None:
        x, y, width, height = cv2.boundingRect(projection & side)
        box = np.s_[y : y + height, x : x + width]
        rows, columns = weights[1][box[0]], weights[2][box[1]]
        in_rows, in_columns = rows.any(axis=0), columns.any(axis=0)
        rows, columns = rows[:, in_rows], np.ascontiguousarray(columns[:, in_columns].T)
        cropped = [
            (np.uint8(label), fields[name][:, in_rows][..., in_columns])
            for name, (fissure_side, label) in LOBE_BELOW_FISSURE.items()
            if fissure_side == side
        ]
        planes = [(label, np.tensordot(weights[0][slices], field, 1)) for label, field in cropped]
        for position, index in enumerate(slices.tolist()):
            if not (lung := lungs[index][box] == side).any():
                continue
            labels: NDArray | np.uint8 = np.uint8(LOBES_BY_SIDE[side][0])
            for label, field in planes:
                if field[position].min() > 0:
                    labels = label
                elif field[position].max() > 0:
                    below = (rows @ field[position] @ columns > 0).view(np.uint8)
                    labels = below * (label - labels) + labels
            lobes[index][box] |= lung.view(np.uint8) * labels

    for side in LOBES_BY_SIDE:
        run_in_threads(partial(rasterize_slices, side), np.array_split(np.arange(len(lungs)), 2))
    return lobes


def _build_interpolation_matrix(size: int, bin_count: int) -> NDArray[np.float32]:
    """Return linear upsampling weights of shape (size, bin_count)."""
    positions = ((np.arange(size) + 0.5) * bin_count / size - 0.5).clip(0, bin_count - 1)
    return (1 - np.abs(positions[:, None] - np.arange(bin_count))).clip(0).astype(np.float32)


def _compute_bin_centers(size: int, bin_count: int) -> NDArray[np.int_]:
    return ((np.arange(bin_count) + 0.5) * size / bin_count).astype(int)


def _downsample_mask(lungs: NDArray[np.uint8], max_shape: Sequence[int]) -> NDArray[np.uint8]:
    count, rows, columns = np.minimum(lungs.shape, max_shape).tolist()
    planes = (np.ascontiguousarray(lungs[n]) for n in _compute_bin_centers(len(lungs), count))
    nearest = cv2.INTER_NEAREST_EXACT
    return np.stack([cv2.resize(plane, (columns, rows), interpolation=nearest) for plane in planes])


def _validate_spacing(spacing: Sequence[float]) -> list[float]:
    try:
        values = np.array(spacing, float)
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.shape != (3,) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"Expected spacing to be three positive values in mm, got {spacing!r}.")
    return values.tolist()


def _validate_lungs(lungs: ArrayLike) -> NDArray[np.uint8]:
    array = np.asarray(lungs)
    if array.ndim != 3 or array.size == 0:
        raise ValueError(f"Expected lungs with 3 dimensions, got shape {array.shape}.")
    kind = array.dtype.kind
    if kind in "iuf" and array.max() <= LEFT and (kind == "u" or array.min() >= 0):
        mask = np.ascontiguousarray(array, np.uint8)
        if kind != "f" or np.array_equal(mask, array):
            return mask
    raise ValueError("Expected lungs that are 1 for the right, 2 for the left and 0 elsewhere.")


def _check_sides(sample: NDArray[np.uint8], width_mm: float) -> None:
    right, left = (np.nonzero(sample == side)[2] * width_mm / sample.shape[2] for side in (1, 2))
    if right.size and left.size:
        if np.quantile(right, 0.25) > np.quantile(left, 0.75):
            raise ValueError(
                "The right lung (1) lies left of the left lung (2). Swap the labels, or flip the "
                "last axis so that it runs towards the patient's left."
            )
    elif (columns := np.concatenate([right, left])).size and np.ptp(columns) > _MAX_LUNG_WIDTH_MM:
        raise ValueError("One label covers both lungs. Expected 1 for the right, 2 for the left.")
