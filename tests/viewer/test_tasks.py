import subprocess
import sys
import threading

import pytest
from qtpy.QtWidgets import QWidget

from napari_covid_severity.viewer.tasks import TaskRunner

pytestmark = pytest.mark.viewer

POST_DURING_EXIT_SCRIPT = """
import atexit, threading
from qtpy.QtWidgets import QApplication
from napari_covid_severity.viewer.tasks import TaskRunner

def post_on_exit(tasks):
    is_exiting.wait()
    for _ in range(50):
        tasks.post(print, "late")

application, is_exiting = QApplication([]), threading.Event()
for tasks in [TaskRunner() for _ in range(32)]:
    tasks.run(lambda tasks=tasks: post_on_exit(tasks))
atexit.register(is_exiting.set)
"""


@pytest.mark.slow
def test_posting_during_exit_does_not_crash():
    for _ in range(12):  # the crash is a race condition
        command = [sys.executable, "-c", POST_DURING_EXIT_SCRIPT]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr


def test_result_arrives_on_gui_thread(qtbot):
    owner, calls = QWidget(), []
    TaskRunner(owner).run(
        lambda: "result", lambda result: calls.append((result, threading.current_thread()))
    )
    qtbot.waitUntil(lambda: bool(calls))
    assert calls == [("result", threading.main_thread())]


def test_deleted_owner_drops_callbacks(qtbot):
    owner, calls = QWidget(), []
    tasks = TaskRunner(owner)
    with qtbot.waitSignal(owner.destroyed):
        owner.deleteLater()
    tasks.post(calls.append, "dropped")
    TaskRunner().post(calls.append, "delivered")
    qtbot.waitUntil(lambda: bool(calls))
    assert calls == ["delivered"]


def test_long_tasks_do_not_block_others(qtbot):
    tasks, release, results = TaskRunner(), threading.Event(), []
    for _ in range(64):
        tasks.run(release.wait)
    tasks.run(lambda: "result", results.append)
    try:
        qtbot.waitUntil(lambda: bool(results), timeout=60_000)
    finally:
        release.set()
