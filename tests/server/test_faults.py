import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnhal.client import connect
from nnhal.hal import ErrorStatus, HalError
from tests.networks import adder
from tests.server.hazards import HARMFUL, HARMLESS, hazard, with_hazards
from tests.server.specimens import X
from tests.server.watching import Watched
from tests.servers import eventually, is_running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with Watched(folder, with_hazards(folder), memory_mb=700, threads=2) as server:
        yield server


def replacements(server):
    return [record["message"] for record in server.records("error") if "another" in record["message"]]


@pytest.mark.parametrize(("fault", "message"), [("crash", "crashed the compiler"), ("exhaust", "memory")])
def test_a_model_that_breaks_its_runtime_fails_only_its_own_call(server, fault, message):
    with connect(server.target) as device:
        kept = device.upload(X)
        with pytest.raises(HalError, match=message):
            device.prepare(hazard(fault, on_load=True))
        np.testing.assert_array_equal(device.prepare_model(adder()).run(kept), [X + 1])


def test_a_model_that_hangs_its_runtime_holds_up_no_other_and_is_given_up(tmp_path):
    with (
        Watched(tmp_path, with_hazards(tmp_path), prepare_timeout=5) as server,
        connect(server.target) as device,
        ThreadPoolExecutor() as pool,
    ):
        model, helper = device.prepare(adder()), server.processes[2]
        hanging = pool.submit(device.prepare, hazard("freeze", on_load=True))
        np.testing.assert_array_equal(model.run(X), [X + 1])
        np.testing.assert_array_equal(device.prepare(adder(2)).run(X), [X + 2])
        with pytest.raises(HalError, match="--prepare-timeout"):
            hanging.result()
        assert not is_running(helper)


@pytest.mark.parametrize("in_burst", [False, True])
def test_a_request_that_crashes_the_server_is_sent_only_twice(server, in_burst):
    before = len(replacements(server))
    with connect(server.target, timeout=30) as device, connect(server.target, timeout=30) as bystander:
        model, other = device.prepare(hazard("crash")), bystander.prepare(adder())
        runner, family = model.burst() if in_burst else model, server.processes[1:]
        with pytest.raises(HalError) as caught:
            runner.run(HARMFUL)
        assert caught.value.status == ErrorStatus.DEVICE_UNAVAILABLE
        np.testing.assert_array_equal(runner.run(HARMLESS), [HARMLESS + 1])
        np.testing.assert_array_equal(other.run(X), [X + 1])
    assert len(replacements(server)) == before + 2
    assert not any(map(is_running, family))


def test_a_stuck_process_is_replaced_and_none_outlives_the_supervisor(tmp_path):
    with (
        Watched(tmp_path, with_hazards(tmp_path), stuck_timeout=1.5, execution_timeout=0.5) as server,
        connect(server.target, timeout=30) as device,
    ):
        for fault, cause in (("freeze", "silent for 1.5 s"), ("hang", "has run for over 0.5 s")):
            model = device.prepare(hazard(fault))
            with pytest.raises(HalError, match="MISSED_DEADLINE"):
                model.run(HARMFUL, timeout=0.3)
            eventually(lambda: cause in server.log.read_text())  # noqa: B023
            np.testing.assert_array_equal(model.run(HARMLESS), [HARMLESS + 1])
        family = server.processes
        server.process.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(is_running, family)))
