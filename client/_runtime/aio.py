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
