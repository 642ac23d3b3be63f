"""A storage node that saves received images, grades each study and forwards the result."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from ..concurrency.lock import lock_directory
from ..errors import PacsError, to_user_error
from ..export.dicom import is_generated_object
from ..export.naming import redact_error_message
from ..export.path_validation import check_output_directory
from ..export.result_directory import RESULT_FILE, list_dicom_files
from ..job import Job, open_batch_worker
from ..worklist import Worklist
from . import limits
from . import storage_scp as scp
from .inbox import Inbox, Study, StudyState
from .ingest import ingest_study, preload_model
from .privacy import compute_digest, suppress_library_logs
from .servers import Server, server_named, validate_ae_title
from .tls import OptionalPath, create_server_context
from .upload import RefusedError, read_result_object, send_files
from .validation import parse_header

logger = logging.getLogger(__name__)
INBOX_DIRECTORY_NAME = "received"
_POLL_SECONDS = 0.1
_MAX_EXPORT_RETRIES = 3
_MAX_SEND_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 60, 3600
_MIN_FREE_BYTES_TO_GRADE = limits.MIN_FREE_BYTES // 5


@dataclass(kw_only=True)
class Listener:
    """A context manager that runs the node in background threads.

    It logs to `logger`, and identifies a study only by the hash that names its directory.

    Attributes:
        port: TCP port. 0 selects a free one, which this attribute then holds.
        allow: The calling AE titles that are accepted.
        out: Directory for received images and results.
        send: The server, or its name, to which results are sent. None sends nothing.
        host: Address to bind.
        title: The node's AE title.
        quiet_seconds: Time after a study's last image before it is graded.
        keep_days: Time after a study is done before its images are deleted.
        inbox_gb: Total size of received images above which new ones are rejected.
        idle_seconds: Time after which an idle connection is closed.
        certificate: PEM server certificate, which enables TLS.
        key: PEM private key, unless `certificate` contains it.
        ca_file: PEM file of an authority. If given, senders need a certificate that it signed.
        job: How studies are graded. PDF and DICOM exports are always added.
    """

    port: int
    allow: Collection[str]
    out: str | Path
    send: str | Server | None = None
    host: str = limits.LOOPBACK_ADDRESS
    title: str = limits.DEFAULT_AE_TITLE
    quiet_seconds: float = limits.QUIET_SECONDS
    keep_days: float = limits.RETENTION_DAYS
    inbox_gb: float = limits.INBOX_QUOTA_GB
    idle_seconds: float = limits.IDLE_TIMEOUT_SECONDS
    certificate: OptionalPath = None
    key: OptionalPath = None
    ca_file: OptionalPath = None
    job: Job = field(default_factory=Job)

    def __post_init__(self) -> None:
        if isinstance(self.allow, str) or not self.allow:
            raise PacsError(f"allow is {self.allow!r}; expected a list of calling titles.")
        for ae_title in (*self.allow, self.title):
            validate_ae_title(ae_title)
        if not self.host.strip():
            raise PacsError("host is empty; expected an address, or 0.0.0.0 for every interface.")
        if (self.key or self.ca_file) and not self.certificate:
            raise PacsError("TLS needs a certificate for this computer.")
        for name in ("quiet_seconds", "keep_days"):
            if not (value := getattr(self, name)) >= 0:
                raise PacsError(f"{name} is {value:g}; expected 0 or more.")
        for name in ("idle_seconds", "inbox_gb"):
            if not (value := getattr(self, name)) > 0:
                raise PacsError(f"{name} is {value:g}; expected more than 0.")

    def __enter__(self) -> Self:
        suppress_library_logs()
        self._output_directory = directory = Path(self.out).expanduser().absolute()
        self._server = None if self.send is None else server_named(self.send)
        if self._server:
            self._server.get_secret()  # fail now if it is missing
        self._job = replace(self.job, exports={*self.job.exports, "pdf", "dicom"})
        pem_files = self.ca_file, self.certificate, self.key
        tls_context = create_server_context(*pem_files) if self.certificate else None
        self._stop_event, self._last_warning = threading.Event(), ("", 0.0)
        check_output_directory(directory)
        with ExitStack() as stack:
            stack.enter_context(lock_directory(directory))
            quota_bytes = self.inbox_gb * 1e9
            self._inbox = Inbox(directory / INBOX_DIRECTORY_NAME, self.quiet_seconds, quota_bytes)
            threads = stack.enter_context(ExitStack())  # joined after the worker is terminated
            self._call_in_worker = stack.enter_context(open_batch_worker())
            stack.callback(self._stop_event.set)
            self._call_in_worker(preload_model, self._job)
            receiver = scp.StorageScp(
                (self.host, self.port),
                self.title,
                self.allow,
                self._store_object,
                tls_context=tls_context,
                timeout=self.idle_seconds,
                log_warning=self._log_throttled_warning,
            )
            self.port = stack.enter_context(closing(receiver)).port
            for task in (
                (lambda study: study.is_stale, self._refresh_study, _MAX_BACKOFF_SECONDS),
                (self._is_unsent, self._send_result, _MAX_SEND_BACKOFF_SECONDS),
                (self._has_expired, self._delete_study, _MAX_BACKOFF_SECONDS),
            ):
                thread = threading.Thread(target=self._run_task_loop, args=task, daemon=True)
                thread.start()
                threads.callback(thread.join)
            self._exit_stack = stack.pop_all()
        logger.info("Listening as %s on %s, port %d.", self.title, self.host, self.port)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def _store_object(self, data: bytes) -> int:
        try:
            if not is_generated_object(header := parse_header(data)):
                self._inbox.save_object(header, data)
        except Exception as error:
            self._log_throttled_warning(f"Refused an object. {_describe_error(error)}")
            is_transient = isinstance(error, OSError | MemoryError)
            return scp.STATUS_OUT_OF_RESOURCES if is_transient else scp.STATUS_CANNOT_UNDERSTAND
        return scp.STATUS_SUCCESS

    def _run_task_loop(
        self, predicate: Callable[[Study], bool], task: Callable[[Study], None], max_backoff: float
    ) -> None:
        """Run `task` on each study that meets `predicate`, retrying with exponential backoff."""
        while not self._stop_event.is_set():
            if (study := self._inbox.acquire_study(predicate)) is None:
                self._stop_event.wait(_POLL_SECONDS)
                continue
            delay = 0.0
            try:
                task(study)
                study.failure_count = 0
            except Exception as error:
                if self._stop_event.is_set():
                    return
                delay = min(2 ** min(study.failure_count, 20), max_backoff)
                study.failure_count += 1
                reason = _describe_error(error)
                logger.warning("%s: %s Trying again in %d s.", study.name, reason, delay)
            self._inbox.release_study(study, delay)

    def _refresh_study(self, study: Study) -> None:
        study.is_stale = False
        try:
            if not any(study.directory.glob("*")):  # rejected, or deleted by the administrator
                self._delete_study(study)
            elif (change_token := study.compute_change_token()) != study.record.images:
                self._grade_study(study, change_token)
        except Exception:
            study.is_stale = True
            raise

    def _grade_study(self, study: Study, change_token: str) -> None:
        if shutil.disk_usage(self._output_directory).free < _MIN_FREE_BYTES_TO_GRADE:
            raise PacsError("The disk is too full for a result.")
        previous, result_directory = study.record, self._output_directory / study.name
        result = self._call_in_worker(
            ingest_study, self._job, study.directory, result_directory, previous.has_folder
        )
        if previous.row is not None and previous.row != result.row_number:
            Worklist().remove_rows([previous.row])
        is_done = not self._server and (result.state == StudyState.UNSENT or result.export_failed)
        # An export may have failed only because the disk was full.
        should_retry = result.export_failed and study.failure_count < _MAX_EXPORT_RETRIES
        self._inbox.update_record(
            study,
            state=StudyState.DONE if is_done else result.state,
            images="" if should_retry else change_token,
            has_folder=result.has_directory,
            row=result.row_number,
        )
        if should_retry:
            raise PacsError(result.message)
        logger.info("%s: %s", study.name, result.message)

    def _is_unsent(self, study: Study) -> bool:
        return bool(self._server) and not study.is_stale and study.record.state == StudyState.UNSENT

    def _send_result(self, study: Study) -> None:
        """Send only undelivered objects: a PACS that forwards everything would otherwise loop."""
        server, result_directory = self._server, self._output_directory / study.name
        assert server
        if not (result_directory / RESULT_FILE).exists():  # it was moved, so grade again
            self._inbox.update_record(study, images="")
            study.is_stale = True
            return
        paths = list_dicom_files(result_directory)
        digests = {
            path.name: compute_digest(server.url, read_result_object(path).SOPInstanceUID)
            for path in paths
        }
        try:
            if unsent := [p for p in paths if digests[p.name] not in study.record.delivered]:
                send_files(server, unsent, None, self._stop_event)
                logger.info("%s: sent to %s.", study.name, server.name)
        except RefusedError as error:
            delivered = [digest for name, digest in digests.items() if name not in error.refused]
            self._inbox.update_record(study, delivered=delivered)
            if not (delivered and all(failure.is_final for failure in error.refused.values())):
                raise
            logger.warning("%s: %s", study.name, error)
        self._inbox.update_record(study, state=StudyState.DONE, delivered=list(digests.values()))

    def _has_expired(self, study: Study) -> bool:
        is_finished = study.record.state in (StudyState.DONE, StudyState.SKIPPED)
        age_seconds = time.time() - study.record.since
        return is_finished and not study.is_stale and age_seconds > self.keep_days * 24 * 3600

    def _delete_study(self, study: Study) -> None:
        Worklist().remove_source(study.directory)
        if self._inbox.delete_study(study) and study.record.state != StudyState.NEW:
            logger.info("%s: its images were deleted, and it left the worklist.", study.name)

    def _log_throttled_warning(self, message: str) -> None:
        """Log a repeated message once a minute: each of a sender's images may fail alike."""
        last_message, last_time = self._last_warning
        if message != last_message or time.monotonic() - last_time > 60:
            self._last_warning = message, time.monotonic()
            logger.warning("%s", message)


def _describe_error(error: Exception) -> str:
    return f"{redact_error_message(to_user_error(error), ()).rstrip('.')}."
