"""Run the GPU tests, then time the GPU and the CPU."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from napari_covid_severity import analyse, read_scan
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.model.preprocessing import preprocess_slice
from napari_covid_severity.model.runtime.backends import load_backend

from .grading import run_command
from .scans import ScanFactory
from .timing import measure_median_seconds, print_table


def run_benchmark(scans: ScanFactory, work_directory: Path) -> None:
    """Time both devices on `scans`, writing results to `work_directory`."""
    test_path = Path(__file__).parents[1] / "tests/model/test_gpu.py"
    subprocess.run([sys.executable, "-m", "pytest", "-q", test_path], check=False)
    gpu_name = load_backend(load_model(), "auto").name
    if gpu_name == "cpu":
        print("\nThere is no usable GPU.")
        return

    def generate_rows() -> Iterator[tuple[object, ...]]:
        for slice_count in (36, 300, 1000):
            scan = read_scan(path := scans.get_path("DICOM", slice_count))
            images = np.stack([preprocess_slice(hu)[0] for hu in scan.hu])
            for device in (gpu_name, "cpu"):
                calls = (
                    partial(load_backend(load_model(), device), images),
                    partial(analyse, scan, device=device),
                    partial(
                        run_command, "grade", path, "--device", device, "--out", work_directory
                    ),
                )
                yield (
                    device,
                    slice_count,
                    *(f"{measure_median_seconds(call):.3f}" for call in calls),
                )

    print_table(
        ("Device", "Slices", "Network, one call, s", "`analyse`, s", "`grade --out`, s"),
        generate_rows(),
    )
