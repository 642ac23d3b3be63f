"""Select the bundled support examples from the training patients."""

import numpy as np
from numpy.typing import NDArray

from napari_covid_severity.classification.grades import GRADES, percent_to_grade
from napari_covid_severity.model.embedding import percent_to_extent

_EXAMPLES_PER_GRADE = 15


def select_examples(extents: NDArray, percents: NDArray) -> NDArray[np.int_]:
    """Return the indices of 15 slices per grade whose masks agree with the radiologists.

    Their mean extent is the grade's index, which puts the decision thresholds where the scale has
    them. A random sample would not, since most CT-1 slices have little disease.

    Args:
        extents: First embedding dimension of each candidate.
        percents: Radiologists' percent involvement of each candidate.
    """
    grades, selected = np.array([percent_to_grade(percent) for percent in percents]), []
    errors, count = np.abs(extents - percent_to_extent(percents)), _EXAMPLES_PER_GRADE
    for grade in range(len(GRADES)):
        pool = np.flatnonzero(grades == grade)
        pool = pool[np.argsort(errors[pool], kind="stable")][: 3 * count].tolist()
        members, reserve = np.resize(pool, count).tolist(), pool[count:]
        for _ in range(count if reserve else 0):  # greedy swaps
            excess = extents[members].sum() - count * grade
            swapped_excess = np.abs(excess - extents[members, None] + extents[reserve])
            old, new = np.unravel_index(swapped_excess.argmin(), swapped_excess.shape)
            if swapped_excess[old, new] < abs(excess):
                members[old], reserve[new] = reserve[new], members[old]
        selected += members
    return np.array(selected)
