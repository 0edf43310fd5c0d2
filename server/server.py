"""The gRPC server around a device: listening, readiness and draining."""

import asyncio
import logging
import socket
import time
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid
from nnhal.server.device.device import Device
from nnhal.server.named_models import find_named_models, publish_all
from nnhal.server.rpc.burst import BurstServicer
from nnhal.server.rpc.device import DeviceServicer
from nnhal.server.rpc.executions import (
    ExecutionServicer,
    FencedExecutionCallbackServicer,
    PreparedModelServicer,
)
from nnhal.server.rpc.fence import FenceServicer
from nnhal.server.rpc.routing import Context, Router, Servicer
from nnhal.server.rpc.session import SessionServicer
from nnhal.server.rpc.storage import BufferServicer, MemoryServicer
from nnhal.server.settings import MB, Settings

log = logging.getLogger("nnhal")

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


class Server:
    """Made and used on a running event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = Device(settings)
        self.address = ""
        self._draining = asyncio.Event()
        self._health = health.aio.HealthServicer()
        self._router = Router(self.device, _anonymous)
        self._grpc = grpc.aio.server(options=_grpc_options(settings))
        for kind in SERVICERS:
            self._router.add(self._grpc, kind(self.device, self._draining))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        self._services = [kind.service.full_name for kind in SERVICERS]
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc
        )

    async def start(self) -> None:
        """Returns once the named models are loaded and the server reports itself ready."""
        named = find_named_models(self.settings)
        await self._report(health_pb2.HealthCheckResponse.NOT_SERVING)
        self.address = self._bind(self.settings.listen)
        await self._grpc.start()
        await publish_all(self.device, named)
        await self._report(health_pb2.HealthCheckResponse.SERVING)

    async def drain(self) -> None:
        """Fails readiness, asks clients to move, and waits for the work that they have sent."""
        await self._health.enter_graceful_shutdown()
        await asyncio.sleep(self.settings.drain_delay)
        self._draining.set()
        stopping = asyncio.create_task(self._grpc.stop(self.settings.drain_timeout))
        quiet_since, done_before = time.monotonic(), None
        while not stopping.done() and time.monotonic() - quiet_since < _QUIET_SECONDS:
            await asyncio.wait([stopping], timeout=0.02)
            done = [model.last_finished for model in self.device.statistics.models.values()]
            if self._router.calls_in_flight or self.device.scheduler.waiting or done != done_before:
                quiet_since, done_before = time.monotonic(), done

    async def close(self) -> None:
        await self._grpc.stop(None)
        self.device.close()

    async def _report(self, state: int) -> None:
        for service in ("", *self._services):
            await self._health.set(service, state)

    def _bind(self, address: str) -> str:
        if address.startswith("unix:"):
            host = ""
        else:
            host, _, port = address.rpartition(":")
            if not (host and port.isdecimal() and int(port) < 65_536):
                raise invalid(f"--listen takes HOST:PORT or unix:PATH, got {address!r}")
        try:
            if host:  # gRPC would only say that it failed, and not why
                family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[
                    0
                ]
                socket.create_server(place, family=family).close()
            bound = self._grpc.add_insecure_port(address)
        except (OSError, RuntimeError) as error:
            reason = (
                (error.strerror or "").partition(" (")[0]
                if isinstance(error, OSError)
                else "it cannot be bound"
            )
            raise HalError(ErrorStatus.DEVICE_UNAVAILABLE, f"cannot listen on {address}: {reason}") from error
        return f"{host}:{bound}" if host else address


async def _anonymous(context: Context, metadata: dict[str, Any]) -> str:
    return ""


def _grpc_options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", 0),  # a second server on the port must fail, not share its calls
        ("grpc.max_receive_message_length", min(settings.max_message_mb * MB, 2**31 - 1)),
        ("grpc.max_send_message_length", -1),
        ("grpc.keepalive_time_ms", 10_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 20_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # clients ping every 4 s
    ]
