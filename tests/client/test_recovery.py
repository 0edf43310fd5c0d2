"""Lost connections, restarts and the lives of processes."""

import asyncio
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from benchmarks.proxy import Proxy
from nnhal.client import aio, connect, embedded
from nnhal.hal import HalError
from tests.networks import accumulator, adder, row, status_of
from tests.servers import Served, eventually, is_running

GONE = "DEVICE_UNAVAILABLE"


def test_after_a_restart_what_is_stateless_carries_on(tmp_path):
    adder().save(path := tmp_path / "adder.nnhal")
    with Served() as server, connect(server.target) as device:
        model, network = device.prepare(path), adder(2)
        second = device.prepare(network)
        burst, stateful = model.burst(), device.prepare(accumulator()).burst(stateful=True)
        buffer, memory, gate = (
            device.create_buffer(input_of=[model]),
            device.upload(row(1)),
            device.create_fence(),
        )
        waiting = model.submit(row(1), wait_for=[gate])
        stateful.run([1])
        path.unlink()
        network.main.operations.clear()
        server.restart(signal.SIGKILL)
        np.testing.assert_array_equal(
            [burst.run(row(1)), model.run(row(1)), second.run(row(0))], [[row(2)]] * 3
        )
        assert status_of(model.run, buffer) == status_of(burst.run, memory) == status_of(buffer.read) == GONE
        assert status_of(waiting.wait) == status_of(gate.activate) == status_of(stateful.run, [1]) == GONE


async def test_resets_under_load_lose_nothing():
    with Served() as server, Proxy(server.target, delay=0.001) as proxy:
        async with aio.connect(proxy.target, transport="grpc") as device:
            model, seen = await device.prepare(adder()), []
            async for [out] in model.map(map(row, range(3000))):
                seen.append(out[0, 0])
                if len(seen) % 700 == 0:
                    proxy.reset()
            assert seen == list(range(1, 3001))
            calls = [asyncio.create_task(model.run(row(n))) for n in range(20)]
            await asyncio.sleep(0)
            proxy.reset()
            assert [out[0, 0] for [out] in await asyncio.gather(*calls)] == list(range(1, 21))


def test_a_server_that_stays_away():
    with Served() as server, connect(server.target, timeout=1) as device:
        model = device.prepare(adder())
        burst = model.burst()
        server.stop(signal.SIGKILL)
        assert status_of(burst.run, row(1), timeout=0.05) == "MISSED_DEADLINE_TRANSIENT"
        assert status_of(model.run, row(1)) == status_of(burst.run, row(1)) == GONE
        with pytest.raises(HalError, match=f"cannot connect to {server.target}"):
            connect(server.target)
        server.start()
        np.testing.assert_array_equal([model.run(row(1)), burst.run(row(1))], [[row(2)]] * 2)


def test_a_silent_network_is_noticed_and_deadlines_still_hold():
    with Served() as server, Proxy(server.target) as proxy, connect(proxy.target, transport="grpc") as device:
        model, gate = device.prepare(adder()), device.create_fence()
        burst = model.burst()
        proxy.stall(30)
        start = time.monotonic()
        assert status_of(burst.run, row(1), timeout=0.1) == "MISSED_DEADLINE_TRANSIENT"
        assert status_of(gate.wait, timeout=25) == GONE
        assert time.monotonic() - start < 25


def test_a_closed_device_says_so():
    with embedded() as device:
        model = device.prepare(adder())
        burst, folder = model.burst(), Path(device.target.removeprefix("unix:")).parent
        assert folder.stat().st_mode & 0o077 == 0
    assert not folder.exists()
    assert status_of(model.run, row(1)) == status_of(burst.run, row(1)) == status_of(device.get_type) == GONE


def test_an_embedded_server_ends_with_its_killed_parent():
    script = "from nnhal.client import embedded; d = embedded(); print(d.target, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        socket = Path(parent.stdout.readline().strip().removeprefix("unix:"))
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 3
    eventually(lambda: not any(map(is_running, family)))
    assert not socket.parent.exists()


def test_an_unknown_setting_is_named():
    with pytest.raises(HalError, match="no_such_setting"):
        embedded(no_such_setting=1)
