import json
import subprocess
import sys

import pytest

from napari_covid_severity import SupportSet

pytestmark = [pytest.mark.viewer, pytest.mark.slow]

# Runs the command, prints the result, and closes the window while a task is still running.
OBSERVER_SCRIPT = """
import json, sys, threading
import napari
from napari.qt import get_qapp
from qtpy.QtCore import QTimer
from napari_covid_severity.cli import main
from napari_covid_severity.viewer.controller import find_controller

def poll():
    controller = find_controller(napari.current_viewer())
    session = controller and controller.display.session
    if session and session.is_editable and controller.support_sets.support_set:
        timer.stop()
        screen_height = application.primaryScreen().availableSize().height()
        print(json.dumps(controller.display.result.to_dict() | {
            "selected_device": controller.model_selection.device,
            "has_torch": "torch" in sys.modules,
            "canvas_fraction": min(controller.viewer.canvas.size) / screen_height,
        }))
        controller.tasks.run(threading.Event().wait)
        controller.viewer.close()

application, timer = get_qapp(), QTimer(interval=50)
timer.timeout.connect(poll)
timer.start()
sys.exit(main(["view", *sys.argv[1:]]))
"""


def run_view(*arguments):
    command = [sys.executable, "-c", OBSERVER_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def parse_record(process):
    return json.loads(process.stdout.splitlines()[-1])  # napari may print a warning first


def test_options_reach_viewer(scan_file, sample, graded, tmp_path):
    SupportSet(tmp_path / "site.sqlite").add(sample.hu[12], "CT-4")
    process = run_view(scan_file, "--support-set", tmp_path / "site.sqlite", "--device", "cpu")
    assert process.returncode == 0, process.stderr
    record = parse_record(process)
    assert record["involvement_percent"] == graded.involvement_percent
    assert record["support_set"]["hash"] != graded.prototypes.hash
    assert (record["selected_device"], record["has_torch"]) == ("cpu", False)


def test_default_scan_is_synthetic():
    record = parse_record(run_view())
    assert "Synthetic" in record["source"]
    assert record["grade"] == "CT-2"
    assert record["canvas_fraction"] > 0.7


@pytest.mark.parametrize(
    ("option", "message"),
    [("--model", "not a usable model folder"), ("--support-set", "no support set")],
)
def test_invalid_path_fails_in_terminal(option, message, tmp_path):
    process = run_view(option, tmp_path / "typo")
    assert (process.returncode, process.stdout) == (1, "")
    assert message in process.stderr
