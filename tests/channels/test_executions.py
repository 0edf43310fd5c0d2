"""Every way to execute gives the same answers on every transport, and really travels on it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nnhal.client import aio, connect
from tests.channels.rig import LARGE, MB, large, links_of
from tests.client.either import error_of, until, value_of
from tests.networks import ENDLESS, accumulator, adder, counter, request_for, row, sum_and_product


async def test_each_way_to_execute_travels_on_the_transport(server, grpc_proxy, client, transport):
    async def by_run():
        return await value_of(model.run(x))

    async def by_map():
        results = model.map([x])
        [outputs] = [each async for each in results] if client is aio else results
        return outputs

    async def by_burst():
        async with model.burst() as burst:
            assert_array_equal(await value_of(burst.run(x)), [x + 1])
            return await value_of(burst.submit(x).result())

    async def by_submit():
        return await value_of((await value_of(model.submit(x))).wait())

    async def by_request():
        return arrays(await value_of(model.execute_synchronously(request)))

    async def by_fenced_request():
        return arrays(await value_of((await value_of(model.execute_fenced(request))).wait_on_host()))

    async def by_reusable():
        execution = await value_of(model.create_reusable_execution(request))
        assert_array_equal(arrays(await value_of(execution.execute_synchronously())), [x + 1])
        return arrays(await value_of((await value_of(execution.execute_fenced())).wait_on_host()))

    def arrays(result):
        return [np.frombuffer(result.outputs[0], np.float32)[None]]

    x = large(3)
    request = request_for([x], [x.nbytes])
    async with client.connect(grpc_proxy.target, token=server.token, transport=transport) as device:
        model = await value_of(device.prepare(adder(shape=LARGE)))
        for way in (by_run, by_map, by_burst, by_request, by_fenced_request, by_reusable, by_submit):
            if way is by_submit:  # it cannot wait for a channel to open
                await by_run()
            before = grpc_proxy.bytes_to_server + grpc_proxy.bytes_to_client
            assert_array_equal(await way(), [x + 1], way.__name__)
            by_grpc = grpc_proxy.bytes_to_server + grpc_proxy.bytes_to_client - before
            assert (by_grpc > x.nbytes) == (transport == "grpc"), way.__name__


async def test_results_stay_right_while_shapes_change_and_calls_are_given_up(remote):
    """With shared memory, each block is used many times over."""
    model, rng = await value_of(remote.prepare(sum_and_product((1, None)))), np.random.default_rng(0)
    kept = []
    async with model.burst() as burst:
        for number in range(120):
            x, y = rng.random((2, 1, rng.choice([1, 9000, 9001, 40_000])), np.float32)
            pending = burst.submit(x, y)
            if number % 3 == 0:
                pending.cancel()
            else:
                kept.append((x.copy(), y.copy(), pending))
            if number % 8 == 0:
                assert_array_equal(await value_of(model.run(y, y)), [y + y, y * y])
            x[...] = y[...] = -1
    for x, y, pending in kept:
        assert_array_equal(await value_of(pending.result()), [x + y, x * y])


def test_threads_that_share_a_device_get_their_own_answers(server, transport):
    def work(seed):
        start.wait()
        for x in map(large, range(seed * 100, seed * 100 + 5)):
            first = model.submit(x)
            assert_array_equal(model.submit(x, wait_for=[first]).wait(), [x + 1])
            assert_array_equal([model.run(x), burst.run(x), burst.submit(x).result()], [[x + 1]] * 3)

    start = threading.Barrier(6)
    with connect(server.target, token=server.token, transport=transport) as device:
        model = device.prepare(adder(shape=LARGE))
        with model.burst() as burst, ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))


def test_run_does_not_overtake_a_call_that_is_being_sent(server, direct):
    class Slow(dict):
        def __setitem__(self, key, call):
            taking.set()
            overtaken.wait(0.2)
            super().__setitem__(key, call)

    taking, overtaken = threading.Event(), threading.Event()
    with connect(server.target, token=server.token, transport=direct) as device:
        burst = device.prepare(accumulator()).burst(stateful=True)
        burst.run([0])
        burst._dispatcher.stream.sent = Slow()
        first = burst.submit([1])
        taking.wait()
        second = burst.run([10])
        overtaken.set()
        assert [first.result()[0][0], second[0][0]] == [1, 11]


async def test_a_deadline_ends_the_work_and_the_next_call_gets_its_own_answer(server, remote):
    model = await value_of(remote.prepare(counter()))
    burst, gate = await value_of(model.burst()), await value_of(remote.create_fence())
    for runner in (model, burst):
        assert "MISSED_DEADLINE" in await error_of(runner.run, ENDLESS, timeout=0.05)
        assert "MISSED_DEADLINE" in await error_of(runner.run, [1], timeout=0)
        assert await value_of(runner.run([3])) == [3]
    fence = await value_of(model.submit(ENDLESS, timeout=0.05, loop_timeout=15))
    assert "MISSED_DEADLINE" in await error_of(fence.wait)
    assert "MISSED_DEADLINE" in await error_of(gate.wait, 0.02)
    await value_of(gate.activate())
    await until(lambda: not server.waiting(), 10)


async def test_cancelling_a_pending_call_stops_it_on_the_server(server, remote):
    burst = await value_of((await value_of(remote.prepare(counter()))).burst())
    pending = burst.submit(ENDLESS, loop_timeout=15)
    await until(server.waiting)
    pending.cancel()
    await until(lambda: not server.waiting(), 10)
    assert await value_of(burst.run([3])) == [3]


async def test_cancelling_a_task_stops_its_execution(server, transport):
    async with aio.connect(server.target, token=server.token, transport=transport) as device:
        model = await device.prepare(counter())
        task = asyncio.ensure_future(model.run(ENDLESS, loop_timeout=15))
        await until(server.waiting)
        task.cancel()
        await until(lambda: not server.waiting(), 10)
        assert [await model.run([n]) for n in (3, 4)] == [[3], [4]]


async def test_a_request_over_the_limit_is_refused_and_the_next_is_not(remote):
    model = await value_of(remote.prepare(adder(shape=(1, None))))
    for runner in (model, await value_of(model.burst())):
        error = await error_of(runner.run, np.zeros((1, 2 * MB + 1), np.float32))
        assert "RESOURCE_EXHAUSTED_PERSISTENT" in error
        assert "--max-message-mb" in error
        assert_array_equal(await value_of(runner.run(row(1))), [row(2)])


async def test_an_empty_array_is_an_input_like_any_other(remote):
    model = await value_of(remote.prepare(adder(shape=(1, None))))
    burst, frames = await value_of(model.burst()), remote.empty((3, *LARGE))
    frames[...] = [large(0), large(1), large(2)]
    views = [frames[0], frames[2], frames[1, :, 1:], frames[1, :, ::2], frames[1, :, ::-1], frames[0, :, :4]]
    del frames
    remote.empty((3, *LARGE)).fill(-1)  # it must not get the memory that the views still use
    assert views[0][0, 0] == 0
    for x in views:
        assert_array_equal([await value_of(each.run(x)) for each in (model, burst)], [[x + 1]] * 2)
    assert [remote.empty(shape, "int8").shape for shape in (0, (), 2**28)] == [(0,), (), (2**28,)]


def test_an_empty_array_is_read_in_place_and_outlives_its_device(server):
    with connect(server.target, token=server.token, transport="shm") as device:
        x = device.empty(LARGE)
        x[...] = large(0)
        assert links_of(device).region.capture([x], 0).block is None
        for _ in range(300):  # together they are more than is shared
            assert np.shares_memory(device.empty(MB, "uint8"), links_of(device).region.bytes)
    assert_array_equal(x, large(0))


@pytest.mark.parametrize("shape", [(1, 4), LARGE])
def test_another_librarys_array_is_an_input(server, transport, shape):
    class Foreign:
        dtype, nbytes = np.dtype("float32"), 4 * shape[1]

        def __array__(self, dtype=None, copy=None):
            return np.ones(shape, np.float32)

    Foreign.shape = shape
    with connect(server.target, token=server.token, transport=transport) as device:
        model = device.prepare(adder(shape=shape))
        assert_array_equal([model.run(Foreign()) for _ in range(2)], np.full((2, 1, *shape), 2))


@pytest.mark.parametrize("size", [1, 2**14 + 1, 2**19 + 3])
def test_results_are_aligned_writable_and_never_overwritten(server, transport, size):
    inputs = [np.full((1, size), number, np.float32) for number in range(3)]
    with connect(server.target, token=server.token, transport=transport) as device:
        one, two = device.prepare(adder(shape=(1, size))), device.prepare(sum_and_product((1, size)))
        results = [[*one.run(x), *two.run(x, x), *next(one.map([x]))] for x in inputs]
    for x, arrays in zip(inputs, results, strict=True):
        assert_array_equal(arrays, [x + 1, x + x, x * x, x + 1])
        assert all(array.flags.aligned and array.flags.writeable for array in arrays)
