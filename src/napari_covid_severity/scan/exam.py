"""Patient, study and acquisition metadata of a series."""

from dataclasses import dataclass
from datetime import date

_AGE_UNITS_PER_YEAR = {"Y": 1, "M": 12, "W": 52, "D": 365}


@dataclass(frozen=True, repr=False, kw_only=True)
class Exam:
    """Header values of a series, in their DICOM formats. Missing values are empty or None.

    Any field may identify the patient, so `repr` shows none.

    >>> Exam(patient_name="Invented^Ida", study_date="20210304", age="061Y", sex="F").title
    'Invented Ida · 2021-03-04'
    """

    patient_id: str = ""
    patient_name: str = ""
    birth_date: str = ""
    age: str = ""
    sex: str = ""
    study_uid: str = ""
    study_date: str = ""
    study_time: str = ""
    accession: str = ""
    series_uid: str = ""
    series_number: str = ""
    description: str = ""
    kernel: str = ""
    contrast: str = ""
    thickness_mm: float | None = None
    kvp: float | None = None

    @property
    def name(self) -> str:
        """`patient_name` with its components separated by spaces."""
        return " ".join(self.patient_name.replace("^", " ").replace("=", " ").split())

    @property
    def day(self) -> date | None:
        """`study_date` parsed, or None if it is missing or invalid."""
        return _parse_date(self.study_date)

    @property
    def time(self) -> str:
        """`study_time` as HHMMSS, possibly truncated or fractional, without ACR-NEMA's colons."""
        return self.study_time.replace(":", "")

    @property
    def sort_key(self) -> tuple[date, str]:
        """Orders exams by date and time. Missing values sort first."""
        return self.day or date.min, self.time

    @property
    def age_years(self) -> int | None:
        """The patient's age on the study date."""
        born, day = _parse_date(self.birth_date), self.day
        count, unit = self.age[:-1], self.age[-1:].upper()
        if count.isdecimal() and unit in _AGE_UNITS_PER_YEAR:
            return int(count) // _AGE_UNITS_PER_YEAR[unit]
        if born and day and born <= day:
            return day.year - born.year - ((day.month, day.day) < (born.month, born.day))
        return None

    @property
    def title(self) -> str:
        """Patient and date, for display. Empty if the header has no patient name or ID."""
        patient = self.name or self.patient_id
        return f"{patient} · {self.day}" if patient and self.day else patient


def _parse_date(text: str) -> date | None:
    try:
        return date.fromisoformat(text.replace(".", ""))  # ACR-NEMA writes YYYY.MM.DD
    except ValueError:
        return None
