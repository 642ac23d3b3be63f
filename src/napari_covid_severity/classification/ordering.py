"""Detection of examples that would violate the order of the grades."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ..model.loading import Model
from .grades import GRADES

# Range of involvement that a strict or lenient reader might assign to each grade.
_PLAUSIBLE_PERCENT = ((0, 6), (0.01, 55), (5, 85), (15, 100), (30, 100))


def explain_implausible_label(grade: int, percent: float) -> str | None:
    """Return the reason to exclude an example, or None if its label is plausible.

    Args:
        grade: The example's label, as an index into `GRADES`.
        percent: The involvement that its masks show.
    """
    minimum, maximum = _PLAUSIBLE_PERCENT[grade]
    if minimum <= percent <= maximum:
        return None
    return (
        f"its segmentation shows {percent:.0f}% involved, so as {GRADES[grade]} it would put the "
        "grades out of order. If the segmentation is wrong, correct it"
    )


def find_order_violations(
    model: Model,
    embeddings: NDArray,
    grades: NDArray[np.int_],
    candidates: Sequence[int],
    compute_weights: Callable[[Sequence[int]], NDArray],
) -> dict[int, str]:
    """Exclude examples greedily until the class means increase with the grade.

    Args:
        model: Defines the severity axis of the embedding.
        embeddings: Array of shape (example_count, dimension_count).
        grades: Each example's index into `GRADES`.
        candidates: Indices of the examples that may be excluded.
        compute_weights: Maps excluded indices to the example weights of each class mean, with
            shape (class_count, example_count) and the lowest grade first.

    Returns:
        The reason for each excluded index.
    """
    if model.settings.embeds_masks:
        severity, expected = embeddings[:, 0], np.arange(len(GRADES))
    elif set(GRADES) <= set(model.labels):
        means = np.stack([model.embeddings[np.equal(model.labels, g)].mean(0) for g in GRADES])
        severity, expected = (points @ (means[-1] - means[0]) for points in (embeddings, means))
    else:
        return {}
    reasons: dict[int, str] = {}
    while True:
        pairs = pairwise(row for row in compute_weights(list(reasons)) if row.any())
        if not (inverted := [(a, b) for a, b in pairs if a @ severity >= b @ severity]):
            return reasons
        lower, upper = inverted[0]
        # Exclude the example of either grade that deviates most towards the other grade.
        deviation = np.sign(lower - upper) * (severity - expected[grades])
        if not (suspects := [index for index in candidates if lower[index] or upper[index]]):
            return reasons
        first, second = (GRADES[grades[row.argmax()]] for row in (lower, upper))
        outlier = max(suspects, key=deviation.__getitem__)
        reasons[outlier] = f"with it, {second} would mean less disease than {first}"
