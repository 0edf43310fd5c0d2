"""Takes `map`'s items from their source and submits them, ahead of the reader of the results."""

import collections
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from nnhal.client._burst.call import BurstCall
from nnhal.client._burst.dispatcher import Dispatcher
from nnhal.client._burst.pacing import Pacer
from nnhal.client._encoding.requests import EncodedRequest
from nnhal.client._runtime import fork
from nnhal.client._runtime.base import Task
from nnhal.client._runtime.deadlines import deadline_in
from nnhal.client._runtime.errors import object_lost
from nnhal.client._runtime.promise import AutoResetEvent
from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.errors import invalid, require

Items: TypeAlias = Iterable[object] | AsyncIterable[object]

_BYTES_IN_FLIGHT = 32 * 2**20
_SLICE_SECONDS = 0.001  # how long it submits before it looks whether a result is waiting for the reader
# If a source blocks the event loop for this long, the loop then gets a share of that time to fetch a result.
_BLOCKED_SECONDS, _CATCH_UP_SHARE = 0.01, 0.25
_MISSED = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)
_END = object()


class ReadAhead:
    """A source that may wait for its next item is read in the background, so that no result waits with it.

    | Source                | Blocking client | asyncio client                           |
    |-----------------------|-----------------|------------------------------------------|
    | list, tuple or array  | by the reader   | by the reader                            |
    | any other iterable    | on a thread     | by the reader, like all synchronous code |
    | asynchronous iterable | refused         | in a task                                |

    Either way, reading pauses while a result is ready and unread, so a slow reader slows a live source.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        submit: Callable[[tuple[object, ...]], BurstCall],
        items: Items,
        in_flight: int,
        timeout: float | None,
    ) -> None:
        require(in_flight >= 1, f"in_flight must be at least 1, got {in_flight}")
        self.calls: collections.deque[BurstCall] = collections.deque()  # submitted and unread, oldest first
        self.error: BaseException | None = None  # what ended the source; it is due after `calls`
        self._dispatcher = dispatcher
        self._runtime = runtime = dispatcher.runtime
        self._submit = submit
        self._in_flight = in_flight
        self._pacer = (
            None if timeout is None else Pacer(timeout, in_flight, lambda: dispatcher.network_seconds)
        )
        self._bytes_taken = self._bytes_read = 0  # each has a single writer
        self._ended = False

        self._items: Iterator[object] = iter(())
        self._awaited_items: AsyncIterator[object] | None = None
        if isinstance(items, AsyncIterable) and runtime.has_event_loop:
            self._awaited_items = aiter(items)
        elif isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
            raise invalid("the blocking client cannot read an asynchronous iterable: use nnhal.client.aio")
        else:
            self._items = iter(items)
        may_block = self._awaited_items is None and not isinstance(items, list | tuple | np.ndarray)
        self._may_block_loop = may_block and runtime.has_event_loop
        self._in_background = self._awaited_items is not None or (may_block and not runtime.has_event_loop)
        self._task: Task | None = None
        self._demand = AutoResetEvent(runtime)
        self._arrival = AutoResetEvent(runtime)

    async def advance(self) -> None:
        """Returns once the oldest call has its outcome, or there will be no more calls."""
        if not self._in_background:
            await self._fill()
        elif not self._ended:
            if self._task is None:
                fork.register(self)
                self._task = self._runtime.spawn(self._fill_on_demand())
            self._demand.set()
            while not (self.calls or self._ended):
                await self._arrival.wait()
        if self.calls:
            await self.calls[0]._wait()

    def pop(self) -> object:
        """The oldest call's outcome."""
        call = self.calls.popleft()
        self._bytes_read += call.nbytes
        outcome = call._outcomes[0]
        if self._pacer and isinstance(outcome, HalError) and outcome.status in _MISSED:
            self._pacer.note_miss()
        return outcome

    def close(self) -> None:
        """Stops reading, and cancels what is in flight."""
        self._end()
        self.stop_reading()
        while self.calls:
            call = self.calls.pop()
            if not self._dispatcher.queue.stateful:  # there, cancelling a call would lose the state
                call.cancel()

    def stop_reading(self) -> None:
        """Lets a read in progress end, as the caller may next close the source. Safe in a finalizer."""
        self._ended = True
        if task := self._task:
            task.stop()

    def after_fork(self) -> None:
        if not self._ended:
            self.error = object_lost("the map's source is read by the process that this one was forked from")
        self._ended, self._task = True, None
        self._demand, self._arrival = AutoResetEvent(self._runtime), AutoResetEvent(self._runtime)

    async def _fill_on_demand(self) -> None:
        try:
            while not self._ended:
                await self._fill()
                if not self._ended:
                    await self._demand.wait()
        except BaseException as error:  # nobody else would see it, and the results would just stop
            self._end(error)

    async def _fill(self) -> None:
        """Submits items until the window is full, or has a result for the reader."""
        calls, pacer, slice_start = self.calls, self._pacer, time.monotonic()
        while (
            not self._ended
            and len(calls) < (pacer.limit if pacer else self._in_flight)
            and (self._bytes_taken - self._bytes_read < _BYTES_IN_FLIGHT or len(calls) < 2)
        ):
            try:
                source = self._awaited_items
                item = next(self._items, _END) if source is None else await anext(source, _END)
            except Exception as error:
                return self._end(error)
            if item is _END or self._ended:
                return self._end()
            try:
                call = self._submit(item if isinstance(item, tuple) else (item,))
            except HalError as error:
                call = BurstCall(self._dispatcher, EncodedRequest(b""))
                call.settle(error.copy())
            self._bytes_taken += call.nbytes
            if pacer and not pacer.probing and len(calls) + 1 >= pacer.limit:
                pacer.probe(call, 1 + sum(not each._outcomes for each in calls.copy()))
            calls.append(call)
            if len(calls) == 1:
                self._arrival.set()
            if (elapsed := time.monotonic() - slice_start) > _SLICE_SECONDS:
                if await self._has_result(elapsed):
                    return None
                slice_start = time.monotonic()
        return None

    async def _has_result(self, elapsed: float) -> bool:
        await self._runtime.pause()
        try:
            oldest = self.calls[0]
        except IndexError:  # the reader has just taken it
            return False
        if self._may_block_loop and elapsed > _BLOCKED_SECONDS:
            return await oldest.settled(self._runtime, deadline_in(elapsed * _CATCH_UP_SHARE))
        return oldest.done

    def _end(self, error: BaseException | None = None) -> None:
        if not self._ended:
            self.error, self._ended = error, True
        self._arrival.set()
        self._demand.set()
