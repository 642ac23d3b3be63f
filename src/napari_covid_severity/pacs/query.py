"""Search criteria, and the record of a series that a search returns."""

import re
from dataclasses import dataclass
from datetime import date
from typing import Any

from ..errors import PacsError
from ..scan.exam import Exam

type DateRange = tuple[date | None, date | None]  # inclusive; None leaves that end open
_RESERVED_PATTERN = re.compile(r"[*?\\,]")  # DICOM cannot escape these characters
_DATE_PATTERN = r"(\d{4}-\d\d-\d\d|\d{8})"
_MAX_VALUE_LENGTH = 64


@dataclass(frozen=True, repr=False)
class Series:
    """A CT series on a server.

    Attributes:
        exam: The patient, date, accession number, UIDs and series description.
        images: Number of images, or None if the server does not report it.
        study_description: The Study Description attribute.
        body_part: The Body Part Examined attribute.
    """

    exam: Exam
    images: int | None
    study_description: str = ""
    body_part: str = ""

    @property
    def series_uid(self) -> str:
        """The Series Instance UID."""
        return self.exam.series_uid

    def to_dict(self) -> dict[str, Any]:
        """Return the record that `pacs find --json` prints."""
        exam = self.exam
        return {
            "series_uid": exam.series_uid,
            "study_uid": exam.study_uid,
            "patient_id": exam.patient_id,
            "patient_name": exam.name,
            "date": exam.day and exam.day.isoformat(),
            "accession": exam.accession,
            "study_description": self.study_description,
            "series_number": exam.series_number,
            "description": exam.description,
            "images": self.images,
        }


@dataclass(frozen=True, repr=False)
class Query:
    """Search criteria, matched literally: no character is a wildcard. Empty ones match anything.

    Attributes:
        patient_id: A complete patient ID.
        patient_name: Parts of a name, separated by spaces.
        accession: A complete accession number.
        date_range: First and last study date.
    """

    patient_id: str = ""
    patient_name: str = ""
    accession: str = ""
    date_range: DateRange = (None, None)

    def __post_init__(self) -> None:
        for value in (self.patient_id, self.patient_name, self.accession):
            if len(value) > _MAX_VALUE_LENGTH or not value.isprintable():
                raise PacsError(f"A search takes up to {_MAX_VALUE_LENGTH} characters on one line.")
        start, end = self.date_range
        if start and end and start > end:
            raise PacsError("The first day is after the last.")

    def build_key_sets(self) -> list[dict[str, str]]:
        """Return the matching keys to send: one set with the family name first, one with it last.

        A reserved character is sent as the wildcard `?`; `matches_exam` removes the extra matches.
        """
        keys = {"PatientID": self.patient_id, "AccessionNumber": self.accession}
        if any(self.date_range):
            keys["StudyDate"] = "-".join(f"{day:%Y%m%d}" if day else "" for day in self.date_range)
        keys = {key: _RESERVED_PATTERN.sub("?", value) for key, value in keys.items() if value}
        parts = [_RESERVED_PATTERN.sub("?", part) for part in self._name_parts]
        if not parts:
            return [keys]
        patterns = dict.fromkeys("*".join(order) for order in (parts, parts[-1:] + parts[:-1]))
        return [keys | {"PatientName": f"*{pattern}*"} for pattern in patterns]

    def matches_exam(self, exam: Exam) -> bool:
        """Check a returned `exam`, since a server may ignore a key.

        Name parts without reserved characters are not checked: the server may use another script.
        """
        start, end = self.date_range
        parts = (part.casefold() for part in self._name_parts if _RESERVED_PATTERN.search(part))
        return (
            self.patient_id.casefold() in ("", exam.patient_id.casefold())
            and self.accession.casefold() in ("", exam.accession.casefold())
            and all(part in exam.patient_name.casefold() for part in parts)
            and not (start and (exam.day or date.min) < start)
            and not (end and (exam.day or date.max) > end)
        )

    @property
    def _name_parts(self) -> list[str]:
        return re.sub(r"[\^=,]", " ", self.patient_name).split() or self.patient_name.split()


def parse_dates(text: str) -> DateRange:
    """Parse `text` as a date, or as a range of which either end may be open.

    >>> parse_dates("20210301-2021-03-31")[1].day, parse_dates("20210301-")[1]
    (31, None)
    """
    text = "".join(text.split())
    if re.fullmatch(_DATE_PATTERN, text):
        text = f"{text}-{text}"
    try:
        if match := re.fullmatch(f"{_DATE_PATTERN}?(?:-|\\.\\.){_DATE_PATTERN}?|", text):
            start, end = (date.fromisoformat(day) if day else None for day in match.groups())
            return start, end
    except ValueError:
        pass
    raise PacsError("Expected a day, as 20210304 or 2021-03-04, or two with a dash between them.")


def is_uid(text: str) -> bool:
    """Check `text` leniently, as real UIDs are often invalid; reject lists, wildcards and paths."""
    return bool(re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z._-]{0,127}", text))
