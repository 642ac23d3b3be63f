"""Detect anatomy that contradicts the file's orientation. A guess could swap the lungs, so ask."""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import NDArray

from ..model.probability_maps import LEFT, RIGHT
from ..model.view_classifier import View, predict_view_probabilities
from ..scan import AmbiguousScanError, Choice, Scan
from ..scan.orientation import CANONICAL_ORIENTATION, DIRECTION_NAMES
from .predictions import ScanPredictions

_SAMPLE_COUNT = 16
_MIN_RESLICE_COUNT, _MIN_RESLICE_DEPTH_MM = 20, 120.0
_MIN_CONFIDENCE, _MIN_SINGLE_IMAGE_CONFIDENCE = 0.8, 0.9
# For each rotated view: a message, its orientation code, and the code of its mirror image.
_ROTATIONS = {
    View.BACK_RIGHT: ("The body lies on its side, its back to the image's right", "IRP", "ILP"),
    View.BACK_LEFT: ("The body lies on its side, its back to the image's left", "ILA", "IRA"),
    View.BACK_UP: ("The body lies upside down, its back to the image's top", "IAR", "IAL"),
}
_NOT_AXIAL = "The images show the chest from the front or the side, and only axial ones are graded"
_INVERTED = "The lungs are upside down: their bases lie where the file has the head"
_END_FRACTION = 0.12  # of the lung volume
_MIN_BASE_TO_APEX_WIDTH = 0.85


def check_axial_view(scan: Scan, executor: Executor) -> None:
    """Check that the slices of `scan` are axial with the back down, running in `executor`.

    Raises:
        AmbiguousScanError: If they are not. Its choices are the candidate orientations.
    """
    if scan.axis_correction is not None:
        return
    view = _classify_view(scan.hu, executor)
    if view in _ROTATIONS:
        raise _create_orientation_error(_ROTATIONS[view][0], _ROTATIONS[view][1:])
    if view is View.BACK_DOWN:
        return
    # A small field of view can resemble a sagittal image, and a whole body can resemble no chest.
    # So if the scan is deep enough to reslice, the other two planes decide.
    count = len(scan.hu)
    can_reslice = count >= _MIN_RESLICE_COUNT and count * scan.spacing[0] >= _MIN_RESLICE_DEPTH_MM
    codes = _find_axial_orientations(scan.hu, executor) if can_reslice else []
    if codes or (view is View.FROM_FRONT_OR_SIDE and not can_reslice):
        raise _create_orientation_error(_NOT_AXIAL, codes)


def check_head_direction(predictions: ScanPredictions) -> None:
    """Check that the complete lungs in `predictions` have their narrow end, the apex, first.

    Raises:
        AmbiguousScanError: If they are upside down.
    """
    if predictions.scan.axis_correction is not None:
        return
    apex_columns, base_columns = [], []
    # Each lung has its own ends, since one hemidiaphragm may be raised.
    for side, pixels in zip((RIGHT, LEFT), predictions.lung_pixels.T, strict=True):
        cumulative = (np.cumsum(pixels) - pixels / 2) / max(pixels.sum(), 1)
        for columns, fraction in ((apex_columns, cumulative), (base_columns, 1 - cumulative)):
            is_end = (fraction < _END_FRACTION) & (pixels > 0)
            columns.append(np.nonzero(predictions.lungs[is_end, ::4, ::4] == side)[2])
    apex, base = np.concatenate(apex_columns), np.concatenate(base_columns)
    if min(len(apex), len(base)) and base.std() < _MIN_BASE_TO_APEX_WIDTH * apex.std():
        raise _create_orientation_error(_INVERTED, ["SPL", "SPR"])


def _classify_view(hu: NDArray, executor: Executor) -> View:
    """Return the majority view of the sampled planes of `hu` that show lungs."""
    indices = np.unique(((np.arange(_SAMPLE_COUNT) + 0.5) * len(hu) / _SAMPLE_COUNT).astype(int))
    images = (np.ascontiguousarray(hu[index]) for index in indices)
    probabilities = predict_view_probabilities(images, executor)
    min_confidence = _MIN_CONFIDENCE if len(indices) > 2 else _MIN_SINGLE_IMAGE_CONFIDENCE
    views = probabilities.argmax(axis=1)[probabilities.max(axis=1) > min_confidence]
    votes = np.bincount(views, minlength=len(View))[: View.NO_LUNGS]
    if votes.max() < min(2, len(indices)):
        return View.NO_LUNGS
    return View(int(votes.argmax())) if votes.max() > 2 * votes[View.BACK_DOWN] else View.BACK_DOWN


def _find_axial_orientations(hu: NDArray, executor: Executor) -> list[str]:
    """Return the codes in which axis 1 or 2 is craniocaudal, in both directions and mirrored."""
    codes = []
    for axis in (1, 2):
        view = _classify_view(np.moveaxis(hu, axis, 0), executor)
        if view < View.FROM_FRONT_OR_SIDE:
            for code in _ROTATIONS[view][1:] if view else ("IPL", "IPR"):
                codes += [code[1 : axis + 1] + direction + code[axis + 1 :] for direction in "IS"]
    return codes


def _create_orientation_error(problem: str, codes: Sequence[str]) -> AmbiguousScanError:
    def describe_code(code: str) -> str:
        return "slices run to the {}, rows to the {}, columns to the {}".format(
            *(DIRECTION_NAMES[letter] for letter in code)
        )

    choices = [Choice(f"{code}: {describe_code(code)}", {"true_axes": code}) for code in codes]
    advice = "Open an axial slice or series"
    if choices:
        advice = (
            f"Say which way it lies with --true-axes {' or '.join(codes)} ({choices[0].label}). "
            "A wrong code can swap the lungs"
        )
    stored = CANONICAL_ORIENTATION
    return AmbiguousScanError(
        f"{problem}. {advice}. If the file is right as it is, add --true-axes {stored}.",
        f"{problem}. Which way does the patient lie? A wrong answer can swap the lungs.",
        [*choices, Choice("The file is right as it is", {"true_axes": stored})],
    )
