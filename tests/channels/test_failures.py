"""Channels, clients and servers that go away."""

import gc
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from numpy.testing import assert_array_equal

from nnhal.client import connect
from nnhal.hal import HalError
from nnhal.hal.wire import sockets
from tests.channels.rig import LARGE, TRANSPORTS, cut_channels, large
from tests.client.either import error_of, until, value_of
from tests.client.test_fork import PRELUDE
from tests.data import ROOT
from tests.networks import accumulator, adder, counter, row
from tests.servers import Served, eventually


async def test_a_channel_cut_alone_loses_no_buffer_and_no_call(server, client, direct):
    async with client.connect(server.target, token=server.token, transport=direct) as device:
        model = await value_of(device.prepare(adder(shape=LARGE)))
        buffer, burst = await value_of(device.create_buffer(input_of=[model])), await value_of(model.burst())
        await value_of(buffer.write(large(5)))
        pending = [burst.submit(large(n)) for n in range(20)]
        await value_of(pending[0].result())
        cut_channels(device)
        assert_array_equal(await value_of(model.run(large(1))), [large(2)])
        for n, each in enumerate(pending):
            assert_array_equal(await value_of(each.result()), [large(n + 1)])
        assert_array_equal(await value_of(model.run(buffer)), [large(6)])
        assert device.transport == direct


async def test_a_cut_fails_the_submissions_that_were_sent_and_no_others(server, client, direct):
    async with client.connect(server.target, token=server.token, transport=direct) as device:
        model, gate = await value_of(device.prepare(adder())), await value_of(device.create_fence())
        sent = await value_of(model.submit(row(1), wait_for=[gate]))
        await until(lambda: sent._submission.accepted.done)
        link = device._connection.latest._command_link
        cut_channels(device)
        await until(lambda: not link.is_open)
        unsent = await value_of(model.submit(row(2)))
        assert "the connection is intact" in await error_of(sent.wait)
        assert_array_equal(await value_of(unsent.wait()), [row(3)])
        await value_of(gate.activate())


async def test_after_a_lost_connection_work_returns_to_the_transport(server, grpc_proxy, client, transport):
    async with client.connect(grpc_proxy.target, token=server.token, transport=transport) as device:
        model, x = await value_of(device.prepare(adder(shape=LARGE))), device.empty(LARGE)
        burst, x[...] = await value_of(model.burst()), large(1)
        stateful = await value_of((await value_of(device.prepare(accumulator()))).burst(stateful=True))
        session, pending = device._connection.latest, [burst.submit(large(n)) for n in range(10)]
        grpc_proxy.reset()
        await until(lambda: not session.usable)
        for n, each in enumerate(pending):
            assert_array_equal(await value_of(each.result()), [large(n + 1)])
        assert_array_equal([await value_of(each.run(x)) for each in (model, burst)], [[large(2)]] * 2)
        assert "DEVICE_UNAVAILABLE" in await error_of(stateful.run, [1])
        assert device.transport == transport


def test_a_stream_outlasts_a_server_that_reads_nothing_for_long(server, monkeypatch):
    monkeypatch.setattr(sockets, "_PROBES", 1)
    monkeypatch.setattr(sockets, "_PROBE_AFTER_SECONDS", 0)  # which leaves a second's patience
    monkeypatch.setattr(sockets, "_PROBE_EVERY_SECONDS", 1)
    monkeypatch.setattr("nnhal.client._channels.dialing.tune_tcp", lambda _: None)
    with connect(server.target, token=server.token, transport="tcp") as device:
        burst, front = device.prepare(adder(shape=LARGE)).burst(stateful=True), server.front
        burst.submit(large(0)).result()
        front.suspend()
        try:
            pending = [burst.submit(large(0)) for _ in range(100)]
            threading.Event().wait(1.6)
        finally:
            front.resume()
        assert_array_equal(pending[-1].result(), [large(1)])


def test_a_drain_finishes_what_was_sent_and_clients_find_the_next_server(stack):
    server = stack.enter_context(Served())
    devices = [stack.enter_context(connect(server.target, transport=each)) for each in TRANSPORTS]
    models = [device.prepare(counter()) for device in devices]
    bursts = [model.burst(stateful=True) for model in models]  # which never send a call again
    pending = [[burst.submit([1000]) for _ in range(10)] for burst in bursts]
    fences = [model.submit([1000]) for model in models]
    eventually(lambda: not any(burst._dispatcher.queue.unsent for burst in bursts))
    assert server.stop() == 0
    assert [each.result() for calls in pending for each in calls] == [[1000]] * 30
    assert [fence.wait() for fence in fences] == [[1000]] * 3
    server.start()
    assert [model.run([3]) for model in models] == [[3]] * 3
    assert tuple(device.transport for device in devices) == TRANSPORTS
    stateful = [model.burst(stateful=True).submit([float("inf")], loop_timeout=15) for model in models]
    server.stop(signal.SIGKILL)
    for each in stateful:
        with pytest.raises(HalError, match="DEVICE_UNAVAILABLE"):
            each.result()


def run_script(server, script, **options):
    prelude = f"{PRELUDE}\nfrom tests.channels.rig import *\ntarget, token = sys.argv[1:]\n"
    command = [sys.executable, "-c", prelude + script, server.target, server.token]
    return subprocess.Popen(command, cwd=ROOT, text=True, **options)


DYING = """
devices = [connect(target, token=token, transport=each) for each in TRANSPORTS]
bursts = [device.prepare(counter()).burst() for device in devices]
pending = [burst.submit(ENDLESS, loop_timeout=15) for burst in bursts]
maps = [device.prepare(adder(shape=LARGE)).map(map(large, range(10**6))) for device in devices]
print(len([next(each) for each in maps]), flush=True)
signal.pause()
"""


def test_a_client_that_is_killed_leaves_nothing_behind(server):
    with run_script(server, DYING, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == "3\n"
            assert server.shared_descriptors()
        finally:
            process.kill()
    server.expect_clean()


FORKING = """
from benchmarks.proxy import Proxy

for transport in TRANSPORTS:
    with connect(target, token=token, transport=transport) as device:
        model = device.prepare(adder(shape=LARGE))
        burst, x = model.burst(), device.empty(LARGE)
        x[...] = large(0)
        burst.submit(x).result(), model.run(x), model.submit(x).wait()

        def use(first):
            for each in (x, *map(large, range(first, first + 5))):
                assert (model.run(each)[0] == each + 1).all()
                assert (burst.submit(each).result()[0] == each + 1).all()
            assert device.transport == transport

        in_child(lambda: (use(100), x.fill(-1), use(300), device.close()))
        assert (x == large(0)).all()
        session = device._connection.latest
        assert all(link.is_open and not link.has_gone_stale() for link in list(session.links.idle))
        use(200)
        assert device._connection.latest is session

with Proxy(target, delay=0.05) as proxy, connect(proxy.target, token=token, transport="tcp") as device:
    session = device._connection.latest
    session.links.take(), session.links.take()  # the second asks for a ticket in the background
    eventually(lambda: session._calls)
    in_child(lambda: connect(target, token=token).close())
"""


def test_a_forked_child_opens_its_own_channels_and_leaves_its_parents_and_their_memory(server):
    with run_script(server, FORKING, stderr=subprocess.PIPE) as process:
        errors = process.communicate()[1]
    assert process.returncode == 0, errors


async def test_a_closed_device_keeps_no_descriptor_or_thread(server, client, direct):
    async def work():
        async with client.connect(server.target, token=server.token, transport=direct) as device:
            model = await value_of(device.prepare(adder(shape=LARGE)))
            async with model.burst() as burst:
                await value_of(burst.submit(large(0)).result())
            await value_of((await value_of(model.submit(large(0)))).wait())
            await value_of(model.run(large(0)))
        return device

    def held():
        threads = [thread for thread in threading.enumerate() if thread.name == "nnhal-client"]
        return psutil.Process().num_fds(), len(threads)

    def settled():
        if not (fine := (now := held())[0] <= descriptors + 2 and now[1] <= threads):
            gc.collect()
        return fine

    devices = [await work()]
    gc.collect()
    descriptors, threads = held()
    devices += [await work() for _ in range(4)]
    await until(settled, 5)
