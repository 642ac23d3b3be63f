"""The configured servers, in pacs.json, and their secrets, which are never written there."""

import ipaddress
import json
import os
import re
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from ..errors import PacsError
from ..filesystem import get_data_directory, write_json
from .limits import DEFAULT_AE_TITLE, IDLE_TIMEOUT_SECONDS

_KEYRING_SERVICE = "napari-covid-severity"
_URL_FORMS = "https://HOST/PATH for DICOMweb, or dicom://AE@HOST:PORT (dicoms:// with TLS)"


@dataclass(frozen=True, kw_only=True)
class Server:
    """The connection settings of a PACS.

    Attributes:
        name: The user's name for the server.
        url: `http(s)://HOST/PATH` for DICOMweb, or `dicom(s)://AE@HOST:PORT` for DIMSE.
        own_title: The calling AE title.
        move_port: Local port that receives a C-MOVE. None retrieves with C-GET.
        move_from: AE title that delivers a C-MOVE, if it is not the server's.
        user: User name. With one the secret is a password, and without one a token.
        ca_file: PEM file of the only trusted authorities. None trusts the system's.
        certificate: This computer's PEM certificate.
        key: Its PEM private key, unless `certificate` contains it.
        timeout: Seconds for which the server may be idle.
        in_keyring: Whether `save_secret` has stored a secret for it.
    """

    name: str
    url: str
    own_title: str = DEFAULT_AE_TITLE
    move_port: int | None = None
    move_from: str | None = None
    user: str | None = None
    ca_file: str | None = None
    certificate: str | None = None
    key: str | None = None
    timeout: float = IDLE_TIMEOUT_SECONDS
    in_keyring: bool = False

    def __post_init__(self) -> None:
        # The name is not quoted: it may be a URL with a secret, given in the wrong position.
        if not re.fullmatch(r"\w[\w .-]{0,39}", self.name):
            raise PacsError("A server's name is up to 40 letters, digits, spaces, dots or dashes.")
        _validate_url(self.url)
        for title in (self.own_title, self.move_from, None if self.is_dicomweb else self.ae_title):
            if title is not None:
                validate_ae_title(title)
        if (self.ca_file or self.certificate) and not self.is_encrypted:
            raise PacsError("Certificates need an address that starts with https:// or dicoms://.")
        if self.key and not self.certificate:
            raise PacsError("A key needs its certificate.")
        if (port := self.move_port) is not None and (self.is_dicomweb or not 0 < port < 2**16):
            raise PacsError(f"C-MOVE needs a dicom:// server and a port from 1 to 65535: {port}.")
        if self.move_port and self.is_encrypted and not self.certificate:
            raise PacsError("With TLS, C-MOVE needs a certificate for this computer.")
        if not 0 < self.timeout <= 3600:
            raise PacsError(f"timeout is {self.timeout:g} s; expected above 0 and at most 3600.")

    @property
    def is_dicomweb(self) -> bool:
        return urlsplit(self.url).scheme in ("http", "https")

    @property
    def is_encrypted(self) -> bool:
        return urlsplit(self.url).scheme in ("https", "dicoms")

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or 0

    @property
    def ae_title(self) -> str:
        """The called AE title."""
        return unquote(urlsplit(self.url).username or "")

    @property
    def secret_variable(self) -> str:
        """The environment variable that may hold the secret."""
        return f"COVID_SEVERITY_{_normalize_name(self.name)}_{'PASSWORD' if self.user else 'TOKEN'}"

    def get_secret(self) -> str | None:
        """Return the password or token, from the environment or else the keyring.

        Raises:
            PacsError: If a required secret is missing, or cannot be sent safely.
        """
        secret = os.environ.get(self.secret_variable, "").strip("\r\n")
        if not secret and self.in_keyring:
            with _open_keyring() as keyring:
                secret = keyring.get_password(_KEYRING_SERVICE, self._keyring_account)
        if not secret and (self.user or self.in_keyring):
            raise PacsError(
                f"{self.name} needs a password or token. Set {self.secret_variable}, or run: "
                f'covid-severity pacs login "{self.name}"'
            )
        if secret:
            self._validate_secret(secret)
        return secret or None

    def _validate_secret(self, secret: str) -> None:
        if not self.is_encrypted and not _is_loopback(self.host):
            raise PacsError(
                f"A password or token is never sent unencrypted. Give {self.name} an address that "
                "starts with https:// or dicoms://."
            )
        if not secret.isprintable() or not (self.user or re.fullmatch(r"[!-~]+", secret)):
            raise PacsError(f"The secret for {self.name} holds a character that cannot be sent.")

    @property
    def _keyring_account(self) -> str:
        """Includes the URL, so that an edited pacs.json cannot send the secret elsewhere."""
        return f"{self.name} {self.user or 'token'} {self.url}"


def validate_ae_title(ae_title: str) -> None:
    """Raise `PacsError` unless `ae_title` is a valid DICOM AE value."""
    # The value is not quoted: it may come from a URL that holds a token.
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", ae_title) or not ae_title.strip():
        raise PacsError("An AE title is 1 to 16 ASCII characters, without a backslash.")


def add_server(name: str, url: str, **options: Any) -> Server:
    """Save a server's settings, without connecting to it, and return them.

    Args:
        name: The user's name for the server. Adding a name again replaces its options.
        url: `http(s)://HOST/PATH` for DICOMweb, or `dicom(s)://AE@HOST:PORT` for DIMSE.
        **options: The other fields of `Server`.
    """
    for option in ("ca_file", "certificate", "key"):
        if options.get(option):
            path = Path(options[option]).expanduser().absolute()
            if not path.is_file():
                raise PacsError(f"There is no file {path}.")
            options[option] = str(path)
    server = Server(name=name.strip(), url=url.strip().rstrip("/"), **options)
    with _edit_servers() as servers:
        for existing in servers.values():
            if _normalize_name(existing.name) != _normalize_name(server.name):
                continue
            if existing._keyring_account != server._keyring_account:  # they would share a secret
                raise PacsError(f"There is a server {existing.name} already. Remove it first.")
            server = replace(server, in_keyring=existing.in_keyring)
        servers[server.name] = server
    return server


def list_servers() -> list[Server]:
    """Return the saved servers, in the order in which they were added."""
    path = _get_settings_path()
    try:
        return [Server(**fields) for fields in json.loads(path.read_bytes())["servers"]]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError, AttributeError, PacsError):
        raise PacsError(f"The list of servers is damaged. Repair or delete {path}.") from None


def server_named(name: str | Server) -> Server:
    """Return the saved server called `name`. A `Server` is returned unchanged."""
    if isinstance(name, Server):
        return name
    servers = {server.name: server for server in list_servers()}
    if name not in servers:
        hint = f"These are known: {', '.join(servers)}. " if servers else ""
        raise PacsError(f"No server has that name. {hint}Add one with: covid-severity pacs add")
    return servers[name]


def remove_server(name: str) -> None:
    """Delete the server called `name`, and its secret in the keyring."""
    with _edit_servers() as servers:
        server = servers.pop(server_named(name).name)
    if server.in_keyring:
        with suppress(PacsError), _open_keyring() as keyring:
            keyring.delete_password(_KEYRING_SERVICE, server._keyring_account)


def save_secret(name: str, secret: str) -> None:
    """Store `secret`, the password or token of the server called `name`, in the system keyring."""
    with _edit_servers() as servers:
        server = server_named(name)
        server._validate_secret(secret)
        with _open_keyring() as keyring:
            keyring.set_password(_KEYRING_SERVICE, server._keyring_account, secret)
        servers[name] = replace(server, in_keyring=True)


def _validate_url(url: str) -> None:
    """Raise `PacsError` without quoting `url`, which may contain a secret."""
    try:
        parts = urlsplit(url)
        port, is_dicomweb = parts.port, parts.scheme in ("http", "https")
    except ValueError:
        raise PacsError(f"Expected {_URL_FORMS}.") from None
    if parts.password is not None or parts.query or (is_dicomweb and "@" in parts.netloc):
        raise PacsError(
            "An address must not contain a user, password or token. Give the user separately, and "
            "keep the secret in the environment or the keyring."
        )
    is_dimse = parts.scheme in ("dicom", "dicoms") and parts.username and port and not parts.path
    has_host = re.fullmatch(r"[\w:-]{1,63}(\.[\w:-]{1,63})*\.?", parts.hostname or "")
    if not (is_dicomweb or is_dimse) or not has_host or parts.fragment or not url.isprintable():
        raise PacsError(f"Expected {_URL_FORMS}.")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _normalize_name(name: str) -> str:
    return re.sub(r"\W", "_", name).upper()


def _get_settings_path() -> Path:
    return get_data_directory() / "pacs.json"


@contextmanager
def _edit_servers() -> Generator[dict[str, Server]]:
    path = _get_settings_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        servers = {server.name: server for server in list_servers()}
        yield servers
        write_json(path, {"servers": [asdict(server) for server in servers.values()]})


@contextmanager
def _open_keyring() -> Generator[ModuleType]:
    import keyring.errors

    try:
        yield keyring
    except keyring.errors.KeyringError:
        raise PacsError(
            "The system's keyring is missing or locked. Unlock it, or put the secret in the "
            "environment."
        ) from None
