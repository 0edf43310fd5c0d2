"""The runtime of the blocking client: threads and blocking gRPC, which is safe beside any event loop."""

import _thread
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

import grpc

from nnhal.client._runtime.base import Metadata
from nnhal.client._runtime.promise import unavailable
from nnhal.client.endpoint import Endpoint
from nnhal.protos.status import from_grpc

T = TypeVar("T")


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise TypeError("the blocking client cannot wait for asyncio; use nnhal.client.aio")


class BlockingRuntime:
    deliver = staticmethod(finish)

    def channel(self, endpoint: Endpoint) -> "_Channel":
        return _Channel(endpoint)

    def waiter(self) -> "_Waiter":
        return _Waiter()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        threading.Thread(target=finish, args=(coroutine,), name="nnhal-client", daemon=True).start()

    def soon(self, callback: Callable[[], object]) -> None:
        if not sys.is_finalizing():
            _thread.start_new_thread(callback, ())  # unlike threading.Thread, it takes no lock

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def pause(self) -> None:
        """Background work has threads of its own."""


class _Waiter:
    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self, _: object = None, /) -> None:
        self._lock.release()

    async def wait(self, timeout: float | None) -> None:
        self._lock.acquire(timeout=-1 if timeout is None else timeout)


class _Channel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel: Any = endpoint.channel()
        self._unary: Callable[[str], Any] = functools.cache(self._channel.unary_unary)

    async def call(self, method: str, request: bytes, timeout: float | None, metadata: Metadata) -> bytes:
        with _hal_errors():
            return self._unary(method)(request, timeout, metadata)  # type: ignore[no-any-return]

    async def upload(
        self, method: str, requests: Iterable[bytes], timeout: float | None, metadata: Metadata
    ) -> bytes:
        with _hal_errors():
            return self._channel.stream_unary(method)(iter(requests), timeout, metadata)  # type: ignore[no-any-return]

    async def exchange(
        self,
        method: str,
        next_request: Callable[[], Coroutine[Any, Any, bytes | None]],
        on_reply: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        requests = iter(lambda: finish(next_request()), None)
        with _hal_errors():
            replies: Iterator[bytes] = self._channel.stream_stream(method)(requests, metadata=metadata)
            for reply in replies:
                on_reply(reply)

    async def close(self) -> None:
        self._channel.close()


@contextlib.contextmanager
def _hal_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_grpc(error) from None
    except ValueError as error:  # the channel has been closed
        raise unavailable(str(error)) from None
