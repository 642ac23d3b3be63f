"""The handcrafted features: LBP, GLCM, LTP and LDP."""

import numpy as np
from numpy.typing import NDArray
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern

from .crop import LungCrop

# scikit-image's names for the paper's contrast, correlation, divergence, power, entropy,
# homogeneity, average, variation and standard variance.
GLCM_STATISTICS = (
    *("contrast", "correlation", "dissimilarity", "energy", "entropy"),
    *("homogeneity", "mean", "variance", "std"),
)
_GLCM_LEVELS = 32
_TERNARY_TOLERANCE = 5  # grey levels, about 30 HU
# (row, column) offsets, clockwise from the top left. The first is the least significant bit.
_NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1))
_DIRECTIONS = ((0, 1), (-1, 1), (-1, 0), (-1, -1))  # 0, 45, 90 and 135 degrees
_BIN_COUNT = 10
# As in uniform LBP: a code with one run of set bits is binned by run length, all others in bin 9.
_UNIFORM_BIN = np.array(
    [c.bit_count() if (c ^ (c >> 1 | (c & 1) << 7)).bit_count() <= 2 else 9 for c in range(256)]
)


def extract_texture_features(crop: LungCrop) -> NDArray[np.float32]:
    """Return 158 features of `crop`: 7 histograms and 9 statistics for the lesions, then the lungs.

    Histograms are normalized by lung area, so those of the lesions also encode their extent.
    """
    grey, lung_pixels = crop.grey, int(crop.lungs.sum()) or 1
    patterns = [
        local_binary_pattern(grey, 8, 1, "uniform").astype(int),
        *_UNIFORM_BIN[compute_ternary_patterns(grey, _TERNARY_TOLERANCE)],
        *_UNIFORM_BIN[compute_derivative_patterns(grey)],
    ]
    features = []
    for mask in (crop.lesions, crop.lungs):
        counts = np.hstack([np.bincount(bins[mask], minlength=_BIN_COUNT) for bins in patterns])
        # The square root separates a small lesion from none.
        features += [np.sqrt(counts / lung_pixels), compute_glcm_statistics(grey, mask)]
    return np.concatenate(features, dtype=np.float32)


def compute_glcm_statistics(grey: NDArray[np.uint8], mask: NDArray[np.bool_]) -> NDArray:
    """Compute `GLCM_STATISTICS` over all four directions, or zeros if there are no pixel pairs.

    Args:
        grey: 2-D image.
        mask: Region that must contain both adjacent pixels of a pair.
    """
    levels = np.where(mask, grey // (256 // _GLCM_LEVELS), _GLCM_LEVELS)
    angles = np.arange(4) * np.pi / 4
    matrix = graycomatrix(levels, [1], angles, _GLCM_LEVELS + 1, symmetric=True)
    inside = matrix[:-1, :-1].sum(axis=3, keepdims=True)
    if not inside.any():
        return np.zeros(len(GLCM_STATISTICS))
    return np.array([graycoprops(inside, name).item() for name in GLCM_STATISTICS])


def compute_ternary_patterns(grey: NDArray, tolerance: int) -> NDArray[np.uint8]:
    """Compute the upper and lower LTP codes, with shape (2, *grey.shape).

    Args:
        grey: 2-D image.
        tolerance: Minimum difference, in grey levels, of a brighter or darker neighbour.
    """
    signed = grey.astype(np.int16)
    differences = _gather_neighbours(signed, _NEIGHBOURS) - signed
    return np.stack([_pack_bits(differences >= tolerance), _pack_bits(differences <= -tolerance)])


def compute_derivative_patterns(grey: NDArray) -> NDArray[np.uint8]:
    """Compute second-order LDP codes of the 2-D image `grey`, with shape (4, *grey.shape).

    A bit is set unless the neighbour's derivative has the same nonzero sign as the pixel's.
    """
    signed = grey.astype(np.int16)
    signs = np.sign(signed - _gather_neighbours(signed, _DIRECTIONS))
    return np.stack([_pack_bits(_gather_neighbours(s, _NEIGHBOURS) * s <= 0) for s in signs])


def _gather_neighbours(image: NDArray, offsets: tuple[tuple[int, int], ...]) -> NDArray:
    """Stack `image` shifted by each offset, replicating the border."""
    padded, (rows, columns) = np.pad(image, 1, "edge"), image.shape
    return np.stack([padded[1 + r : 1 + r + rows, 1 + c : 1 + c + columns] for r, c in offsets])


def _pack_bits(bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.einsum("b,bij->ij", 1 << np.arange(8, dtype=np.uint8), bits.view(np.uint8))
