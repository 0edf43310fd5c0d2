"""`map`: many executions in flight, and their results in order."""

import collections
import functools
import time
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, Self

from nnhal.client._arguments import EncodedRequest
from nnhal.client._burst.dispatcher import Dispatcher
from nnhal.client.pending import Pending
from nnhal.hal import HalError
from nnhal.hal.errors import require

IN_FLIGHT = 64
_BYTES_IN_FLIGHT = 32 * 2**20
_SLOW_SOURCE_SECONDS = 0.001
_END: Any = object()


class Pipeline:
    """An iterator, for `for` or `async for` as the client's flavour is. It reads ahead only by its window."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        submit: Callable[[tuple[Any, ...]], Pending[Any]],
        items: Iterable[Any] | AsyncIterable[Any],
        in_flight: int,
        return_errors: bool,
        *,
        owner: bool = False,
    ) -> None:
        self._dispatcher = dispatcher
        self._owner = owner
        self._window: collections.deque[Pending[Any]] = collections.deque()
        require(in_flight >= 1, f"in_flight must be at least 1, got {in_flight}")
        self._submit = submit
        self._awaited = isinstance(items, AsyncIterable)
        self._items: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._in_flight = in_flight
        self._return_errors = return_errors
        self._nbytes = 0
        self._source_error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        window = self._window
        if not (window and window[0]._outcomes):
            self._dispatcher.runtime.deliver(self._advance())
        return self._pop(StopIteration)

    async def __anext__(self) -> Any:
        window = self._window
        if not (window and window[0]._outcomes):
            await self._advance()
        return self._pop(StopAsyncIteration)

    def close(self) -> None:
        """Cancels what is in flight."""
        self._items = None
        _abandon(self._dispatcher, self._window, self._owner)

    def __del__(self) -> None:
        if self._window or self._owner:
            self._dispatcher.runtime.soon(
                functools.partial(_abandon, self._dispatcher, self._window, self._owner)
            )

    async def _advance(self) -> None:
        """Submits items until the oldest result is ready, and waits for it once the window is full."""
        window, paused = self._window, time.monotonic()
        while (
            self._items
            and len(window) < self._in_flight
            and (self._nbytes < _BYTES_IN_FLIGHT or len(window) < 2)
        ):
            try:
                item = await anext(self._items, _END) if self._awaited else next(self._items, _END)
            except Exception as error:  # raised after the results that are already due
                self._source_error, item = error, _END
            if item is _END:
                self._items = None
                break
            try:
                call = self._submit(item if isinstance(item, tuple) else (item,))
            except HalError as error:
                call = Pending(self._dispatcher, EncodedRequest(b""))
                call.settle(error.copy())
            window.append(call)
            self._nbytes += call.nbytes
            if (
                time.monotonic() - paused > _SLOW_SOURCE_SECONDS
            ):  # a camera, say, whose results should not wait
                await self._dispatcher.runtime.pause()
                paused = time.monotonic()
                if window[0]._outcomes:
                    return
        if window:
            await window[0]._wait()

    def _pop(self, stop: type[Exception]) -> Any:
        if not self._window:
            self.close()
            error, self._source_error = self._source_error, None
            raise error or stop
        call = self._window.popleft()
        self._nbytes -= call.nbytes
        outcome = call._outcomes[0]
        if isinstance(outcome, HalError) and not self._return_errors:
            self.close()
            raise outcome.copy()
        return outcome


def _abandon(dispatcher: Dispatcher, window: collections.deque[Pending[Any]], owner: bool) -> None:
    while window:
        call = window.pop()
        if not dispatcher.stateful:  # where what was submitted must run, or the state would be lost
            call.cancel()
    if owner:
        dispatcher.close()
