"""Classification of voxel intensities, and their conversion to Hounsfield units (HU)."""

from enum import Enum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from .errors import AmbiguousScanError, Choice, ScanError
from .geometry import Array

AIR_HU = -1024
LUNG_WINDOW = (-1350, 150)
PADDING_THRESHOLD_HU = LUNG_WINDOW[0]  # lower values are padding outside the field of view
MISSING_VALUE = -32768
SAMPLE_SHAPE = (24, 128, 128)
OFFSET_TISSUE_RANGE = (880, 1130)  # fat to muscle, if the rescale intercept was not applied
COMMON_INTERCEPTS = (-1024, -1000)
UNSIGNED_INTERCEPT = -32768  # of 16-bit images that store the full int16 range


class IntensityType(Enum):
    """What a volume's intensities represent. Each value is the description shown to the user."""

    HOUNSFIELD = "they are"
    EIGHT_BIT = "they run from 0 to 255, as in an 8-bit image"
    OFFSET = "air reads about 0 and soft tissue about 1000, so the rescale intercept is missing"
    MASK = "they look like a mask, a label map, an empty image or a scan scaled to 0..1"
    CLIPPED = "they were clipped to a window that excludes air and lung"
    OTHER = "they show no air near -1000 and tissue near 0, as happens with MR or normalised scans"


CT_INTENSITY_TYPES = (IntensityType.HOUNSFIELD, IntensityType.OFFSET)


def get_int16_shift(values: Array) -> int:
    """Return the offset to add if `values` lie around 32768 and would saturate int16, else 0."""
    # Compare with a float: NumPy up to 2.2 can crash on uint8 against an out-of-range integer.
    return UNSIGNED_INTERCEPT if np.mean(values[::4, ::4] > 2.0**14) > 0.25 else 0


def to_int16(values: Array, shift: int = 0) -> NDArray[np.int16]:
    """Round and saturate `values + shift`. Non-finite values become `MISSING_VALUE`."""
    if shift:
        values = values + np.float32(shift)
    if values.dtype.kind == "f":
        values = np.rint(values, dtype=np.promote_types(values.dtype, np.float32))
        values[~np.isfinite(values)] = MISSING_VALUE
    if not np.can_cast(values.dtype, np.int16):
        values = values.clip(0 if values.dtype.kind == "u" else MISSING_VALUE, 32767)
    return values.astype(np.int16, copy=False)


def sample_voxels(volume: Array) -> NDArray[np.int32]:
    """Return a flat, strided sample of the 3-D `volume`, of roughly `SAMPLE_SHAPE` voxels."""
    steps = (max(1, size // count) for size, count in zip(volume.shape, SAMPLE_SHAPE, strict=True))
    return volume[tuple(slice(step // 2, None, step) for step in steps)].astype(np.int32).ravel()


def classify_volume(volume: Array) -> IntensityType:
    """Classify the intensities of the 3-D integer `volume` from a sample of its voxels."""
    return classify_sample(sample_voxels(volume))


def classify_sample(sample: NDArray[np.int32]) -> IntensityType:
    """Classify a flat `sample` by its histogram. CT is recognised without lungs, or even air."""
    unpadded = sample[sample >= PADDING_THRESHOLD_HU]
    if unpadded.size == 0 or varies_below_air(sample):
        return IntensityType.OTHER
    low, high = int(unpadded.min()), int(unpadded.max())
    if low >= 0 and high <= 255:
        # Tissue is bright in a lung window, whereas labels are small integers.
        is_mask = high < 128 or np.unique(unpadded).size <= 2
        return IntensityType.MASK if is_mask else IntensityType.EIGHT_BIT
    get_fraction = partial(_compute_fraction, unpadded)
    if get_fraction(PADDING_THRESHOLD_HU, -300) > 0.002:
        if _is_air_offset_padding(unpadded):
            return IntensityType.OFFSET
        if low > -700 and get_fraction(low, low) > 0.1 and get_fraction(high, high) < 0.5:
            return IntensityType.CLIPPED
        is_hounsfield = get_fraction(PADDING_THRESHOLD_HU, 400) > 0.3
    elif _has_offset_tissue(unpadded) and get_fraction(*OFFSET_TISSUE_RANGE) > 0.03:
        return IntensityType.OFFSET
    elif low < -20 and get_fraction(low, low) > 0.1:
        return IntensityType.CLIPPED
    else:
        # A crop from inside the body has no air, but it has fat, and no constant background at 0.
        has_fat = get_fraction(-300, -20) > 0.005 and get_fraction(-2, 2) < 0.2
        is_hounsfield = has_fat and get_fraction(-150, 150) > 0.5
    return IntensityType.HOUNSFIELD if is_hounsfield else IntensityType.OTHER


def _compute_fraction(sample: NDArray[np.int32], low: int, high: int) -> float:
    return int(np.count_nonzero((sample >= low) & (sample <= high))) / sample.size


def _has_offset_tissue(sample: NDArray[np.int32]) -> bool:
    """Fat and muscle form a narrow peak near 1000, unlike the broad distribution of bone."""
    peak = _compute_fraction(sample, *OFFSET_TISSUE_RANGE)
    return peak > 3 * max(
        _compute_fraction(sample, 460, 720), _compute_fraction(sample, 1270, 1530)
    )


def _is_air_offset_padding(sample: NDArray[np.int32]) -> bool:
    """Padding of -2048 offset by 1024 resembles air, but has no partial-volume values above it."""
    get_fraction = partial(_compute_fraction, sample)
    tissue = get_fraction(*OFFSET_TISSUE_RANGE)
    has_offset_edges = get_fraction(200, 800) > 10 * get_fraction(-950, -300) + tissue / 10
    exceeds_water = tissue > 0.6 * get_fraction(-150, 150)
    return _has_offset_tissue(sample) and (has_offset_edges or exceeds_water)


def varies_below_air(sample: NDArray[np.int32]) -> bool:
    """Return whether `sample` varies too much below air to be padding, which has 1 or 2 values."""
    counts = np.bincount((PADDING_THRESHOLD_HU - sample[sample < PADDING_THRESHOLD_HU]) // 64)
    # Resampling blurs the padding's edge, so tolerate more if soft tissue is near 0 HU.
    max_fraction = 0.08 if _compute_fraction(sample, -150, 150) > 0.1 else 0.04
    return bool(np.sort(counts)[:-2].sum() > max_fraction * sample.size)


def make_intensity_error(intensity_type: IntensityType) -> ScanError:
    """Build the error for a volume of `intensity_type` that cannot be converted to HU."""
    return ScanError(f"{_format_problem(intensity_type.value)} Open the original CT instead.")


def replace_padding_with_air(volume: NDArray[np.int16]) -> None:
    """Set the padding in `volume` to air, so that a scanner's padding value affects no grade."""
    for plane in volume:
        if plane.min() < PADDING_THRESHOLD_HU:
            plane[plane < PADDING_THRESHOLD_HU] = AIR_HU


def convert_to_hu(
    volume: NDArray[np.int16], *, lung_window: bool, intercept: float | None, shift: int = 0
) -> list[str]:
    """Convert a volume to HU in place, and return warnings.

    The options are used only if needed, so that one set of them serves a mixed batch.

    Args:
        volume: 3-D array of stored values.
        lung_window: Whether 8-bit values span `LUNG_WINDOW`.
        intercept: Offset to add if the values lack their rescale intercept.
        shift: Offset already added to `volume`, from `get_int16_shift`.

    Raises:
        AmbiguousScanError: If `lung_window` or `intercept` is needed.
        ScanError: If the values cannot be converted.
    """
    sample = sample_voxels(volume)
    intensity_type, warnings = classify_sample(sample), []
    if shift:
        if intensity_type is not IntensityType.HOUNSFIELD:
            raise make_intensity_error(IntensityType.OTHER)
        if intercept != shift:
            raise _make_shift_error(shift)
        warnings.append(_format_intercept_warning(shift))
    elif intensity_type is IntensityType.EIGHT_BIT:
        if not lung_window:
            raise _make_window_error()
        lookup_table = to_int16(np.linspace(*LUNG_WINDOW, 256))
        for plane in volume:
            plane[:] = lookup_table.take(plane, mode="clip")
        warnings.append(
            "The 8-bit values were taken as a lung window of -1350 to 150 HU, so densities are "
            "approximate."
        )
    elif intensity_type in (IntensityType.OFFSET, IntensityType.OTHER) and intercept is not None:
        # Any volume has "air" after an offset of -1024, so also require the soft tissue peak.
        if classify_sample(sample + round(intercept) - AIR_HU) is not IntensityType.OFFSET:
            raise ScanError(
                f"With an intercept of {intercept:g} the values are still not Hounsfield units "
                "(HU). Check the intercept, or open the original CT."
            )
        for plane in volume:
            plane[:] = to_int16(plane + np.float32(intercept))
        warnings.append(_format_intercept_warning(intercept))
    elif intensity_type is IntensityType.OFFSET:
        raise _make_intercept_error()
    elif intensity_type is not IntensityType.HOUNSFIELD:
        raise make_intensity_error(intensity_type)
    replace_padding_with_air(volume)
    return warnings


def _format_problem(description: str) -> str:
    return f"The values are not Hounsfield units (HU): {description}."


def _format_intercept_warning(intercept: float) -> str:
    return f"The rescale intercept was missing; {intercept:g} was used, as given."


def _make_shift_error(shift: int) -> AmbiguousScanError:
    problem = _format_problem(f"water reads about {-shift}")
    return AmbiguousScanError(
        f"{problem} If they are a CT's, add --intercept {shift}.",
        f"{problem} Are they a CT's, with an intercept of {shift}?",
        [Choice(f"Intercept {shift}", {"intercept": shift})],
    )


def _make_window_error() -> AmbiguousScanError:
    problem = _format_problem(IntensityType.EIGHT_BIT.value)
    return AmbiguousScanError(
        f"{problem} If they show a lung window, add --lung-window.",
        f"{problem} Do they show a lung window?",
        [Choice("Yes, a lung window", {"lung_window": True})],
    )


def _make_intercept_error() -> AmbiguousScanError:
    problem = _format_problem(IntensityType.OFFSET.value)
    return AmbiguousScanError(
        f"{problem} Give it with --intercept N; most scanners use --intercept -1024.",
        f"{problem} Which intercept does this scanner use? Most use -1024.",
        [Choice(f"Intercept {value}", {"intercept": value}) for value in COMMON_INTERCEPTS],
    )
