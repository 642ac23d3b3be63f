"""Measure grading against the baseline, its peak memory, and reading each file format."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from napari_covid_severity import analyse, read_scan

from .scans import SUFFIXES, SYNTAXES, ScanFactory
from .timing import measure_median_seconds, print_table

_MAIN_CODE = "from napari_covid_severity.cli import main; assert main() == 0"
# The child reads its own peak memory: getrusage would report the peak inherited from its parent.
_PRINT_PEAK_CODE = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def run_command(*arguments: object, code: str = _MAIN_CODE) -> str:
    """Run `code` with `arguments` in a new interpreter, and return its standard output."""
    argv = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def measure_grade(scans: ScanFactory, work_directory: Path) -> None:
    """Time the baseline, `grade` and `analyse` on `scans`, writing to `work_directory`."""
    from .baseline import measure_seconds_per_slice

    def generate_rows() -> Iterator[tuple[object, ...]]:
        for file_format in ("NIfTI", "DICOM", "JPEG Lossless"):
            baseline_per_slice = measure_seconds_per_slice(scans.get_path(file_format, 36))
            for slice_count in (36, 250, 1000):
                path = scans.get_path(file_format, slice_count)
                command_seconds = measure_median_seconds(
                    partial(run_command, "grade", path, "--out", work_directory)
                )
                analyse_seconds = measure_median_seconds(partial(analyse, read_scan(path)))
                times = (
                    f"{time:.2f}"
                    for time in (baseline_per_slice * slice_count, command_seconds, analyse_seconds)
                )
                yield (
                    file_format,
                    slice_count,
                    *times,
                    f"{baseline_per_slice * slice_count / command_seconds:.1f}",
                )

    print_table(
        (
            "Format",
            "Slices",
            "Baseline, s",
            "`grade --out`, s",
            "`analyse`, s",
            "Speed-up of `grade`",
        ),
        generate_rows(),
    )
    print_table(
        ("Command", "Seconds"),
        [("`--help`", f"{measure_median_seconds(partial(run_command, '--help')):.2f}")],
    )


def measure_memory(scans: ScanFactory, work_directory: Path) -> None:
    """Measure the peak memory of `grade` on `scans`, writing to `work_directory`."""

    def create_row(slice_count: int) -> tuple[int, int]:
        output = run_command(
            "grade",
            scans.get_path("JPEG Lossless", slice_count),
            "--out",
            work_directory,
            code=_MAIN_CODE + _PRINT_PEAK_CODE,
        )
        return slice_count, int(output.split()[-1]) // 1024

    print_table(("Slices", "Peak of `grade --out`, MiB"), map(create_row, (300, 3000)))


def measure_files(scans: ScanFactory, work_directory: Path) -> None:
    """Time `read_scan` on each format of `scans`."""
    # The RLE scan is short because encoding it is slow.
    formats = [
        (file_format, 36 if file_format == "RLE" else 300, 512)
        for file_format in (*SYNTAXES, *SUFFIXES)
    ]
    formats += [("JPEG Lossless", 3000, 512), ("DICOM", 5000, 64)]
    cells = []
    for file_format, slice_count, image_size in formats:
        path = scans.get_path(file_format, slice_count, image_size)
        seconds = measure_median_seconds(partial(read_scan, path))
        cells.append((file_format, f"{slice_count} of {image_size} px", f"{seconds:.2f}"))
    print_table(("Format", "Slices", "`read_scan`, s"), cells)
