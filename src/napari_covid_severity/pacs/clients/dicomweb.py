"""QIDO-RS, WADO-RS and STOW-RS. Requests go only to the configured URL."""

import io
import re
import ssl
from base64 import b64encode
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import dicomweb_client
import requests
from pydicom import Dataset

from ...errors import PacsError
from ...scan.dicom.tags import get_first_item, get_string, get_text
from ...scan.errors import is_corruption_error
from .. import limits
from ..servers import Server
from ..tls import create_client_context, create_tls_error
from .base import (
    SOP_CLASS_NOT_SUPPORTED,
    InstanceHandler,
    PacsClient,
    QueryLevel,
    QueryRejectedError,
    StoreFailure,
    TooManyMatchesError,
    get_store_failure,
)
from .http_transport import TlsAdapter, replace_body

PAGE_SIZE = 200
_UID_KEYS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}
_PERCENT_ENCODED_PATTERN = re.compile(r"[^A-Za-z0-9_.~*?-]+")
_ANY_TRANSFER_SYNTAX = (("application/dicom", "*"),)


class DicomWebClient(PacsClient):
    """A client for an http:// or https:// `server`."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._remaining_bytes, self._has_response = 0, False
        self._session = session = requests.Session()
        session.trust_env = False  # ignore proxies, and credentials in .netrc
        session.auth = self._prepare_request
        session.verify = server.ca_file or True
        if server.is_encrypted:
            context = create_client_context(server.ca_file, server.certificate, server.key)
            session.mount("https://", TlsAdapter(context))
        scheme, _, location = server.url.partition(":")
        self._client = dicomweb_client.DICOMwebClient(
            f"{scheme.lower()}:{location}",
            session,
            callback=self._filter_response,
            permissive_uid=True,
            timeout=self.socket_timeout,
        )
        self._client.set_http_retry_params(retry=False)

    def send_echo(self) -> None:
        with self._guard_request():
            matches = self._client.search_for_studies(search_filters={"PatientID": "ECHO"}, limit=1)
            list(map(_parse_dataset, matches))

    def find_matches(
        self, level: QueryLevel, keys: Mapping[str, str], return_keys: Sequence[str], max_count: int
    ) -> list[Dataset]:
        # Orthanc drops pages when it filters by this key, and the series query filters anyway.
        keys = {keyword: value for keyword, value in keys.items() if keyword != "ModalitiesInStudy"}
        matches = self._fetch_all_pages(level, keys, return_keys, max_count)
        wildcard_keys = {key: _PERCENT_ENCODED_PATTERN.sub("*", keys[key]) for key in keys}
        if matches or wildcard_keys == keys:
            return matches
        # Some releases of Orthanc do not percent-decode a query, and so find nothing.
        with suppress(TooManyMatchesError, QueryRejectedError):
            matches = self._fetch_all_pages(level, wildcard_keys, return_keys, PAGE_SIZE)
        patterns = {key: value for key, value in keys.items() if value != wildcard_keys[key]}
        return [match for match in matches if _matches_patterns(match, patterns)]

    def retrieve_series(self, study_uid: str, series_uid: str, on_instance: InstanceHandler) -> int:
        for data in self._iter_instances(study_uid, series_uid):
            on_instance(data)
        return 0

    def store_instance(self, dataset: Dataset) -> StoreFailure | None:
        with self._guard_request():
            try:
                receipt = self._client.store_instances([dataset])
            except requests.HTTPError as error:
                if error.response is None or error.response.status_code not in (400, 409, 413, 415):
                    raise
                if (status := error.response.status_code) == 415:
                    return SOP_CLASS_NOT_SUPPORTED
                receipt = Dataset()
                with suppress(ValueError):
                    receipt = _parse_dataset(error.response.json())
                if not receipt.get("FailedSOPSequence"):
                    return StoreFailure(f"HTTP status {status}", False)
            if (failed_item := get_first_item(receipt, "FailedSOPSequence")) is not None:
                return get_store_failure(failed_item.get("FailureReason") or 0x0110)
        return None

    def close(self) -> None:
        super().close()
        self._session.close()

    def _fetch_all_pages(
        self, level: QueryLevel, keys: Mapping[str, str], return_keys: Sequence[str], max_count: int
    ) -> list[Dataset]:
        matches: dict[str, Dataset] = {}
        offset = 0
        while page := self._fetch_page(level, dict(keys), list(return_keys), offset):
            previous_count, offset = len(matches), offset + len(page)
            matches |= {get_string(match, _UID_KEYS[level]): match for match in page}
            if len(matches) > max_count:
                raise TooManyMatchesError(max_count)
            if len(matches) == previous_count:  # the server ignores `offset`
                if len(page) == PAGE_SIZE:
                    raise self._create_truncation_error()
                break
        return list(matches.values())

    def _fetch_page(
        self, level: QueryLevel, filters: dict[str, str], fields: list[str], offset: int
    ) -> list[Dataset]:
        client = self._client
        if level == "STUDY":
            search = client.search_for_studies
        elif level == "SERIES":
            search = partial(client.search_for_series, filters.pop("StudyInstanceUID", None))
        else:
            uids = filters.pop("StudyInstanceUID", None), filters.pop("SeriesInstanceUID")
            search = partial(client.search_for_instances, *uids)
        with self._guard_request():
            page = search(search_filters=filters, fields=fields, limit=PAGE_SIZE, offset=offset)
            return list(map(_parse_dataset, page))

    def _iter_instances(self, study_uid: str, series_uid: str) -> Iterator[bytes]:
        with self._guard_request(limits.MAX_OBJECT_BYTES):
            try:
                datasets = self._client.iter_series(study_uid, series_uid, _ANY_TRANSFER_SYNTAX)
            except requests.HTTPError as error:
                if error.response is None or error.response.status_code not in (400, 406):
                    raise
                datasets = self._client.iter_series(study_uid, series_uid)
            for dataset in datasets:
                self._remaining_bytes = limits.MAX_OBJECT_BYTES
                dataset.save_as(buffer := io.BytesIO())
                yield buffer.getvalue()

    def _prepare_request(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add the credentials, and correct dicomweb-client's Host header and escaped wildcards."""
        if self.is_closed:
            raise self._create_disconnect_error()
        request.headers.pop("Host", None)  # it lacks the port
        request.url = (request.url or "").replace("%2A", "*").replace("%3F", "?")
        if self.secret and self.server.user:
            credentials = b64encode(f"{self.server.user}:{self.secret}".encode()).decode()
            request.headers["Authorization"] = f"Basic {credentials}"
        elif self.secret:
            request.headers["Authorization"] = f"Bearer {self.secret}"
        return request

    def _filter_response(self, response: requests.Response, **_: object) -> requests.Response:
        """Reject redirects and HTML before the body is read, and limit any other body."""
        self._has_response = True
        self.record_activity()
        content_type = response.headers.get("Content-Type", "").lower()
        if response.is_redirect:
            response.close()
            raise PacsError(
                f"{self.server.name} redirects to another address, which is never followed. Add it "
                "with its final address."
            )
        if response.ok and content_type.startswith("text/html"):  # such as a login page
            response.close()
            raise self._create_protocol_error()
        self._session.cookies.update(response.cookies)  # the session sees only the replacement
        return replace_body(response, self._iter_body(response, content_type))

    def _iter_body(self, response: requests.Response, content_type: str) -> Iterator[bytes]:
        tail = b""
        for chunk in response.iter_content(2**16):
            self._remaining_bytes -= len(chunk)
            if self.is_closed or self._remaining_bytes < 0:
                response.close()
                raise PacsError(f"A response of {self.server.name} is too large.")
            self.record_activity()
            tail = (tail + chunk[-16:])[-16:]
            yield chunk
        if content_type.startswith("multipart") and not tail.rstrip().endswith(b"--"):
            raise self._create_disconnect_error()  # the closing boundary is missing

    @contextmanager
    def _guard_request(self, max_bytes: int | None = None) -> Generator[None]:
        """Limit the response's size, and replace library errors, which quote the query."""
        self._remaining_bytes = max_bytes or limits.MAX_RESPONSE_BYTES
        try:
            yield
        except PacsError:
            raise
        except requests.HTTPError as error:
            raise self._create_status_error(getattr(error.response, "status_code", 0)) from None
        except requests.exceptions.SSLError as error:
            raise create_tls_error(self.server.name, _find_ssl_cause(error)) from None
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
            if self._has_response:
                raise self._create_disconnect_error() from None
            raise self._create_unreachable_error() from None
        except Exception as error:
            if not is_corruption_error(error) and not isinstance(error, KeyError | AttributeError):
                raise
            raise self._create_protocol_error() from None

    def _create_protocol_error(self) -> PacsError:
        return PacsError(f"The response of {self.server.name} is not DICOMweb. Check its address.")

    def _create_status_error(self, status: int) -> PacsError:
        server = self.server
        message = f"{server.name} answered with HTTP status {status}."
        if status in (401, 403):
            hint = "The password or token is wrong, or lacks this permission."
            if not self.secret:
                hint = f"Set {server.secret_variable}, or add it again with --user for a password."
            return PacsError(f"{message} {hint}")
        if status in (400, 404, 405, 501):
            return QueryRejectedError(f"{message} Check the address of its DICOMweb service.")
        return PacsError(message)


def _parse_dataset(elements: dict[str, Any]) -> Dataset:
    """Parse DICOM JSON, omitting bulk data so that no URL from the server is requested."""
    inline = {tag: element for tag, element in elements.items() if "BulkDataURI" not in element}
    return Dataset.from_json(inline)


def _matches_patterns(dataset: Dataset, patterns: Mapping[str, str]) -> bool:
    return all(
        fnmatchcase(get_text(dataset, keyword).casefold(), pattern.casefold().replace("[", "[[]"))
        for keyword, pattern in patterns.items()
    )


def _find_ssl_cause(error: BaseException) -> BaseException:
    while not isinstance(error, ssl.SSLError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error
