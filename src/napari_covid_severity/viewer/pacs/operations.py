"""Blocking operations behind the PACS dialogs. Call them from a background thread."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from typing import Any, NamedTuple

from ... import pacs
from ...errors import PacsError
from ...measurement.lobe_mask import LobeMask
from ...measurement.regions import measure_regions
from ...results.result import Result
from ...scan.exam import Exam
from ...signing import is_signed
from ...worklist import Row, Worklist
from ...worklist.rows import get_failure_fields
from ..report.exporter import write_all_formats

type ProgressCallback = Callable[[int, int], None]  # completed and total counts


class FetchResult(NamedTuple):
    """The worklist rows of the fetched series, and a message for each failure."""

    rows: list[Row]
    failures: list[str]


def add_server(*, name: str, url: str, secret: str, move_port: str, **options: object) -> str:
    """Store a server from the text of a form, in which an empty field is unset.

    Args:
        name: The user's name for the server.
        url: Its DIMSE or DICOMweb address.
        secret: Password or token, to store in the system keyring.
        move_port: Local port for C-MOVE, or empty for C-GET.
        **options: Further keyword arguments for `pacs.add_server`.

    Returns:
        The stored name.
    """
    if (port := move_port.strip()) and not port.isdecimal():
        raise PacsError(f"The C-MOVE port {port!r} is not a number. Leave it empty to use C-GET.")
    texts = {key: str(value or "").strip() for key, value in options.items()}
    arguments: dict[str, Any] = {key: text for key, text in texts.items() if text}
    existed = name.strip() in [server.name for server in pacs.list_servers()]
    server = pacs.add_server(name, url, move_port=int(port) if port else None, **arguments)
    try:
        if secret:
            pacs.save_secret(server.name, secret)
    except PacsError:
        if not existed:  # roll back, so that the form can be resubmitted with another address
            pacs.remove_server(server.name)
        raise
    return server.name


def fetch_series(
    server: str,
    series_list: Sequence[pacs.Series],
    progress: ProgressCallback,
    cancel: Event,
    *,
    mark_read: bool = False,
) -> FetchResult:
    """Download series, adding each to the worklist as it completes. A failure affects no other.

    Args:
        server: Name of the server.
        series_list: The series to download.
        progress: Reports the instances of the current series.
        cancel: Stops the download when set.
        mark_read: Mark the rows as read, so that Next skips them.
    """
    worklist, result = Worklist(), FetchResult([], [])
    for series in series_list:
        try:
            parent = worklist.prepare_download_directory()
            directory = pacs.fetch(server, series, parent, progress=progress, cancel=cancel)
        except pacs.CancelledError as error:
            result.failures.append(str(error))
            break
        except PacsError as error:
            result.failures.append(f"{series.exam.title}: {error}")
        else:  # clear any earlier grade, since the series may have gained images
            fields = get_failure_fields("") | {"exam": series.exam}
            fields |= {"read": True} if mark_read else {}
            result.rows.extend(worklist.upsert_rows([(directory, None, fields)]))
    return result


def find_worklist_priors(exam: Exam) -> list[Row]:
    """Return the dated worklist rows of the same patient that are no later than `exam`."""
    rows = (row for row in Worklist().find_other_studies(exam) if row.exam.day and not row.error)
    return [row for row in rows if exam.day and row.exam.sort_key <= exam.sort_key]


def is_final(result: Result, lobe_mask: LobeMask | None) -> bool:
    """Return whether the signature is valid for `result` measured with `lobe_mask`."""
    return is_signed(result, measure_regions(result, lobe_mask) if lobe_mask else None)


def send_result(
    server: str,
    result: Result,
    lobe_mask: LobeMask | None,
    progress: ProgressCallback,
    cancel: Event,
) -> str:
    """Export a result as DICOM objects, store them on a server, and return a status message.

    Args:
        server: Name of the server.
        result: The result of a DICOM scan.
        lobe_mask: Replaces the estimated lobes.
        progress: Reports the objects stored.
        cancel: Stops the transfer when set.
    """
    with TemporaryDirectory() as parent:
        write_all_formats(Path(parent), False, result, lobe_mask)
        (directory,) = Path(parent).iterdir()
        stored = pacs.send(server, directory, progress=progress, cancel=cancel)
    status = "signed" if is_final(result, lobe_mask) else "preliminary"
    return f"{server} stored {len(stored)} objects, marked as {status}."
