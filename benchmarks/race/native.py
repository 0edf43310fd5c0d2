"""The ways in which nnhal's own clients run a lap. Connections and bursts stay open between laps."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.race.laps import ASYNCIO, BLOCKING, BURST, RUN, Inputs, Lap, Way
from benchmarks.race.loop import callers, on_loop
from nnhal.client import Preprocess, aio, connect
from nnhal.client.endpoint import Endpoint


@dataclass(frozen=True)
class NativeClients:
    endpoint: Endpoint
    source: str | Path  # a served model's name, or a file to prepare with `preprocess`
    preprocess: Preprocess | None = None

    @contextlib.contextmanager
    def blocking(self, inputs: Inputs, in_flight: int, in_place: bool = False) -> Iterator[list[Way]]:
        """With `in_place`, the inputs are written once, into arrays that the server reads."""

        def one_by_one(executor: Any, lap: Lap) -> None:
            for each in lap:
                lap.done(executor.run(*each)[0])

        def mapped(lap: Lap) -> None:
            for [y] in burst.map(lap, in_flight=lap.in_flight):
                lap.done(y)

        with self._device(connect) as device:
            model = self._model_on(device)
            burst = model.burst()
            if in_place:
                originals, inputs = inputs, tuple(device.empty(x.shape, x.dtype) for x in inputs)
                for shared, x in zip(inputs, originals, strict=True):
                    shared[...] = x
            if in_flight == 1:
                yield [
                    Way(BURST, BLOCKING, functools.partial(one_by_one, burst), inputs),
                    Way(RUN, BLOCKING, functools.partial(one_by_one, model), inputs),
                ]
            else:
                yield [Way(BURST, BLOCKING, mapped, inputs)]

    @contextlib.contextmanager
    def awaited(self, inputs: Inputs, in_flight: int, clients: int = 1) -> Iterator[list[Way]]:
        """Each client has a connection of its own."""

        async def mapped(lap: Lap) -> None:
            async for [y] in bursts[0].map(lap, in_flight=lap.in_flight):
                lap.done(y)

        with contextlib.ExitStack() as stack:
            models = []
            for _ in range(clients):
                device = on_loop(self._device, aio.connect)
                stack.callback(on_loop, device.close)
                models.append(on_loop(self._model_on, device))
            bursts = [on_loop(model.burst) for model in models]
            if in_flight == clients:
                yield [
                    Way(BURST, ASYNCIO, callers([burst.run for burst in bursts]), inputs),
                    Way(RUN, ASYNCIO, callers([model.run for model in models]), inputs),
                ]
            else:
                yield [Way(BURST, ASYNCIO, functools.partial(on_loop, mapped), inputs)]

    def _device(self, connect: Callable[..., Any]) -> Any:
        return connect(self.endpoint.target, tls=self.endpoint.tls, transport=self.endpoint.transport)

    def _model_on(self, device: Any) -> Any:
        if isinstance(self.source, str):
            return device.open(self.source)
        return device.prepare(self.source, preprocess=self.preprocess)
