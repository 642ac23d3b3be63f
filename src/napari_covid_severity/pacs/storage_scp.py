"""The storage SCP of the listener and of C-MOVE, and the transfer syntaxes that it accepts."""

import ssl
import threading
from collections.abc import Callable, Collection
from typing import cast

from pydicom import uid
from pynetdicom import build_context, evt
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import uid_to_service_class

from ..errors import PacsError
from . import pynetdicom_compat as compat

STATUS_SUCCESS, STATUS_OUT_OF_RESOURCES, STATUS_CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
NATIVE_SYNTAXES = [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
LOSSLESS_SYNTAXES = [
    *NATIVE_SYNTAXES,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
]
LOSSY_SYNTAXES = [
    uid.JPEGBaseline8Bit,
    uid.JPEGExtended12Bit,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
]
_REJECTION_REASONS = {3: "its calling AE title is not allowed", 7: "the called AE title is wrong"}


class StorageScp:
    """Accepts C-STORE and C-ECHO in background threads until it is closed.

    Args:
        address: Host and port to bind. Port 0 selects a free one, which `port` then holds.
        ae_title: The called AE title that is required.
        allowed_ae_titles: The calling AE titles that are accepted.
        store_object: Called with each object as a DICOM file; returns the C-STORE status.
        tls_context: Server context, or None for plain TCP.
        timeout: Seconds after which an idle connection is closed.
        on_activity: Called whenever data has been received.
        log_warning: Called with a message for each rejected connection.

    Raises:
        PacsError: If `address` cannot be bound.
    """

    def __init__(
        self,
        address: tuple[str, int],
        ae_title: str,
        allowed_ae_titles: Collection[str],
        store_object: Callable[[bytes], int],
        *,
        tls_context: ssl.SSLContext | None,
        timeout: float,
        on_activity: Callable[[], None] = lambda: None,
        log_warning: Callable[[str], None] = lambda _: None,
    ) -> None:
        def log_rejection(event: evt.Event) -> None:
            requestor, response = event.assoc.requestor, event.assoc.acceptor.primitive
            reason = _REJECTION_REASONS.get(getattr(response, "diagnostic", 0), "it is unsupported")
            log_warning(f"Refused {requestor.ae_title!a} at {requestor.address}: {reason}.")

        ae = compat.create_application_entity(ae_title, timeout)
        ae.require_calling_aet, ae.require_called_aet = list(allowed_ae_titles), True
        handlers: list[evt.EventHandlerType] = [
            (evt.EVT_CONN_OPEN, compat.limit_connection, [timeout, on_activity]),
            (evt.EVT_REQUESTED, _support_proposed_contexts),
            (evt.EVT_REJECTED, log_rejection),
            (evt.EVT_C_STORE, lambda event: store_object(event.encoded_dataset())),
        ]
        try:
            self._server = compat.BoundedServer(ae, address, tls_context, handlers, log_warning)
        except (OSError, OverflowError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "there is no such address or port"
            raise PacsError(f"Cannot listen on {address[0]}, port {address[1]}: {cause}.") from None
        self.port: int = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        """Stop listening, and close every open connection."""
        self._server.shutdown()


def _support_proposed_contexts(event: evt.Event) -> None:
    """Accept any storage SOP class, preferring lossless syntaxes in the requestor's order."""
    lossless_syntaxes: dict[uid.UID, list[uid.UID]] = {}
    request = cast(A_ASSOCIATE, event.assoc.requestor.primitive)
    for context in request.presentation_context_definition_list:
        sop_class = cast(uid.UID, context.abstract_syntax)
        is_storage = uid_to_service_class(sop_class) is StorageServiceClass
        if is_storage or sop_class == compat.VERIFICATION_UID:
            proposed = (syntax for syntax in context.transfer_syntax if syntax in LOSSLESS_SYNTAXES)
            lossless_syntaxes.setdefault(sop_class, []).extend(proposed)
    event.assoc.acceptor.supported_contexts = [
        build_context(sop_class, [*syntaxes, *NATIVE_SYNTAXES, *LOSSY_SYNTAXES])
        for sop_class, syntaxes in lossless_syntaxes.items()
    ] or [build_context(compat.VERIFICATION_UID)]
