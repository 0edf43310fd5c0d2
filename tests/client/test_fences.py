import time

import numpy as np
import pytest

from nnhal.client import aio
from nnhal.hal import ErrorStatus, HalError, Timing
from tests.networks import ENDLESS, adder, counter, floats, request_for, row, status_of


@pytest.fixture
def model(device):
    return device.prepare(adder())


def test_work_waits_for_every_fence_and_reads_its_inputs_then(device, model):
    gates, source = [device.create_fence(), device.create_fence()], device.upload(row(1))
    fence = model.submit(source, wait_for=gates)
    gates[0].activate()
    assert status_of(fence.wait, timeout=0.05) == "MISSED_DEADLINE_TRANSIENT"
    assert status_of(fence.get_execution_info) == "GENERAL_FAILURE"
    source.write(row(10))
    gates[1].activate()
    np.testing.assert_array_equal(fence.wait(), [row(11)])


def test_waiting_work_holds_no_thread(device, model):
    gate = device.create_fence()
    fences = [model.submit(row(n), wait_for=[gate]) for n in range(200)]
    np.testing.assert_array_equal(model.run(row(1), timeout=10), [row(2)])
    gate.activate()
    assert [fence.wait()[0][0, 0] for fence in fences] == list(range(1, 201))


async def test_a_long_chain_through_buffers(device):
    async with aio.connect(device.target) as other:
        model = await other.prepare(adder())
        buffers = [await other.create_buffer(input_of=[model], output_of=[model]) for _ in range(2)]
        fence = await model.submit(row(0), outputs=buffers[:1], wait_for=[gate := await other.create_fence()])
        for step in range(1500):
            fence = await model.submit(buffers[step % 2], outputs=[buffers[1 - step % 2]], wait_for=[fence])
        await gate.activate()
        [last] = await fence.wait()
        np.testing.assert_array_equal(await last.read(), row(1501))


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda gate: gate.fail("the camera broke"), "the camera broke"),
        (lambda gate: gate.release(), "abandoned"),
        (lambda gate: None, "not activated within"),
    ],
)
def test_a_failure_reaches_all_that_waits(device, model, end, cause):
    buffer = device.create_buffer(output_of=[model])
    buffer.write(row(0))
    gate = device.create_fence(timeout=1.5 if "activated" in cause else None)
    first = model.execute_fenced(request_for([row(1)], [16]), [gate])
    second = model.submit(row(1), outputs=[buffer], wait_for=[first])
    end(gate)
    for fence in (first, second):
        with pytest.raises(HalError, match=cause):
            fence.wait()
    assert first.get_execution_info().status == ErrorStatus.GENERAL_FAILURE
    assert status_of(buffer.read) == "GENERAL_FAILURE"
    buffer.write(row(0))
    assert status_of(model.execute_fenced, request_for([row(1)], [buffer]), [first]) == "INVALID_ARGUMENT"
    assert status_of(buffer.read) == "GENERAL_FAILURE"


def test_a_fence_activated_after_an_execution(device, model):
    gate, follower = device.create_fence(), device.create_fence()
    follower.activate(after=model.submit(row(1), wait_for=[gate]))
    assert status_of(follower.activate) == "INVALID_ARGUMENT"
    assert status_of(follower.wait, 0.05) == "MISSED_DEADLINE_TRANSIENT"
    gate.activate()
    assert follower.wait() == []


def test_a_cycle_of_fences_times_out(device, model):
    gate = device.create_fence(timeout=1.5)
    fence = model.submit(row(1), wait_for=[gate])
    gate.activate(after=fence)
    assert status_of(fence.wait) == "GENERAL_FAILURE"


def test_both_timings_and_the_duration(device, model):
    gate, request = device.create_fence(), request_for([row(1)], [16])
    fence = model.execute_fenced(request, [gate], measure_timing=True, duration_ns=300_000_000)
    late = model.execute_fenced(request, [gate], deadline_ns=10_000_000)
    time.sleep(0.4)
    gate.activate()
    assert floats(fence.wait()[0]) == [2] * 4
    info = fence.get_execution_info()
    assert info.timing_launched.time_in_driver_ns - info.timing_fenced.time_in_driver_ns >= 400_000_000
    assert 0 < info.timing_fenced.time_on_device_ns <= info.timing_fenced.time_in_driver_ns
    assert (late.get_execution_info().status, late.get_execution_info().timing_fenced) == (
        ErrorStatus.MISSED_DEADLINE_TRANSIENT,
        Timing(),
    )
    assert status_of(model.execute_fenced, request, duration_ns=-2) == "INVALID_ARGUMENT"
    endless = request_for([ENDLESS], [4])
    endless.outputs[0].dimensions = [1]
    overrun = device.prepare(counter()).execute_fenced(
        endless, loop_timeout_duration_ns=15 * 10**9, duration_ns=10**7
    )
    assert (
        status_of(overrun.wait, 10) == overrun.get_execution_info().status.name == "MISSED_DEADLINE_TRANSIENT"
    )
