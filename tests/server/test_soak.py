"""A million executions, with everything that ends one early. `make soak` runs it."""

import contextlib
import itertools
import time

import grpc
import numpy as np
import pytest

from nnhal.client import connect
from nnhal.hal import HalError
from tests.data import data_file
from tests.networks import adder, counter
from tests.server.specimens import Wire, X, request_of
from tests.server.watching import Watched
from tests.servers import eventually

ENDLESS = np.float32([np.inf])


def one_round(target, number):
    """At least 10,000 executions, on a connection of their own."""
    with connect(target) as device, Wire(target) as wire:
        model, looping = device.prepare_model(adder(number)), device.prepare(counter())
        assert all(y[0, 0] == number for [y] in model.map(itertools.repeat(X, 9500)))
        keywords = device.prepare(data_file("models/tiny_kws_dscnn_int8.tflite"), cache_token=b"")
        clips = (np.zeros((1 + n % 3, 49, 10, 1), np.int8) for n in range(300))
        assert len(list(keywords.map(clips, timeout=60))) == 300
        for _ in range(100):
            model.run(X, timeout=60)
        for fence in [model.submit(device.upload(X)) for _ in range(20)]:
            fence.wait()
        with looping.burst() as burst:
            late = list(burst.map([ENDLESS] * 50, timeout=0.005, return_errors=True))
            assert all(isinstance(each, HalError) for each in late)
            pending = [burst.submit(ENDLESS) for _ in range(50)]
            time.sleep(0.002)
            for each in pending:
                each.cancel()
        for _ in range(10):  # calls and streams that their client abandons
            run = {"inputs": [ENDLESS.tobytes()], "prepared_model": looping.handle}
            with contextlib.suppress(grpc.RpcError):
                name = "IPreparedModel/executeSynchronously"
                wire.send(name, request_of(name, **run), timeout=0.003)
            burst = wire.call("IPreparedModel/configureExecutionBurst", prepared_model=model.handle).burst
            frame = request_of("IBurst/exchange", burst=burst, ids=[1], inputs=[X.tobytes()])
            stream = wire.start("IBurst/exchange", itertools.repeat(frame, 1000))
            next(stream)
            stream.cancel()
        model.release()


def settled_memory(server):
    eventually(lambda: not any(key[0] == "nnhal_objects" for key in server.metrics()))
    time.sleep(5)  # in which free memory goes back to the system
    return [server.processes[1].memory_info().rss, server.resident_bytes()]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_million_executions_leave_memory_where_it_was(tmp_path):
    with Watched(tmp_path, cache_dir=tmp_path / "cache") as server:
        for number in range(10):
            one_round(server.target, number)
        warm, counted = settled_memory(server), server.front_bytes()
        for number in range(10, 110):
            one_round(server.target, number)
        after, metrics = settled_memory(server), server.metrics()
        print(f"bytes in the front and in all processes: {warm} warm, {after} at the end")
        assert sum(value for key, value in metrics.items() if key[0] == "nnhal_executions_total") > 1.1e6
        assert server.front_bytes() <= counted + 2**20
        assert all(end <= 1.05 * start for start, end in zip(warm, after, strict=True))
        assert not server.records("error")
