"""What a forked child inherits works or fails clearly, and the parent loses nothing."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.data import ROOT

# Each case has a process of its own, since what gRPC has done before a fork matters.
PRELUDE = """
import asyncio, os, signal, sys, threading, traceback
import pytest
from nnhal.client import aio, connect
from nnhal.hal import HalError
from tests.networks import ENDLESS, accumulator, adder, counter, row

def in_child(check):
    if not (pid := os.fork()):
        signal.alarm(30)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

def refused(reason, call, *args):
    with pytest.raises(HalError, match="DEVICE_UNAVAILABLE.*" + reason):
        call(*args)
"""

CASES = {
    "idle": """
        device = connect(sys.argv[1])
        model, gate = device.prepare(adder()), device.create_fence()
        burst, stateful = model.burst(), device.prepare(accumulator()).burst(stateful=True)
        buffer, gated = device.create_buffer(input_of=[model]), model.submit(row(1), wait_for=[gate])
        results = model.map(map(row, range(3)), in_flight=1)
        next(results), buffer.write(row(5)), stateful.run([1]), burst.submit(row(0), timeout=60).result()
        model.run(row(0))

        def check():
            assert model.run(row(1))[0][0, 0] == burst.submit(row(1), timeout=20).result()[0][0, 0] == 2
            assert [out[0, 0] for [out] in burst.map(map(row, range(3)))] == [1, 2, 3]
            for call in (buffer.read, gate.activate, gated.wait, lambda: stateful.run([1]), results.__next__):
                refused("forked", call)
            for release in (buffer.release, stateful.close, burst.close, model.release, device.close):
                release()

        in_child(check)
        gate.activate()
        assert [model.run(buffer)[0][0, 0], gated.wait()[0][0, 0], stateful.run([1])[0][0]] == [6, 2, 2]
        assert [out[0, 0] for [out] in results] == [2, 3]
    """,
    "calls in flight": """
        device = connect(sys.argv[1])
        model = device.prepare(counter())
        burst, called_back = model.burst(), []
        pending = burst.submit(ENDLESS, loop_timeout=15)
        pending.when_done(called_back.append)

        def check():
            refused("forked", pending.result)
            for call, *args in [[burst.run, [1]], [model.run, [1]], [connect, sys.argv[1]]]:
                refused("calls in flight", call, *args)
            burst.close(), device.close()
            assert not called_back

        in_child(check)
        pending.cancel()
        assert burst.run([3])[0] == 3
    """,
    "asyncio": """
        async def reconnect():
            await aio.connect(sys.argv[1])

        async def main():
            async with aio.connect(sys.argv[1]) as device, device.prepare(adder()) as model:
                burst = await model.burst()

                async def use(runner):
                    await runner.run(row(1))

                in_child(lambda: [refused("forked", asyncio.run, use(each)) for each in (model, burst)])
                assert (await burst.run(row(1)))[0][0, 0] == 2

        asyncio.run(main())
        in_child(lambda: refused("used the asyncio client", asyncio.run, reconnect()))
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_forking(case, device):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(CASES[case]), device.target]
    # Beside an open asyncio channel, gRPC's own fork handlers crash about half of all children.
    env = os.environ | ({"GRPC_ENABLE_FORK_SUPPORT": "0"} if case == "asyncio" else {})
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
