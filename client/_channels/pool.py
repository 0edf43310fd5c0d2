"""A session's direct channels. Each carries one call or one stream at a time, and then waits for the next."""

import math
import os
import ssl
import sys
import time
from collections.abc import Callable

from nnhal.client._channels.dialing import dial_shm, dial_tcp
from nnhal.client._channels.link import Link
from nnhal.client._channels.region import Region
from nnhal.client._runtime.base import Coro, Runtime
from nnhal.client._runtime.errors import object_lost
from nnhal.client.endpoint import Endpoint, Tls
from nnhal.hal import HalError
from nnhal.hal.address import is_local
from nnhal.protos.v1.session_pb2 import ChannelTicket

_MOST_LINKS = 128  # calls beyond them go by gRPC
_DIAL_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0


class LinkPool:
    def __init__(
        self, runtime: Runtime, endpoint: Endpoint, ask_for_ticket: Callable[[float], Coro[ChannelTicket]]
    ) -> None:
        self.transport = "grpc"  # until a channel is up
        self.region: Region | None = None
        self.idle: list[Link] = []
        self.on_idle: set[Callable[[], None]] = set()  # of streams that would like to move
        self._runtime = runtime
        self._endpoint = endpoint
        self._ask_for_ticket = ask_for_ticket
        self._links: set[Link] = set()
        self._dialing: set[object] = set()
        self._kind = ""  # of the channels that it dials; empty if it dials none
        self._tls: tuple[ssl.SSLContext, str] | None = None
        self._next_dial, self._pause = 0.0, _FIRST_PAUSE

    async def open(self, ticket: ChannelTicket, deadline: float) -> None:
        """Only a port can be filtered, and so only that is tried in the background."""
        endpoint, wanted = self._endpoint, self._endpoint.transport
        cause = f"the server offers none to {endpoint.target}"
        if (
            wanted in ("auto", "shm")
            and ticket.shm_name
            and is_local(endpoint.target)
            and sys.platform == "linux"
        ):
            self._kind = "shm"
            if not (cause := await self._try(ticket, deadline)):
                return
            self._kind, self._next_dial = "", 0.0
        if wanted in ("auto", "tcp") and ticket.tcp_port and endpoint.host:
            self._kind = "tcp"
            if wanted == "auto":
                self._dial_in_background(ticket)
            else:
                cause = await self._try(ticket, deadline)
        if wanted in ("shm", "tcp") and cause:
            raise object_lost(f"there is no {wanted} channel: {cause}")

    def take(self) -> Link | None:
        """An idle link, to be given back. If there is none, another is opened for next time."""
        if not (link := self._pop()):
            self.has_idle()
        return link

    def has_idle(self) -> bool:
        """If not, it opens one in the background, and tells `on_idle`."""
        if self._kind and not (self.idle or self._dialing) and self._may_dial():
            self._dial_in_background(None)
        return bool(self.idle)

    async def acquire(self, deadline: float) -> Link | None:
        """The same, but it waits for a new link if that cannot take long or the user has insisted."""
        if link := self._pop():
            return link
        if (self._kind == "shm" or self._endpoint.transport == "tcp") and self._may_dial():
            try:
                return await self._dial(None, deadline, object())
            except (OSError, HalError):
                return None
        return self.take()

    def give_back(self, link: Link) -> None:
        if link.is_open:
            link.idle_since = time.monotonic()
            self.idle.append(link)
        else:
            self._links.discard(link)

    def close(self) -> None:
        self._kind, self.region = "", None
        self.idle.clear()
        for link in list(self._links):  # another thread may be closing them too
            link.close()
            self._links.discard(link)

    def after_fork(self) -> None:
        """The sockets are the parent's too, so they are closed and not shut down."""
        self._kind, self.region = "", None
        self.idle.clear()
        while self._links:
            link = self._links.pop()
            link.is_open = False
            link.socket.close()

    def _pop(self) -> Link | None:
        while True:
            try:
                link = self.idle.pop()
            except IndexError:
                return None
            if not link.has_gone_stale():
                return link
            link.close()
            self._links.discard(link)

    def _may_dial(self) -> bool:
        return (
            bool(self._kind)
            and len(self._links) + len(self._dialing) < _MOST_LINKS
            and time.monotonic() >= self._next_dial
        )

    def _dial_in_background(self, ticket: ChannelTicket | None) -> None:
        async def dial() -> None:
            if not await self._try(ticket, math.inf, marker):
                for callback in list(self.on_idle):
                    callback()

        self._dialing.add(marker := object())
        self._runtime.spawn(dial())

    async def _try(self, ticket: ChannelTicket | None, deadline: float, marker: object = None) -> str:
        """Adds an idle link, or says why it could not."""
        try:
            self.give_back(await self._dial(ticket, deadline, marker or object()))
        except (OSError, HalError) as error:
            return str(error)
        return ""

    async def _dial(self, ticket: ChannelTicket | None, deadline: float, marker: object) -> Link:
        self._dialing.add(marker)
        kind, patience = self._kind, time.monotonic() + _DIAL_SECONDS
        try:
            ticket = ticket or await self._ask_for_ticket(min(deadline, patience))
            link = await (self._dial_shm if kind == "shm" else self._dial_tcp)(
                ticket, min(deadline, patience)
            )
        except (OSError, HalError):
            self._tls = None  # its files may have been renewed
            if time.monotonic() < deadline:  # or it was the caller who ran out of time
                self._next_dial, self._pause = (
                    time.monotonic() + self._pause,
                    min(2 * self._pause, _LONGEST_PAUSE),
                )
                self.transport = self.transport if self._links else "grpc"
            raise
        finally:
            self._dialing.discard(marker)
        self._links.add(link)
        if not self._kind:
            self.close()
            raise ConnectionAbortedError("the session has ended")
        self.transport, self._pause = kind, _FIRST_PAUSE
        return link

    async def _dial_shm(self, ticket: ChannelTicket, deadline: float) -> Link:
        link, descriptor = await dial_shm(self._runtime, ticket, deadline)
        try:
            self.region = self.region or Region(descriptor)
        finally:
            os.close(descriptor)
        return link

    async def _dial_tcp(self, ticket: ChannelTicket, deadline: float) -> Link:
        endpoint, trust = self._endpoint, self._tls
        if endpoint.encrypted and not trust:
            tls = endpoint.tls if isinstance(endpoint.tls, Tls) else Tls()
            trust = self._tls = await self._runtime.offload(tls.context), tls.server_name or endpoint.host
        return await dial_tcp(self._runtime, endpoint.host, trust, ticket, deadline)
