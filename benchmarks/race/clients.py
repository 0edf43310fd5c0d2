"""Every way in which each server's own Python client can run a lap. All go from an array to an array."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
import uvloop
from tritonclient.utils import np_to_triton_dtype

from benchmarks.race.laps import Lap
from nnhal.client import Preprocess, aio, connect

BURST, SINGLE, KSERVE_STREAM, KSERVE_SINGLE = "burst", "single calls", "KServe stream", "KServe single calls"
# By interface and kind of client.
Styles = dict[tuple[str, str], Callable[[Lap], None]]

_RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)  # grpc.aio wants one loop for the process


def _wait(awaitable: Awaitable[Any]) -> Any:
    return _RUNNER.get_loop().run_until_complete(awaitable)


def _on_loop(style: Callable[[Lap], Awaitable[None]]) -> Callable[[Lap], None]:
    return lambda lap: _wait(style(lap))


@contextlib.contextmanager
def native(target: str, path: Path, preprocess: Preprocess | None, in_flight: int) -> Iterator[Styles]:
    def single(lap: Lap) -> None:
        for x in lap:
            lap.done(model.run(x)[0])

    async def single_awaited(lap: Lap) -> None:
        for x in lap:
            lap.done((await awaited_model.run(x))[0])

    def burst(lap: Lap) -> None:
        with model.burst() as burst:
            for [y] in map(burst.run, lap) if in_flight == 1 else burst.map(lap, in_flight=in_flight):
                lap.done(y)

    async def burst_awaited(lap: Lap) -> None:
        async with awaited_model.burst() as burst:
            if in_flight == 1:
                for x in lap:
                    lap.done((await burst.run(x))[0])
            else:
                async for [y] in burst.map(lap, in_flight=in_flight):
                    lap.done(y)

    async def open_awaited() -> tuple[Any, Any]:
        device = await aio.connect(target)
        return device, await device.prepare(path, preprocess=preprocess)

    async def close_awaited() -> None:
        await awaited_device.close()

    with connect(target) as device:
        model = device.prepare(path, preprocess=preprocess)
        awaited_device, awaited_model = _wait(open_awaited())
        styles = {(BURST, "blocking"): burst, (BURST, "asyncio"): _on_loop(burst_awaited)}
        if in_flight == 1:
            styles |= {(SINGLE, "blocking"): single, (SINGLE, "asyncio"): _on_loop(single_awaited)}
        yield styles
        _wait(close_awaited())


@contextlib.contextmanager
def kserve(target: str) -> Iterator[Callable[[str, np.ndarray], Styles]]:
    """Gives the styles for a model's name and an example of its input."""

    async def open_awaited() -> Any:
        return tritonclient.grpc.aio.InferenceServerClient(target)

    with tritonclient.grpc.InferenceServerClient(target) as client:
        awaited = _wait(open_awaited())
        yield lambda model, x: _Tritonclient(client, awaited, model, x).styles()
        _wait(awaited.close())


class _Tritonclient:
    def __init__(self, client: Any, awaited: Any, model: str, x: np.ndarray) -> None:
        self._client, self._awaited, self._model = client, awaited, model
        metadata = client.get_model_metadata(model)
        self._input = tritonclient.grpc.InferInput(
            metadata.inputs[0].name, x.shape, np_to_triton_dtype(x.dtype)
        )
        self._output = metadata.outputs[0].name

    def styles(self) -> Styles:
        return {
            (KSERVE_SINGLE, "blocking"): self._single,
            (KSERVE_SINGLE, "asyncio"): _on_loop(self._single_awaited),
            (KSERVE_STREAM, "blocking"): functools.partial(self._stream, from_callback=False),
            (KSERVE_STREAM, "callback"): functools.partial(self._stream, from_callback=True),
            (KSERVE_STREAM, "asyncio"): _on_loop(self._stream_awaited),
        }

    def _inputs(self, x: np.ndarray) -> list[Any]:
        return [self._input.set_data_from_numpy(x)]

    def _single(self, lap: Lap) -> None:
        if lap.in_flight == 1:
            for x in lap:
                lap.done(self._client.infer(self._model, self._inputs(x)).as_numpy(self._output))
        else:
            replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
            callback = lambda result, error: replies.put(error or result)  # noqa: E731
            self._windowed(lap, functools.partial(self._client.async_infer, callback=callback), replies)

    async def _single_awaited(self, lap: Lap) -> None:
        async def one_caller() -> None:
            for x in lap:
                lap.done((await self._awaited.infer(self._model, self._inputs(x))).as_numpy(self._output))

        await asyncio.gather(*(one_caller() for _ in range(lap.in_flight)))

    def _stream(self, lap: Lap, from_callback: bool) -> None:
        """Sending the next request from the callback saves a hop between threads."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        send = self._client.async_stream_infer

        def callback(result: Any, error: Exception | None) -> None:
            if from_callback and not error and (x := next(lap, None)) is not None:
                lap.done(result.as_numpy(self._output))
                send(self._model, self._inputs(x))
            else:
                replies.put(error or result)

        self._client.start_stream(callback)
        try:
            self._windowed(lap, send, replies)
        finally:
            self._client.stop_stream()

    def _windowed(self, lap: Lap, send: Callable[..., object], replies: queue.SimpleQueue[Any]) -> None:
        def receive() -> None:
            if isinstance(reply := replies.get(timeout=60), Exception):
                raise reply
            lap.done(reply.as_numpy(self._output))

        due = 0
        for x in lap:
            send(self._model, self._inputs(x))
            if (due := due + 1) == lap.in_flight:
                receive()
                due -= 1
        for _ in range(due):
            receive()

    async def _stream_awaited(self, lap: Lap) -> None:
        room = asyncio.Semaphore(lap.in_flight)

        async def requests() -> Any:
            while await room.acquire() and (x := next(lap, None)) is not None:
                yield {"model_name": self._model, "inputs": self._inputs(x)}
            for _ in range(lap.in_flight - 1):  # Triton may drop a stream that closes with replies due
                await room.acquire()

        async for result, error in self._awaited.stream_infer(requests()):
            if error:
                raise error
            lap.done(result.as_numpy(self._output))
            room.release()


def in_process(instances: list[Callable[[np.ndarray], np.ndarray]]) -> Callable[[Lap], None]:
    def run(lap: Lap) -> None:
        with ThreadPoolExecutor(len(instances)) as pool:
            list(pool.map(lambda instance: [lap.done(instance(x)) for x in lap], instances))

    return run
