import os
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest

from napari_covid_severity.concurrency.inline import INLINE_EXECUTOR
from napari_covid_severity.concurrency.worker import WorkerProcess, call_in_new_process
from napari_covid_severity.errors import BugError, ExportError, get_bug_log_path


@pytest.fixture(scope="module")
def worker():
    with WorkerProcess(ExportError, "export") as worker:
        yield worker


@pytest.fixture(scope="module")
def volume():
    return np.random.default_rng(0).integers(0, 999, (41, 512, 500), np.int16)


def test_arrays_round_trip(worker, volume):
    for array in (volume, volume.T, volume[::-2, :, 3], volume[:0]):
        actual = worker.call(np.copy, array)
        np.testing.assert_array_equal(actual, array)
        assert actual.flags.writeable


def test_arrays_are_sent_without_copying(worker, volume):
    worker.call(os.getpid)  # starts the process
    tracemalloc.start()
    total = worker.submit(np.sum, volume).result()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == volume.sum()
    assert peak_bytes < volume.nbytes / 10


def test_user_error_is_reraised(worker, tmp_path):
    pid = worker.call(os.getpid)
    with pytest.raises(FileNotFoundError):
        worker.call(os.stat, tmp_path / "missing")
    assert worker.call(os.getpid) == pid


def test_submit_returns_future(worker, tmp_path):
    for executor in (worker, INLINE_EXECUTOR):
        assert executor.submit(int, "ff", base=16).result() == 255
        assert isinstance(executor.submit(os.stat, tmp_path / "missing").exception(), OSError)


def test_bug_is_logged_in_worker():
    with WorkerProcess(ExportError, "export") as worker:  # inherits this test's data directory
        pid = worker.call(os.getpid)
        with pytest.raises(BugError, match=r"bugs\.log"):
            worker.call(np.stack, [])
        assert worker.call(os.getpid) == pid
    assert "in stack" in get_bug_log_path().read_text()


def test_call_in_new_process():
    assert call_in_new_process(os.getpid, ExportError, "export") != os.getpid()


def test_repeated_crash_raises():
    with pytest.raises(ExportError, match="export's process stopped"):
        call_in_new_process(partial(os._exit, 1), ExportError, "export")


def test_busy_worker_exits_with_killed_parent():
    code = "import time; print(flush=True); time.sleep(100)"
    script = (
        "from napari_covid_severity.concurrency.worker import WorkerProcess\n"
        f"WorkerProcess(OSError, 'job').call(exec, {code!r})"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == os.linesep.encode()
        parent.kill()
        parent.communicate(timeout=60)  # returns once no process holds the pipe
