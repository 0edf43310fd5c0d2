import signal
import time

import psutil
import pytest

from benchmarks.proxy import Proxy
from nnhal.client.endpoint import Endpoint
from nnhal.client.load import PROTOCOLS, Bounds, Load, LoadTester, Workload
from nnhal.hal import HalError
from tests.client.load.mock_server import mock_server
from tests.networks import adder, heavy, row
from tests.servers import Served


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    adder().save(path := tmp_path_factory.mktemp("models") / "adder.nnhal")
    with Served(model=f"adder={path}") as served:
        yield served


def brief(**terms):
    return Load(**{"duration": 0.3, "warmup": 0} | terms)


def once(after, action):
    """A progress callback that acts once, `after` seconds into the measured time."""
    actions = [action]

    def progress(tally):
        if actions and time.monotonic() > tally.start + after:
            actions.pop()()

    return progress


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_protocol_at_a_fixed_number_in_flight_and_at_a_rate(server, protocol):
    with LoadTester(server.target, Workload("adder", protocol, connections=2)) as tester:
        closed, paced = tester.run(brief(in_flight=4)), tester.run(brief(rate=100, warmup=0.095))
    assert closed.requests >= 4
    assert paced.offered_rate == pytest.approx(100)
    assert 30 <= paced.requests <= 40  # with any of the warm-up that outlasted it
    for result in (closed, paced):
        assert not result.errors
        assert list(result.latency_ms.values()) == sorted(result.latency_ms.values())
        assert 0 < result.split_ms.device < result.latency_ms["max"]
        assert result.split_ms.network > 0


def test_processes_share_one_rate_and_rest_together(server):
    with LoadTester(server.target, Workload("adder", inputs=[row(1)], processes=2)) as tester:
        assert tester.run(brief(rate=200, on_off=(0.1, 0.2), duration=0.5)).requests == 40
        assert tester.run(brief(in_flight=1)).requests


def test_the_percentiles_include_a_stall(server):
    serving, stalls = server.processes[1], []

    def stall():
        serving.send_signal(signal.SIGSTOP)
        start = time.monotonic()
        time.sleep(0.6)
        stalls.append(time.monotonic() - start)
        serving.send_signal(signal.SIGCONT)

    with LoadTester(server.target, Workload("adder")) as tester:
        result = tester.run(brief(rate=200, duration=1.5), once(0.2, stall))
    assert (result.requests, result.errors) == (300, {})
    # The 120 requests that fell due in the stall waited evenly from all of it down to none. Of 300, the
    # 3rd slowest is p99 and the 30th is p90.
    assert result.latency_ms["max"] >= 590
    assert result.latency_ms["p99"] >= 570
    assert result.latency_ms["p90"] >= 430
    assert result.latency_ms["p50"] < 1e3 * stalls[0]
    assert any(moment.throughput == 0 for moment in result.timeline)


@pytest.mark.parametrize("timeout", [None, 0.1])
def test_it_ends_with_bounded_memory_when_the_server_never_answers(server, timeout):
    with (
        Proxy(server.target) as proxy,
        LoadTester(Endpoint(proxy.target, transport="grpc"), Workload("adder", timeout=timeout)) as tester,
    ):
        [worker] = [psutil.Process(process.pid) for process in tester._workers.values()]
        sizes = [worker.memory_info().rss]
        proxy.stall(60)
        load = brief(rate=200_000, duration=0.5, patience=0.2)
        result = tester.run(load, lambda _: sizes.append(worker.memory_info().rss))
        assert result.failed == result.requests == pytest.approx(100_000, abs=1)
        if timeout:
            assert set(result.errors) <= {
                "NOT_SENT",
                "MISSED_DEADLINE_TRANSIENT",
                "MISSED_DEADLINE_PERSISTENT",
            }
        else:
            assert 0 < result.errors["NO_REPLY"].count <= 4096
        assert max(sizes) - sizes[0] < 20 * 2**20
        assert result.latency_ms == {} if timeout else result.latency_ms["p50"] >= 200
        proxy.stall(0)
        assert tester.run(brief(in_flight=1)).requests


@pytest.mark.parametrize("protocol", ["burst", "single", "kserve-stream"])
def test_a_reset_shows_as_retries_or_errors(server, protocol):
    with (
        Proxy(server.target, delay=0.02) as proxy,
        LoadTester(Endpoint(proxy.target, transport="grpc"), Workload("adder", protocol)) as tester,
    ):
        result = tester.run(brief(in_flight=4, duration=0.5), once(0.1, proxy.reset))
    if protocol == "kserve-stream":
        assert list(result.errors) == ["DEVICE_UNAVAILABLE"]
    else:
        assert (result.retries, result.errors) == (4, {})
    assert result.split_ms.network >= 40


def test_requests_that_hang_from_the_warm_up_fail_every_gate():
    with mock_server(hanging=3) as target, LoadTester(target, Workload("m", "kserve")) as tester:
        result = tester.run(brief(in_flight=4, warmup=0.2, patience=1))
    assert result.errors["NO_REPLY"].count == 3
    assert result.latency_ms["max"] >= 1300
    for bounds in (Bounds(p99_ms=1e6), Bounds(throughput=0), Bounds(error_share=0.9)):
        assert "3 of the requests were never answered" in bounds.missed_by(result)


@pytest.mark.parametrize("protocol", ["kserve", "kserve-stream"])
@pytest.mark.parametrize("data", ["raw", "typed", None])
def test_a_reply_without_its_outputs_is_an_error(protocol, data):
    with mock_server(data=data) as target, LoadTester(target, Workload("m", protocol)) as tester:
        result = tester.run(brief(rate=100, duration=0.1))
    assert (result.requests, result.failed) == (10, 0 if data else 10)
    assert data or result.errors["GENERAL_FAILURE"].message == "a reply held 0 of the model's 1 outputs"


def test_missed_deadlines_are_errors(server, tmp_path):
    heavy().save(path := tmp_path / "heavy.nnhal")
    with LoadTester(server.target, Workload(path, timeout=0.001)) as tester:
        result = tester.run(brief(rate=20))
    assert result.failed == result.requests == 6
    assert set(result.errors) <= {"MISSED_DEADLINE_TRANSIENT", "MISSED_DEADLINE_PERSISTENT", "NOT_SENT"}
    assert result.throughput == 0


def test_a_generator_that_is_held_up_says_so(server):
    with LoadTester(server.target, Workload("adder")) as tester:
        [worker] = tester._workers.values()

        def hold_up():
            worker.send_signal(signal.SIGSTOP)
            time.sleep(0.5)
            worker.send_signal(signal.SIGCONT)

        result = tester.run(brief(rate=100, duration=0.8), once(0.1, hold_up))
    assert "late on average" in result.generator_limit
    assert result.split_ms.unsent > 50


@pytest.mark.parametrize("protocol", ["burst", "kserve"])
def test_an_unknown_model(server, protocol):
    with pytest.raises(HalError, match="missing"), LoadTester(server.target, Workload("missing", protocol)):
        pass
