"""Directories of synthetic patients."""

from export.factories import make_chest
from scan.builders import write_dicom_series


def write_patient(directory, name, right, date="20210304", **tags):
    """`right` is the involved fraction of the right lung. `name` and `date` identify a study."""
    number = sum(map(ord, name))
    patient_tags = {"PatientName": f"Invented^{name}", "PatientID": f"ID-{name}", "StudyDate": date}
    study_tags = {"StudyInstanceUID": f"2.25.{number}{date}"}
    write_dicom_series(make_chest(right), directory, **patient_tags | study_tags | tags)
    return directory
