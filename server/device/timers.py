"""Deadlines are instants on time.monotonic, enforced by the event loop's timers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from nnhal.hal import ErrorStatus, HalError
from nnhal.server.device.caller import expired_on_arrival

_TICK = 0.001  # uvloop's clock is this coarse, and a deadline may not fire early
_FOREVER = 365 * 86_400.0


def call_at(deadline: float, callback: Callable[..., object], *args: object) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(_delay(deadline), callback, *args)


@contextlib.asynccontextmanager
async def within(deadline: float, activity: str) -> AsyncIterator[None]:
    if deadline <= time.monotonic():
        raise expired_on_arrival()
    try:
        async with asyncio.timeout(_delay(deadline)):
            yield
    except TimeoutError:
        raise HalError(
            ErrorStatus.MISSED_DEADLINE_TRANSIENT, f"the deadline passed while {activity}"
        ) from None


class Ticker:
    """Once woken, calls `tick` at intervals for as long as it returns True. An idle server has no timer."""

    def __init__(self, seconds: float, tick: Callable[[], bool]) -> None:
        self._seconds = seconds
        self._tick = tick
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(self._seconds, self._fire)

    def _fire(self) -> None:
        self._timer = None
        if self._tick():
            self.wake()


def _delay(deadline: float) -> float:
    return min(deadline - time.monotonic(), _FOREVER) + _TICK
