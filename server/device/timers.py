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


def _delay(deadline: float) -> float:
    return min(deadline - time.monotonic(), _FOREVER) + _TICK
