"""What crashes, hangs and kills cost, and whom."""

import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import pytest

from nnhal.client import connect
from nnhal.hal import ErrorStatus, HalError
from tests.networks import ENDLESS, accumulator, adder, counter, heavy, status_of
from tests.onnx_models import saved
from tests.server.hazards import HARMFUL, HARMLESS, hazard, with_hazards
from tests.server.specimens import X
from tests.server.watching import Watched
from tests.servers import eventually, is_running

ENDLESS_LOOP = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[1] x, bool go) => (float[1] y) {
        y = Loop ("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)  w = Neg(v)
        }>
    }"""
NOISE = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[4] x) => (float[4] y) { y = RandomUniformLike(x) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with Watched(folder, with_hazards(folder), memory_mb=700, threads=2) as server:
        yield server


@pytest.fixture
def device(server):
    """Whatever the test does, the front stays, and a bystander keeps its state and its memory."""
    front = server.processes[1]
    met(server).write_text("")
    with connect(server.target) as bystander, connect(server.target) as device:
        total, kept = bystander.prepare(accumulator()).burst(stateful=True), bystander.upload(HARMFUL)
        total.run(kept)
        yield device
        assert total.run(kept) == [2]
    assert server.processes[1] == front


def met(server):
    return server.log.with_name("met")


def times_met(server):
    return len(met(server).read_text().split())


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        if is_running(process):
            process.send_signal(number)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("crash", r"as it was loaded \(SIGSEGV\)"), ("exhaust", "memory"), ("swell", "memory")],
)
def test_a_model_that_breaks_its_runtime_as_it_loads_fails_only_its_own_call(device, fault, message):
    with pytest.raises(HalError, match=message):
        device.prepare(hazard(fault, on_load=True))
    np.testing.assert_array_equal(device.prepare_model(adder()).run(X), [X + 1])


@pytest.mark.parametrize(
    ("fault", "cause", "runs"), [("crash", "SIGSEGV", 1), ("abort", "SIGABRT", 1), ("die", "SIGKILL", 5)]
)
def test_a_crash_fails_only_the_execution_that_caused_it(server, device, fault, cause, runs):
    model = device.prepare(hazard(fault))
    inputs = [HARMFUL if number == 150 else HARMLESS - number for number in range(200)]
    results = list(model.map(inputs, return_errors=True))
    error = results.pop(150)
    assert (error.status, times_met(server)) == (ErrorStatus.GENERAL_FAILURE, runs)
    assert error.message.startswith("model '")
    assert error.message.endswith(f"crashed its engine process ({cause})")
    assert [y[0] for [y] in results] == [1 - number for number in range(200) if number != 150]


def test_a_client_that_keeps_crashing_a_model_is_held_back_alone(server, device):
    with connect(server.target) as other, device.prepare(hazard("crash")).burst() as burst:
        model, start = other.prepare(hazard("crash")), time.monotonic()
        crashes = [burst.submit(HARMFUL) for _ in range(100)]
        eventually(lambda: times_met(server) >= 9)
        assert time.monotonic() - start > 0.3  # eight pauses, each twice the last, on two workers
        assert model.run(HARMLESS) == [1]
        assert times_met(server) < 30
        for each in crashes:
            each.cancel()


@pytest.mark.parametrize("ending", ["deadline", "cancel", "leave", "leave fenced"])
def test_a_native_call_is_killed_when_nobody_waits_for_it(server, device, ending):
    with connect(server.target) as leaver:
        burst = (model := leaver.prepare(hazard("freeze"))).burst()
        if ending == "leave fenced":
            pending = model.submit(HARMFUL)
        else:
            pending = burst.submit(HARMFUL, timeout=1.5 if ending == "deadline" else None)
        eventually(lambda: times_met(server))
        frozen = int(met(server).read_text())
        if ending == "cancel":
            pending.cancel()
        if ending in ("cancel", "deadline"):
            eventually(lambda: not psutil.pid_exists(frozen))
            assert model.run(HARMLESS) == [1]
    eventually(lambda: not psutil.pid_exists(frozen))


def test_compiles_that_nobody_waits_for_are_killed_and_hold_up_no_other(server, device):
    model = device.prepare(adder(7))
    with ThreadPoolExecutor() as pool:
        hanging = [
            pool.submit(status_of, device.prepare, hazard(fault, on_load=True), timeout=3)
            for fault in ("freeze", "hang")
        ]
        eventually(lambda: times_met(server) == 2)
        np.testing.assert_array_equal(model.run(X), [X + 7])  # its loader is one of those
        np.testing.assert_array_equal(device.prepare(adder(8)).run(X), [X + 8])
        assert not any(each.done() for each in hanging)
    assert {each.result() for each in hanging} == {"MISSED_DEADLINE_TRANSIENT"}
    eventually(lambda: not any(psutil.pid_exists(int(pid)) for pid in met(server).read_text().split()))


def test_only_a_given_loop_timeout_bounds_an_onnx_loop(device, tmp_path):
    model, x = device.prepare(saved(onnx.parser.parse_model(ENDLESS_LOOP), tmp_path)), np.float32([3])
    with pytest.raises(HalError, match=r"TRANSIENT: the loop ran past its timeout of 0\.1 s"):
        model.run(x, np.array(True), loop_timeout=0.1)
    with pytest.raises(HalError, match=r"(?i): .*deadline"):  # and not the HAL's default of 2 s
        model.run(x, np.array(True), timeout=2.3)
    assert model.run(x, np.array(False), loop_timeout=0.1) == [3]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("first", [2, 3], ids=["with the fork server", "loaders and workers"])
def test_engines_that_are_killed_or_stopped_from_outside_lose_nothing(server, device, number, first):
    pending = device.prepare(hazard("dawdle")).burst().submit(HARMFUL)
    eventually(lambda: times_met(server))
    kill(server.processes[first:], number)
    np.testing.assert_array_equal(device.prepare(adder(number + first)).run(X), [X + number + first])
    assert pending.result() == [2]


def test_a_replaced_worker_draws_other_random_numbers(server, device, tmp_path):
    model, drawn = device.prepare(saved(onnx.parser.parse_model(NOISE), tmp_path)), set()
    for _ in range(3):
        drawn.add(model.run(np.zeros(4, np.float32))[0].tobytes())
        kill([engine for engine in server.engines if not engine.children()])
    assert len(drawn) == 3


def test_timeouts_end_a_hang_and_no_process_outlives_the_supervisor(tmp_path):
    with (
        Watched(
            tmp_path, with_hazards(tmp_path), stuck_timeout=1.5, execution_timeout=1, prepare_timeout=2
        ) as server,
        connect(server.target, timeout=30) as device,
    ):
        with pytest.raises(HalError, match="--prepare-timeout"):
            device.prepare(hazard("freeze", on_load=True))
        model = device.prepare(hazard("freeze"))
        with pytest.raises(HalError, match="--execution-timeout"):
            model.run(HARMFUL)

        family = server.processes[1:]
        family[0].suspend()
        eventually(lambda: "silent for 1.5 s" in server.log.read_text())
        assert model.run(HARMLESS) == [1]
        assert not any(map(is_running, family))

        model.submit(HARMFUL)
        eventually(lambda: times_met(server) == 3)
        family = server.processes
        kill(family[:2])
        eventually(lambda: not any(map(is_running, family)))


@pytest.mark.parametrize(("fault", "cause", "runs"), [("crash", "SIGSEGV", 1), ("die", "SIGKILL", 5)])
def test_a_workers_end_is_known_while_its_loader_is_busy(tmp_path, fault, cause, runs):
    with (
        Watched(tmp_path, with_hazards(tmp_path)) as server,
        ThreadPoolExecutor() as pool,
        connect(server.target) as device,
    ):
        model = device.prepare(hazard(fault))
        model.run(HARMLESS)
        pool.submit(device.prepare, hazard("hang", on_load=True))
        eventually(lambda: met(server).exists() and times_met(server))
        with pytest.raises(HalError, match=cause):
            model.run(HARMFUL)
        assert times_met(server) == 1 + runs


def test_a_worker_whose_loader_dies_as_it_forks_is_not_lost_sight_of(tmp_path):
    with Watched(tmp_path, with_hazards(tmp_path)) as server, connect(server.target) as device:
        endless = device.prepare(counter())
        with device.prepare(hazard("die after forking", on_load=True), cache_token=b""):
            assert status_of(endless.run, ENDLESS, loop_timeout=0.05) == "MISSED_DEADLINE_TRANSIENT"
        endless.release()
        eventually(lambda: len(server.engines) == len(server.processes) - 3 <= 1)


def test_a_crash_leaves_no_core_file_and_keeps_no_model(tmp_path):
    def allow_cores():
        resource.setrlimit(resource.RLIMIT_CORE, (min(2**20, most & 2**62 - 1), most))

    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    popen = {**with_hazards(tmp_path), "cwd": tmp_path, "preexec_fn": allow_cores}
    with Watched(tmp_path, popen, memory_cache_mb=0) as server, connect(server.target) as device:
        kept = device.prepare(adder())
        kept.run(X)
        before = server.front_bytes()
        with device.prepare(hazard("crash")) as model:
            assert status_of(model.run, HARMFUL) == "GENERAL_FAILURE"
        assert not list(tmp_path.glob("core*"))
        eventually(lambda: server.front_bytes() == before, 5)


def test_a_front_that_is_late_to_read_a_result_does_not_time_its_loop_out(server, device, tmp_path):
    model, x = device.prepare(saved(onnx.parser.parse_model(ENDLESS_LOOP), tmp_path)), np.float32([3])
    model.run(x, np.array(False))
    front, engines = server.processes[1], server.engines
    with ThreadPoolExecutor() as pool:
        kill(engines, signal.SIGSTOP)
        result = pool.submit(model.run, x, np.array(False), loop_timeout=0.1)
        eventually(lambda: server.metric("nnhal_executions_waiting") or result.done())
        front.suspend()
        kill(engines, signal.SIGCONT)
        time.sleep(0.3)
        front.resume()
        assert result.result() == [3]


def test_with_no_descriptor_left_calls_are_refused_and_nothing_leaks(tmp_path):
    x = np.ones((1, 96, 96, 64), np.float32)
    with Watched(tmp_path, threads=2, memory_cache_mb=0) as server, connect(server.target) as device:
        front, warm, cold = server.processes[1], device.prepare(heavy(4)), device.prepare(adder())
        limits, statuses = front.rlimit(psutil.RLIMIT_NOFILE), []
        warm.run(x)
        later = device.prepare(adder(2))  # which that worker was not forked with
        before = {int(path.name) for path in Path(f"/proc/{front.pid}/fd").iterdir()}
        free = sorted(set(range(max(before) + 9)) - before)
        for spare in range(4):
            front.rlimit(psutil.RLIMIT_NOFILE, (free[spare], limits[1]))
            statuses += [status_of(warm.run, x, timeout=5), status_of(later.run, X, timeout=5)]
        front.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert statuses == ["NONE", "RESOURCE_EXHAUSTED_TRANSIENT"] * 4
        assert front.num_fds() <= len(before)
        cold.release()
        device.close()
        eventually(lambda: not server.metric("nnhal_memory_used_bytes"))


def test_a_model_that_kills_its_loader_takes_at_most_one_that_others_share(tmp_path):
    with Watched(tmp_path, with_hazards(tmp_path)) as server, connect(server.target) as device:
        with ThreadPoolExecutor() as pool:  # compiles at once go to loaders of their own
            first = pool.submit(device.prepare, hazard("dawdle", on_load=True))
            eventually(lambda: met(server).exists())
            kept = [device.prepare(adder()), first.result()]
        loaders = server.engines
        with pytest.raises(HalError, match=r"as it was loaded \(SIGKILL\)"):
            device.prepare(hazard("die", on_load=True))
        assert sum(map(is_running, loaders)) >= len(loaders) - 1
        np.testing.assert_array_equal(kept[0].run(X), [X + 1])


def test_a_child_that_dies_with_the_fork_server_before_it_is_known_is_reaped(tmp_path):
    with Watched(tmp_path, with_hazards(tmp_path)) as server, connect(server.target) as device:
        model = device.prepare(adder())
        with device.prepare(hazard("kill all on forking", on_load=True)):
            np.testing.assert_array_equal(model.run(X), [X + 1])
        eventually(lambda: all(map(is_running, server.processes)), 5)
