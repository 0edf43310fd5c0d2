"""What no server can beat: the model with no server, and gRPC with no model. Both run in child processes."""

import asyncio
import functools
import multiprocessing
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor

import grpc
import numpy as np
import uvloop

from benchmarks import triton_model
from benchmarks.race.laps import Inputs, Lap, Sample

_load = functools.cache(triton_model.load)


def child_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_process(
    path: str, threads: int, inputs: Inputs, in_flight: int, seconds: float
) -> tuple[Sample, np.ndarray]:
    """A lap of one instance, and its last output. Instances in one process would wait for the GIL."""
    run, lap = _load(path, threads), Lap(inputs, in_flight, seconds)
    run(*inputs)
    before = time.process_time()
    for each in lap:
        lap.done(run(*each))
    cpu = (time.process_time() - before) / lap.answers
    return Sample(lap.seconds_each(), cpu), lap.output


def start_bare_handler(replies: dict[str, bytes]) -> str:
    """A grpc.aio server that parses nothing, and has one reply for each KServe method. Gives its address."""

    def handler(reply: bytes) -> grpc.RpcMethodHandler:
        async def answer(request: bytes, context: object) -> bytes:
            return reply

        return grpc.unary_unary_rpc_method_handler(answer)

    async def ignore(requests: AsyncIterator[bytes], context: object) -> None:
        async for _ in requests:
            pass

    async def start() -> tuple[grpc.aio.Server, int]:
        handlers = {method: handler(reply) for method, reply in replies.items()}
        handlers["ServerLive"] = handler(b"")
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(ignore)  # each client opens one
        service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
        server = grpc.aio.server(handlers=[service])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        return server, port

    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    server, port = loop.run_until_complete(start())
    threading.Thread(
        target=loop.run_until_complete, args=[server.wait_for_termination()], daemon=True
    ).start()
    return f"127.0.0.1:{port}"
