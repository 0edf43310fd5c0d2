"""The way to a server, across lost connections and restarts."""

import math
import random
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nnhal.client._runtime.base import Runtime
from nnhal.client._runtime.errors import CallDroppedError, is_connection_loss, object_lost
from nnhal.client._runtime.promise import Renewable
from nnhal.client._session.session import Session
from nnhal.client.endpoint import Endpoint
from nnhal.hal import HalError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_LARGEST_KEPT_BLOCK = 31 * 2**20
_MOST_ATTEMPTS = 8


class RetryPolicy:
    """Decides whether one call is sent again.

    After a lost connection it is sent once more only, since it may be what brought the server down. A call
    that was dropped, or that never ran, gets several tries.
    """

    _attempts = 0
    _losses = 0

    def allows(self, session: Session, error: HalError, *, session_gone: bool = False) -> bool:
        """Says whether to try again, and retires a session that has failed."""
        if session_gone or is_connection_loss(error):
            session.retire()
            self._losses += not session_gone
        elif not isinstance(error, CallDroppedError):
            return False
        self._attempts += 1
        return self._losses < 2 and self._attempts < _MOST_ATTEMPTS


class Connection:
    def __init__(self, runtime: Runtime, endpoint: Endpoint, timeout: float) -> None:
        """`timeout` is for reaching the server, at first and after each loss."""
        self.runtime = runtime
        self.endpoint = endpoint
        self.closed = False
        self._timeout = timeout
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()

    async def open(self) -> None:
        # glibc keeps freed blocks up to the size of the largest that it has seen, and returns the rest to
        # the kernel. Having seen this one, never touched, it stops faulting in every tensor's pages anew.
        bytes(_LARGEST_KEPT_BLOCK)
        first = await self._connect(time.monotonic() + self._timeout)
        self._current = Renewable(self.runtime, first, lambda session: session.usable, self._reconnect)

    @property
    def latest(self) -> Session:
        return self._current.value

    async def session(self, deadline: float) -> Session:
        if self.closed:
            raise object_lost("the device has been closed")
        return await self._current.get(deadline)

    async def use(
        self,
        attempt: Callable[[Session], Awaitable[T]],
        deadline: float = math.inf,
        *,
        resendable: bool = True,
    ) -> T:
        """An attempt is `resendable` if it names nothing on the server, so that any session can carry it."""
        retry = RetryPolicy()
        while True:
            session = await self.session(deadline)
            try:
                return await attempt(session)
            except HalError as error:
                if not (resendable and retry.allows(session, error)):
                    raise

    async def close(self) -> None:
        self.closed = True
        for session in list(self._sessions):
            await session.close()

    async def _connect(self, deadline: float) -> Session:
        self._sessions.add(session := Session(self.runtime, self.endpoint))
        try:
            await session.open(deadline)
        except HalError as error:
            raise type(error)(
                error.status, f"cannot connect to {self.endpoint.target}: {_cause(error)}"
            ) from None
        if self.closed:  # while this session was being opened
            await session.close()
        return session

    async def _reconnect(self) -> Session:
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while not self.closed:
            try:
                return await self._connect(deadline)
            except HalError as error:
                if not is_connection_loss(error) or time.monotonic() + pause >= deadline:
                    raise
            await self.runtime.waiter().wait(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise object_lost("the device has been closed")


def _cause(error: HalError) -> str:
    """gRPC wraps the system's reason in several layers of its own."""
    _, found, reason = error.message.partition("last error: ")
    return reason.rpartition("remote host: ")[2] if found else error.message
