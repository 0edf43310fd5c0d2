"""The way to a server, across lost connections and restarts."""

import random
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from nnhal.client.endpoint import Endpoint
from nnhal.client.link import Link
from nnhal.client.promise import Renewable, unavailable
from nnhal.client.runtime import Runtime
from nnhal.hal import ErrorStatus, HalError

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5
_LARGEST_KEPT_BLOCK = 31 * 2**20


class Connection:
    def __init__(self, runtime: Runtime, endpoint: Endpoint, timeout: float) -> None:
        """`timeout` is for reaching the server, at first and after each loss."""
        self.runtime = runtime
        self.endpoint = endpoint
        self.closed = False
        self._timeout = timeout
        self._links: weakref.WeakSet[Link] = weakref.WeakSet()

    async def open(self) -> None:
        # glibc keeps freed blocks up to the size of the largest that it has seen, and returns the rest to
        # the kernel. Having seen this one, never touched, it stops faulting in every tensor's pages anew.
        bytes(_LARGEST_KEPT_BLOCK)
        first = await self._connect(time.monotonic() + self._timeout)
        self._current = Renewable(self.runtime, first, lambda link: link.usable, self._reconnect)

    async def link(self, deadline: float) -> Link:
        if self.closed:
            raise unavailable("the device has been closed")
        return await self._current.get(deadline)

    async def persistently(self, attempt: Callable[[Link], Awaitable[T]], deadline: float) -> T:
        """For what needs nothing on the server: tries once more if the link fails under it."""
        link = await self.link(deadline)
        try:
            return await attempt(link)
        except HalError as error:
            if not is_loss(error):
                raise
        link.retire()
        return await attempt(await self.link(deadline))

    async def close(self) -> None:
        self.closed = True
        for link in list(self._links):
            await link.close()

    async def _connect(self, deadline: float) -> Link:
        self._links.add(link := Link(self.runtime, self.endpoint))
        try:
            await link.open(deadline)
        except HalError as error:
            raise HalError(
                error.status, f"cannot connect to {self.endpoint.target}: {_cause(error)}"
            ) from None
        if self.closed:  # meanwhile
            await link.close()
        return link

    async def _reconnect(self) -> Link:
        deadline, pause = time.monotonic() + self._timeout, _FIRST_PAUSE
        while not self.closed:
            try:
                return await self._connect(deadline)
            except HalError as error:
                if not is_loss(error) or time.monotonic() + pause >= deadline:
                    raise
            await self.runtime.waiter().wait(random.uniform(pause / 2, pause))
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise unavailable("the device has been closed")


def is_loss(error: HalError) -> bool:
    return error.status == ErrorStatus.DEVICE_UNAVAILABLE


def _cause(error: HalError) -> str:
    """gRPC wraps the system's reason in several layers of its own."""
    _, found, reason = error.message.partition("last error: ")
    return reason.rpartition("remote host: ")[2] if found else error.message
