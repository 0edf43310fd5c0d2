"""Who may call: bearer tokens, TLS and client certificates, from files that may change while serving."""

import asyncio
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.address import is_local
from nnhal.hal.errors import invalid
from nnhal.server.settings import Settings
from nnhal.server.tls import TlsFiles
from nnhal.server.tokens import TokensFile, fingerprint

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
        self._tokens = TokensFile(Path(settings.tokens)) if settings.tokens else None
        self._tls = TlsFiles(settings) if settings.tls_cert else None
        if self._tokens:
            self._tokens.log_faults()

    def credentials(self) -> grpc.ServerCredentials | None:
        return self._tls.credentials() if self._tls else None

    def ssl_context(self) -> ssl.SSLContext | None:
        return self._tls.context if self._tls else None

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
        while self._tokens or self._tls:
            await asyncio.sleep(_RELOAD_SECONDS)
            if self._tls:
                self._tls.reload()
            if self._tokens and self._tokens.reload():
                on_new_tokens()


def refuse_exposure(settings: Settings) -> None:
    """Off loopback, callers must be authenticated and their traffic encrypted."""
    steps = {}
    if not (settings.tokens or settings.tls_client_ca):
        steps["authentication"] = _MAKE_TOKEN, "--tokens tokens"
    if not (settings.tls_cert or settings.behind_tls_proxy):
        steps["TLS"] = _MAKE_CERTIFICATE, "--tls-cert cert.pem --tls-key key.pem"
    exposed = [each for each in (settings.listen, settings.direct_address) if each and not is_local(each)]
    if steps and exposed:
        commands, flags = zip(*steps.values(), strict=True)
        lines = [
            f"other machines can reach {exposed[0]}, so it needs {' and '.join(steps)}. Run:",
            *(f"  {command}" for command in commands),
            "and start again with:",
            f"  {' '.join(flags)}",
            *(["If a proxy in front ends TLS, pass --behind-tls-proxy instead."] if "TLS" in steps else []),
        ]
        raise invalid("\n".join(lines))
