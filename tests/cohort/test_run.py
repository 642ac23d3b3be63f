"""Resuming, cancelling and locking a cohort run."""

import shutil
import sys
import time
from pathlib import Path
from threading import Event

import pytest
from cohort.helpers import read_tables, start_process
from export.factories import make_chest, read_csv_rows, run_cli, save_chest_nifti

from napari_covid_severity import ExportError, Reading, SupportSet, grade_cohort, read_scan
from napari_covid_severity.cohort.run import StoppedError
from napari_covid_severity.concurrency.lock import lock_directory
from napari_covid_severity.model.loading import BUNDLED_DIRECTORY

CLI_COMMAND = [sys.executable, "-c", "from napari_covid_severity.cli import main; main()"]
in_process = pytest.mark.usefixtures("in_process_worker")  # saves starting a worker for each run


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_result_files(directory):
    return {path: path.read_bytes() for path in directory.glob("results/*/*")}


@in_process
@pytest.mark.slow
def test_only_outdated_scans_are_regraded(cohort_directory, tmp_path):
    def count_graded(*arguments, **options):
        return 3 - grade_cohort(cohort_directory, tmp_path / "out", *arguments, **options).resumed

    assert count_graded() == 3
    save_chest_nifti(cohort_directory / "Ivanov/ct.nii", right=0.05)
    assert count_graded() == 1
    for name in ("lungs.nii.gz", "lobes.nii.gz"):
        next(tmp_path.glob(f"out/results/Sidorov*/{name}")).unlink()
        assert count_graded() == 1
    assert (count_graded(exports=["dicom"]), count_graded(exports=["dicom"])) == (3, 0)
    support_set = SupportSet(tmp_path / "set.sqlite")
    support_set.add(make_chest().hu[6], "CT-4")
    assert (count_graded(support_set), count_graded(support_set)) == (3, 0)
    settings = shutil.copytree(BUNDLED_DIRECTORY, tmp_path / "model") / "settings.json"
    settings.write_text(settings.read_text().replace('"name": "', '"name": "other '))
    assert count_graded(support_set, model=settings.parent) == 3


@in_process
def test_corrupted_scan_loses_old_result(cohort_directory, tmp_path):
    grade_cohort(cohort_directory / "Ivanov", tmp_path)
    (cohort_directory / "Ivanov/ct.nii").write_text("truncated")
    assert len(grade_cohort(cohort_directory / "Ivanov", tmp_path).errors) == 1
    assert not list(tmp_path.glob("results/*/*"))


@in_process
@pytest.mark.parametrize("has_mount_point", [False, True])
def test_unmounted_source_keeps_result(has_mount_point, cohort_directory, tmp_path):
    list_path, directory = tmp_path / "list.txt", tmp_path / "out"
    list_path.write_text("study/Ivanov/ct.nii\nstudy/Sidorov")
    grade_cohort(list_path, directory)
    expected_tables, expected_files = read_tables(directory), read_result_files(directory)
    source = cohort_directory / "Sidorov"
    moved_source = source.rename(tmp_path / "moved")
    if has_mount_point:
        source.mkdir()
    grade_cohort(list_path, directory)
    assert [row["status"] for row in read_tables(directory)[0]] == ["graded", "error"]
    assert read_result_files(directory) == expected_files
    shutil.rmtree(source, ignore_errors=True)
    moved_source.rename(source)
    assert grade_cohort(list_path, directory).resumed == 2
    assert read_tables(directory) == expected_tables


@pytest.mark.slow
def test_readings_are_opt_in(tmp_path):
    path = save_chest_nifti(tmp_path / "ct.nii", right=0.22)

    def get_reader_grade(**options):
        return next(grade_cohort(path, tmp_path / "out", **options).records())["reader_grade"]

    assert get_reader_grade(use_readings=True) is None
    Reading(read_scan(path)).overrule("CT-4")
    assert (get_reader_grade(use_readings=True), get_reader_grade()) == ("CT-4", None)


@pytest.mark.slow
def test_only_key_identifies_anonymous_scans(cohort_directory, tmp_path, capsys):
    directory, key_path = tmp_path / "out", tmp_path / "key.csv"
    options = "--out", directory, "--anonymous", "--key", key_path
    output = [run_cli(capsys, "grade", "--cohort", cohort_directory, *options)]
    output += [*directory.rglob("*"), *map(Path.read_bytes, directory.rglob("*.[cj]s*"))]
    assert not any(name in str(output) for name in ("Ivanov", "Sidorov", "Broken", "study/"))
    sources_by_alias = {row["name"]: row["source"] for row in read_csv_rows(key_path)}
    alias = read_csv_rows(directory / "scans.csv")[3]["source"]
    assert sources_by_alias[alias] == str(cohort_directory / "Sidorov")


@pytest.mark.slow
def test_cancelled_run_leaves_no_tables(cohort_directory, tmp_path):
    grade_cohort(cohort_directory / "Ivanov", tmp_path)
    stop = Event()
    with pytest.raises(StoppedError):
        grade_cohort(cohort_directory, tmp_path, progress=lambda _: stop.set(), stop=stop)
    assert not list(tmp_path.glob("*.csv"))


@in_process
def test_concurrent_run_is_rejected(cohort_directory, tmp_path):
    def start_second_run(_):
        with pytest.raises(ExportError, match="Another run"):
            grade_cohort(cohort_directory / "Petrov", tmp_path)

    source = cohort_directory / "Ivanov"
    grade_cohort(source, tmp_path, progress=start_second_run)
    assert [row["source"] for row in read_tables(tmp_path)[0]] == [str(source / "ct.nii")]
    assert grade_cohort(source, tmp_path).resumed == 1


@pytest.mark.slow
def test_killed_run_resumes(twelve_scans, tmp_path):
    directory = tmp_path / "out"
    with start_process(*CLI_COMMAND, "grade", "--cohort", twelve_scans, "--out", directory):
        wait_until(lambda: len(list(directory.glob("results/*/result.json"))) >= 2)
        with pytest.raises(ExportError, match="Another run"), lock_directory(directory):
            pass
    assert not (directory / "scans.csv").exists()
    assert 2 <= grade_cohort(twelve_scans, directory).resumed < 12
    assert [row["status"] for row in read_tables(directory)[0]] == ["graded"] * 12
    assert not list(directory.rglob("*.part"))
