"""Time a support set of 5,000 examples, and a reading with every slice corrected."""

from itertools import count
from pathlib import Path

import numpy as np

from napari_covid_severity import Reading, Result, SupportSet
from napari_covid_severity.analysis import load_prototypes
from napari_covid_severity.classification.grades import GRADES

from .timing import Cases

_EXAMPLE_COUNT = 5000


def create_cases(result: Result, work_directory: Path) -> Cases:
    """Build both from `result`, in `work_directory`, and return operations on them."""
    scan, predictions, numbers = result.scan, result.predictions, count()
    support, lung_indices = (
        SupportSet(work_directory / "large.sqlite"),
        np.flatnonzero(result.slice_has_lung),
    )

    def add_example() -> None:
        number = next(numbers)
        index = int(lung_indices[number % len(lung_indices)])
        scan.hu[index, 0, 0] = number  # examples are deduplicated by their pixels
        support.add_slice(result, index, GRADES[result.slice_classes[index]])

    def regrade_scan(source: SupportSet) -> Result:
        regraded = Result(predictions, load_prototypes(predictions.model, source))
        regraded.heat((128, 128))
        return regraded

    def add_and_regrade() -> Result:
        add_example()
        return regrade_scan(support)

    for _ in range(_EXAMPLE_COUNT):
        add_example()
    masks = {n: (result.lungs[n], result.lesions[n]) for n in range(len(scan.hu))}
    return {
        f"open a set of {_EXAMPLE_COUNT} and regrade": lambda: regrade_scan(
            SupportSet(support.path)
        ),
        "add one to it and regrade": add_and_regrade,
        "leave-one-out check of it": lambda: (
            regrade_scan(support).prototypes.suspected_label_errors
        ),
        "export it": lambda: support.export(
            work_directory / f"{next(numbers)}.sqlite"
        ).path.unlink(),
        "save one corrected slice": lambda: Reading(scan).correct({0: masks[0]}),
        "save a reading with every slice corrected": lambda: Reading.write(
            scan, work_directory / "all.reading", result.opinion, masks
        ),
    }
