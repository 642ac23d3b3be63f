import shutil

import pytest
from export.factories import make_chest, save_chest_nifti, save_nifti
from worklist.patients import write_patient

from napari_covid_severity import ScanError, grade_cohort
from napari_covid_severity.job import Job
from napari_covid_severity.signing import sign
from napari_covid_severity.store.reading import Reading
from napari_covid_severity.worklist import Worklist
from napari_covid_severity.worklist.discovery import discover_entries
from napari_covid_severity.worklist.store import get_reading_change_tokens
from napari_covid_severity.worklist.tasks import find_next_to_grade, grade_row

pytestmark = pytest.mark.usefixtures("in_process_worker")


def add_directory(directory):
    Worklist().add_entries(discover_entries(directory, {}))
    return Worklist().rows()


def grade_all_rows(missing_sources=()):
    worklist = Worklist()
    while row := find_next_to_grade(worklist.rows(), get_reading_change_tokens()):
        worklist.save_grading(row, grade_row(Job(), row), missing_sources)
    return worklist.rows()


def test_entries_require_several_studies(tmp_path):
    write_patient(tmp_path / "thin", "Ida", 0.3)
    write_patient(tmp_path / "thick", "Ida", 0.3, SeriesNumber=2)
    write_patient(tmp_path / "scout", "Ida", 0.3, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    (tmp_path / "viewer").mkdir()
    save_nifti(tmp_path / "mask.nii", (make_chest().hu < -500).astype("u1"))
    Job().run(tmp_path, tmp_path)
    assert discover_entries(tmp_path, {}) == []
    write_patient(tmp_path / "other", "Ole", 0.3, "20210101")
    assert "Invented Ole · 2021-01-01" in [row.title for row in add_directory(tmp_path)]


@pytest.mark.slow
def test_cohort_results_become_rows(tmp_path):
    scans_directory = tmp_path / "scans"
    write_patient(scans_directory / "a", "Ida", 0.6)
    save_chest_nifti(scans_directory / "b.nii", 0.1)
    (scans_directory / "c.nii").write_text("truncated")
    records = list(grade_cohort(scans_directory, tmp_path / "out").records())
    rows = add_directory(tmp_path / "out")
    assert [row.patient for row in rows] == ["Invented Ida", "b.nii", "c.nii"]
    assert [row.grade for row in rows] == [record.get("grade") for record in records]
    assert [bool(row.error) for row in grade_all_rows()] == [False, False, True]
    assert [row.number for row in add_directory(scans_directory)] == [row.number for row in rows]


def test_anonymous_results_are_rejected(tmp_path):
    write_patient(tmp_path / "scans" / "a", "Ida", 0.6)
    (tmp_path / "scans" / "c.nii").write_text("truncated")
    grade_cohort(tmp_path / "scans", tmp_path / "out", anonymous=True)
    with pytest.raises(ScanError, match="anonymous"):
        discover_entries(tmp_path / "out", {})


@pytest.mark.slow
def test_correction_updates_grade(tmp_path):
    sources = save_chest_nifti(tmp_path / "a.nii", 0.1), save_chest_nifti(tmp_path / "b.nii", 0.3)
    add_directory(tmp_path)
    _, other_row = grade_all_rows()
    Reading(Job().read_scan(sources[0])).overrule("CT-4")
    assert [row.grade for row in grade_all_rows()] == ["CT-4", other_row.grade]


@pytest.mark.slow
def test_moved_scans_keep_their_state(tmp_path):
    write_patient(tmp_path / "disc" / "a", "Ida", 0.1)
    write_patient(tmp_path / "disc" / "b", "Ole", 0.3)
    add_directory(tmp_path / "disc")
    ida, ole = grade_all_rows()
    Worklist().update_rows([ida.number], read=True)
    add_directory(moved := (tmp_path / "disc").rename(tmp_path / "moved"))
    rows = grade_all_rows(missing_sources={ida.source, ole.source})
    assert [(row.source.parent, row.state) for row in rows] == [(moved, "read"), (moved, "unread")]


def test_different_study_resets_row(tmp_path):
    write_patient(tmp_path / "a", "Ida", 0.1)
    write_patient(tmp_path / "b", "Ole", 0.3)
    ida, _ = add_directory(tmp_path)
    Worklist().update_rows([ida.number], read=True, graded=True, grade="CT-4", fingerprint="ida")
    write_patient(tmp_path / "a", "Una", 0.6)
    una, _ = add_directory(tmp_path)
    assert (una.patient, una.state, una.grade) == ("Invented Una", "unread", None)


def test_row_is_signed_until_reading_changes(tmp_path):
    output = Job().run(save_chest_nifti(tmp_path / "chest.nii"))
    reading = Reading(output.result.scan)
    reading.keep(sign(output.result, "A. Roe"))
    assert Worklist().add(output).state == "signed"
    assert [row.state for row in grade_all_rows()] == ["signed"]
    reading.overrule("CT-4")
    assert [(row.state, row.grade) for row in grade_all_rows()] == [("read", "CT-4")]


def test_archive_splits_by_patient(tmp_path):
    write_patient(tmp_path / "both" / "a", "Ida", 0.1)
    write_patient(tmp_path / "both" / "b", "Ole", 0.6)
    archive = shutil.make_archive(tmp_path / "both", "zip", tmp_path / "both")
    Worklist().upsert_rows([(archive, None, {})])
    percents = {row.patient: row.percent for row in grade_all_rows()}
    assert percents.keys() == {"Invented Ida", "Invented Ole"}
    assert percents["Invented Ole"] > percents["Invented Ida"]


def test_stale_grading_is_discarded(tmp_path):
    worklist, sources = Worklist(), [save_chest_nifti(tmp_path / f"{name}.nii") for name in "ab"]
    removed_row, changed_row = worklist.upsert_rows((source, None, {}) for source in sources)
    fields = grade_row(Job(), removed_row)
    worklist.remove_rows([removed_row.number])
    worklist.update_rows([changed_row.number], fingerprint="newer", grade="CT-4")
    for row in (removed_row, changed_row):
        worklist.save_grading(row, fields, ())
    assert [row.grade for row in worklist.rows()] == ["CT-4"]
