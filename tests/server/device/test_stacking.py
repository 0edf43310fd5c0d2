import numpy as np

from nnhal.client import embedded
from nnhal.hal import Priority
from tests.networks import adder, heavy, row


def test_callers_that_each_prepared_a_model_share_a_stack():
    with embedded(threads=1) as device:
        models = [device.prepare(adder(shape=(None, 4)), max_batch=4) for _ in range(3)]
        bursts = [model.burst(measure_timing=True) for model in models]
        blocker = device.prepare(heavy(), priority=Priority.HIGH).burst()
        blocking = [blocker.submit(np.zeros((1, 96, 96, 64), np.float32)) for _ in range(12)]
        blocking[0].result()
        calls = [burst.submit(row(number)) for number, burst in enumerate(bursts)]
        for number, call in enumerate(calls):
            np.testing.assert_array_equal(call.result()[0], row(number + 1))
        assert len({call.timing.time_on_device_ns for call in calls}) == 1
