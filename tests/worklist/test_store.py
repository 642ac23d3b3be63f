import os
import subprocess
import sys

import pytest
from worklist.patients import write_patient

from napari_covid_severity.errors import StorageError
from napari_covid_severity.job import Job
from napari_covid_severity.scan.exam import Exam
from napari_covid_severity.worklist import Worklist


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """The job's output for a mild scan, and for a severe one that replaced it at the same path."""
    source = tmp_path_factory.mktemp("scans") / "study"
    return [Job().run(write_patient(source, "Ida", right)) for right in (0.1, 0.6)]


@pytest.fixture
def row(outputs):
    return Worklist().add(outputs[0])


def make_exam(study_uid, **fields):
    ida = {"patient_id": "7", "patient_name": "Invented^Ida", "birth_date": "19500102"}
    return Exam(study_uid=study_uid, study_date=f"2021030{study_uid}", **ida | fields)


def test_row_summarizes_result(row, outputs):
    result = outputs[0].result
    assert (row.title, row.grade) == ("Invented Ida · 2021-03-04", result.grade)
    assert row.percent == result.involvement_percent["both"]


def test_repr_omits_patient(row):
    assert "Ida" not in repr(row)


def test_same_images_stay_read(row, outputs):
    Worklist().update_rows([row.number], read=True)
    assert Worklist().add(outputs[0]).state == "read"


def test_new_images_mark_row_unread(row, outputs):
    Worklist().update_rows([row.number], read=True)
    Worklist().add(outputs[1])
    (updated_row,) = Worklist().rows()
    assert (updated_row.number, updated_row.state) == (row.number, "unread")
    assert updated_row.percent > row.percent


def test_failure_clears_grade(row):
    failed = Worklist().add_failure(row.source, "Slices are missing.")
    assert (failed.grade, failed.error, failed.title) == (None, "Slices are missing.", row.title)


def test_remove_source_erases_only_that_row(row):
    Worklist().add_failure(row.source, "Slices are missing.")
    Worklist().upsert_rows([(row.source.with_name("study 2"), None, {})])
    Worklist().remove_source(row.source)
    assert [remaining.source.name for remaining in Worklist().rows()] == ["study 2"]
    assert all(b"Invented" not in path.read_bytes() for path in Worklist.get_directory().iterdir())


def test_other_studies_match_patient():
    exams = [
        make_exam("1"),
        make_exam("2", patient_name="INVENTED^IDA^", birth_date=""),
        make_exam("9"),
        make_exam("3", patient_id="8"),
        make_exam("4", patient_name="Other^Ole"),
        make_exam("5", birth_date="19600102"),
        make_exam("6", patient_id=""),
    ]
    worklist = Worklist()
    worklist.upsert_rows((exam.study_uid, None, {"exam": exam}) for exam in exams)
    assert [row.exam.study_uid for row in worklist.find_other_studies(make_exam("9"))] == ["2", "1"]
    assert worklist.find_other_studies(make_exam("9", patient_id="")) == []


@pytest.mark.slow
def test_concurrent_writers():
    script = (
        "import sys; from napari_covid_severity.worklist import Worklist\n"
        "for n in range(15): Worklist().add_failure(f'{sys.argv[1]}{n}', 'No.')"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script, prefix]) for prefix in "ab"]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert len(Worklist().rows()) == 30
    if os.name == "posix":  # also when two processes create the files at once
        paths = Worklist.get_directory(), *Worklist.get_directory().iterdir()
        assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o600]


def test_corrupt_database_is_not_modified():
    Worklist().add_failure("scan", "No.")
    (path,) = Worklist.get_directory().iterdir()
    path.write_bytes(corrupt := path.read_bytes().replace(b'"grade": null', b'"grade": 1234'))
    with pytest.raises(StorageError, match=r"worklist .* is damaged"):
        Worklist().rows()
    assert path.read_bytes() == corrupt
