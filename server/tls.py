"""The server's certificate and its clients' authorities, from files that may change while serving."""

import contextlib
import logging
import os
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from nnhal.hal.errors import invalid
from nnhal.server.process.host import anonymous_file
from nnhal.server.settings import Settings

log = logging.getLogger("nnhal")


class TlsFiles:
    """A faulty certificate leaves the last good one in use. Faulty authorities admit nobody."""

    def __init__(self, settings: Settings) -> None:
        self._identity = _Watched(
            [settings.tls_key, settings.tls_cert], _check_identity, "keeping the previous certificate"
        )
        self._authorities = None
        if settings.tls_client_ca:
            self._authorities = _Watched(
                [settings.tls_client_ca], _check_authorities, "refusing new connections"
            )
        self._changed = False
        self.context = self._context()  # for direct channels

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            self._configuration(),
            self._take_change,  # type: ignore[arg-type]  # None keeps the configuration
            self._authorities is not None,
        )

    def reload(self) -> None:
        for files in (self._identity, self._authorities):
            if files and files.reload():
                self._changed, self.context = True, self._context()

    def _take_change(self) -> grpc.ServerCertificateConfiguration | None:
        changed, self._changed = self._changed, False
        return self._configuration() if changed else None

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        key, certificate = self._identity.contents
        authorities = self._authorities
        roots = authorities.contents[0] if authorities and not authorities.fault else None
        return grpc.ssl_server_certificate_configuration([(key, certificate)], roots)

    def _context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # a resumed session would skip the check of its certificate
        context.options |= ssl.OP_NO_TICKET
        with _as_file(b"\n".join(self._identity.contents)) as path:
            context.load_cert_chain(path)
        if authorities := self._authorities:
            context.verify_mode = ssl.CERT_REQUIRED
            if not authorities.fault:
                with _as_file(authorities.contents[0]) as path:
                    context.load_verify_locations(path)
        return context


@contextlib.contextmanager
def _as_file(contents: bytes) -> Iterator[str]:
    """The ssl module reads keys only from paths, and the files may have changed since they were checked."""
    with os.fdopen(anonymous_file("nnhal-tls"), "w+b", buffering=0) as file:
        file.write(contents)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"


class _Watched:
    """Files that go together: their last good contents, and what is wrong with them now."""

    def __init__(self, files: list[str], check: Callable[..., None], consequence: str) -> None:
        self._files = files
        self._check = check
        self._consequence = consequence
        self.contents: list[bytes] = []
        self.fault = self._load()
        if self.fault:
            raise invalid(self.fault)

    def reload(self) -> bool:
        """Says whether the contents or the fault have changed."""
        before = self.contents, self.fault
        self.fault = self._load()
        if (self.contents, self.fault) == before:
            return False
        if self.fault:
            log.error("%s: %s", self._consequence, self.fault)
        else:
            log.info("reloaded %s", ", ".join(self._files))
        return True

    def _load(self) -> str | None:
        try:
            if (contents := [Path(file).read_bytes() for file in self._files]) != self.contents:
                self._check(*self._files)  # gRPC would ignore faulty files, and not say why
                self.contents = contents
        except (OSError, ValueError) as error:
            return f"cannot use {', '.join(self._files)}: {error}"
        return None


def _check_identity(key: str, certificate: str) -> None:
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")


def _check_authorities(file: str) -> None:
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trial.load_verify_locations(file)
    if not trial.cert_store_stats()["x509"]:  # as with a revocation list
        raise ValueError("it holds no certificate")
