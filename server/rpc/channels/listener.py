"""The sockets on which direct channels are opened, and the tickets that admit them."""

import asyncio
import contextlib
import functools
import secrets
import socket
import sys
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import NotFoundError
from nnhal.hal.wire.frames import TICKET_BYTES, shm_address
from nnhal.hal.wire.sockets import tune_tcp
from nnhal.protos.v1 import session_pb2 as pb
from nnhal.server.access import Access
from nnhal.server.device.caller import Origin
from nnhal.server.device.device import Device
from nnhal.server.rpc.channels.channel import GREETING_SECONDS, Admission, Channel, Greeting
from nnhal.server.rpc.channels.region import Region
from nnhal.server.rpc.routing import Router

TICKET_SECONDS = 10.0
MOST_CHANNELS = 256  # of one session, with its unspent tickets
_BACKLOG = 1024
_ACCEPT_PAUSE = 0.1


@dataclass(eq=False)
class _Session:
    origin: Origin
    channels: set[Channel] = field(default_factory=set)
    tickets: set[bytes] = field(default_factory=set)
    region: Region | None = None


class Listener:
    def __init__(self, device: Device, router: Router, access: Access) -> None:
        self.port = 0
        self._device = device
        self._router = router
        self._access = access
        self._shm_name = ""
        self._sessions: dict[str, _Session] = {}
        self._tickets: dict[bytes, tuple[_Session, bytes, asyncio.TimerHandle]] = {}
        self._strangers = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def listen_on_tcp(self, host: str, port: int) -> None:
        family, _, _, _, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        server = socket.create_server(place, family=family, backlog=_BACKLOG, dualstack_ipv6=place[0] == "::")
        self.port = server.getsockname()[1]
        self._spawn(self._accept(server))

    def listen_on_host(self) -> None:
        if sys.platform == "linux":
            self._shm_name = secrets.token_hex(16)
            server = socket.socket(socket.AF_UNIX)
            server.bind(shm_address(self._shm_name))
            server.listen(_BACKLOG)
            self._spawn(self._accept(server))

    def _count(self) -> int:
        return sum(len(session.channels) for session in self._sessions.values())

    @contextlib.contextmanager
    def session(self, origin: Origin) -> Iterator[None]:
        """Its channels and tickets end with the block, as it does with its connection or its token."""
        session = self._sessions[origin.session] = _Session(origin)
        try:
            yield
        finally:
            del self._sessions[origin.session]
            for ticket in list(session.tickets):
                self._spend(ticket)
            for channel in list(session.channels):
                channel.close()

    def ticket(self, origin: Origin) -> pb.ChannelTicket:
        session = self._sessions.get(origin.session)
        if not session or session.origin.caller is not origin.caller:
            raise NotFoundError(
                ErrorStatus.INVALID_ARGUMENT, "a channel needs the nnhal-session of an open session"
            )
        if not (self.port or self._shm_name):
            return pb.ChannelTicket()
        if len(session.channels) + len(session.tickets) >= MOST_CHANNELS:
            message = f"the session has {MOST_CHANNELS} channels and tickets, the limit"
            raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        ticket, proof = secrets.token_bytes(TICKET_BYTES), secrets.token_bytes(TICKET_BYTES)
        expiry = asyncio.get_running_loop().call_later(TICKET_SECONDS, self._spend, ticket)
        self._tickets[ticket] = session, proof, expiry
        session.tickets.add(ticket)
        return pb.ChannelTicket(ticket=ticket, proof=proof, tcp_port=self.port, shm_name=self._shm_name)

    def _spend(self, ticket: bytes) -> tuple[_Session, bytes]:
        session, proof, expiry = self._tickets.pop(ticket)
        session.tickets.remove(ticket)
        expiry.cancel()
        return session, proof

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, server: socket.socket) -> None:
        server.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(server)
            except OSError:  # out of descriptors, most likely
                await asyncio.sleep(_ACCEPT_PAUSE)
            else:
                # Strangers get a part of the limit, so that they cannot take every descriptor.
                if self._strangers >= _BACKLOG:
                    connection.close()
                else:
                    self._strangers += 1
                    self._spawn(self._greet(connection))

    async def _greet(self, connection: socket.socket) -> None:
        is_tcp, ended = connection.family != socket.AF_UNIX, asyncio.Event()
        tls = self._access.ssl_context() if is_tcp else None
        try:
            if is_tcp:
                tune_tcp(connection)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Greeting(functools.partial(self._redeem, shares_memory=not is_tcp), ended.set),
                connection,
                ssl=tls,
                ssl_handshake_timeout=GREETING_SECONDS if tls else None,
            )
            await ended.wait()
        except OSError:
            connection.close()
        finally:
            self._strangers -= 1

    def _redeem(self, ticket: bytes, transport: asyncio.Transport, *, shares_memory: bool) -> None:
        if ticket not in self._tickets:
            return transport.abort()
        session, proof = self._spend(ticket)
        try:
            if self._count() >= self._device.settings.max_connections:
                return transport.abort()
            if shares_memory and not session.region:
                session.region = Region(session.origin.client.account)
            admission = Admission(
                session.origin, proof, session.region if shares_memory else None, session.channels
            )
            Channel(self._device, self._router, admission, transport)
        except (HalError, OSError):  # there is no room for it, and the client carries on by gRPC
            transport.abort()
        return None
