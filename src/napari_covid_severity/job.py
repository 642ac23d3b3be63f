"""The pipeline from a path to a result to an output directory, which every interface uses."""

import operator
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .analysis import analyse
from .classification.prototypes import Prototypes
from .errors import CrashError, ExportError, to_user_error
from .export.anonymization import anonymize_result
from .export.naming import (
    derive_output_name,
    get_display_source,
    get_output_name,
    redact_error_message,
)
from .export.path_validation import (
    OptionalPaths,
    check_inputs_not_overwritten,
    check_output_directory,
)
from .export.result_directory import (
    RESULT_DIRECTORY_FILES,
    build_result_record,
    check_exports,
    describe_failures,
    write_result_directory,
)
from .measurement.lobe_mask import LobeMask, read_lobes
from .measurement.regions import Regions, measure_regions
from .model.loading import Model, load_model
from .model.runtime.backends import preload_onnx_networks
from .model.runtime.executors import is_gui_process
from .results.result import Result
from .scan import Scan, ScanError, read_scan
from .scan.redaction import suppress_header_warnings
from .store.reading import Reading
from .store.support_set import SupportSet

ProgressCallback = Callable[[int, int], None]  # processed slices and the total, from any thread


class JobOutput(NamedTuple):
    """What a `Job` returns for one scan."""

    result: Result
    regions: Regions
    record: dict[str, Any]  # what --json prints; its "folder" is None if nothing was written


@dataclass(frozen=True, kw_only=True)
class Job:
    """Options for reading, grading and exporting scans. `run` performs all three steps.

    Attributes:
        read_options: Keyword arguments for `read_scan`.
        model: As for `analyse`.
        device: As for `analyse`.
        support_set: As for `analyse`, or prototypes that are already computed.
        reading: File with the corrections of a single scan.
        readings_directory: Where to look up each scan's reading, in place of `reading`.
        exports: Optional formats to write: "pdf" and "dicom".
        anonymous: Whether to leave identifiers out of all output.
        directory_name: Fixed name for the result directory. A remote worker needs it, because its
            own secret would give a different alias.
    """

    read_options: Mapping[str, Any] = field(default_factory=dict)
    model: Model | str | Path | None = None
    device: str = "auto"
    support_set: Prototypes | SupportSet | str | Path | None = None
    reading: str | Path | None = None
    readings_directory: Path | None = None
    exports: Collection[str] = ()
    anonymous: bool = False
    directory_name: str | None = None

    def __post_init__(self) -> None:
        check_exports(self.exports, anonymous=self.anonymous)

    def run(
        self,
        source: str | Path,
        output_directory: str | Path | None = None,
        *,
        lobes: str | Path | None = None,
        progress: ProgressCallback | None = None,
        get_extra_fields: Callable[[Scan], dict[str, Any]] = lambda _: {},
    ) -> JobOutput:
        """Read, grade and report one scan.

        Args:
            source: Path of the scan.
            output_directory: Parent of the result directory, or None to write nothing.
            lobes: Path of a lobe mask.
            progress: As for `analyse`.
            get_extra_fields: Returns fields to add to the record of the scan.
        """
        if output_directory is not None:
            name = self.get_directory_name(source)
            self.check_output_directory(output_directory, [name], [source, lobes])
        with ThreadPoolExecutor(1) as pool:
            if not is_gui_process():  # an error here is ignored, since grading raises it again
                pool.submit(lambda: preload_onnx_networks(load_model(self.model), self.device))
            scan = self.read_scan(source)
        extra_fields = get_extra_fields(scan)
        result, lobe_mask = load_lobe_mask(self.grade_scan(scan, progress), lobes)
        source = self.get_display_name(source)
        return self.report_result(
            result, output_directory, lobe_mask, source=source, extra_fields=extra_fields
        )

    def check_output_directory(
        self, output_directory: str | Path, names: Iterable[str], inputs: OptionalPaths
    ) -> None:
        """Check that each of `names` in `output_directory` is writable without losing `inputs`."""
        directories = [Path(output_directory).expanduser() / name for name in names]
        for directory in directories:
            check_output_directory(directory)
        files = (directory / name for directory in directories for name in RESULT_DIRECTORY_FILES)
        check_inputs_not_overwritten(files, [*inputs, self.reading], "A scan's result")

    def read_scan(self, source: str | Path) -> Scan:
        """Read the scan at `source` with `read_options`."""
        with self.suppress_header_logs():
            return read_scan(source, **self.read_options)

    def suppress_header_logs(self) -> AbstractContextManager[None]:
        """Return a context in which, for an anonymous job, libraries log no header values."""
        return suppress_header_warnings() if self.anonymous else nullcontext()

    def grade_scan(self, scan: Scan, progress: ProgressCallback | None = None) -> Result:
        """Call `analyse` on `scan` with this job's options and `progress`."""
        support, directory = self.support_set, self.readings_directory
        result = analyse(
            scan,
            None if isinstance(support, Prototypes) else support,
            model=self.model,
            reading=Reading.kept_in(directory, scan) if directory else self.reading,
            device=self.device,
            progress=progress,
        )
        return replace(result, prototypes=support) if isinstance(support, Prototypes) else result

    def report_result(
        self,
        result: Result,
        output_directory: str | Path | None = None,
        lobes: LobeMask | None = None,
        *,
        source: str | None = None,
        extra_fields: dict[str, Any] | None = None,
    ) -> JobOutput:
        """Measure a result's regions and write its files. A failed export is noted in the record.

        Args:
            result: Result to report.
            output_directory: Parent of the result directory, or None to write nothing.
            lobes: Lobe mask to use in place of the estimate.
            source: The record's "source". Defaults to the scan's, or to its alias.
            extra_fields: Fields to add to the record.
        """
        regions = measure_regions(result, lobes)
        result = anonymize_result(result) if self.anonymous else result
        source = source or get_display_source(result.scan, anonymous=self.anonymous)
        record = build_result_record(result, regions, source) | (extra_fields or {})
        if output_directory is None:
            return JobOutput(result, regions, record | {"folder": None})
        name = self.directory_name or get_output_name(result.scan, anonymous=self.anonymous)
        directory = Path(output_directory).expanduser() / name
        record = write_result_directory(
            directory, result, regions, record, self.exports, anonymous=self.anonymous
        )
        # An absolute path includes the working directory, whose name may identify a patient.
        display_path = directory if self.anonymous else directory.absolute()
        return JobOutput(result, regions, record | {"folder": str(display_path)})

    def get_directory_name(self, source: str | Path) -> str:
        """Return the name of the result directory for `source`, without reading the scan."""
        series = self.read_options.get("series")
        return self.directory_name or derive_output_name(source, series, anonymous=self.anonymous)

    def get_display_name(self, source: str | Path) -> str:
        """Return `source` as text, or its alias in an anonymous job."""
        return self.get_directory_name(source) if self.anonymous else str(source)

    def describe_error(self, error: Exception, *paths: str | Path | None) -> str:
        """Return the message for `error`, logging a bug. An anonymous job redacts `paths`."""
        error, paths = to_user_error(error), (*paths, self.reading, self.readings_directory)
        return redact_error_message(error, paths) if self.anonymous else str(error)


@contextmanager
def open_batch_worker(*, use_subprocess: bool = True) -> Generator[Callable[..., Any]]:
    """Yield a `WorkerProcess.call`, so that a crash fails only one scan, with `CrashError`.

    Args:
        use_subprocess: If False, calls run in this process, which saves starting another.
    """
    if use_subprocess:
        from multiprocessing import current_process

        from .concurrency.worker import WorkerProcess

        if not current_process().daemon:  # a daemon process cannot have children
            with WorkerProcess(CrashError, "scan", low_priority=is_gui_process()) as worker:
                yield worker.call
            return
    yield operator.call


def load_lobe_mask(result: Result, path: str | Path | None) -> tuple[Result, LobeMask | None]:
    """Read the lobe mask at `path` for `result`. If it is invalid, set `lobe_mask_error`."""
    try:
        return result, read_lobes(path, result) if path else None
    except ScanError as error:
        return replace(result, lobe_mask_error=f"The lobe mask given was not used. {error}"), None


def write_folder(
    result: Result,
    out: str | Path,
    exports: Collection[str] = (),
    *,
    lobes: LobeMask | None = None,
    anonymous: bool = False,
) -> Path:
    """Write a result's JSON and volumes to a directory named after its scan, and return its path.

    Args:
        result: Result to write.
        out: Parent of the result directory.
        exports: Optional formats: "pdf" and, unless `anonymous`, "dicom".
        lobes: Lobe mask from `read_lobes`, to use in place of the estimate.
        anonymous: Whether to leave identifiers out of the files and the directory name.

    Raises:
        ExportError: If one of `exports` fails. All other files have been written by then.

    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> directory = write_folder(analyse(synthetic_scan()), "out", ["pdf"])
    >>> (directory / "result.json").exists(), (directory / "report.pdf").exists()
    (True, True)
    """
    record = Job(exports=exports, anonymous=anonymous).report_result(result, out, lobes).record
    directory = Path(record["folder"]).absolute()
    if failures := describe_failures(record):
        raise ExportError(f"{failures} All else was written to {directory}.")
    return directory
