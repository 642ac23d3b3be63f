"""TLS 1.2 or later, for both protocols. Verification cannot be disabled."""

import ssl
from pathlib import Path

from ..errors import PacsError

type OptionalPath = str | Path | None


def create_client_context(
    ca_file: OptionalPath, certificate: OptionalPath, key: OptionalPath
) -> ssl.SSLContext:
    """Create the context for outgoing connections.

    Args:
        ca_file: PEM file of the only trusted authorities. None trusts the system's.
        certificate: PEM client certificate, for mutual TLS.
        key: PEM private key, unless `certificate` contains it.
    """
    return _create_context(ssl.Purpose.SERVER_AUTH, ca_file, certificate, key)


def create_server_context(
    ca_file: OptionalPath, certificate: OptionalPath, key: OptionalPath
) -> ssl.SSLContext:
    """Create the context for incoming connections.

    Args:
        ca_file: PEM file of an authority. If given, clients need a certificate that it signed.
        certificate: PEM server certificate.
        key: PEM private key, unless `certificate` contains it.
    """
    context = _create_context(ssl.Purpose.CLIENT_AUTH, ca_file, certificate, key)
    if ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_tls_error(server_name: str, cause: BaseException | None) -> PacsError:
    """Describe a failed handshake with `server_name`, from the `cause` if it is known."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return PacsError(
            f"The certificate of {server_name} is not trusted: {cause.verify_message.rstrip('.')}. "
            "If the hospital has its own authority, add the server again with --ca-file."
        )
    return PacsError(
        f"The TLS handshake with {server_name} failed. It may not use TLS on that port, or may "
        "require a certificate from this computer."
    )


def _create_context(
    purpose: ssl.Purpose, ca_file: OptionalPath, certificate: OptionalPath, key: OptionalPath
) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(purpose, cafile=ca_file)
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # or OpenSSL would prompt
    except OSError:
        raise PacsError(
            "A certificate or key cannot be read. They must be PEM files, and the key must match "
            "the certificate and have no passphrase."
        ) from None
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context
