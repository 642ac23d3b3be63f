"""The effect of adding one support example on the scan that it came from."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ..classification.prototypes import Prototypes
from .result import Result


class SupportUpdate(NamedTuple):
    """The effect of one new example. `str()` describes it for the reader."""

    changed_slices: list[int] | None  # other slices whose class changed; None for a single slice
    exclusion_reason: str | None  # why the new example is excluded, if it is
    newly_excluded_count: int  # earlier examples that it caused to be excluded

    @classmethod
    def from_prototypes(cls, key: str, index: int, before: Result, updated: Prototypes) -> Self:
        """Compare a scan's slice classes before and after adding an example.

        Args:
            key: Key of the new example.
            index: Its slice index in the scan.
            before: The scan's result without the example.
            updated: The prototypes with the example.
        """
        # Compare by name, since the class lists may differ. Index -1 (no class) selects "".
        old, new = (
            np.array([*result.prototypes.classes, ""])[result.slice_classes]
            for result in (before, replace(before, prototypes=updated))
        )
        changed = [other for other in np.flatnonzero(old != new).tolist() if other != index]
        excluded = updated.set_aside.keys() - before.prototypes.set_aside.keys() - {key}
        return cls(changed if len(old) > 1 else None, updated.set_aside.get(key), len(excluded))

    def __str__(self) -> str:
        sentences = []
        if self.changed_slices is not None:
            count = len(self.changed_slices)
            sentences.append(f"{count or 'No'} other slice{'s' * (count > 1)} changed grade.")
        if self.exclusion_reason:
            sentences.append(f"It is excluded: {self.exclusion_reason}.")
        if count := self.newly_excluded_count:
            sentences.append(f"Earlier examples that are now excluded: {count}.")
        return " ".join(sentences)
