"""Chronological comparison of two or more scans of one patient."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property
from itertools import combinations

from ..measurement.lobe_mask import LobeMask
from ..measurement.regions import find_lung_span, measure_regions
from ..model.runtime.executors import get_default_executor
from ..results.result import Result
from ..scan import Exam, Scan, ScanError
from .change import ChangeMap


class DifferentPatientsError(ScanError):
    """The headers identify different patients. `same_patient=True` overrides the check."""


def check_same_patient(scans: Sequence[Scan]) -> None:
    """Raise `DifferentPatientsError` if `scans` differ in patient ID or, lacking one, in name."""
    ids, names = {s.exam.patient_id for s in scans}, {_normalize_name(s.exam) for s in scans}
    if len(ids - {""}) > 1:
        raise DifferentPatientsError("These scans have different patient IDs.")
    if "" in ids and len(names - {()}) > 1:
        raise DifferentPatientsError("These scans have different patient names.")


def is_same_patient(first: Exam, second: Exam) -> bool:
    """Return whether `first` and `second` share an ID, with no conflicting name or birth date."""
    birth_dates = {first.birth_date, second.birth_date} - {""}
    names = {_normalize_name(first), _normalize_name(second)} - {()}
    has_same_id = bool(first.patient_id) and first.patient_id == second.patient_id
    return has_same_id and len(birth_dates) <= 1 and len(names) <= 1


class FollowUp:
    """Serial results of one patient, and the change from the first scan to the last.

    Construction registers those two scans, which takes seconds.

    Args:
        results: Two or more results. They are sorted by study date, unless any lacks one.
        lobes: An external lobe mask, or None, for each result.
        same_patient: Confirms that the scans are of one patient, even if their headers differ.
        executor: Runs the registration. The default is a worker process inside napari, and the
            calling thread elsewhere.

    Raises:
        DifferentPatientsError: The headers identify different patients.
        ScanError: There are too few results, or one is incomplete or has no lungs.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> results = [analyse(synthetic_scan(right=fraction)) for fraction in (0.4, 0.1)]
    >>> follow_up = FollowUp(results)
    >>> follow_up.change("right") < -20  # in percentage points
    True
    >>> follow_up.volume("resolved_ml", "right") > 10 * follow_up.volume("new_ml", "right")
    True
    """

    def __init__(
        self,
        results: Sequence[Result],
        lobes: Sequence[LobeMask | None] | None = None,
        *,
        same_patient: bool = False,
        executor: Executor | None = None,
    ) -> None:
        if len(results) < 2:
            raise ScanError("A follow-up needs two or more scans of one patient.")
        if lobes is not None and len(lobes) != len(results):
            raise ScanError(f"Expected a lobe mask for each of the {len(results)} scans.")
        for number, result in enumerate(results, start=1):
            is_gradable = result.predictions.complete and result.has_lungs
            if result.scan.is_single_slice or not is_gradable:
                raise ScanError(f"Scan {number} cannot be compared: {result.no_grade_reason}.")
        if not same_patient:
            check_same_patient([result.scan for result in results])
        dates = [day for result in results if (day := result.scan.exam.day)]
        order = list(range(len(results)))
        self.days: list[int] | None = None  # since the first scan
        self.ordered_by_headers = False
        if len(dates) == len(results):
            times = [result.scan.exam.time for result in results]
            timestamps = list(zip(dates, times if all(times) else [""] * len(dates), strict=True))
            order.sort(key=timestamps.__getitem__)
            self.ordered_by_headers = len(set(timestamps)) == len(timestamps)
            self.days = [(dates[index] - min(dates)).days for index in order]
        self.results = [results[index] for index in order]
        self.regions = [measure_regions(results[n], lobes[n] if lobes else None) for n in order]
        self._spans = [find_lung_span(r.predictions.lung_pixels.sum(axis=1)) for r in self.results]
        self.map = ChangeMap(self.results[0], self.results[-1], executor or get_default_executor())
        self._volumes = self.map.measure_volumes(self.regions[0].lobes, self.regions[-1].lobes)

    @property
    def keys(self) -> list[str]:
        """The keys of the regions that every scan has."""
        first, *later = (regions.by_key for regions in self.regions)
        return [key for key in first if all(key in other for other in later)]

    @property
    def lobes_estimated(self) -> bool:
        """Whether every scan has lobes, and those of any scan are estimates."""
        compared = all(regions.has_lobes for regions in self.regions)
        return compared and any(regions.lobes_estimated for regions in self.regions)

    @property
    def times(self) -> list[int]:
        """Each scan's x coordinate on a trend plot: its day if `by_day`, else its number."""
        return self.days if self.by_day and self.days else list(range(1, len(self.results) + 1))

    @property
    def by_day(self) -> bool:
        """Whether every scan has a distinct study date."""
        return self.days is not None and len(set(self.days)) == len(self.days)

    def trend(self, key: str, measure: str = "involvement_percent") -> list[float | None]:
        """Return one regional measurement for each scan.

        Args:
            key: One of `keys`.
            measure: Name of a `Region` field.
        """
        return [getattr(regions[key], measure) for regions in self.regions]

    def change(self, key: str, measure: str = "involvement_percent") -> float | None:
        """Return the last scan's value minus the first's, or None if either is unknown.

        Args:
            key: One of `keys`.
            measure: Name of a `Region` field. Percentages change by percentage points.
        """
        first, *_, last = self.trend(key, measure)
        return None if first is None or last is None else round(last - first, 2)

    @property
    def failure(self) -> str | None:
        """A message for the reader if registration failed."""
        return self.map.quality.failure and (
            f"Registration failed: {self.map.quality.failure}. New, resolved and persistent disease"
            " are not measured. Check the segmentation, and that the scans are of one patient."
        )

    def volume(self, kind: str, key: str = "both") -> float | None:
        """Return a change volume in mL, or None if registration failed or the spacing is unknown.

        Args:
            kind: `resolved_ml`, measured in the first scan, or `new_ml` or `persistent_ml`,
                measured in the last.
            key: One of `keys`.
        """
        return self._volumes[kind].get(key)

    def slices_at(self, height: float) -> list[int]:
        """Return each scan's slice index at a relative `height`: 0 is the apex and 1 the base."""
        return [round(apex + height * (base - apex)) for apex, base in self._spans]

    @cached_property
    def warnings(self) -> list[str]:
        """Limitations of the comparison, followed by the warnings of each scan."""
        scans, texts = [result.scan for result in self.results], []
        try:
            check_same_patient(scans)
        except DifferentPatientsError as error:
            texts.append(f"{error} The user confirmed that they are of one patient.")
        else:
            if not all(scan.exam.patient_id for scan in scans):
                texts.append("Not every scan has a patient ID: check that they are of one patient.")
            elif not all(is_same_patient(a.exam, b.exam) for a, b in combinations(scans, 2)):
                texts.append("The scans share a patient ID, but the names or birth dates differ.")
        texts += filter(None, [self.failure])
        if (volume_ml := self.map.not_compared_ml) >= 1:
            texts.append(
                f"{volume_ml:.0f} mL of opacity lies where the other scan does not reach, and is "
                "counted as neither new, resolved nor persistent."
            )
        if self.days is None:
            texts.append("Not every scan has a date, so they are in the order given.")
        elif not self.ordered_by_headers:
            texts.append("Scans of the same day are in the order given.")
        if len({result.predictions.model.hash for result in self.results}) > 1:
            texts.append("Different models graded these scans, which can look like change.")
        if any(result.incomplete_reason for result in self.results):
            texts.append("A scan lacks part of the lungs, so heights and regions may not match.")
        by_text: dict[str, list[str]] = {}
        for number, result in enumerate(self.results, start=1):
            for text in result.warnings:
                by_text.setdefault(text, []).append(str(number))
        return texts + [f"Scan {', '.join(numbers)}: {text}" for text, numbers in by_text.items()]


def _normalize_name(exam: Exam) -> tuple[str, ...]:
    return tuple(exam.name.casefold().split())
