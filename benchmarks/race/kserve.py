"""The ways in which tritonclient runs a lap, on either server. Connections and streams stay open."""

import asyncio
import contextlib
import functools
import itertools
import os
import queue
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.grpc.aio
from tritonclient.utils import np_to_triton_dtype, shared_memory

from benchmarks.race.laps import ASYNCIO, BLOCKING, CALLBACK, CALLS, STREAM, Inputs, Lap, Way
from benchmarks.race.loop import callers, on_loop

_CHANNEL_ARGS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # or all clients in a process would share one connection
]
_PATIENCE = 30
_REGION_NUMBERS = itertools.count()


class Codec:
    """From arrays to the keywords of a request, and from its result to an array."""

    def __init__(self, client: Any, model: str, inputs: Inputs) -> None:
        metadata = client.get_model_metadata(model)
        self._output = metadata.outputs[0].name
        self._inputs = [
            tritonclient.grpc.InferInput(tensor.name, x.shape, np_to_triton_dtype(x.dtype))
            for tensor, x in zip(metadata.inputs, inputs, strict=True)
        ]
        self._request = {"model_name": model, "inputs": self._inputs}

    def request(self, inputs: Inputs) -> dict[str, Any]:
        for tensor, x in zip(self._inputs, inputs, strict=True):
            tensor.set_data_from_numpy(x)
        return self._request

    def output(self, result: Any) -> np.ndarray:
        return result.as_numpy(self._output)


class SharedMemoryCodec(Codec):
    """The one input is written once. Given `y`, the output is read in place, so one may be in flight."""

    def __init__(
        self, stack: contextlib.ExitStack, client: Any, model: str, inputs: Inputs, y: np.ndarray | None
    ) -> None:
        super().__init__(client, model, inputs)

        def region(tensor: Any, array: np.ndarray) -> Any:
            name = f"race-{os.getpid()}-{next(_REGION_NUMBERS)}"
            memory = shared_memory.create_shared_memory_region(name, f"/{name}", array.nbytes)
            stack.callback(shared_memory.destroy_shared_memory_region, memory)
            client.register_system_shared_memory(name, f"/{name}", array.nbytes)
            stack.callback(client.unregister_system_shared_memory, name)
            tensor.set_shared_memory(name, array.nbytes)
            return memory

        shared_memory.set_shared_memory_region(region(self._inputs[0], inputs[0]), inputs)
        self._y = y
        if y is not None:
            self._request["outputs"] = [wanted := tritonclient.grpc.InferRequestedOutput(self._output)]
            self._memory = region(wanted, y)

    def request(self, inputs: Inputs) -> dict[str, Any]:
        return self._request

    def output(self, result: Any) -> np.ndarray:
        if self._y is None:
            return super().output(result)
        return shared_memory.get_contents_as_numpy(self._memory, self._y.dtype, self._y.shape)


def connect(target: str, ca: Path | None = None, api: Any = tritonclient.grpc) -> Any:
    return api.InferenceServerClient(
        target, ssl=bool(ca), root_certificates=ca and str(ca), channel_args=_CHANNEL_ARGS
    )


class BlockingClient:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._on_reply: Callable[..., None] | None = None  # of the lap that has the stream

    def ways(self, codec: Codec, inputs: Inputs) -> list[Way]:
        return [
            Way(CALLS, BLOCKING, functools.partial(self._calls, codec), inputs),
            Way(STREAM, BLOCKING, functools.partial(self._stream, codec, False), inputs),
            Way(STREAM, CALLBACK, functools.partial(self._stream, codec, True), inputs),
        ]

    def _calls(self, codec: Codec, lap: Lap) -> None:
        if lap.in_flight == 1:
            for inputs in lap:
                lap.done(codec.output(self.client.infer(**codec.request(inputs))))
        else:
            replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
            callback = lambda result, error: replies.put(error or result)  # noqa: E731
            _windowed(codec, lap, functools.partial(self.client.async_infer, callback=callback), replies)

    def _stream(self, codec: Codec, from_callback: bool, lap: Lap) -> None:
        """Sending the next request from the callback saves a hop between threads."""
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        send = self.client.async_stream_infer

        def on_reply(result: Any, error: Exception | None) -> None:
            if from_callback and not error and (inputs := next(lap, None)) is not None:
                lap.done(codec.output(result))
                send(**codec.request(inputs))
            else:
                replies.put(error or result)

        if self._on_reply is None:
            self.client.start_stream(lambda result, error: self._on_reply(result, error))
        self._on_reply = on_reply
        _windowed(codec, lap, send, replies)


def _windowed(codec: Codec, lap: Lap, send: Callable[..., object], replies: queue.SimpleQueue[Any]) -> None:
    def receive() -> None:
        if isinstance(reply := replies.get(timeout=_PATIENCE), Exception):
            raise reply
        lap.done(codec.output(reply))

    due = 0
    for inputs in lap:
        send(**codec.request(inputs))
        if (due := due + 1) == lap.in_flight:
            receive()
            due -= 1
    for _ in range(due):
        receive()


class AsyncioClient:
    def __init__(self, target: str, ca: Path | None) -> None:
        self._connect = functools.partial(connect, target, ca, tritonclient.grpc.aio)
        self._unsent: asyncio.Queue[tuple[Codec, Inputs] | None] = asyncio.Queue()

    async def call(self, codec: Codec, *inputs: np.ndarray) -> list[np.ndarray]:
        return [codec.output(await self._client.infer(**codec.request(inputs)))]

    async def stream(self, codec: Codec, lap: Lap, window: int) -> None:
        async def receive() -> None:
            result, error = await anext(self._replies)
            if error:
                raise error
            lap.done(codec.output(result))

        due = 0
        for inputs in lap:
            self._unsent.put_nowait((codec, inputs))
            if (due := due + 1) == window:
                await receive()
                due -= 1
        for _ in range(due):
            await receive()

    async def open(self) -> None:
        async def requests() -> AsyncIterator[dict[str, Any]]:
            while unsent := await self._unsent.get():
                codec, inputs = unsent
                yield codec.request(inputs)

        self._client = self._connect()
        self._replies = self._client.stream_infer(requests())
        await self._client.is_server_live()

    async def close(self) -> None:
        """Triton may crash when a stream is cancelled, so this one is read to its end."""
        self._unsent.put_nowait(None)
        with contextlib.suppress(grpc.RpcError):  # it may crash even so, when the laps are over
            async for _ in self._replies:
                pass
        await self._client.close()


@contextlib.contextmanager
def asyncio_clients(target: str, ca: Path | None, count: int) -> Iterator[list[AsyncioClient]]:
    with contextlib.ExitStack() as stack:
        for client in (clients := [AsyncioClient(target, ca) for _ in range(count)]):
            on_loop(client.open)
            stack.callback(on_loop, client.close)
        yield clients


def asyncio_ways(clients: Sequence[AsyncioClient], codec: Codec, inputs: Inputs, in_flight: int) -> list[Way]:
    """The clients have equal shares of what is in flight."""

    def streams(lap: Lap) -> None:
        busy = clients[: lap.in_flight]
        window = lap.in_flight // len(busy)
        on_loop(lambda: asyncio.gather(*(client.stream(codec, lap, window) for client in busy)))

    calls = callers(
        [functools.partial(client.call, codec) for client in clients] * (in_flight // len(clients))
    )
    return [Way(CALLS, ASYNCIO, calls, inputs), Way(STREAM, ASYNCIO, streams, inputs)]
