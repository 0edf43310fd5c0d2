"""Right answers through every way of calling a model."""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnhal.client import aio, connect
from nnhal.hal import ErrorStatus, HalError, ModelBuilder
from tests.networks import ENDLESS, accumulator, adder, counter, heavy, row, status_of, sum_and_product

LATE = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)


@pytest.fixture(params=["call", "burst"])
def runner(request, device):
    def prepare(network, **options):
        model = device.prepare(network, **options)
        return model if request.param == "call" else model.burst()

    return prepare


def test_inputs_go_by_position_name_or_dict(runner):
    model = runner(sum_and_product())
    for outputs in (
        model.run(row(2), row(3)),
        model.run(row(2), y=row(3)),
        model.run({"y": row(3), "x": row(2)}),
    ):
        np.testing.assert_array_equal(outputs, [row(5), row(6)])


def test_lists_strided_and_large_arrays(runner):
    model = runner(adder(shape=(None, None)))
    assert model.run([[1, 2]])[0].tolist() == [[2, 3]]
    large = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1)
    for array in (large, large.T, large[::7, ::-3], large[:2, :3].T, large[:0]):
        np.testing.assert_array_equal(model.run(array)[0], array + 1, strict=True)


@pytest.mark.parametrize(
    ("args", "named", "message"),
    [
        ((np.zeros((2, 4), np.float32),), {}, r"'x' must be float32\[1, 4\], got float32\[2, 4\]"),
        ((np.zeros((1, 4)),), {}, r"must be float32\[1, 4\], got float64"),
        ((row(1).astype(">f4"),), {}, "got >f4"),
        ((), {}, "expected 1 inputs"),
        ((row(1), row(1)), {}, "expected 1 inputs .* got 2"),
        ((), {"z": row(1)}, "no input called 'z'"),
        ((row(1),), {"x": row(1)}, "given twice"),
        (("text",), {}, "must be float32"),
        (([[1], [1, 2]],), {}, "no array"),
    ],
)
def test_bad_inputs_are_named_and_the_model_goes_on(runner, args, named, message):
    model = runner(adder())
    model.run(row(0))
    with pytest.raises(HalError, match=message) as raised:
        model.run(*args, **named)
    assert raised.value.status == ErrorStatus.INVALID_ARGUMENT
    np.testing.assert_array_equal(model.run(row(1)), [row(2)])


def test_results_are_the_callers_own(runner):
    model = runner(adder())
    [first], [second] = model.run(row(1)), model.run(row(2))
    first += 10
    np.testing.assert_array_equal([first, second], [row(12), row(3)])


def test_eight_threads_share_a_burst(runner):
    model = runner(adder())

    def work(thread):
        return all(model.run(row(n))[0][0, 0] == n + 1 for n in range(thread * 1000, thread * 1000 + 150))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


async def test_the_blocking_client_works_inside_an_event_loop(device):
    with connect(device.target) as blocking, blocking.prepare(adder()).burst() as burst:
        async with aio.connect(device.target) as other:
            np.testing.assert_array_equal(await (await other.prepare(adder())).run(row(1)), burst.run(row(1)))
        assert [out[0, 0] for [out] in burst.map(map(row, range(5)))] == [1, 2, 3, 4, 5]


def test_an_input_may_be_refilled_at_once(device):
    array = row(0)

    def refilled():
        for n in range(500):
            array[:] = n
            yield array

    assert [out[0, 0] for [out] in device.prepare(adder()).map(refilled())] == list(range(1, 501))


async def test_an_input_may_be_refilled_before_the_task_starts(device):
    async with aio.connect(device.target) as other, other.prepare(adder()) as model, model.burst() as burst:
        array, tasks = row(0), []
        for n in range(200):
            array[:] = n
            tasks.append(asyncio.create_task((burst if n % 2 else model).run(array)))
        assert [out[0, 0] for [out] in await asyncio.gather(*tasks)] == list(range(1, 201))


def test_deadlines_that_expire_mid_run_leave_other_answers_right(runner):
    model = runner(heavy())
    image = np.ones((1, 96, 96, 64), np.float32)
    start = time.monotonic()
    model.run(image)
    whole = time.monotonic() - start
    statuses = []
    for n in range(2, 8):
        statuses.append(status_of(model.run, image * -n, timeout=whole / (2 * n)))
        np.testing.assert_array_equal(model.run(image * n)[0], image * n)
    assert "MISSED_DEADLINE_TRANSIENT" in statuses
    assert set(statuses) <= {"NONE", *(status.name for status in LATE)}


def test_an_expired_deadline_and_a_loop_timeout(runner):
    model = runner(counter())
    assert status_of(model.run, [3], timeout=0) in {status.name for status in LATE}
    assert status_of(model.run, ENDLESS, loop_timeout=0.01) == "MISSED_DEADLINE_TRANSIENT"
    assert status_of(model.run, [3], loop_timeout=16) == "INVALID_ARGUMENT"
    assert model.run([3], timeout=float("inf"))[0].tolist() == [3]


def test_map_keeps_order_across_shapes_and_errors(device):
    model = device.prepare(adder(shape=(None, 4)))
    items = [np.full((n % 3 + 1, 4), n, np.float32) if n % 10 else np.zeros(3) for n in range(1, 200)]
    for item, result in zip(items, model.map(items, return_errors=True), strict=True):
        if item.ndim == 1:
            assert result.status == ErrorStatus.INVALID_ARGUMENT
        else:
            np.testing.assert_array_equal(result[0], item + 1)
    results = model.map(items)
    assert len(list(itertools.islice(results, 9))) == 9
    assert status_of(next, results) == "INVALID_ARGUMENT"


def test_a_slow_reader_slows_the_sender(device):
    taken = itertools.count()
    results = device.prepare(adder()).map((row(next(taken)) for _ in itertools.count()), in_flight=8)
    for _ in range(5):
        next(results)
        time.sleep(0.02)
    assert next(taken) <= 5 + 8


def test_a_sources_error_comes_after_its_results(device):
    def source():
        yield from map(row, range(3))
        raise KeyError("the camera broke")

    results = device.prepare(adder()).map(source())
    assert [out[0, 0] for [out] in itertools.islice(results, 3)] == [1, 2, 3]
    with pytest.raises(KeyError):
        next(results)


async def test_asyncio_map_takes_either_kind_of_iterable(device):
    async def source():
        for n in range(100):
            yield row(n), row(2)

    async with aio.connect(device.target) as other:
        model = await other.prepare(sum_and_product())
        assert [product[0, 0] async for _, product in model.map(source())] == list(range(0, 200, 2))
        assert len([result async for result in model.map([(row(1), row(1))] * 100)]) == 100


async def test_cancelling_a_task_frees_the_device(device):
    async with aio.connect(device.target) as other, other.prepare(counter()) as model, model.burst() as burst:
        for target in (model, burst):
            tasks = [asyncio.create_task(target.run(ENDLESS, loop_timeout=15)) for _ in range(40)]
            await asyncio.sleep(0.1)
            for task in tasks:
                task.cancel()
            assert (await target.run([2], timeout=10))[0].tolist() == [2]


def test_closing_a_burst_waits_for_what_was_submitted(device):
    with device.prepare(adder()).burst(measure_timing=True) as burst:
        calls = [burst.submit(row(n)) for n in range(2000)]
    assert [call.outcome[0][0, 0] for call in calls] == list(range(1, 2001))
    assert all(0 < call.timing.time_on_device_ns <= call.timing.time_in_driver_ns for call in calls)
    assert status_of(burst.run, row(0)) == "INVALID_ARGUMENT"


def test_a_callback_that_raises_harms_no_other_call(device, caplog):
    with device.prepare(counter()).burst() as burst:
        burst.submit(ENDLESS, loop_timeout=0.2).when_done(lambda call: 1 / 0)
        burst.submit(ENDLESS, loop_timeout=0.4)
    assert "ZeroDivisionError" in caplog.text


async def test_a_refused_upload_says_why():
    b = ModelBuilder()
    network = b.build(b.add(b.input("x", (1,)), np.zeros(2**24, np.float32)))
    async with aio.embedded(max_model_mb=8) as device:
        for _ in range(10):
            with pytest.raises(HalError, match=r"RESOURCE_EXHAUSTED_PERSISTENT.*--max-model-mb"):
                await device.prepare(network, cache_token=b"")
        b = ModelBuilder()
        fitting = await device.prepare(b.build(b.add(b.input("x", (1,)), np.ones(2**20, np.float32))))
        assert (await fitting.run([2]))[0].sum() == 3 * 2**20
        with connect(device.target) as blocking, pytest.raises(HalError, match="--max-model-mb"):
            blocking.prepare(network)


def test_state_is_carried_only_within_a_stateful_burst(device):
    model = device.prepare(accumulator())
    assert model.stateful
    with connect(device.target) as other, model.burst(stateful=True) as ours, model.burst() as plain:
        theirs = other.prepare(accumulator()).burst(stateful=True)
        assert [out[0] for [out] in ours.map([[1.0]] * 300)] == list(range(1, 301))
        assert [theirs.run([5])[0][0], plain.run([2])[0][0], plain.run([2])[0][0]] == [5, 2, 2]
        assert [model.run([7])[0][0], ours.run([1])[0][0], theirs.run([5])[0][0]] == [7, 301, 10]


@pytest.mark.parametrize("fault", [{"x": [1, 2]}, {"x": [1], "timeout": 0}, {"x": None}])
def test_a_failure_ends_a_stateful_burst(device, fault):
    with device.prepare(accumulator()).burst(stateful=True) as burst:
        burst.run([1])
        assert status_of(burst.run, **fault) != "NONE"
        with pytest.raises(HalError, match="stateful burst ended"):
            burst.run([1])


def test_stacked_executions_match_solo_ones(device):
    b = ModelBuilder()
    table = np.arange(40, dtype=np.float32).reshape(10, 4)
    model = device.prepare(b.build(b.gather(table, 0, b.input("ids", (None, None), "int32"))), max_batch=8)
    rng = np.random.default_rng(0)
    items = [rng.integers(0, 11, (n % 3 + 1, n % 2 + 1), np.int32) for n in range(300)]
    for ids, result in zip(items, model.map(items, return_errors=True), strict=True):
        if ids.max() == 10:
            assert isinstance(result, HalError)
        else:
            np.testing.assert_array_equal(result[0], table[ids])
    assert not model.batching_obstacle
    assert "first axis" in device.prepare(adder(), max_batch=8).batching_obstacle


def test_run_op(device):
    x = np.float32([[1, -2], [3, -4]])
    for _ in range(2):
        np.testing.assert_array_equal(device.run_op("ADD", [x, x], fused=1)[0], [[2, 0], [6, 0]])
        np.testing.assert_array_equal(device.run_op("ADD", [x, x * 2], fused=0)[0], x * 3)
    assert status_of(device.run_op, "NO_SUCH_OP", [x]) == "INVALID_ARGUMENT"
