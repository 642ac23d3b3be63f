"""Command output. With --json, standard output carries only JSON."""

import json
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from ..errors import format_error


def print_record(record: Mapping[str, object], text: str, *, as_json: bool) -> None:
    """Print `record` as one line of JSON if `as_json`, and otherwise `text`."""
    print(json.dumps(record, allow_nan=False) if as_json else text, flush=True)


def report_error(message: str, *, as_json: bool, source: str | None = None) -> None:
    """Print `message` about the scan `source` to stderr or, if `as_json`, as a record."""
    if as_json:
        print_record(({"source": source} if source else {}) | {"error": message}, "", as_json=True)
    else:
        print(f"{source or 'covid-severity'}: {message}", file=sys.stderr)


def process_scans(
    sources: Sequence[str],
    process_scan: Callable[[str], int | None],
    *,
    as_json: bool,
    get_display_name: Callable[[str], str] = str,
    describe_error: Callable[[Exception], str] = format_error,
) -> int:
    """Process every scan, continuing after errors, and return a nonzero status if any failed.

    Args:
        sources: Paths of the scans.
        process_scan: Called with each path; may return an exit status.
        as_json: Whether errors are printed as JSON records.
        get_display_name: Names a path in an error.
        describe_error: Converts an exception to its message.
    """
    exit_status = 0
    for source in sources:
        try:
            exit_status = process_scan(source) or exit_status
        except BrokenPipeError:
            raise
        except Exception as error:
            report_error(describe_error(error), as_json=as_json, source=get_display_name(source))
            exit_status = 1
    return exit_status


@contextmanager
def show_slice_progress(*, hidden: bool) -> Generator[Callable[[int, int], None]]:
    """Yield a `(done, total)` callback that draws a progress bar, unless `hidden`."""
    with tqdm(unit="slice", leave=False, disable=hidden) as bar:

        def update_bar(done_count: int, total_count: int) -> None:
            bar.total = total_count
            bar.update(max(0, done_count - bar.n))

        yield update_bar
