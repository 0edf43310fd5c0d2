"""The runtime of the blocking client: threads and blocking gRPC, which is safe beside any event loop."""

import _thread
import contextlib
import contextvars
import functools
import select
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import grpc

from nnhal.client._runtime import fork
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.errors import from_rpc_error, unavailable
from nnhal.client.endpoint import Endpoint, Metadata

T = TypeVar("T")

_JOIN_SECONDS = 1.0
_LONGEST_POLL_MS = 2**31 - 1


def finish(coroutine: Coro[T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise TypeError("the blocking client cannot wait for asyncio; use nnhal.client.aio")


class BlockingRuntime:
    has_event_loop = False
    deliver = staticmethod(finish)

    def channel(self, endpoint: Endpoint) -> "_Channel":
        fork.require_usable_grpc()
        return _Channel(endpoint)

    def watch(self, descriptor: int) -> "_SocketWatcher":
        return _SocketWatcher(descriptor)

    def waiter(self) -> "_Waiter":
        return _Waiter()

    def spawn(self, coroutine: Coro[None]) -> "_Thread":
        context = contextvars.copy_context()
        thread = _Thread(target=context.run, args=(finish, coroutine), name="nnhal-client", daemon=True)
        thread.start()
        return thread

    def soon(self, callback: Callable[[], object]) -> None:
        if not sys.is_finalizing():
            _thread.start_new_thread(callback, ())  # unlike threading.Thread, it takes no lock

    async def offload(self, function: Callable[[], T]) -> T:
        return function()

    async def pause(self) -> None:
        """Background work has threads of its own."""


class _Thread(threading.Thread):
    def stop(self) -> None:
        if self is not threading.current_thread() and not sys.is_finalizing():
            self.join(_JOIN_SECONDS)


class _Waiter:
    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self, _: object = None, /) -> None:
        self._lock.release()

    async def wait(self, timeout: float | None) -> None:
        self._lock.acquire(timeout=-1 if timeout is None else timeout)


class _SocketWatcher:
    def __init__(self, descriptor: int) -> None:
        self._reading, self._writing = select.poll(), select.poll()
        self._reading.register(descriptor, select.POLLIN)
        self._writing.register(descriptor, select.POLLOUT)

    async def readable(self, timeout: float | None) -> bool:
        return bool(self._reading.poll(timeout and min(timeout * 1e3, _LONGEST_POLL_MS)))

    async def writable(self, timeout: float | None) -> bool:
        return bool(self._writing.poll(timeout and min(timeout * 1e3, _LONGEST_POLL_MS)))

    def close(self) -> None:
        """Shutting the socket down has woken those who wait."""


class _Channel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel: grpc.Channel = endpoint.channel()
        self._unary: Callable[[str], grpc.UnaryUnaryMultiCallable[bytes, bytes]] = functools.cache(
            self._channel.unary_unary
        )

    async def call(self, method: str, request: bytes, timeout: float | None, metadata: Metadata) -> bytes:
        with _hal_errors():
            return self._unary(method)(request, timeout, metadata)

    async def upload(
        self, method: str, requests: Iterable[bytes], timeout: float | None, metadata: Metadata
    ) -> bytes:
        with _hal_errors():
            send: grpc.StreamUnaryMultiCallable[bytes, bytes] = self._channel.stream_unary(method)
            return send(iter(requests), timeout, metadata)

    async def exchange(
        self,
        method: str,
        next_request: Callable[[], Coro[bytes | None]],
        on_reply: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        requests = iter(lambda: finish(next_request()), None)
        with _hal_errors():
            start: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(method)
            for reply in start(requests, metadata=metadata):
                on_reply(reply)

    async def close(self) -> None:
        self._channel.close()


@contextlib.contextmanager
def _hal_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise from_rpc_error(error) from None
    except ValueError as error:  # the channel has been closed
        raise unavailable(str(error)) from None
