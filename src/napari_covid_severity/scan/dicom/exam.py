"""Extraction of an `Exam` from one DICOM file of a series."""

from contextlib import suppress

from pydicom import Dataset, dcmread

from ..errors import translate_parser_errors
from ..exam import Exam
from ..files import SourceFile
from .tags import get_first_item, get_floats, get_string, get_text

_FUNCTIONAL_GROUPS = ("CTReconstructionSequence", "PixelMeasuresSequence", "CTXRayDetailsSequence")


def read_exam(file: SourceFile) -> Exam:
    """Read the patient, study and series metadata from the header of `file`."""
    with translate_parser_errors("A DICOM file of this scan"), file.open_decompressed() as stream:
        return extract_exam(dcmread(stream, force=True, stop_before_pixels=True))


def extract_exam(dataset: Dataset) -> Exam:
    """Return the metadata in `dataset`, which may be an image header or a query result."""
    shared = get_first_item(dataset, "SharedFunctionalGroupsSequence") or Dataset()
    reconstruction, measures, x_ray_details = (
        get_first_item(shared, keyword) or dataset for keyword in _FUNCTIONAL_GROUPS
    )
    return Exam(
        patient_id=get_text(dataset, "PatientID"),
        patient_name=get_text(dataset, "PatientName"),
        birth_date=get_string(dataset, "PatientBirthDate"),
        age=get_string(dataset, "PatientAge"),
        sex=get_string(dataset, "PatientSex"),
        study_uid=get_string(dataset, "StudyInstanceUID"),
        study_date=get_string(dataset, "StudyDate"),
        study_time=get_string(dataset, "StudyTime"),
        accession=get_text(dataset, "AccessionNumber"),
        series_uid=get_string(dataset, "SeriesInstanceUID"),
        series_number=get_string(dataset, "SeriesNumber"),
        description=get_text(dataset, "SeriesDescription"),
        kernel=get_string(reconstruction, "ConvolutionKernel").replace("\\", " "),
        contrast=get_text(dataset, "ContrastBolusAgent"),
        thickness_mm=_get_positive_float(measures, "SliceThickness"),
        kvp=_get_positive_float(x_ray_details, "KVP"),
    )


def _get_positive_float(dataset: Dataset, keyword: str) -> float | None:
    with suppress(ValueError):  # the value is only displayed, so a malformed one is not fatal
        if (values := get_floats(dataset, keyword, 1)) and values[0] > 0:
            return values[0]
    return None
