"""Who may call: bearer tokens, TLS and client certificates, from files that may change while serving."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.address import is_local
from nnhal.hal.errors import invalid
from nnhal.server.settings import Settings
from nnhal.server.tokens import fingerprint, parse_tokens

log = logging.getLogger("nnhal")

T = TypeVar("T")

_RELOAD_SECONDS = 1.0
_MAKE_TOKEN = "(umask 077; nnhal token alice --tokens tokens > alice.token)"
_MAKE_CERTIFICATE = (
    "openssl req -x509 -newkey rsa:2048 -nodes -days 365 -keyout key.pem -out cert.pem"
    ' -subj /CN=nnhal -addext "subjectAltName=DNS:$(hostname),DNS:localhost"'
)


class UnauthenticatedError(HalError):
    def __init__(self, message: str) -> None:
        super().__init__(ErrorStatus.INVALID_ARGUMENT, message)


class Access:
    def __init__(self, settings: Settings) -> None:
        refuse_exposure(settings)
        self._settings = settings
        self._tokens = self._certificates = None
        if settings.tokens:
            self._tokens = _TokensFile(Path(settings.tokens))
        if settings.tls_cert:
            files = [settings.tls_cert, settings.tls_key, settings.tls_client_ca]
            self._certificates = _Watched([file for file in files if file], self._configure_tls)

    def credentials(self) -> grpc.ServerCredentials | None:
        if not (certificates := self._certificates):
            return None
        return grpc.dynamic_ssl_server_credentials(
            certificates.value,
            certificates.take_change,  # type: ignore[arg-type]  # None keeps the certificate
            bool(self._settings.tls_client_ca),
        )

    def identify(self, context: "grpc.aio.ServicerContext[Any, Any]", metadata: dict[str, Any]) -> str:
        """The caller's name: the token's if tokens are in use, or else the certificate's."""
        if self._tokens:
            scheme, _, token = metadata.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                raise UnauthenticatedError("the server needs a bearer token: pass token= or set NNHAL_TOKEN")
            if not (name := self._tokens.names.get(fingerprint(token))):
                raise UnauthenticatedError("the server does not know this token")
            return name
        if self._settings.tls_client_ca:
            peer = context.auth_context()
            for each in peer.get("x509_common_name") or peer.get("x509_subject_alternative_name") or ():
                return each.decode(errors="backslashreplace")
            raise UnauthenticatedError("the client's certificate names nobody")
        return ""

    async def keep_current(self, on_new_tokens: Callable[[], None]) -> None:
        while self._tokens or self._certificates:
            await asyncio.sleep(_RELOAD_SECONDS)
            if self._certificates:
                self._certificates.reload()
            if self._tokens and self._tokens.reload():
                on_new_tokens()

    def _configure_tls(
        self, certificate: bytes, key: bytes, client_ca: bytes | None = None
    ) -> grpc.ServerCertificateConfiguration:
        # gRPC would take a key that does not match, as in the middle of a renewal, and not say why it fails.
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_cert_chain(self._settings.tls_cert, self._settings.tls_key, password="")
        if client_ca is not None:
            trial.load_verify_locations(self._settings.tls_client_ca)
        return grpc.ssl_server_certificate_configuration([(key, certificate)], client_ca)


def refuse_exposure(settings: Settings) -> None:
    """Off loopback, callers must be authenticated and their traffic encrypted."""
    steps = {}
    if not (settings.tokens or settings.tls_client_ca):
        steps["authentication"] = _MAKE_TOKEN, "--tokens tokens"
    if not (settings.tls_cert or settings.behind_tls_proxy):
        steps["TLS"] = _MAKE_CERTIFICATE, "--tls-cert cert.pem --tls-key key.pem"
    if steps and not is_local(settings.listen):
        commands, flags = zip(*steps.values(), strict=True)
        lines = [
            f"other machines can reach {settings.listen}, so it needs {' and '.join(steps)}. Run:",
            *(f"  {command}" for command in commands),
            "and start again with:",
            f"  {' '.join(flags)}",
            *(["If a proxy in front ends TLS, pass --behind-tls-proxy instead."] if "TLS" in steps else []),
        ]
        raise invalid("\n".join(lines))


class _TokensFile:
    """Admits the tokens on the file's sound lines as last read, and so nobody while it cannot be read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._contents: bytes | None = None
        self.names: dict[str, str] = {}
        if faults := self._load():
            raise invalid(f"cannot use {path}: {faults[0]}")

    def reload(self) -> bool:
        before = self._contents
        faults = self._load()
        if changed := self._contents != before:
            log.info("reloaded %s", self._path)
            if faults:
                log.error("%s admits %d tokens, as %s", self._path, len(self.names), "; ".join(faults[:10]))
        return changed

    def _load(self) -> list[str]:
        """The faults, if the contents are new."""
        try:
            contents = self._path.read_bytes()
        except OSError as error:
            self._contents, self.names = None, {}
            return [f"it cannot be read: {error.strerror}"]
        if contents == self._contents:
            return []
        self._contents = contents
        self.names, faults = parse_tokens(contents)
        return faults


class _Watched(Generic[T]):
    """A value made from files. While they are unreadable or faulty, the last good value stays."""

    def __init__(self, files: list[str], make: Callable[..., T]) -> None:
        self._files = files
        self._make = make
        self._changed = False
        self._complaint = ""
        self._contents: list[bytes] = []
        self._load()

    def reload(self) -> bool:
        try:
            changed, self._complaint = self._load(), ""
        except HalError as error:
            if error.message != self._complaint:
                log.error("keeping the previous contents: %s", error.message)
            changed, self._complaint = False, error.message
        if changed:
            self._changed = True
            log.info("reloaded %s", ", ".join(self._files))
        return changed

    def take_change(self) -> T | None:
        changed, self._changed = self._changed, False
        return self.value if changed else None

    def _load(self) -> bool:
        try:
            if (contents := [Path(file).read_bytes() for file in self._files]) == self._contents:
                return False
            self.value, self._contents = self._make(*contents), contents
        except (OSError, ValueError) as error:
            raise invalid(f"cannot use {', '.join(self._files)}: {error}") from None
        return True
