"""The gRPC server around a device: listening, readiness and draining."""

import asyncio
import contextlib
import dataclasses
import socket
import time
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import require
from nnhal.server.access import Access
from nnhal.server.device.device import Device
from nnhal.server.device.models.repository import find_named_models, version_of
from nnhal.server.process import host
from nnhal.server.rpc.burst import BurstServicer
from nnhal.server.rpc.channels.listener import Listener
from nnhal.server.rpc.device import DeviceServicer
from nnhal.server.rpc.discovery import HealthServicer, ReflectionServicer
from nnhal.server.rpc.executions import (
    ExecutionServicer,
    FencedExecutionCallbackServicer,
    PreparedModelServicer,
)
from nnhal.server.rpc.fence import FenceServicer
from nnhal.server.rpc.kserve.servicer import KServeServicer
from nnhal.server.rpc.routing import Router, Servicer, window_bytes
from nnhal.server.rpc.session import SessionServicer
from nnhal.server.rpc.storage import BufferServicer, MemoryServicer
from nnhal.server.rpc.unix_socket import listening_at
from nnhal.server.settings import MB, Settings

SERVICERS: list[type[Servicer]] = [
    DeviceServicer,
    PreparedModelServicer,
    BurstServicer,
    ExecutionServicer,
    FencedExecutionCallbackServicer,
    BufferServicer,
    MemoryServicer,
    FenceServicer,
    SessionServicer,
]
# Streams that have been silent for this long while draining have nothing more to send.
_QUIET_SECONDS = 0.3
# When no call has come for this long, none is waiting inside gRPC either.
_LULL_SECONDS = 0.1
_LAST_CALL_SECONDS = 2.0  # for which a draining server still takes calls that come without a lull
_TICK_SECONDS = 0.02


class Server:
    """Made and used on a running event loop."""

    def __init__(self, settings: Settings) -> None:
        # A message exists several times over while it is received and parsed.
        most = max(host.memory_bytes() // 32 // MB, 4)
        self.settings = dataclasses.replace(settings, max_message_mb=min(settings.max_message_mb, most, 2047))
        self.address = ""
        self._access = Access(settings)
        self.device = Device(self.settings)
        self._draining = asyncio.Event()
        self._router = Router(self.device, self._access)
        kinds: list[type[Servicer]] = [*SERVICERS, KServeServicer, HealthServicer, ReflectionServicer]
        services = [kind.service for kind in kinds]
        self._health = HealthServicer([service.full_name for service in services])
        self._kserve = KServeServicer(self.device, self._draining, lambda: self._health.ready)
        self._grpc = grpc.aio.server(options=_grpc_options(self.settings))
        self._channels = Listener(self.device, self._router, self._access)
        servicers = [kind(self.device, self._draining) for kind in SERVICERS if kind is not SessionServicer]
        servicers.append(SessionServicer(self.device, self._draining, self._channels))
        for servicer in (*servicers, self._kserve, self._health, ReflectionServicer(services)):
            self._router.add(self._grpc, servicer)
        self._probed: grpc.aio.Server | None = None
        self._socket_files = contextlib.ExitStack()
        self._reloading = asyncio.create_task(self._access.keep_current(self._router.end_revoked_streams))

    async def start(self) -> None:
        """Returns once the named models are loaded and the server reports itself ready."""
        settings = self.settings
        named = find_named_models(settings)
        self._kserve.catalog.versions = {name: version_of(name, path) for name, path in named.items()}
        self.address = self._bind(self._grpc, settings.listen, self._access.credentials())
        self._kserve.listening_on(self.address)
        if settings.direct_listen != "off":
            self._channels.listen_on_host()
        if settings.direct_address:
            with _listening_on(settings.direct_address) as (name, port):
                self._channels.listen_on_tcp(name, port)
        if settings.health_listen:
            await self._serve_probes(_on_loopback(settings.health_listen))
        if settings.metrics_listen:
            from nnhal.server.rpc.metrics import serve_metrics

            with _listening_on(_on_loopback(settings.metrics_listen)) as (name, port):
                serve_metrics(name.strip("[]"), port, self.device, self._router)
        await self._grpc.start()
        for name, path in named.items():
            await self.device.publish(name, path)
        self.device.ready = True
        self._health.report(ready=True)

    def summary(self) -> dict[str, object]:
        return {
            "address": self.address,
            "direct_port": self._channels.port,
            "tls": bool(self.settings.tls_cert),
            "authenticated": bool(self.settings.tokens or self.settings.tls_client_ca),
            "threads": self.device.scheduler.cores,
            "memory_mb": self.device.ledger.limit // MB,
            "max_message_mb": self.settings.max_message_mb,
        }

    async def drain(self) -> None:
        """Fails readiness, asks clients to move, and waits for the work that they have sent."""
        self._health.report(ready=False)
        await asyncio.sleep(self.settings.drain_delay)
        self._draining.set()
        timeout = self.settings.drain_timeout
        last_call = min(_LAST_CALL_SECONDS, timeout / 2)
        asyncio.get_running_loop().call_later(last_call, self._router.stop_admitting)
        endings = [self._stop_in_a_lull(), _until_unchanged(self._progress, _QUIET_SECONDS)]
        await asyncio.wait(map(asyncio.create_task, endings), timeout=timeout, return_when="FIRST_COMPLETED")

    def close(self) -> None:
        """Connections end with the process: that gives calls UNAVAILABLE, where gRPC would cancel them."""
        self._reloading.cancel()
        self._socket_files.close()
        self.device.close()

    async def _stop_in_a_lull(self) -> None:
        """Closes the port and sends GOAWAY. gRPC then cancels every call that it has not yet handed over."""
        await _until_unchanged(lambda: self._router.arrivals, _LULL_SECONDS)
        await self._grpc.stop(self.settings.drain_timeout)

    def _progress(self) -> object:
        """Changes for as long as there is work."""
        if self._router.calls_in_flight or self._router.unsent_replies or self.device.scheduler.waiting:
            return time.monotonic()
        return [model.last_finished for model in self.device.statistics.models.values()]

    async def _serve_probes(self, address: str) -> None:
        """Kubernetes and HAProxy probe in clear, and with no certificate."""
        self._probed = grpc.aio.server(
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4096)]
        )
        Router(self.device, self._access).add(self._probed, self._health)
        self._bind(self._probed, address)
        await self._probed.start()

    def _bind(
        self, server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None = None
    ) -> str:
        """The address, with the port that was chosen."""

        def add_port(place: str) -> int:
            return (
                server.add_secure_port(place, credentials) if credentials else server.add_insecure_port(place)
            )

        if address.startswith("unix:"):
            path = Path(urllib.parse.unquote(address.removeprefix("unix:")))
            with _explaining(address):
                self._socket_files.enter_context(listening_at(path, add_port))
            return address
        with _listening_on(address) as (name, port):
            # gRPC would only say that it failed, and not why.
            family, _, _, _, place = socket.getaddrinfo(name.strip("[]"), port, type=socket.SOCK_STREAM)[0]
            socket.create_server(place, family=family).close()
            return f"{name}:{add_port(address)}"


async def _until_unchanged(observe: Callable[[], object], seconds: float) -> None:
    """Counts ticks rather than time, so that a stalled process does not pass for a quiet one."""
    ticks, seen = 0, observe()
    while ticks * _TICK_SECONDS < seconds:
        await asyncio.sleep(_TICK_SECONDS)
        before, seen = seen, observe()
        ticks = ticks + 1 if seen == before else 0


def _on_loopback(address: str) -> str:
    return f"127.0.0.1:{address}" if address.isdecimal() else address


@contextlib.contextmanager
def _listening_on(address: str) -> Iterator[tuple[str, int]]:
    name, _, port = address.rpartition(":")
    require(
        name and port.isdecimal() and int(port) < 65_536, f"expected HOST:PORT to listen on, got {address!r}"
    )
    with _explaining(address):
        yield name, int(port)


@contextlib.contextmanager
def _explaining(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        reason = (getattr(error, "strerror", None) or "it cannot be bound").partition(" (")[0]
        raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, f"cannot listen on {address}: {reason}") from error


def _grpc_options(settings: Settings) -> list[tuple[str, int]]:
    # gRPC cancels calls once too many wait to be handed over. So a connection may open enough to be told of
    # --max-calls, its client holds back any more, and there is room for several such connections.
    streams = min(settings.max_calls + 1024, 2**28)
    backlog = max(4 * streams, 65_536)
    return [
        ("grpc.max_concurrent_streams", streams),
        ("grpc.http.overload_protection", 0),  # it counts ended calls too, and so refuses clients that comply
        ("grpc.server.max_pending_requests", backlog),
        ("grpc.server.max_pending_requests_hard_limit", backlog),
        ("grpc.server_max_unrequested_time_in_server", 86_400),  # seconds; calls have their own deadlines
        ("grpc.so_reuseport", 0),  # a second server on the port must fail, not share its calls
        ("grpc.max_receive_message_length", settings.max_message_mb * MB),
        ("grpc.max_allowed_incoming_connections", settings.max_connections),
        ("grpc.max_send_message_length", -1),
        # Left to tune itself, the window grows until calls that wait their turn arrive whole.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", window_bytes(settings)),
        ("grpc.http2.max_frame_size", MB),
        ("grpc.keepalive_time_ms", 10_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 20_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # clients ping every 4 s
    ]
