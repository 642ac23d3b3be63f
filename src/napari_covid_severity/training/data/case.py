"""One labelled scan or slice, not yet read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

from ...errors import UserError


class DataError(UserError):
    """The data or the options cannot be used."""


@dataclass(frozen=True)
class Case:
    """The location and labels of one scan or slice.

    Attributes:
        path: The scan, or a support set.
        patient: Patient identifier, from `normalize_identifier`.
        label: Class label as written.
        percent: Involvement in percent.
        slice: Index of the labelled slice of a volume, 0 at the head.
        lesion: Lesion mask file.
        lung: Lung mask file.
        support_key: The example's key, if `path` is a support set.
        stored_masks: Whether that example's stored masks replace the model's.
        true_axes: As for `read_scan`.
        orientation: As for `read_scan`.
        intercept: As for `read_scan`.
        reading: Reading file.
        corrections: Hash of the reading's masks; empty if there are none or none were requested.
        cells: The case's table row, by column.
    """

    path: Path
    patient: str
    label: str = ""
    percent: float | None = None
    slice: int | None = None
    lesion: Path | None = None
    lung: Path | None = None
    support_key: str = ""
    stored_masks: bool = False
    true_axes: str | None = None
    orientation: str | None = None
    intercept: float | None = None
    reading: Path | None = None
    corrections: str = ""
    cells: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_graded(self) -> bool:
        return bool(self.label) or self.percent is not None

    @property
    def has_masks(self) -> bool:
        return bool(self.lesion or self.lung)


def normalize_label(name: str) -> str:
    """Return the class `name` without letter case and punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def normalize_identifier(cell: str) -> str:
    """Return a patient or fold `cell` in canonical form. Spreadsheets turn 007 into 7 or 7.0."""
    integer = re.fullmatch(r"0*(\d+)([.,]0{1,2})?", cell.strip())
    return integer[1] if integer else " ".join(normalize("NFC", cell).split()).casefold()
