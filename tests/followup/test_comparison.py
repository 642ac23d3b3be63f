import pytest

from napari_covid_severity.followup.comparison import is_same_patient
from napari_covid_severity.scan import Exam


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"patient_id": "7", "patient_name": "DOE^JANE^^"}, True),
        ({"patient_id": "7", "birth_date": "19500102"}, True),
        ({"patient_id": "7", "patient_name": "Doe^John"}, False),
        ({"patient_id": "7", "birth_date": "19610304"}, False),
        ({"patient_id": "8", "patient_name": "Doe^Jane"}, False),
        ({"patient_name": "Doe^Jane"}, False),
    ],
)
def test_is_same_patient(fields, expected):
    exam = Exam(patient_id="7", patient_name="Doe^Jane", birth_date="19500102")
    assert is_same_patient(exam, Exam(**fields)) is expected


def test_empty_headers_are_not_same_patient():
    assert not is_same_patient(Exam(), Exam())
