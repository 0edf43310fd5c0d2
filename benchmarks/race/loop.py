"""The one event loop that grpc.aio allows a process, for the asyncio clients of both servers."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np
import uvloop

from benchmarks.race.laps import Lap

Ask = Callable[..., Awaitable[Sequence[np.ndarray]]]  # from a model's inputs to its outputs

_RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)


def on_loop(function: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
    async def call() -> Any:
        return await function(*arguments)

    return _RUNNER.get_loop().run_until_complete(call())


def callers(asks: Sequence[Ask]) -> Callable[[Lap], None]:
    """Each waits for its answer before it asks again."""

    async def caller(ask: Ask, lap: Lap) -> None:
        for inputs in lap:
            lap.done((await ask(*inputs))[0])

    return lambda lap: on_loop(lambda: asyncio.gather(*(caller(ask, lap) for ask in asks[: lap.in_flight])))
