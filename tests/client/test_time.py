"""Results come when they are ready, deadlines hold with nobody waiting, and `map` keeps to its timeout."""

import asyncio
import itertools
import queue
import threading
import time
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.proxy import Proxy
from nnhal.client import aio, connect, embedded
from nnhal.client._burst.pacing import Pacer
from nnhal.hal import HalError
from tests.client.either import error_of, until, value_of
from tests.networks import ENDLESS, accumulator, adder, counter, row, status_of
from tests.servers import eventually


@pytest.fixture(scope="module")
def target():
    with embedded(listen="127.0.0.1:0") as device:
        yield device.target


def test_results_come_while_a_blocking_source_waits(device):
    items = queue.Queue()
    results = device.prepare(adder()).map(iter(lambda: items.get(timeout=20), None))
    for batch in ([1], [2, 3, 4], [5]):
        for n in batch:
            items.put((row(n),))
        assert [next(results)[0][0, 0] for _ in batch] == [n + 1 for n in batch]
    items.put(None)
    assert list(results) == []


async def test_results_come_while_an_async_source_waits_and_leaving_stops_it(device):
    items, ended = asyncio.Queue(), asyncio.Event()

    async def source():
        try:
            while True:
                yield row(await items.get())
        finally:
            ended.set()

    async with aio.connect(device.target) as remote, asyncio.timeout(20):
        items.put_nowait(0)
        async for [out] in (await remote.prepare(adder())).map(source()):
            if out[0, 0] == 5:
                break
            items.put_nowait(out[0, 0])
        await ended.wait()


async def test_a_source_that_blocks_the_loop_does_not_hold_results(device):
    taken = []

    def camera():
        for n in range(2):
            time.sleep(1.0 if n == 0 else 0)
            taken.append(n)
            yield row(n)

    async with aio.connect(device.target) as remote, remote.prepare(adder()) as model, model.burst() as burst:
        await burst.run(row(0))
        assert [len(taken) async for _ in burst.map(camera())] == [1, 2]


@pytest.mark.parametrize("close", [True, False], ids=["closed", "dropped"])
def test_leaving_a_map_waits_for_the_read_in_progress(device, close):
    steps, leaving = [], threading.Event()

    def camera():
        yield ENDLESS
        leaving.wait(20)
        time.sleep(0.05)
        steps.append("read")
        yield ENDLESS
        steps.append("read again")

    results = device.prepare(counter()).map(camera(), loop_timeout=0.2, return_errors=True)
    next(results)
    leaving.set()
    if close:
        results.close()
    else:
        del results
    assert steps == ["read"]


def test_a_slow_reader_keeps_a_live_source_close(device):
    taken = itertools.count()

    def camera():
        while True:
            time.sleep(0.01)
            yield row(next(taken))

    with device.prepare(adder()).burst() as burst:
        burst.run(row(0))
        results = burst.map(camera())
        next(results)
        time.sleep(0.8)
        assert next(taken) < 40


def test_maps_chain(device):
    model = device.prepare(adder())
    twice = model.map(out for [out] in model.map(map(row, range(300))))
    assert [out[0, 0] for [out] in twice] == list(range(2, 302))


def test_a_source_that_exits_on_its_thread_does_not_just_end_the_results(device):
    def source():
        yield row(1)
        raise SystemExit

    results = device.prepare(adder()).map(source())
    assert next(results)[0][0, 0] == 2
    with pytest.raises(SystemExit):
        next(results)


async def test_the_wrong_kind_of_loop_or_source_is_named(device):
    async def source():
        yield row(1)

    assert status_of(device.prepare(adder()).map, source()) == "INVALID_ARGUMENT"
    async with aio.connect(device.target) as remote:
        with pytest.raises(TypeError, match="async for"):
            list((await remote.prepare(adder())).map([row(1)]))


async def test_deadlines_hold_with_nobody_waiting(client, target):
    with Proxy(target) as proxy:
        async with client.connect(proxy.target, transport="grpc") as device:
            model = await value_of(device.prepare(adder()))
            burst = await value_of(model.burst())
            stateful = await value_of((await value_of(device.prepare(accumulator()))).burst(stateful=True))
            proxy.stall(60)
            patient, ended = [burst.submit(row(1), timeout=100), burst.submit(row(1))], []
            for timeout in (0.6, 0.05, 0.3):
                burst.submit(row(1), timeout=timeout).when_done(
                    lambda call: ended.append((call, time.monotonic()))
                )
            stateful_call = stateful.submit([1], timeout=0.05)
            await until(lambda: len(ended) == 3 and stateful_call.done, seconds=5)

            assert all(call.deadline <= at and "MISSED_DEADLINE" in str(call.outcome) for call, at in ended)
            assert "stateful burst ended" in await error_of(stateful.run, [1])
            fence = await value_of(model.submit(row(1), timeout=0.05))
            assert "MISSED_DEADLINE" in await error_of(fence.wait)
            assert not any(call.done for call in patient)
            proxy.stall(0)
            assert [(await value_of(call.result()))[0][0, 0] for call in patient] == [2, 2]


def test_calls_that_expire_unsent_are_freed(target):
    with (
        Proxy(target) as proxy,
        connect(proxy.target, transport="grpc") as device,
        device.prepare(adder()).burst() as burst,
    ):
        proxy.stall(60)
        for _ in range(600):  # more than are sent at once
            burst.submit(row(1), timeout=0.2)
        last = weakref.ref(burst.submit(row(1), timeout=0.2))
        eventually(lambda: last() is None, seconds=5)
        proxy.stall(0)


def test_a_closed_burst_leaves_no_thread(device):
    model, before = device.prepare(adder()), set(threading.enumerate())
    with model.burst() as burst:
        burst.submit(row(1), timeout=600)
        assert len(list(burst.map(map(row, range(5)), timeout=600))) == 5
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()


def test_a_burst_outlives_its_event_loop(device):
    async def start():
        return await (await (await aio.connect(device.target)).prepare(adder())).burst()

    async def use(burst):
        return await burst.run(row(1), timeout=20)

    assert asyncio.run(use(asyncio.run(start())))[0][0, 0] == 2


async def test_map_takes_items_no_faster_than_they_are_answered(client, target):
    """The link carries an item in 50 ms, so 64 at once would leave most of them late."""
    item = row(1).repeat(3125, axis=0)
    with Proxy(target, megabits=8) as proxy:
        async with client.connect(proxy.target, transport="grpc") as device:
            model = await value_of(device.prepare(adder(shape=item.shape)))
            results = [each async for each in model.map([item] * 36, timeout=1.0, return_errors=True)]
    assert [each for each in results if isinstance(each, HalError)] == []
    assert len(results) == 36


def settled_limits(timeout, network, service, workers):
    """The window in each round against a simulated server, with the latency of its last item."""
    pacer = Pacer(timeout, 64, lambda: network)
    for _ in range(12):
        latency = network + service * -(-pacer.limit // workers)
        yield pacer.limit, latency
        pacer.observe(pacer.limit, latency)


@given(network=st.floats(0, 0.09), share=st.floats(0.001, 0.99), workers=st.integers(1, 8))
def test_the_pacer_makes_no_item_late_that_could_be_in_time(network, share, workers):
    assert all(
        latency <= 0.1 for _, latency in settled_limits(0.1, network, share * (0.1 - network), workers)
    )


@pytest.mark.parametrize(
    ("timeout", "network", "service", "workers", "limit"),
    [
        (0.1, 0, 0.028, 1, 2),
        (0.1, 0, 0.028, 2, 4),
        (0.1, 0.07, 0.0001, 1, 64),
        (60, 0.05, 0.028, 1, 64),
        (0.1, 0, 0.2, 1, 1),
    ],
)
def test_the_pacer_uses_the_time_that_it_has(timeout, network, service, workers, limit):
    assert list(settled_limits(timeout, network, service, workers))[-1][0] == limit
