"""Grading a cohort on a Dask cluster that listens on the loopback interface."""

import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
from cohort.helpers import read_tables, start_process
from export.factories import save_chest_nifti

from napari_covid_severity import ModelError, grade_cohort
from napari_covid_severity.cohort.tasks import CohortTask

distributed = pytest.importorskip("distributed")


def test_unshared_output_directory_is_detected(tmp_path):
    path = tmp_path / "scans/ct.nii"
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        run_cohort = partial(grade_cohort, path, tmp_path, scheduler=cluster.scheduler_address)
        for right in (0.38, 0.2):
            save_chest_nifti(path, right)
            assert not run_cohort().errors
        save_chest_nifti(path, 0.05)
        with mock.patch.object(CohortTask, "_grade"):  # succeeds without writing
            assert "same path" in str(run_cohort().errors)


@pytest.mark.slow
def test_cluster_survives_worker_loss(twelve_scans, tmp_path):
    dask, scheduler_file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options += ["--scheduler-file", scheduler_file]
    (twelve_scans / "0.nii").write_text("not a scan")
    with ExitStack() as stack:
        stack.enter_context(start_process(*dask, "scheduler", "--port", "0", *options))
        worker_command = *dask, "worker", "--no-nanny", "--nthreads", "1", *options
        workers = [stack.enter_context(start_process(*worker_command)) for _ in range(2)]
        client = stack.enter_context(distributed.Client(scheduler_file=scheduler_file, timeout=120))
        client.wait_for_workers(2, timeout=120)

        def kill_worker(progress):
            if progress.done == 4:
                workers[0].kill()

        def count_model_loads():
            from napari_covid_severity.model.runtime.backends import load_backend

            return load_backend.cache_info().misses

        address = client.scheduler.address
        grade_cohort(twelve_scans, tmp_path / "remote", scheduler=address, progress=kill_worker)
        assert list(client.run(count_model_loads).values()) == [1]  # on the surviving worker
    grade_cohort(twelve_scans, tmp_path / "local")
    assert read_tables(tmp_path / "remote") == read_tables(tmp_path / "local")


@pytest.mark.usefixtures("in_process_worker")
def test_invalid_scheduler_address_preserves_tables(cohort_directory, tmp_path):
    grade_cohort(cohort_directory / "Ivanov", tmp_path)
    with pytest.raises(ModelError, match="No Dask scheduler"):
        grade_cohort(cohort_directory, tmp_path, scheduler="nonsense://127.0.0.1")
    assert len(read_tables(tmp_path)[0]) == 1
