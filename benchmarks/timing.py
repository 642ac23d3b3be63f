"""Time calls, and print the results."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

from napari_covid_severity.training.tables import format_markdown_table

type Cases = dict[str, Callable[[], object]]  # repeatable calls, by table row


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the wall-clock duration of `call`."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_median_seconds(call: Callable[[], object]) -> float:
    """Return the median of three runs of `call`, which excludes the first run's imports."""
    return statistics.median(measure_seconds(call) for _ in range(3))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `headings` as Markdown."""
    print(f"\n{format_markdown_table(headings, rows)}", end="", flush=True)
