"""Grading of a cohort, reusing the up-to-date results of an earlier run."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from threading import Event, main_thread
from time import monotonic
from typing import Any, NamedTuple

from ..analysis import load_prototypes
from ..concurrency.lock import lock_directory
from ..errors import CrashError
from ..filesystem import make_absolute
from ..job import Job, open_batch_worker
from ..model.loading import Model, load_model
from ..store.reading import Reading
from ..store.support_set import SupportSet
from . import tables
from .cluster import NOT_SHARED_ERROR, connect_to_scheduler, run_on_cluster
from .discovery import find_scans
from .tasks import CohortConfig, CohortTask, StoppedError, TaskOutcome

RESULTS_DIRECTORY_NAME = "results"


class Progress(NamedTuple):
    """The number of scans `done` out of `total`, and the estimated time remaining."""

    done: int
    total: int
    seconds_left: float | None  # None until a scan has been graded

    def __str__(self) -> str:
        count = f"{self.done} of {self.total} scans"
        if self.seconds_left is None:
            return count
        return f"{count}, {timedelta(seconds=round(self.seconds_left))} left"


@dataclass
class Cohort:
    """A finished run. Its results stay on disk, and `records` reads them one at a time.

    Attributes:
        out: Output directory.
        tasks: One task per scan, in table order.
        inputs: The list files, scans and lobe masks, which no output may overwrite.
        resumed: Number of results reused from an earlier run.
        errors: Error message of each failed task, by task name.
    """

    out: Path
    tasks: list[CohortTask] = field(repr=False)
    inputs: list[Path] = field(repr=False)
    resumed: int = 0
    errors: dict[str, str] = field(default_factory=dict, repr=False)

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield one JSON object per scan, in order, as `--json` prints them."""
        for task in self.tasks:
            record = None if task.name in self.errors else task.read_record()
            if record is None:
                error = self.errors.setdefault(task.name, NOT_SHARED_ERROR)
                yield {"source": task.job.get_display_name(task.entry.source), "error": error}
            else:
                yield record | {"folder": str(self.out / RESULTS_DIRECTORY_NAME / task.name)}

    def format_summary(self) -> str:
        """Summarize how many scans were graded, resumed and failed."""
        total, failed = len(self.tasks), len(self.errors)
        return (
            f"Graded {total - failed} of {total} scans ({self.resumed} from an earlier run); "
            f"{failed} failed. The tables are in {self.out}."
        )

    def write_key(self, path: str | Path) -> None:
        """Write a CSV file at `path` that maps each directory name or alias to its source."""
        path = Path(path).expanduser()
        tables.check_key_path(path, self.inputs, self.out / RESULTS_DIRECTORY_NAME)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tables.open_table(path, tables.KEY_COLUMNS) as add_row:
            for task in self.tasks:
                source, series = str(task.entry.source), task.entry.series
                add_row({"name": task.name, "source": source, "series": series})


def grade_cohort(
    scans: str | Path | Iterable[str | Path],
    out: str | Path,
    support_set: SupportSet | str | Path | None = None,
    *,
    model: Model | str | Path | None = None,
    device: str = "auto",
    exports: Collection[str] = (),
    anonymous: bool = False,
    use_readings: bool = False,
    key: str | Path | None = None,
    scheduler: str | None = None,
    read_options: dict[str, Any] | None = None,
    progress: Callable[[Progress], None] = lambda _: None,
    stop: Event | None = None,
) -> Cohort:
    """Grade many scans, and write their results, `scans.csv` and `slices.csv`.

    Up-to-date results in `out` are reused, and a scan that fails becomes an error row. As with
    `analyse`, your own examples and corrections are used only on request.

    Args:
        scans: Directories to search, list files, or individual scans.
        out: Output directory.
        support_set: Support set or its path. Defaults to the model's bundled examples.
        model: Model or its directory. Defaults to the bundled model.
        device: Inference device, as for `analyse`.
        exports: Optional formats to write for each scan: "pdf", "dicom" or both.
        anonymous: Whether to replace paths with aliases and omit patient identifiers.
        use_readings: Whether to apply your saved corrections.
        key: Path for `Cohort.write_key`. It is validated before the run.
        scheduler: Address of a Dask scheduler. By default, scans are graded locally.
        read_options: Keyword arguments for `read_scan`.
        progress: Called with a `Progress` at the start and after each scan.
        stop: Event that cancels the run with `StoppedError` when it is set.

    Returns:
        The finished run, whose `records()` yields each scan's result.

    >>> import nibabel
    >>> from napari_covid_severity.scan.sample import synthetic_scan
    >>> chest = synthetic_scan()
    >>> nibabel.Nifti1Image(chest.hu, chest.affine).to_filename("chest.nii")
    >>> [record["grade"] for record in grade_cohort(".", "out").records()]
    ['CT-2']
    >>> grade_cohort(".", "out").resumed
    1
    """
    out, model = Path(out).expanduser(), load_model(model)
    prototypes = load_prototypes(model, support_set, device)
    job = Job(
        read_options=read_options or {},
        model=model,
        device=device,
        support_set=prototypes,
        readings_directory=make_absolute(Reading.get_default_directory()) if use_readings else None,
        exports=exports,
        anonymous=anonymous,
    )
    config = CohortConfig(job, prototypes, model.hash, make_absolute(out / RESULTS_DIRECTORY_NAME))
    paths = [scans] if isinstance(scans, str | Path) else list(scans)
    with job.suppress_header_logs(), open_batch_worker() as call:
        entries = find_scans(paths, config.results_directory, call)
    tasks = [config.create_task(entry) for entry in entries]
    inputs = [*map(make_absolute, paths)]
    inputs += [path for entry in entries for path in (entry.source, entry.lobes) if path]
    tables.check_table_paths(out, inputs)
    job.check_output_directory(config.results_directory, (task.name for task in tasks), inputs)
    if key:
        tables.check_key_path(Path(key).expanduser(), inputs, config.results_directory)
    cohort = Cohort(out if anonymous else make_absolute(out), tasks, inputs)
    with (
        connect_to_scheduler(scheduler) if scheduler else nullcontext() as client,
        lock_directory(out),
        open_batch_worker(use_subprocess=not scheduler) as call,
    ):
        pending = [task for task in tasks if not task.is_up_to_date()]
        cohort.resumed = len(tasks) - len(pending)
        tables.remove_tables(out)
        outcomes = run_on_cluster(client, pending) if client else _run_locally(call, pending, stop)
        _collect_outcomes(cohort, outcomes, progress, stop)
        tables.write_tables(out, cohort.records(), config.prototypes.classes)
        if key:
            cohort.write_key(key)
    return cohort


def _run_locally(
    call: Callable[..., str | None], tasks: list[CohortTask], stop: Event | None
) -> Iterator[TaskOutcome]:
    def check_stop(_done: int, _total: int) -> None:
        if (stop and stop.is_set()) or not main_thread().is_alive():
            raise StoppedError

    for task in tasks:
        try:
            error = call(task.run, progress=check_stop)
        except CrashError as crash:
            error = str(crash)
        yield task, error


def _collect_outcomes(
    cohort: Cohort,
    outcomes: Iterable[TaskOutcome],
    progress: Callable[[Progress], None],
    stop: Event | None,
) -> None:
    total = len(cohort.tasks)
    progress(Progress(cohort.resumed, total, None))
    start_time = monotonic()
    for count, (task, error) in enumerate(outcomes, start=1):
        if stop and stop.is_set():
            raise StoppedError
        if error:
            cohort.errors[task.name] = error
            with suppress(OSError):  # the row reports the original error
                task.clear_if_outdated()
        done = cohort.resumed + count
        progress(Progress(done, total, (monotonic() - start_time) / count * (total - done)))
