"""Execution of cohort tasks on a Dask cluster whose workers share the file system."""

import os
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from ..errors import ModelError
from ..export.result_directory import RESULT_FILE
from .tasks import CohortTask, TaskOutcome

if TYPE_CHECKING:
    from distributed import Client

NOT_SHARED_ERROR = "No result reached the output folder. Every worker must see it at the same path."
_CONNECT_TIMEOUT_SECONDS = 10
_MIN_TASKS_IN_FLIGHT = 16


@contextmanager
def connect_to_scheduler(address: str) -> Generator["Client"]:
    """Yield a client connected to the Dask scheduler at `address`.

    Raises:
        ModelError: Dask is not installed, or the connection fails.
    """
    try:
        from distributed import Client
    except ImportError as error:
        message = "--scheduler needs Dask. Install it: pip install 'dask[distributed]'"
        raise ModelError(message) from error
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"No Dask scheduler answers at {address}. Expected an address such as "
            "tcp://HOST:8786, as `dask scheduler` prints it."
        ) from error
    with client:
        yield client


def run_on_cluster(client: "Client", tasks: Sequence[CohortTask]) -> Iterator[TaskOutcome]:
    """Run `tasks` through `client`, and yield their outcomes in completion order.

    Dask reschedules the tasks of a worker that dies.

    Raises:
        ModelError: The connection to the scheduler is lost.
    """
    from distributed import Future, KilledWorker, as_completed

    running: dict[Future, tuple[CohortTask, tuple[int, int] | None]] = {}
    pending, completed = iter(tasks), as_completed(loop=client.loop)

    def submit_pending() -> None:
        # Bounding the tasks in flight bounds the memory of this process and of the scheduler.
        limit = max(_MIN_TASKS_IN_FLIGHT, 2 * sum(client.nthreads().values()))
        for task in islice(pending, max(0, limit - len(running))):
            previous_version = _get_result_version(task)
            future = client.submit(CohortTask.run, task, pure=False)
            running[future] = task, previous_version
            completed.add(future)

    try:
        submit_pending()
        for future in completed:
            try:
                error = future.result()
            except KilledWorker:
                error = "Each worker that took this scan died, perhaps for lack of memory."
            task, previous_version = running.pop(future)
            if not error and previous_version and _get_result_version(task) == previous_version:
                error = NOT_SHARED_ERROR  # otherwise the stale result would be reported
            yield task, error
            submit_pending()
    except (CancelledError, OSError) as error:
        raise ModelError("The Dask scheduler was lost. Run this again to resume.") from error


def _get_result_version(task: CohortTask) -> tuple[int, int] | None:
    try:
        # On a network file system, open() revalidates the attributes that stat() may have cached.
        with (task.directory / RESULT_FILE).open("rb") as file:
            stat = os.fstat(file.fileno())
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns
