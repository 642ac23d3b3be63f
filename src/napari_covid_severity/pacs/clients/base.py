"""The interface that the DIMSE and DICOMweb clients implement, and their errors."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from pydicom import Dataset

from ...errors import PacsError
from ..servers import Server

type QueryLevel = Literal["STUDY", "SERIES", "IMAGE"]
type InstanceHandler = Callable[[bytes], bool]
_STATUS_DUPLICATE_INSTANCE = 0x0111


class TooManyMatchesError(PacsError):
    """A query has more matches than the limit, which is the exception's only argument."""

    def __str__(self) -> str:
        return f"There are more than {self.args[0]} matches. Narrow the search."


class TruncatedResponseError(PacsError):
    """The server returned only some of a query's matches."""


class QueryRejectedError(PacsError):
    """The server is reachable, but does not support the query."""


class StoreFailure(NamedTuple):
    """Why a server did not store an object. `is_final` means that a retry cannot succeed."""

    reason: str
    is_final: bool


SOP_CLASS_NOT_SUPPORTED = StoreFailure("it does not take this kind of object", True)


def get_store_failure(status: int) -> StoreFailure | None:
    """Interpret a C-STORE `status` or STOW-RS failure reason. None means that it was stored."""
    if status in (0, 1, _STATUS_DUPLICATE_INSTANCE) or status >> 12 == 0xB:
        return None
    if status in (0x0122, 0xC122):
        return SOP_CLASS_NOT_SUPPORTED
    reason = "it is out of room" if status >> 8 == 0xA7 else "it could not store it"
    return StoreFailure(f"{reason}, status {status:04X}", False)


class PacsClient(ABC):
    """A connection to `server` for one thread. Another thread may `close` it to abort a request."""

    def __init__(self, server: Server) -> None:
        self.server, self.is_closed = server, False
        self.secret = server.get_secret()
        self.socket_timeout = server.timeout + 1  # so that `run_request` times out first
        self.record_activity()

    def record_activity(self) -> None:
        """Restart the idle timeout."""
        self.last_activity_time = time.monotonic()

    @abstractmethod
    def send_echo(self) -> None:
        """Raise `PacsError` unless the server responds and accepts the credentials."""

    @abstractmethod
    def find_matches(
        self, level: QueryLevel, keys: Mapping[str, str], return_keys: Sequence[str], max_count: int
    ) -> list[Dataset]:
        """Return every match of a query, never only some.

        Args:
            level: Query/retrieve level.
            keys: Values to match, by DICOM keyword.
            return_keys: Keywords of the attributes to return.
            max_count: Number of matches above which `TooManyMatchesError` is raised.
        """

    @abstractmethod
    def retrieve_series(self, study_uid: str, series_uid: str, on_instance: InstanceHandler) -> int:
        """Retrieve a series, and return the instance count that the server reported, or 0.

        Args:
            study_uid: Study Instance UID.
            series_uid: Series Instance UID.
            on_instance: Called in any thread with each DICOM file; returns whether it was saved.
        """

    @abstractmethod
    def store_instance(self, dataset: Dataset) -> StoreFailure | None:
        """Send `dataset`, and return None if the server stored it."""

    def close(self) -> None:
        """Abort any request in progress, and release the connection."""
        self.is_closed = True

    def _create_unreachable_error(self) -> PacsError:
        return PacsError(
            f"{self.server.name} cannot be reached. Check its address and port, and that it is on."
        )

    def _create_disconnect_error(self) -> PacsError:
        return PacsError(f"The connection to {self.server.name} broke off. Try again.")

    def _create_truncation_error(self) -> PacsError:
        return TruncatedResponseError(
            f"{self.server.name} returned only part of the matches. Narrow the search, as by dates."
        )
