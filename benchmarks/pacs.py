"""Measure the listener between dcmtk and Orthanc: one study's latency, and memory over many."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from napari_covid_severity import Scan
from napari_covid_severity.pacs import add_server, remove_server
from napari_covid_severity.pacs.limits import QUIET_SECONDS
from tests.scan.builders import write_datasets

from .scans import ScanFactory
from .timing import measure_seconds, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # as pytest does
orthanc, mock_servers = import_module("pacs.orthanc"), import_module("pacs.mock_servers")
_SENDER_COUNT = 5


class _ListenerProcess:
    def __init__(self, process: psutil.Process, port: int, log: Path) -> None:
        self._process, self._port, self._log = process, port, log

    def send_study(self, study: Path) -> None:
        mock_servers.run_storescu(self._port, sorted(study.iterdir())).check_returncode()

    def wait_for_log(self, text: str, count: int) -> None:
        log = self._log
        orthanc.wait_until(lambda: log.exists() and log.read_text().count(text) >= count, 900)

    def get_memory_mib(self) -> tuple[int, int]:
        """Return the resident memory of the listener, and the total of its child processes."""
        child_bytes = sum(
            child.memory_info().rss for child in self._process.children(recursive=True)
        )
        return self._process.memory_info().rss >> 20, child_bytes >> 20


def run_benchmark(
    scans: ScanFactory, work_directory: Path, slices: int = 250, studies: int = 50, size: int = 512
) -> None:
    """Send one study of `slices` slices, then `studies` short ones, of `size` pixels a side."""
    with orthanc.run_orthanc(work_directory, SyncStorageArea=True) as pacs:
        add_server("benchmark", pacs.dicom_url)
        with _run_listener(work_directory / "one") as listener:
            (study,) = _write_studies(scans.create_scan(slices, size), 1, work_directory / "long")
            receive_seconds = measure_seconds(lambda: listener.send_study(study))
            delay_seconds = measure_seconds(lambda: listener.wait_for_log("sent to", 1))
        print_table(
            ("Slices", "Receiving, s", "Last image to results stored, s", "Less the quiet time, s"),
            [
                (
                    slices,
                    *(
                        f"{value:.1f}"
                        for value in (receive_seconds, delay_seconds, delay_seconds - QUIET_SECONDS)
                    ),
                )
            ],
        )
        short_slice_count = min(slices, 60)
        study_paths = _write_studies(
            scans.create_scan(short_slice_count, size), studies, work_directory / "short"
        )
        with (
            _run_listener(work_directory / "many") as listener,
            ThreadPoolExecutor(_SENDER_COUNT) as senders,
        ):
            start, rows = time.perf_counter(), []
            send_results = senders.map(listener.send_study, study_paths)
            for stored_count in sorted({max(1, studies * fifth // 5) for fifth in range(1, 6)}):
                listener.wait_for_log("sent to", stored_count)
                rows.append(
                    (stored_count, f"{time.perf_counter() - start:.0f}", *listener.get_memory_mib())
                )
            list(send_results)
        heading = f"Studies of {short_slice_count} slices stored, from {_SENDER_COUNT} senders"
        print_table((heading, "Seconds", "Listener, MiB", "Its worker, MiB"), rows)
        remove_server("benchmark")


def _write_studies(scan: Scan, count: int, directory: Path) -> list[Path]:
    return [
        write_datasets(orthanc.make_chest_study(scan), directory / str(n)) for n in range(count)
    ]


@contextmanager
def _run_listener(output_directory: Path) -> Generator[_ListenerProcess]:
    (port,) = orthanc.find_free_ports(1)
    options = [
        "--port",
        str(port),
        "--allow",
        "SCANNER",
        "--out",
        str(output_directory),
        "--send",
        "benchmark",
    ]
    argv = [sys.executable, "-m", "napari_covid_severity", "listen", *options]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as process:
        try:
            listener = _ListenerProcess(
                psutil.Process(process.pid), port, output_directory / "listen.log"
            )
            listener.wait_for_log("Listening", 1)
            yield listener
        finally:
            process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pacs", description=__doc__)
    for option, default in (("--slices", 250), ("--studies", 50), ("--size", 512)):
        parser.add_argument(option, type=int, default=default)
    with TemporaryDirectory() as directory:
        os.environ["COVID_SEVERITY_HOME"] = str(Path(directory, "home"))
        run_benchmark(
            ScanFactory(None, Path(directory, "scans")),
            Path(directory),
            **vars(parser.parse_args()),
        )
