"""An exclusive lock on an output directory, across processes."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import ExportError

LOCK_FILE = ".cohort.lock"


@contextmanager
def lock_directory(directory: Path) -> Generator[None]:
    """Create and lock `directory`. The operating system releases the lock if the process dies.

    Raises:
        ExportError: If another run holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise ExportError(
            "Another run is writing to the output folder. Wait for it to end, or choose another."
        ) from None
    with lock:
        yield
