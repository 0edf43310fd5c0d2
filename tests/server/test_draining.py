import contextlib
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.proxy import Proxy
from nnhal.cli.main import main
from nnhal.client import connect
from nnhal.hal import HalError, ModelBuilder
from nnhal.protos.kserve.inference_pb2_grpc import GRPCInferenceServiceStub
from tests.networks import adder
from tests.server.hazards import HARMFUL, hazard, with_hazards
from tests.server.specimens import Wire, X, request_of
from tests.server.traffic import Traffic
from tests.server.watching import Watched, free_port
from tests.servers import NNHAL, Served, eventually

SERVING, NOT_SERVING = 1, 2


def health(target, service=""):
    with Wire(target) as wire:
        try:
            return wire.call("Health/Check", service=service).status
        except grpc.RpcError:
            return None


def test_readiness_waits_for_named_models(tmp_path):
    hazard("dawdle", on_load=True).save(tmp_path / "slow.nnhal")
    target, probes = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    flags = [f"--listen={target}", f"--health-listen={probes}", f"--models-dir={tmp_path}", "--cache-dir="]
    with subprocess.Popen([NNHAL, "serve", *flags], **with_hazards(tmp_path)) as process:
        try:
            eventually(lambda: health(target))
            assert [health(target), health(probes)] == [NOT_SERVING] * 2
            assert health(probes, "liveness") == SERVING
            assert CliRunner().invoke(main, ["health", "--target", probes]).exit_code == 1
            with pytest.raises(HalError, match="still loading"):
                connect(target)
            eventually(lambda: CliRunner().invoke(main, ["health", "--target", probes]).exit_code == 0)
            with connect(target) as device:
                assert device.list_models() == ["slow"]
            with Wire(probes) as wire, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
                wire.call("IDevice/getType")
        finally:
            process.kill()


def test_sigterm_fails_readiness_first_and_finishes_what_was_sent(tmp_path):
    with (
        Watched(tmp_path, with_hazards(tmp_path), drain_delay=0.5, threads=1) as server,
        connect(server.target, timeout=0.1) as device,
        Wire(server.target) as wire,
        ThreadPoolExecutor() as pool,
    ):
        watch = wire.start("Health/Watch", [request_of("Health/Watch")])
        assert next(watch).status == SERVING
        model = device.prepare(hazard("dawdle"))
        single, burst = pool.submit(model.run, HARMFUL), model.burst()
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == NOT_SERVING
        late = burst.submit(HARMFUL)
        np.testing.assert_array_equal([single.result(), late.result()], [[HARMFUL + 1]] * 2)
        assert server.process.wait(15) == 0
    assert {record["level"] for record in server.records()} == {"info"}


def test_under_load_connections_age_and_a_restart_loses_nothing(tmp_path):
    with (
        Watched(tmp_path, max_connection_age=0.3) as server,
        connect(server.target) as holder,
        Traffic(server.target, timeout=30) as traffic,
    ):
        kept = holder.upload(X)
        # Each move prepares the model again, from the cache.
        eventually(lambda: server.metric("nnhal_cache_lookups_total", "memory") >= 9)
        np.testing.assert_array_equal(holder.prepare(adder()).run(kept), [X + 1])
        assert server.stop() == 0
        server.start()
        traffic.progress()
    assert {record["level"] for record in server.records()} == {"info"}


@contextlib.contextmanager
def inferring(folder, **flags):
    """A server, and a function that starts a KServe call."""
    adder().save(folder / "m.nnhal")
    tensor = {"name": "x", "datatype": "FP32", "shape": X.shape}
    request = request_of(
        "GRPCInferenceService/ModelInfer", model_name="m", inputs=[tensor], raw_input_contents=[X.tobytes()]
    )
    with Served(models_dir=folder, **flags) as server, grpc.insecure_channel(server.target) as channel:
        infer = GRPCInferenceServiceStub(channel).ModelInfer
        infer(request)
        yield server, lambda: infer.future(request, timeout=60)


def backlog(server, start, count):
    """Calls that all reach the server at once."""
    serving = server.processes[1]
    serving.suspend()
    calls = [start() for _ in range(count)]
    serving.resume()
    return calls


def codes(calls):
    return Counter(call.code().name for call in calls)


def test_thousands_of_calls_at_once_are_all_answered(tmp_path):
    with inferring(tmp_path) as (server, start):
        assert codes(backlog(server, start, 4000)) == {"OK": 4000}


def test_sigterm_cancels_none_of_a_backlog(tmp_path):
    with inferring(tmp_path) as (server, start):
        calls = backlog(server, start, 600)
        server.processes[1].terminate()
        assert set(codes(calls)) <= {"OK", "UNAVAILABLE"}
        assert calls[0].code() == grpc.StatusCode.OK


def test_callers_that_never_pause_are_turned_away_and_not_cancelled(tmp_path):
    def keep_calling(_):
        return next(code for _ in range(10**5) if (code := start().code()) != grpc.StatusCode.OK)

    with inferring(tmp_path, drain_timeout=1) as (server, start), ThreadPoolExecutor(8) as pool:
        endings = pool.map(keep_calling, range(8))
        assert server.stop() == 0
        assert set(endings) == {grpc.StatusCode.UNAVAILABLE}


@pytest.mark.parametrize("streamed", [False, True])
def test_sigterm_waits_for_a_large_reply_to_leave(tmp_path, streamed):
    b, column = ModelBuilder(), np.ones((2**20, 1), np.float32)
    b.build(b.add(b.input("x", X.shape), column)).save(tmp_path / "m.nnhal")
    with (
        Served(models_dir=tmp_path) as server,
        Proxy(server.target, megabits=80) as proxy,
        connect(proxy.target, transport="grpc") as device,
        ThreadPoolExecutor() as pool,
    ):
        model = device.open("m")
        result = pool.submit((model.burst() if streamed else model).run, X)
        eventually(lambda: proxy.bytes_to_client > 2**16)
        assert server.stop() == 0
        np.testing.assert_array_equal(result.result(), [X + column])
