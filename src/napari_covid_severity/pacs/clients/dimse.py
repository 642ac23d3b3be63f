"""The SCU of C-ECHO, C-FIND, C-GET, C-MOVE and C-STORE, in the Study Root model."""

import ssl
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from typing import cast

from pydicom import Dataset, uid
from pynetdicom import Association, build_context, build_role, evt
from pynetdicom.pdu_primitives import A_ASSOCIATE, UserIdentityNegotiation
from pynetdicom.presentation import PresentationContext

from ...errors import PacsError
from .. import pynetdicom_compat as compat
from .. import storage_scp as scp
from ..servers import Server
from ..tls import create_client_context, create_server_context, create_tls_error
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

_FIND_UID, _MOVE_UID, _GET_UID = (f"1.2.840.10008.5.1.4.1.2.2.{number}" for number in (1, 2, 3))
_IMAGE_SOP_CLASSES = (
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
    uid.SecondaryCaptureImageStorage,
)
_PENDING_STATUSES = (0xFF00, 0xFF01)
_TRUNCATED_STATUSES = (0xFE00, 0xA700, 0xB001)
_IDENTITY_PASSWORD, _IDENTITY_TOKEN = 2, 5


class DimseClient(PacsClient):
    """A client for a dicom:// or dicoms:// `server`, with one association at a time."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._association: Association | None = None
        self._move_scp: scp.StorageScp | None = None
        self._sop_class_uid, self._is_request_pending = "", False

    def send_echo(self) -> None:
        association = self._require_association(compat.VERIFICATION_UID, "C-ECHO")
        if status := self._read_status(association.send_c_echo()):
            raise PacsError(f"{self.server.name} answered C-ECHO with status {status:04X}.")

    def find_matches(
        self, level: QueryLevel, keys: Mapping[str, str], return_keys: Sequence[str], max_count: int
    ) -> list[Dataset]:
        query = _build_identifier(level, dict.fromkeys(return_keys, "") | dict(keys))
        association = self._require_association(_FIND_UID, "C-FIND")
        matches: list[Dataset] = []
        for response, match in association.send_c_find(query, _FIND_UID):
            if (status := self._read_status(response)) in _PENDING_STATUSES:
                if match is None:
                    raise PacsError(f"A C-FIND response of {self.server.name} cannot be decoded.")
                if len(matches) == max_count:
                    raise TooManyMatchesError(max_count)
                matches.append(match)
        if status in _TRUNCATED_STATUSES:
            raise self._create_truncation_error()
        if status:
            raise QueryRejectedError(f"{self.server.name} refused the search: status {status:04X}.")
        return matches

    def retrieve_series(self, study_uid: str, series_uid: str, on_instance: InstanceHandler) -> int:
        errors: list[Exception] = []

        def store_object(data: bytes) -> int:
            try:
                return scp.STATUS_SUCCESS if on_instance(data) else scp.STATUS_CANNOT_UNDERSTAND
            except Exception as error:  # pynetdicom would only log it
                errors.append(error)
                if self._association:
                    compat.close_socket(self._association)
                return scp.STATUS_OUT_OF_RESOURCES

        keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid}
        send_request = self._send_c_move if self.server.move_port else self._send_c_get
        try:
            return send_request(_build_identifier("SERIES", keys), store_object)
        finally:
            if errors:
                raise errors[0]

    def store_instance(self, dataset: Dataset) -> StoreFailure | None:
        if (association := self._get_association(dataset.SOPClassUID)) is None:
            return SOP_CLASS_NOT_SUPPORTED
        return get_store_failure(self._read_status(association.send_c_store(dataset)))

    def close(self) -> None:
        super().close()
        self._release_association()
        if self._move_scp:
            self._move_scp.close()

    def _send_c_get(self, query: Dataset, store_object: Callable[[bytes], int]) -> int:
        service_name = "C-GET. For C-MOVE, add it again with --move-port"
        association = self._require_association(_GET_UID, service_name)
        association.bind(evt.EVT_C_STORE, lambda event: store_object(event.encoded_dataset()))
        return self._count_suboperations(association.send_c_get(query, _GET_UID))

    def _send_c_move(self, query: Dataset, store_object: Callable[[bytes], int]) -> int:
        server, association = self.server, self._require_association(_MOVE_UID, "C-MOVE")
        pem_files = server.ca_file, server.certificate, server.key
        self._move_scp = scp.StorageScp(
            (association.requestor.address, server.move_port or 0),  # the interface to the server
            server.own_title,
            [server.move_from or server.ae_title],
            store_object,
            tls_context=create_server_context(*pem_files) if server.is_encrypted else None,
            timeout=self.socket_timeout,
            on_activity=self.record_activity,
        )
        with closing(self._move_scp):
            responses = association.send_c_move(query, server.own_title, _MOVE_UID)
            return self._count_suboperations(responses)

    def _count_suboperations(self, responses: Iterable[tuple[Dataset, Dataset | None]]) -> int:
        """Consume the responses to a retrieval, and return the largest total that they report."""
        server, total_count = self.server, 0
        for response, _ in responses:
            status = self._read_status(response)
            states = ("Remaining", "Completed", "Failed", "Warning")
            counts = (response.get(f"NumberOf{state}Suboperations") or 0 for state in states)
            total_count = max(total_count, sum(counts))
        if status == scp.STATUS_SUCCESS or status >> 12 == 0xB:  # the caller checks the count
            return total_count
        hint = ""
        if server.move_port:
            hint = f" It must know {server.own_title} as this computer, port {server.move_port}."
        raise PacsError(f"{server.name} did not deliver the series: status {status:04X}.{hint}")

    def _read_status(self, response: Dataset) -> int:
        if "Status" not in response:
            raise self._create_disconnect_error()
        self._is_request_pending = response.Status in _PENDING_STATUSES
        return response.Status

    def _require_association(self, sop_class_uid: str, service_name: str) -> Association:
        if (association := self._get_association(sop_class_uid)) is None:
            raise PacsError(f"{self.server.name} does not offer {service_name}.")
        return association

    def _get_association(self, sop_class_uid: str) -> Association | None:
        """Reuse or open an association for one request. None if the SOP class is rejected."""
        association = self._association
        if not (association and association.is_established) or sop_class_uid != self._sop_class_uid:
            self._release_association()
            association = self._open_association(sop_class_uid)
            self._sop_class_uid = sop_class_uid
        if all(ctx.abstract_syntax != sop_class_uid for ctx in association.accepted_contexts):
            return None
        self._is_request_pending = True
        return association

    def _open_association(self, sop_class_uid: str) -> Association:
        server, tls_context, was_connected = self.server, None, False
        handshake_error: OSError | None = None

        class ErrorRecordingSocket(ssl.SSLSocket):  # pynetdicom only logs why it could not connect
            def do_handshake(self, block: bool = False) -> None:
                nonlocal handshake_error
                try:
                    super().do_handshake(block)
                except OSError as error:
                    handshake_error = error
                    raise

        def on_connection_open(event: evt.Event) -> None:
            nonlocal was_connected
            compat.limit_connection(event, self.socket_timeout, self.record_activity)
            compat.disable_reactor_polling(event.assoc)
            self._association, was_connected = event.assoc, True
            if self.is_closed:
                compat.close_socket(event.assoc)

        if self.is_closed:
            raise self._create_disconnect_error()
        if server.is_encrypted:
            tls_context = create_client_context(server.ca_file, server.certificate, server.key)
            tls_context.sslsocket_class = ErrorRecordingSocket
        ae = compat.create_application_entity(server.own_title, self.socket_timeout)
        ae.network_timeout = None  # a C-MOVE's images arrive on another association
        received_classes = _IMAGE_SOP_CLASSES if sop_class_uid == _GET_UID else ()
        roles = [build_role(image_class, scp_role=True) for image_class in received_classes]
        try:
            association = ae.associate(
                server.host,
                server.port,
                _build_contexts(sop_class_uid, received_classes),
                server.ae_title,
                max_pdu=compat.PREFERRED_PDU_BYTES,
                ext_neg=[*roles, *self._build_identity_items()],
                tls_args=(tls_context, server.host) if tls_context else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, on_connection_open)],
            )
        except OSError:
            raise self._create_unreachable_error() from None
        if association.is_established or association.rejected_contexts:
            return association
        if association.is_rejected:
            reason = cast(A_ASSOCIATE, association.acceptor.primitive).reason_str
            raise PacsError(
                f"{server.name} refused the connection from {server.own_title} to "
                f"{server.ae_title}: {reason[0].lower()}{reason[1:]}."
            )
        if handshake_error or (tls_context and was_connected):
            raise create_tls_error(server.name, handshake_error)
        raise self._create_disconnect_error() if was_connected else self._create_unreachable_error()

    def _build_identity_items(self) -> list[UserIdentityNegotiation]:
        if not self.secret:
            return []
        identity, user = UserIdentityNegotiation(), self.server.user
        identity.user_identity_type = _IDENTITY_PASSWORD if user else _IDENTITY_TOKEN
        identity.primary_field = (user or self.secret).encode()
        if user:
            identity.secondary_field = self.secret.encode()
        return [identity]

    def _release_association(self) -> None:
        association, self._association = self._association, None
        if association is None:
            return
        if association.is_established and not self._is_request_pending:
            association.acse_timeout = 1
            with suppress(RuntimeError):
                association.release()
        compat.close_socket(association)


def _build_contexts(sop_class_uid: str, image_classes: Sequence[str]) -> list[PresentationContext]:
    """Propose each image syntax in its own context, so that the server need not transcode."""
    syntaxes = (*scp.LOSSLESS_SYNTAXES, *scp.LOSSY_SYNTAXES)
    return [
        build_context(sop_class_uid, [*scp.NATIVE_SYNTAXES]),
        *(build_context(class_uid, syntax) for class_uid in image_classes for syntax in syntaxes),
    ]


def _build_identifier(level: QueryLevel, keys: Mapping[str, str]) -> Dataset:
    identifier = Dataset()
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    identifier.QueryRetrieveLevel = level
    for keyword, value in keys.items():
        setattr(identifier, keyword, value)
    return identifier
