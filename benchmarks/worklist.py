"""Measure a large worklist and the latency of Next. Usage: python -m benchmarks.worklist"""

import argparse
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.scan.exam import Exam
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.viewer.controller import ViewerController
from napari_covid_severity.viewer.worklist.worklist_panel import WorklistPanel
from napari_covid_severity.worklist import Worklist
from napari_covid_severity.worklist.rows import RowFields
from tests.scan.builders import write_dicom_series

from .scans import ScanFactory
from .timing import print_table
from .viewer import is_fully_shown, measure_slice_step, open_viewer, process_events, wait_until

type Metrics = dict[str, float]


def _measure_large_list(panel: WorklistPanel, row_count: int, source: Path) -> Metrics:
    """The rows are already graded, so that only the list is measured."""

    def create_fields(n: int) -> RowFields:
        return {
            "exam": Exam(patient_name=f"Invented^{n}", patient_id=str(n), study_date="20210304"),
            "fingerprint": f"{n:064}",
            "graded": True,
            "grade": GRADES[n % 5],
            "percent": n % 97,
        }

    rows = Worklist().upsert_rows((source, str(n), create_fields(n)) for n in range(row_count))
    panel.model.submit_edit(on_done=panel.show_dialog)
    opening = wait_until(lambda: len(panel.table_panel.table.keys) == row_count)
    process_events()
    number = rows[0].number
    panel.model.submit_edit(lambda worklist: worklist.update_rows([number], grade=GRADES[-1]))
    updating = wait_until(lambda: panel.model.queue.rows[number].grade == GRADES[-1])
    _clear_worklist(panel)
    return {
        f"{row_count} rows, from the disk to the table, s": sum(opening),
        f"{row_count} rows, longest stall when a grade arrives, s": max(updating),
    }


def _measure_large_directory(
    controller: ViewerController, panel: WorklistPanel, patient_count: int, directory: Path
) -> Metrics:
    scan = synthetic_scan((12, 96, 96), marked=False)
    for number in range(patient_count):
        write_dicom_series(scan, directory / str(number), PatientID=str(number))
    controller.loader.open_path(directory)
    listing = wait_until(
        lambda: len(panel.table_panel.table.keys) == patient_count and panel.dialog.isVisible()
    )
    _clear_worklist(panel)
    return {
        f"A folder of {patient_count} patients, to the table with names, s": sum(listing),
        f"A folder of {patient_count} patients, longest stall, s": max(listing),
    }


def _measure_navigation(
    controller: ViewerController, panel: WorklistPanel, paths: list[Path]
) -> Metrics:
    queue, grader, display, memory_mib = panel.model.queue, panel.grader, controller.display, []

    def measure_opening(open_scan: Callable[[], None]) -> float:
        previous = display.session
        open_scan()
        intervals = wait_until(lambda: display.session is not previous and is_fully_shown(display))
        process_events()
        memory_mib.append(psutil.Process().memory_info().rss / 2**20)
        return sum(intervals)

    def measure_prefetched_opening() -> float:
        wait_until(lambda: grader.is_prefetched(queue.next))
        return measure_opening(panel.navigator.open_next)

    panel.model.submit_edit(lambda worklist: worklist.upsert_rows((p, None, {}) for p in paths))
    wait_until(lambda: queue.next)
    measure_opening(panel.navigator.open_next)
    wait_until(lambda: grader.current_row_number)
    busy_step = measure_slice_step(controller.viewer)
    wait_until(
        lambda: all(row.graded for row in queue.rows.values()) and not grader.current_row_number
    )
    idle_step = measure_slice_step(controller.viewer)
    prefetched = statistics.median(measure_prefetched_opening() for _ in paths[1:])
    not_prefetched = measure_opening(panel.navigator.open_previous)
    return {
        "Next, to the whole result on screen, s": prefetched,
        "The same for a scan that was not read ahead, s": not_prefetched,
        "Slice step while the list is graded, s": busy_step,
        "Slice step once it is graded, s": idle_step,
        "The viewer's memory at the third scan, MB": memory_mib[2],
        f"The viewer's memory at scan {len(paths)}, MB": memory_mib[-2],
    }


def _clear_worklist(panel: WorklistPanel) -> None:
    numbers = list(panel.model.queue.rows)
    panel.model.submit_edit(lambda worklist: worklist.remove_rows(numbers))
    wait_until(lambda: not panel.model.queue.rows and not panel.grader.current_row_number)
    panel.dialog.reject()


def main(options: argparse.Namespace, work_directory: Path) -> None:
    """Generate scans in `work_directory`, at the sizes in `options`, and print the metrics."""
    scans = ScanFactory(options.scan, work_directory / "scans")
    paths = [
        scans.get_path("DICOM", options.slices + n, options.size) for n in range(options.turns)
    ]
    viewer, widget = open_viewer()
    controller, panel = widget.controller, widget.open_panel.worklist_panel
    metrics = (
        _measure_large_list(panel, options.rows, paths[0])
        | _measure_large_directory(controller, panel, options.patients, work_directory / "patients")
        | _measure_navigation(controller, panel, paths)
    )
    rows = [(name, f"{value:.{0 if 'MB' in name else 3}f}") for name, value in metrics.items()]
    print_table((f"Worklist, {options.slices} slices", ""), rows)
    viewer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", type=Path, help="a real scan to resample (default: synthetic)")
    sizes = {"rows": 5000, "patients": 500, "slices": 300, "size": 512, "turns": 7}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with TemporaryDirectory() as directory:
        os.environ["COVID_SEVERITY_HOME"] = str(Path(directory, "home"))
        main(parser.parse_args(), Path(directory))
