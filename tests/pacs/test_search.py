"""Searches of a real Orthanc, over both protocols."""

import json
import logging
from datetime import date

import pytest
from pacs.orthanc import make_chest_study, run_orthanc
from pydicom import uid

from napari_covid_severity import pacs
from napari_covid_severity.cli import main
from napari_covid_severity.errors import PacsError
from napari_covid_severity.pacs import limits
from napari_covid_severity.pacs.clients import dicomweb
from napari_covid_severity.scan.dicom.exam import extract_exam

both_protocols = pytest.mark.parametrize("server_name", ["get", "web"], indirect=True)
pytestmark = pytest.mark.usefixtures("latest_exam")
SPECIAL_IDS = ["ODD*", "ODD1", "ODD?", "ODD,1", "ODD&limit=1", "ODD 1%", "ОДИН"]


def store_series(orthanc, image_count=2, **tags):
    images = make_chest_study(SpecificCharacterSet="ISO_IR 192", **tags)[:image_count]
    return orthanc.store_datasets(images)[0]


def find_patient_ids(server_name, **criteria):
    return [series.exam.patient_id for series in pacs.find(server_name, **criteria)]


@pytest.fixture(scope="module")
def latest_exam(orthanc):
    """Populate the PACS, and return the newest exam of the patient FIND."""
    ida = {"PatientID": "FIND", "PatientName": "Findable^Ida", "PatientBirthDate": "19600101"}
    first_study = {"StudyInstanceUID": uid.generate_uid(), "StudyDate": "20200101", **ida}
    store_series(orthanc, 9, SeriesDescription="Lung axial", **first_study)
    store_series(orthanc, 12, SeriesDescription="Lung coronal", **first_study)
    store_series(orthanc, 1, SeriesDescription="Topogram", **first_study)
    store_series(orthanc, Modality="MR", **first_study)
    store_series(orthanc, StudyDate="20200601", SeriesDescription="Head", **ida)
    store_series(orthanc, StudyDate="20200701", **ida | {"PatientBirthDate": "19990909"})
    store_series(orthanc, StudyDate="20200801", PatientID="FIND2", PatientName="Иванов^Иван")
    for id_ in SPECIAL_IDS:
        store_series(orthanc, 1, PatientID=id_, PatientName=f"Odd^{id_}", StudyDate="20190101")
    image = store_series(orthanc, 3, StudyDate="20210304", AccessionNumber="A77", **ida)
    return extract_exam(image)


@both_protocols
def test_echo_command(server_name):
    assert main(["pacs", "echo", server_name]) == 0


@both_protocols
def test_find_command_lists_ct_series(server_name, latest_exam, capsys):
    assert main(["pacs", "find", server_name, "--patient", "FIND", "--json"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    months = [record["date"][:7] for record in records[:4]]
    assert months == ["2021-03", "2020-07", "2020-06", "2020-01"]
    assert sorted(record["images"] for record in records) == [1, 2, 2, 3, 9, 12]
    assert records[0]["series_uid"] == latest_exam.series_uid
    assert records[0]["patient_name"] == "Findable Ida"


@both_protocols
def test_logs_omit_identifiers(server_name, latest_exam, caplog):
    caplog.set_level(logging.DEBUG)
    assert main(["pacs", "find", server_name, "--patient", "FIND"]) == 0
    assert "FIND" not in caplog.text
    assert latest_exam.study_uid not in caplog.text


@both_protocols
@pytest.mark.parametrize(
    ("criteria", "expected_dates"),
    [
        ({"accession": "A77"}, {"20210304"}),
        ({"name": "ida findable", "dates": "2020-06-01-2020-07-01"}, {"20200601", "20200701"}),
        ({"patient": "FIND", "dates": (None, date(2020, 1, 1))}, {"20200101"}),
        ({"name": "Иванов"}, {"20200801"}),
        ({"patient": "nobody"}, set()),
    ],
)
def test_criteria_filter_studies(server_name, criteria, expected_dates):
    matches = pacs.find(server_name, **criteria)
    assert {series.exam.study_date for series in matches} == expected_dates


@both_protocols
def test_special_characters_match_literally(server_name):
    for patient_id in SPECIAL_IDS:
        assert find_patient_ids(server_name, patient=patient_id) == [patient_id]
    for pattern in ("*", "FIN?", "FIND\\FIND2", "FIND,FIND2"):
        assert find_patient_ids(server_name, patient=pattern) == []
    assert find_patient_ids(server_name, name="*") == ["ODD*"]


@both_protocols
def test_priors_are_earlier_chest_series(server_name, latest_exam):
    (prior,) = pacs.find_priors(server_name, latest_exam)
    assert (prior.exam.description, prior.images) == ("Lung axial", 9)


@both_protocols
def test_pagination_stops_at_study_limit(server_name, monkeypatch):
    monkeypatch.setattr(dicomweb, "PAGE_SIZE", 2)
    assert len(pacs.find(server_name, dates="20190101")) == len(SPECIAL_IDS)
    monkeypatch.setattr(limits, "MAX_STUDIES", 3)
    with pytest.raises(PacsError, match="more than 3"):
        pacs.find(server_name, dates="20190101")


def test_truncated_response_is_split_by_date(tmp_path):
    with run_orthanc(tmp_path, LimitFindResults=2) as capped_orthanc:
        for day in range(1, 6):
            store_series(capped_orthanc, 1, StudyDate=f"2021030{day}")
        server = pacs.add_server("capped", capped_orthanc.dicom_url)
        assert len(pacs.find(server, dates="20210301-20210331")) == 5
        with pytest.raises(PacsError, match="only part"):
            pacs.find(server)
