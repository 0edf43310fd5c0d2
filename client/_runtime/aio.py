"""The runtime of the asyncio client: tasks and grpc.aio."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

import grpc

from nnhal.client._runtime import fork
from nnhal.client._runtime.base import Coro
from nnhal.client._runtime.errors import from_rpc_error, unavailable
from nnhal.client._runtime.flavours import Awaited
from nnhal.client.endpoint import Endpoint, Metadata
from nnhal.protos.status import ACCEPTED_KEY

T = TypeVar("T")


class AsyncioRuntime:
    has_event_loop = True
    # grpc.aio polls on one thread for the whole process, and a fork does not copy that thread.
    _polling_process: ClassVar[int | None] = None

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def deliver(self, coroutine: Coro[T]) -> Awaited[T]:
        return Awaited(coroutine)

    def channel(self, endpoint: Endpoint) -> "_Channel":
        fork.require_usable_grpc()
        if AsyncioRuntime._polling_process not in (None, os.getpid()):
            raise fork.refusal("used the asyncio client")
        AsyncioRuntime._polling_process = os.getpid()
        return _Channel(endpoint)

    def watch(self, descriptor: int) -> "_SocketWatcher":
        return _SocketWatcher(asyncio.get_running_loop(), descriptor)

    def waiter(self) -> "_Waiter":
        return _Waiter()

    def spawn(self, coroutine: Coro[None]) -> "_Task":
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return _Task(self, task)

    def soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(callback)

    async def offload(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    async def pause(self) -> None:
        await asyncio.sleep(0)


class _Task(NamedTuple):
    runtime: AsyncioRuntime
    task: asyncio.Task[None]

    def stop(self) -> None:
        self.runtime.soon(self.task.cancel)


class _Waiter:
    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(self, _: object = None, /) -> None:
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, timeout: float | None) -> None:
        if timeout is None:
            return await self._future
        timer = self._future.get_loop().call_later(timeout + 0.001, self.wake)  # uvloop rounds to 1 ms
        try:
            return await self._future
        finally:
            timer.cancel()


class _SocketWatcher:
    """The loop keeps watching between reads, which saves two system calls on each."""

    def __init__(self, loop: asyncio.AbstractEventLoop, descriptor: int) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._watching = self._closed = False
        self._reader: asyncio.Future[bool] | None = None
        self._writer: asyncio.Future[bool] | None = None

    async def readable(self, timeout: float | None) -> bool:
        if self._closed:
            return True
        if not self._watching:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        self._reader = self._loop.create_future()
        return await (self._reader if timeout is None else self._within(self._reader, timeout))

    async def writable(self, timeout: float | None) -> bool:
        if self._closed:
            return True
        self._writer = self._loop.create_future()
        self._loop.add_writer(self._descriptor, _resolve, self._writer, True)
        try:
            return await (self._writer if timeout is None else self._within(self._writer, timeout))
        finally:
            self._loop.remove_writer(self._descriptor)

    def close(self) -> None:
        self._closed = True
        if not self._loop.is_closed():
            self._stop_watching()
            _resolve(self._reader, True)
            _resolve(self._writer, True)

    async def _within(self, future: "asyncio.Future[bool]", timeout: float) -> bool:
        timer = self._loop.call_later(timeout + 0.001, _resolve, future, False)  # uvloop rounds to 1 ms
        try:
            return await future
        finally:
            timer.cancel()

    def _on_readable(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(True)
        else:
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._descriptor)


def _resolve(future: "asyncio.Future[bool] | None", value: bool) -> None:
    if future and not future.done():
        future.set_result(value)


class _Channel:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = endpoint.channel(grpc.aio)
        self._unary: Callable[[str], Any] = functools.cache(self._channel.unary_unary)
        self._closed = False

    async def call(self, method: str, request: bytes, timeout: float | None, metadata: Metadata) -> bytes:
        with self._hal_errors():
            return await self._unary(method)(request, timeout=timeout, metadata=metadata)  # type: ignore[no-any-return]

    async def upload(
        self, method: str, requests: Iterable[bytes], timeout: float | None, metadata: Metadata
    ) -> bytes:
        with self._hal_errors():
            call: Any = self._channel.stream_unary(method)(timeout=timeout, metadata=metadata)
            try:
                with contextlib.suppress(asyncio.InvalidStateError):  # it has ended, and its status says why
                    for number, request in enumerate(requests):
                        await call.write(request)
                        # grpc.aio hides the server's reason if a write fails, so the rest waits to be wanted.
                        if number == 0 and not (await call.initial_metadata()).get(ACCEPTED_KEY):
                            break
                    else:
                        await call.done_writing()
                return await call  # type: ignore[no-any-return]
            finally:
                call.cancel()

    async def exchange(
        self,
        method: str,
        next_request: Callable[[], Coro[bytes | None]],
        on_reply: Callable[[bytes], None],
        metadata: Metadata,
    ) -> None:
        async def write() -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # reading learns why
                while (request := await next_request()) is not None:
                    await call.write(request)
                await call.done_writing()

        with self._hal_errors():
            call: Any = self._channel.stream_stream(method)(metadata=metadata)
            writer = asyncio.create_task(write())
            try:
                while isinstance(reply := await call.read(), bytes):
                    on_reply(reply)
                    await asyncio.sleep(0)  # whoever waited for the reply goes before the next read is set up
                await call.read()  # raises if the stream ended badly
            finally:
                writer.cancel()
                call.cancel()

    async def close(self) -> None:
        self._closed = True
        await self._channel.close(None)

    @contextlib.contextmanager
    def _hal_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise from_rpc_error(error) from None
        except grpc.aio.UsageError as error:
            raise unavailable(str(error)) from None
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if self._closed and task and not task.cancelling():  # closing a channel cancels its calls
                raise unavailable("the connection was closed") from None
            raise
