"""Time reading DICOM that is compressed, unevenly spaced, one of several series, or corrupt."""

import gzip
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from napari_covid_severity import ScanError, read_scan
from tests.scan.builders import write_dicom_series

from .scans import ScanFactory
from .timing import Cases, measure_median_seconds, print_table


def run_benchmark(
    scans: ScanFactory, work_directory: Path, slice_count: int = 300, image_size: int = 512
) -> None:
    """Copy a series from `scans` to `work_directory` in each layout, and time `read_scan`."""
    series_path = scans.get_path("DICOM", slice_count, image_size)

    def copy_series(name: str) -> list[Path]:
        return sorted(Path(shutil.copytree(series_path, work_directory / name)).iterdir())

    for file in copy_series("gzipped"):
        file.write_bytes(gzip.compress(file.read_bytes(), 1))
    copy_series("missing")[slice_count // 2].unlink()
    copy_series("study")
    for number in (1, 2):
        thick_scan = scans.create_scan(slice_count // 5, image_size)
        write_dicom_series(thick_scan, work_directory / "study" / str(number), SeriesNumber=number)
    os.truncate(corrupt_file := copy_series("zeros")[slice_count // 2], 600)
    os.truncate(corrupt_file, 200 * 2**20)
    paths: dict[str, str | Path] = {
        "A folder": series_path,
        "Gzipped slices": work_directory / "gzipped",
        "A tar": shutil.make_archive(str(work_directory / "a"), "tar", series_path),
        "A gzipped tar": shutil.make_archive(str(work_directory / "a"), "gztar", series_path),
        "One slice missing": work_directory / "missing",
        "Beside two thick series": work_directory / "study",
    }
    calls: Cases = {name: partial(read_scan, path) for name, path in paths.items()}

    def read_corrupt_series() -> None:
        with suppress(ScanError):
            read_scan(corrupt_file.parent)

    calls["Rejecting a slice of 200 MB of zeros"] = read_corrupt_series
    headings = f"DICOM, {slice_count} slices", "`read_scan`, s"
    print_table(
        headings, ((name, f"{measure_median_seconds(call):.2f}") for name, call in calls.items())
    )
