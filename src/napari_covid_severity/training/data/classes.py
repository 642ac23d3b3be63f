"""Map free-form labels and percents to classes."""

from collections.abc import Sequence

from ...classification.grades import GRADES, percent_to_grade
from ...staging.stages import STAGES
from .case import Case, DataError, normalize_identifier, normalize_label


def normalize_class_names(labels: Sequence[str]) -> list[str]:
    """Return `labels` with each grade in its canonical spelling."""
    return [_normalize_grade(name) for name in labels]


def get_class_index(case: Case, classes: Sequence[str]) -> int | None:
    """Return the index in `classes` of the label or percent of `case`.

    Returns:
        The index, or None for a grade that `classes` deliberately omits.

    Raises:
        DataError: If the case has no label, or one that is not in `classes`.
    """
    if case.label:
        name = _normalize_grade(case.label)
    elif case.percent is not None:
        name = GRADES[percent_to_grade(case.percent)]
    else:
        raise DataError(f"{case.path} has no grade and no percent.")
    if tuple(classes) == STAGES and name in GRADES:  # they share the same thresholds
        return min(GRADES.index(name), len(STAGES) - 1)
    for index, class_name in enumerate(classes):
        if normalize_label(class_name) == normalize_label(name):
            return index
    if name in GRADES and set(classes) <= set(GRADES):
        return None
    raise DataError(
        f"{case.path} is labelled {name!r}; expected one of {', '.join(classes)}. To train on "
        "classes of your own, list them with --classes, the healthy one first."
    )


def _normalize_grade(label: str) -> str:
    """Return CT-2 for `ct 2`, `CT2` and `2`, and any other label stripped."""
    number = normalize_identifier(label)
    for n, grade in enumerate(GRADES):
        if number == str(n) or normalize_label(label) == normalize_label(grade):
            return grade
    return label.strip()
