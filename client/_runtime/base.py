"""What the client needs from threads or from asyncio.

The client is written once, as coroutines that wait only through a Runtime. Under asyncio they are awaited.
The blocking runtime's waits block instead of suspending, so there a coroutine finishes in a single step.
"""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Protocol, TypeAlias, TypeVar

from nnhal.client.endpoint import Endpoint, Metadata

T = TypeVar("T")
Coro: TypeAlias = Coroutine[Any, Any, T]


class Waiter(Protocol):
    """One wait, woken at most once."""

    def wake(self, _: object = None, /) -> None: ...

    async def wait(self, timeout: float | None) -> None: ...


class Task(Protocol):
    """Work in the background."""

    def stop(self) -> None:
        """For work that has been told to end. A task is cancelled, and a thread is given a moment to finish.

        It is safe in a finalizer.
        """


class SocketWatcher(Protocol):
    """Waits on a non-blocking socket, for one reader and one writer at a time. False is a timeout."""

    async def readable(self, timeout: float | None) -> bool: ...

    async def writable(self, timeout: float | None) -> bool: ...

    def close(self) -> None:
        """For a socket that has been shut down."""


class Channel(Protocol):
    """gRPC with serialized messages. Every failure is a HalError."""

    async def call(self, method: str, request: bytes, timeout: float | None, metadata: Metadata) -> bytes: ...

    async def upload(
        self, method: str, requests: Iterable[bytes], timeout: float | None, metadata: Metadata
    ) -> bytes: ...

    async def exchange(
        self,
        method: str,
        next_request: Callable[[], Coro[bytes | None]],
        on_reply: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        """Runs a bidirectional stream to its end. A request of None half-closes it."""

    async def close(self) -> None: ...


class Runtime(Protocol):
    has_event_loop: bool  # if so, all of the client's work shares one thread, which nothing may block

    def channel(self, endpoint: Endpoint) -> Channel: ...

    def watch(self, descriptor: int) -> SocketWatcher: ...

    def waiter(self) -> Waiter: ...

    def spawn(self, coroutine: Coro[None]) -> Task: ...

    def soon(self, callback: Callable[[], object]) -> None:
        """Runs the callback later. It is for finalizers, which may run on any thread and under any lock."""

    async def offload(self, function: Callable[[], T]) -> T:
        """Runs work that would hold up an event loop."""

    async def pause(self) -> None:
        """Lets the client's background work take a turn."""

    def deliver(self, coroutine: Coro[object]) -> Any:
        """What a public method returns: the result, or something to await."""
