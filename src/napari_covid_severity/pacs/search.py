"""Find CT series by hierarchical query, which every server supports: studies, then their series."""

import re
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta

from pydicom import Dataset

from ..errors import PacsError
from ..scan.dicom.exam import extract_exam
from ..scan.dicom.selection import MIN_VOLUME_SLICES, PROJECTION_PATTERN, is_other_body_part
from ..scan.dicom.tags import get_int, get_string, get_text
from ..scan.exam import Exam
from . import limits
from .clients.base import (
    PacsClient,
    QueryRejectedError,
    TooManyMatchesError,
    TruncatedResponseError,
)
from .clients.runner import ProgressCallback, run_request
from .query import DateRange, Query, Series, is_uid, parse_dates
from .servers import Server

_STUDY_KEYS = (
    *("StudyInstanceUID", "PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "AccessionNumber", "StudyDescription", "ModalitiesInStudy"),
)
_SERIES_KEYS = (
    *("StudyInstanceUID", "SeriesInstanceUID", "Modality", "SeriesNumber", "SeriesDescription"),
    *("BodyPartExamined", "NumberOfSeriesRelatedInstances"),
)
_NON_VOLUME_PATTERN = re.compile(
    r"scout|topogram|locali[sz]er|surview|dose (rep|info|rec)|protocol", re.I
)
_REFORMAT_PATTERN = re.compile(r"(?<![a-z])(cor|sag)", re.I)


def find(
    server: str | Server,
    *,
    patient: str = "",
    name: str = "",
    accession: str = "",
    dates: str | DateRange = "",
    progress: ProgressCallback | None = None,
    cancel: threading.Event | None = None,
) -> list[Series]:
    """Return the CT series that match every given criterion, newest first.

    Args:
        server: A server, or its name.
        patient: A complete patient ID.
        name: Parts of the patient's name, separated by spaces.
        accession: A complete accession number.
        dates: First and last study date, or text for `parse_dates`.
        progress: Called with the number of studies listed and their total.
        cancel: Event that aborts the search with `CancelledError`.
    """
    date_range = parse_dates(dates) if isinstance(dates, str) else dates
    query = Query(patient.strip(), " ".join(name.split()), accession.strip(), date_range)

    def find_series(client: PacsClient, report_progress: ProgressCallback) -> list[Series]:
        studies, matches = _find_studies(client, query), []
        for done_count, study in enumerate(studies, start=1):
            matches += _list_ct_series(client, study)
            report_progress(done_count, len(studies))
        return matches

    return run_request(server, find_series, progress, cancel)


def find_priors(
    server: str | Server, exam: Exam, *, cancel: threading.Event | None = None
) -> list[Series]:
    """Return the most likely chest series of each earlier CT study of a patient, newest first.

    Args:
        server: A server, or its name.
        exam: The current exam. A prior has the same patient ID, and the same birth date and sex
            where both exams have them.
        cancel: Event that aborts the search with `CancelledError`.
    """
    if not exam.patient_id or not exam.day:
        raise PacsError("This scan has no patient ID or no date, so earlier ones cannot be found.")
    series_by_study: dict[str, list[Series]] = {}
    for series in find(server, patient=exam.patient_id, dates=(None, exam.day), cancel=cancel):
        if _is_prior(series.exam, exam) and _is_chest_candidate(series):
            series_by_study.setdefault(series.exam.study_uid, []).append(series)
    return [max(candidates, key=_rank_series) for candidates in series_by_study.values()]


def locate_series(client: PacsClient, series_uid: str, study_uid: str) -> tuple[str, int]:
    """Return a series' Study Instance UID and its current image count, which is 0 if unknown.

    Args:
        client: Connection to the server.
        series_uid: Series Instance UID.
        study_uid: Study Instance UID, or "" to look it up.
    """
    try:
        matches = _query_series_uid(client, series_uid, study_uid)
    except QueryRejectedError:
        if study_uid:
            raise
        matches = _query_each_study(client, series_uid)
    study_uids = {get_string(match, "StudyInstanceUID") or study_uid for match in matches}
    if not study_uids:
        raise PacsError(f"{client.server.name} has no such series.")
    if len(study_uids) > 1 or not is_uid(study_uid := study_uids.pop()):
        raise PacsError("It is not clear which study has this series. Give its UID with --study.")
    image_count = get_int(matches[0], "NumberOfSeriesRelatedInstances")
    if not image_count:
        keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
        with suppress(QueryRejectedError, TruncatedResponseError):
            images = client.find_matches("IMAGE", keys, ["SOPInstanceUID"], limits.MAX_IMAGES)
            image_count = len({get_string(image, "SOPInstanceUID") for image in images})
    return study_uid, image_count


def _query_series_uid(client: PacsClient, series_uid: str, study_uid: str) -> list[Dataset]:
    keys = {"SeriesInstanceUID": series_uid}
    keys |= {"StudyInstanceUID": study_uid} if study_uid else {}
    matches = client.find_matches("SERIES", keys, _SERIES_KEYS, limits.MAX_STUDIES)
    return [match for match in matches if get_string(match, "SeriesInstanceUID") == series_uid]


def _query_each_study(client: PacsClient, series_uid: str) -> list[Dataset]:
    """Find a series on a server that does not support relational queries."""
    try:
        uids = [get_string(study, "StudyInstanceUID") for study in _find_studies(client, Query())]
    except (TooManyMatchesError, TruncatedResponseError, QueryRejectedError):
        raise PacsError(f"{client.server.name} needs the study's UID: give --study.") from None
    return next(filter(None, (_query_series_uid(client, series_uid, uid) for uid in uids)), [])


def _find_studies(client: PacsClient, query: Query) -> list[Dataset]:
    studies: dict[str, Dataset] = {}
    pending_queries = [query]
    while pending_queries:
        subquery = pending_queries.pop()
        try:
            for keys in subquery.build_key_sets():
                keys |= {"ModalitiesInStudy": "CT"}
                for study in client.find_matches("STUDY", keys, _STUDY_KEYS, limits.MAX_STUDIES):
                    study_uid = get_string(study, "StudyInstanceUID")
                    has_ct = "CT" in (get_string(study, "ModalitiesInStudy") or "CT")
                    if is_uid(study_uid) and has_ct and query.matches_exam(extract_exam(study)):
                        studies[study_uid] = study
        except TruncatedResponseError:  # C-FIND has no pagination, so bisect the date range
            start, end = subquery.date_range
            lower, upper = start or date(1970, 1, 1), end or date.today()
            if not (start or end) or lower >= upper:
                raise
            middle = lower + (upper - lower) // 2
            halves = (start, middle), (middle + timedelta(1), end)
            pending_queries += (replace(subquery, date_range=half) for half in halves)
        if len(studies) > limits.MAX_STUDIES:
            raise TooManyMatchesError(limits.MAX_STUDIES)
    return sorted(studies.values(), key=lambda study: extract_exam(study).sort_key, reverse=True)


def _list_ct_series(client: PacsClient, study: Dataset) -> list[Series]:
    exam = extract_exam(study)
    keys = {"StudyInstanceUID": exam.study_uid, "Modality": "CT"}
    matches = client.find_matches("SERIES", keys, _SERIES_KEYS, limits.MAX_STUDIES)
    return [
        Series(
            replace(
                exam,
                series_uid=get_string(match, "SeriesInstanceUID"),
                series_number=get_string(match, "SeriesNumber"),
                description=get_text(match, "SeriesDescription"),
            ),
            get_int(match, "NumberOfSeriesRelatedInstances") or None,
            get_text(study, "StudyDescription"),
            get_text(match, "BodyPartExamined"),
        )
        for match in sorted(matches, key=lambda match: get_int(match, "SeriesNumber"))
        if get_string(match, "Modality") == "CT"
        and get_string(match, "StudyInstanceUID") in ("", exam.study_uid)
        and is_uid(get_string(match, "SeriesInstanceUID"))
    ]


def _is_prior(candidate: Exam, current: Exam) -> bool:
    demographics = (candidate.birth_date, current.birth_date), (candidate.sex, current.sex)
    return (
        candidate.patient_id == current.patient_id
        and all(first == second for first, second in demographics if first and second)
        and candidate.study_uid != current.study_uid
        and candidate.sort_key < current.sort_key
    )


def _is_chest_candidate(series: Series) -> bool:
    description = series.exam.description
    return not (
        _NON_VOLUME_PATTERN.search(description)
        or PROJECTION_PATTERN.search(description)
        or is_other_body_part(description, series.body_part, series.study_description)
    )


def _rank_series(series: Series) -> tuple[bool, bool, int]:
    image_count, is_reformat = series.images or 0, _REFORMAT_PATTERN.search(series.exam.description)
    return image_count >= MIN_VOLUME_SLICES, not is_reformat, image_count
