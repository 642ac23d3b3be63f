"""A slice's embedding, pooled under its final masks so that it reflects every correction.

The first dimension is the lesion's extent. The others describe its density, location and texture.
Each dimension is the sum of one feature map, and Grad-CAM weights those maps.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .preprocessing import hu_to_grey
from .probability_maps import LEFT

FEATURE_MAP_SIZE = 40
TRAINED_TEXTURE_COUNT, EARLY_TEXTURE_COUNT = 4, 12
DIMENSIONS = (
    *("extent", "density", "dense share", "faint share", "grain"),
    *("depth", "outwardness", "posterior", "side", "one-sidedness", "confluence"),
    *("solid", "lined", "nodular", "air bronchograms"),
    *(f"early texture {n + 1}" for n in range(EARLY_TEXTURE_COUNT)),
)
# Grade n is centred on an extent of n. A slice below the second percent is CT-0.
_PERCENTS, _EXTENTS = (0, 0.1, 0.5, 10, 25, 50, 75, 100), (0, 0.5, 0.85, 1, 1.5, 2.5, 3.5, 4.5)
_SHRINKAGE_AREA = 1.0  # in map pixels: a smaller lesion's features are noise, and shrink to 0
_DENSE_GREY, _FAINT_GREY = hu_to_grey(-250), hu_to_grey(-550)
_MAP_SHAPE = FEATURE_MAP_SIZE, FEATURE_MAP_SIZE
_ROWS, _COLUMNS = np.indices(_MAP_SHAPE, np.float32)


def percent_to_extent(percent: ArrayLike) -> NDArray[np.float64]:
    """Convert `percent` involvement to the first embedding dimension: one unit per grade."""
    return np.interp(np.asarray(percent), _PERCENTS, _EXTENTS)


def extent_to_percent(extent: ArrayLike) -> NDArray[np.float64]:
    """Convert `extent` to percent involvement: the inverse of `percent_to_extent`."""
    return np.interp(np.asarray(extent), _EXTENTS, _PERCENTS)


def _downsample_plane(plane: NDArray) -> NDArray[np.float32]:
    return cv2.resize(plane, _MAP_SHAPE, interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_feature_maps(
    lungs: NDArray, lesions: NDArray, percent: float, windowed: NDArray, textures: NDArray
) -> NDArray[np.float32]:
    """Return one map for each of `DIMENSIONS`, each `FEATURE_MAP_SIZE` pixels square.

    Args:
        lungs: Lung mask (1 right, 2 left), cropped to the body box.
        lesions: Lesion mask, cropped to the body box.
        percent: Percent of the slice's lung that is involved.
        windowed: uint8 image of the body box in the lung window, at the network's resolution.
        textures: The network's texture maps for the slice.
    """
    size = windowed.shape[::-1]
    lungs = cv2.resize(lungs, size, interpolation=cv2.INTER_NEAREST_EXACT)
    lesion = cv2.resize((lesions > 0) * np.uint8(255), size, interpolation=cv2.INTER_LINEAR)
    is_lung = (lungs > 0).view(np.uint8)
    lesion *= is_lung
    lung_map = _downsample_plane(is_lung * np.uint8(255)) / 255 + 1e-6
    lesion_map = _downsample_plane(lesion) / 255
    lesion_map += 1e-6 * lung_map  # resizing can drop a tiny lesion entirely

    def average_in_lesion(plane: NDArray) -> NDArray:
        masked = cv2.multiply(plane, lesion, scale=1 / 255, dtype=cv2.CV_32F)
        return _downsample_plane(masked) / (lesion_map + 1e-4)

    def standardize_in_lung(coordinate: NDArray) -> NDArray:
        offset = coordinate - np.vdot(coordinate, lung_map) / lung_map.sum()
        return 2 * offset / np.sqrt(np.vdot(offset**2, lung_map) / lung_map.sum() + 1e-3)

    high_pass = cv2.absdiff(windowed, cv2.blur(windowed, (3, 3)))
    side = 2 * _downsample_plane((lungs == LEFT) * np.uint8(255)) / 255 / lung_map - 1
    x, y, width, height = cv2.boundingRect((lung_map > 0.2).view(np.uint8))
    radius = np.hypot(
        (_COLUMNS + 0.5 - x) / max(width, 1) - 0.5, (_ROWS + 0.5 - y) / max(height, 1) - 0.5
    )
    # Each is scaled to a standard deviation of about 1 over real slices.
    handcrafted_features = [
        (average_in_lesion(windowed) - 155) / 22,
        (average_in_lesion((windowed > _DENSE_GREY).view(np.uint8)) - 0.25) / 0.2,
        (average_in_lesion((windowed < _FAINT_GREY).view(np.uint8)) - 0.35) / 0.2,
        (average_in_lesion(high_pass) - 4) / 2,
        standardize_in_lung(_downsample_plane(cv2.distanceTransform(is_lung, cv2.DIST_L2, 3))),
        standardize_in_lung(radius),
        standardize_in_lung(_ROWS),
        side / 0.6,
        (side * np.vdot(side, lesion_map) / lesion_map.sum() - 0.4) / 0.4,
        (cv2.blur(lesion_map, (3, 3)) / cv2.blur(lung_map, (3, 3)) - 0.5) / 0.2,
    ]
    maps = np.concatenate(
        [np.ones((1, *_MAP_SHAPE)), handcrafted_features, textures], dtype=np.float32
    )
    maps[0] *= percent_to_extent(percent) / lesion_map.sum()
    maps[1:] /= lesion_map.sum() + _SHRINKAGE_AREA
    maps *= lesion_map
    return maps
