"""Where a server is, and how gRPC is set up to reach it."""

import functools
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from nnhal.hal.address import is_local
from nnhal.hal.errors import invalid, require

File: TypeAlias = str | os.PathLike[str]
Metadata: TypeAlias = tuple[tuple[str, str], ...]

TRANSPORTS = ("auto", "shm", "tcp", "grpc")

# A lost server is noticed within the sum of these two. The server permits pings this frequent.
_PING_AFTER_MS, _PING_TIMEOUT_MS = 4000, 5000

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_time_ms", _PING_AFTER_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),  # each channel has its own connection, and so its own replica
    ("grpc.enable_retries", 0),  # which would keep a copy of every request
]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """PEM files, read anew for each connection so that they can be renewed."""

    ca: File | None = None  # signs the server's certificate; None trusts the public authorities
    cert: File | None = None  # this client's own, for mutual TLS
    key: File | None = None
    server_name: str | None = None  # the name in the server's certificate, if it is not the target's host

    def credentials(self) -> grpc.ChannelCredentials:
        require(bool(self.cert) == bool(self.key), "a client certificate and its key go together")
        return grpc.ssl_channel_credentials(*map(_read_pem, (self.ca, self.key, self.cert)))

    def context(self) -> ssl.SSLContext:
        """The same trust, for a direct channel."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.ca) if self.ca else context.load_default_certs()
        if self.cert:
            context.load_cert_chain(self.cert, self.key)
        return context


@dataclass(frozen=True)
class Endpoint:
    target: str
    token: str | None = field(default=None, repr=False)
    # None is TLS when a token would otherwise leave this machine in clear.
    tls: Tls | bool | None = None
    transport: str = ""  # one of TRANSPORTS; empty takes NNHAL_TRANSPORT, or else "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "transport", self.transport or os.environ.get("NNHAL_TRANSPORT") or "auto")
        require(
            self.transport in TRANSPORTS,
            f"the transport is one of {', '.join(TRANSPORTS)}, got {self.transport!r}",
        )
        require(
            self.token is None or re.fullmatch(r"[!-~]{1,4096}", self.token.strip()),
            "a token is one word of printable ASCII",
        )
        require(
            isinstance(self.tls, Tls | bool | None), f"tls takes a Tls, True, False or None, got {self.tls!r}"
        )

    @functools.cached_property
    def metadata(self) -> Metadata:
        """Sent with every call."""
        return (("authorization", f"Bearer {self.token.strip()}"),) if self.token else ()

    @property
    def encrypted(self) -> bool:
        return bool(self.token and not is_local(self.target)) if self.tls is None else bool(self.tls)

    @property
    def host(self) -> str:
        """Empty if the target is not a HOST:PORT."""
        match = re.fullmatch(r"(?:dns:///)?(?:\[(.+)]|(?!unix:)([^:/]+))(?::\d+)?", self.target)
        return (match[1] or match[2]) if match else ""

    def channel(self, api: Any = grpc) -> Any:
        """A new channel of `grpc` or of `grpc.aio`."""
        options: list[tuple[str, int | str]] = [*CHANNEL_OPTIONS]
        if is_local(self.target):
            options.append(("grpc.enable_http_proxy", 0))  # or $https_proxy would take it off the machine
        if not self.encrypted:
            return api.insecure_channel(self.target, options)
        tls = self.tls if isinstance(self.tls, Tls) else Tls()
        if tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        return api.secure_channel(self.target, tls.credentials(), options)


def _read_pem(file: File | None) -> bytes | None:
    try:
        return Path(file).read_bytes() if file else None
    except OSError as error:
        raise invalid(f"cannot read a TLS file: {error}") from None
