"""External lobe masks from lungmask, TotalSegmentator or 3D Slicer."""

import re
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from ..lobes.estimation import LOBE_LABELS
from ..model.probability_maps import LEFT, RIGHT
from ..results.result import Result
from ..scan import Scan, ScanError
from ..scan.formats import detect_format, get_stem
from ..scan.readers.masks import read_labels

_SIDE_BY_LABEL = np.array([0, LEFT, LEFT, RIGHT, RIGHT, RIGHT] + [0] * 250, np.uint8)
_UPPER_LOWER_PAIRS = ((1, 2), (3, 5))
# lungmask, TotalSegmentator 2 and TotalSegmentator 1 use one lobe order from different offsets.
_FIRST_LABELS = (1, 10, 13)
_MIN_COVERAGE = 0.6  # of each lung; these tools often omit dense consolidation
_MAX_WRONG_SIDE_FRACTION = 0.05
_MIN_SIDE_FRACTION = 0.1  # of the visible lung; tools disagree on a smaller part of a base
_SYNONYMS = {"superior": "upper", "inferior": "lower"}


class LobeMask:
    """A lobe segmentation from another tool.

    Args:
        labels: Values of `LOBE_LABELS`, or 0 for background, with the shape of `scan.hu`.
    """

    def __init__(self, labels: NDArray[np.uint8]) -> None:
        self.labels = labels
        histograms = [cv2.calcHist([image], [0], None, [6], [0, 6]).ravel() for image in labels]
        self.areas = np.array(histograms)  # pixel count of each label, shape (slice_count, 6)

    def assign_lobes(self, lungs: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Label each lung pixel with the nearest ipsilateral lobe, on the nearest slice with one.

        The lobes then partition the lungs, including any lesion that the external tool omitted.

        Args:
            lungs: Lung labels with the shape of `labels`.
        """
        lobes = np.zeros(lungs.shape, np.uint8)
        for side in (RIGHT, LEFT):
            labelled = np.flatnonzero(self.areas[:, _SIDE_BY_LABEL[:6] == side].any(axis=1))
            for index, image in enumerate(lungs if labelled.size else ()):
                if (lung := image == side).any():
                    nearest = self.labels[labelled[np.abs(labelled - index).argmin()]]
                    _propagate_labels(nearest, side, lung, lobes[index])
        return lobes


def _propagate_labels(labels: NDArray, side: int, lung: NDArray, out: NDArray) -> None:
    seeds = cv2.LUT(labels, _SIDE_BY_LABEL) == side
    x, y, width, height = cv2.boundingRect((lung | seeds).view(np.uint8))
    box = np.s_[y : y + height, x : x + width]
    _, nearest = cv2.distanceTransformWithLabels(
        (~seeds[box]).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    # OpenCV numbers the seed pixels from 1, in row-major order.
    out[box][lung[box]] = labels[box][seeds[box]][nearest[lung[box]] - 1]


def read_lobes(path: str | Path, result: Result) -> LobeMask:
    """Read an external lobe mask and check it against a result's lungs.

    Args:
        path: A label map, a Slicer segmentation, or a TotalSegmentator directory with one file
            per lobe.
        result: The analysis of the scan that the mask belongs to.

    Raises:
        ScanError: The mask is unreadable, or its lobes do not match the lungs of `result`.

    >>> import nibabel
    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> result = analyse(synthetic_scan())
    >>> nibabel.Nifti1Image(result.lobes, result.scan.affine).to_filename("lobes.nii.gz")
    >>> measure_regions(result, read_lobes("lobes.nii.gz", result)).lobe_source
    'mask'
    """
    path = Path(path).expanduser()
    indices = np.flatnonzero(result.predictions.lung_pixels.any(axis=1))
    sampled = indices[:: max(1, len(indices) // 30)]
    lungs = result.lungs[sampled]
    in_lungs = (lungs == RIGHT) | (lungs == LEFT)
    sides = lungs[in_lungs]
    if any(_parse_lobe_name(get_stem(file.name)) for file in path.glob("*")):
        labels = _read_lobe_directory(path, result.scan)
    else:
        file_labels = read_labels(path, result.scan, "The lobe mask", _parse_lobe_name)
        table = _select_lookup_table(file_labels[sampled][in_lungs], sides)
        labels = np.stack([cv2.LUT(image, table) for image in file_labels])
    mask, is_complete = LobeMask(labels), not result.incomplete_reason
    if (count := np.count_nonzero(mask.areas.sum(axis=0)[1:])) < (3 if is_complete else 1):
        raise ScanError(
            f"The lobe mask shows {count} of the 5 lobes on this scan. Expected a mask of this "
            "scan from lungmask's LTRCLobes model (1 to 5) or TotalSegmentator (10 to 14)."
        )
    _check_sides(_SIDE_BY_LABEL[labels[sampled][in_lungs]], sides)
    if is_complete:  # in a scan of the bases alone, the lingula may be the lowest part
        _check_vertical_order(mask.areas)
    return mask


def _select_lookup_table(file_labels: NDArray, sides: NDArray) -> NDArray[np.uint8]:
    """Return the mapping to `LOBE_LABELS` that best covers the lungs, on the correct side."""
    tables = np.zeros((len(_FIRST_LABELS), 256), np.uint8)
    for table, first in zip(tables, _FIRST_LABELS, strict=True):
        table[first : first + len(LOBE_LABELS)] = sorted(LOBE_LABELS.values())
    mapped = _SIDE_BY_LABEL[tables][:, file_labels]
    return tables[np.argmax(np.sum(mapped > 0, axis=1) + np.sum(mapped == sides, axis=1))]


def _parse_lobe_name(name: str) -> int:
    """Return the lobe label for a segment or file name, or 0.

    >>> [*map(_parse_lobe_name, ("lung_lower_lobe_left", "Superior lobe of right lung", "RML"))]
    [2, 3, 4]
    """
    tokens = {_SYNONYMS.get(token, token) for token in re.findall(r"[a-z]+", name.lower())}
    tokens -= {"lung", "lobe", "of", "the"}
    for key, label in LOBE_LABELS.items():
        side, level, _ = key.split("_")
        if tokens in ({side, level}, {f"{side[0]}{level[0]}l"}):
            return label
    return 0


def _read_lobe_directory(directory: Path, scan: Scan) -> NDArray[np.uint8]:
    labels = np.zeros(scan.hu.shape, np.uint8)
    paths = (path for path in sorted(directory.iterdir()) if detect_format(path.name))
    files = {_parse_lobe_name(get_stem(path.name)): path for path in paths}
    for key, label in LOBE_LABELS.items():
        side, level, _ = key.split("_")
        if label not in files:
            name = f"lung_{level}_lobe_{side}.nii.gz"
            raise ScanError(f"The folder of lobe masks has no {name}, as TotalSegmentator's do.")
        labels[read_labels(files[label], scan, "The lobe mask") > 0] = label
    return labels


def _check_sides(lobe_sides: NDArray, lung_sides: NDArray) -> None:
    for side in (RIGHT, LEFT):
        sides = lobe_sides[lung_sides == side]
        if sides.size < _MIN_SIDE_FRACTION * lung_sides.size:
            continue
        if np.count_nonzero(sides == RIGHT + LEFT - side) > _MAX_WRONG_SIDE_FRACTION * sides.size:
            raise ScanError(
                "The lobe mask has lobes on the wrong lung. It is mirrored, or not numbered as "
                "lungmask and TotalSegmentator do: left upper and lower first, then the right."
            )
        if np.count_nonzero(sides == side) < _MIN_COVERAGE * sides.size:
            raise ScanError("The lobe mask does not cover these lungs. Is it of another scan?")


def _check_vertical_order(areas: NDArray) -> None:
    totals = areas.sum(axis=0)
    centroids = np.arange(len(areas)) @ areas / totals.clip(1)
    if any(totals[[a, b]].all() and centroids[a] > centroids[b] for a, b in _UPPER_LOWER_PAIRS):
        raise ScanError("The lobe mask has an upper lobe below a lower one. Is it upside down?")
