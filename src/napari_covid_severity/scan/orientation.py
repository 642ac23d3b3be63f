"""Orientation codes, such as LPS, which name the direction in which each axis increases."""

from collections.abc import Iterable

import numpy as np

from .errors import AmbiguousScanError, Choice, ScanError
from .geometry import FloatArray

CANONICAL_ORIENTATION = "IPL"  # the axes of `Scan.hu`
DIRECTION_NAMES = {"R": "right", "L": "left", "A": "front", "P": "back", "S": "head", "I": "feet"}


def is_orientation_code(code: str) -> bool:
    """Return whether `code` has exactly one upper-case letter for each anatomical axis."""
    return sorted("RLAPSI".find(letter) // 2 for letter in code) == [0, 1, 2]


def get_direction_matrix(code: str) -> FloatArray:
    """Return the 3 x 3 matrix whose columns are the RAS directions of the letters in `code`."""
    if not is_orientation_code(code.upper()):
        raise ScanError(
            f"Expected an orientation such as LPS or RAS, got {code!r}. Use one letter each of "
            "R or L, A or P, and S or I."
        )
    indices = ["RLAPSI".index(letter) for letter in code.upper()]
    return np.column_stack([np.eye(3)[index // 2] * (-1) ** index for index in indices])


def get_orientation_code(affine: FloatArray) -> str:
    """Return the orientation code closest to the 4 x 4 `affine`."""
    from nibabel.orientations import aff2axcodes

    return "".join(aff2axcodes(affine))


def make_orientation_error(problem: str, codes: Iterable[str]) -> AmbiguousScanError:
    """Build the error that asks the user for an orientation.

    Args:
        problem: Sentence that says why the orientation is unknown.
        codes: Orientation codes to offer, most likely first.
    """
    choices = [
        Choice(
            f"{code}: towards the patient's {', '.join(map(DIRECTION_NAMES.__getitem__, code))}",
            {"orientation": code},
        )
        for code in codes
    ]
    return AmbiguousScanError(
        f"{problem} If you know which way its axes run, add --orientation CODE, such as "
        f"{choices[0].label}.",
        f"{problem} Which way do its axes run? A wrong answer can swap the lungs.",
        choices,
    )


def format_orientation_warning(code: str) -> str:
    """Return the warning for a scan whose orientation `code` was supplied by the user."""
    return (
        f"The orientation {code.upper()} was given, not read from the file: check left and right."
    )
