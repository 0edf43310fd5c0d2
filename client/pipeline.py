"""What `map` returns: many executions in flight, and their results in order."""

from collections.abc import Callable
from typing import Any, Self

from nnhal.client._burst.read_ahead import ReadAhead
from nnhal.client._runtime.base import Runtime
from nnhal.hal import HalError

IN_FLIGHT = 64


class Pipeline:
    """An iterator, for `for` or `async for` as the client's flavour is.

    Each result is a list of arrays or, with `return_errors`, a HalError.
    """

    def __init__(
        self,
        runtime: Runtime,
        read_ahead: ReadAhead,
        *,
        return_errors: bool,
        on_close: Callable[[], object] = lambda: None,
    ) -> None:
        self._runtime = runtime
        self._read_ahead = read_ahead
        self._calls = read_ahead.calls
        self._return_errors = return_errors
        self._on_close = on_close
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        calls = self._calls
        if not (calls and calls[0]._outcomes):
            if self._runtime.has_event_loop:
                raise TypeError("the asyncio client's map is read with `async for`")
            self._runtime.deliver(self._read_ahead.advance())
        return self._take(StopIteration)

    async def __anext__(self) -> Any:
        calls = self._calls
        if not (calls and calls[0]._outcomes):
            await self._read_ahead.advance()
        return self._take(StopAsyncIteration)

    def close(self) -> None:
        """Stops reading the source, and cancels what is in flight."""
        if not self._closed:
            self._closed = True
            self._read_ahead.close()
            self._on_close()

    def __del__(self) -> None:
        if not self._closed:
            self._runtime.soon(self.close)
            self._read_ahead.stop_reading()

    def _take(self, stop: type[Exception]) -> object:
        read_ahead = self._read_ahead
        if not self._calls:
            error, read_ahead.error = read_ahead.error, None
            self.close()
            raise error or stop
        outcome = read_ahead.pop()
        if isinstance(outcome, HalError) and not self._return_errors:
            self.close()
            raise outcome.copy()
        return outcome
