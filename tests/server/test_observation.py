import json
import logging
import time

import grpc
import pytest

from nnhal.client import connect
from nnhal.hal import HalError
from nnhal.server.process.logs import _Formatter
from tests.networks import adder
from tests.server.specimens import Wire, X, request_of
from tests.server.watching import Watched
from tests.servers import eventually

ODD_NAME = 'a "b"\\{}\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("observed")
    adder().save(folder / "adder.nnhal")
    with Watched(folder, model=f"{ODD_NAME}={folder / 'adder.nnhal'}") as server:
        yield server


def test_an_idle_server_is_small_and_still(server):
    def seconds():
        return sum(sum(process.cpu_times()[:2]) for process in server.processes)

    before = seconds()
    time.sleep(1)
    assert seconds() - before < 0.025  # two ticks of the kernel's clock
    assert sum(process.memory_info().rss for process in server.processes) < 250e6


def test_metrics_count_executions_cache_lookups_objects_and_memory(server):
    with connect(server.target) as device:
        model = device.open(ODD_NAME)
        assert len(list(model.map([X] * 10))) == 10
        run = {"prepared_model": model.handle, "inputs": [X.tobytes()], "deadline_ns": 0}
        with Wire(server.target) as wire, pytest.raises(grpc.RpcError):
            wire.call("IPreparedModel/executeSynchronously", **run)
        held = [device.prepare(adder(7)), device.prepare(adder(7)), device.create_memory(2**20)]
        metrics = server.metrics()
    assert metrics["nnhal_executions_total", ODD_NAME, "NONE"] == 10
    assert metrics["nnhal_executions_total", ODD_NAME, "MISSED_DEADLINE_PERSISTENT"] == 1
    assert metrics["nnhal_run_seconds_bucket", "+Inf", ODD_NAME] == 10
    assert metrics["nnhal_queue_seconds_count", ODD_NAME] == 10
    assert metrics["nnhal_cache_lookups_total", "miss"] == metrics["nnhal_cache_lookups_total", "memory"] == 1
    assert metrics["nnhal_objects", "PreparedModel"] == len(held)
    assert 2**20 < metrics["nnhal_memory_used_bytes",] < metrics["nnhal_memory_limit_bytes",]
    eventually(lambda: not server.metric("nnhal_objects", "PreparedModel"))
    assert not any("deadline" in record["message"] for record in server.records())


def test_callers_cannot_add_labels_without_bound(server):
    with connect(server.target) as device:
        for addend in range(70):
            device.prepare_model(adder(addend)).run(X)
    labels = {key[1] for key in server.metrics() if key[0] == "nnhal_executions_total"}
    assert len(labels) == 65
    assert "other" in labels


@pytest.mark.parametrize("given", [None, 'my id "7"'])
def test_a_failure_is_logged_under_the_request_id_that_its_caller_gets(server, given):
    with Wire(server.target) as wire, pytest.raises(grpc.RpcError) as caught:
        wire.send("IMemory/create", request_of("IMemory/create"), metadata=[("x-request-id", given or "")])
    request_id = dict(caught.value.trailing_metadata())["x-request-id"]
    [record] = [record for record in server.records() if record.get("request_id") == request_id]
    assert request_id == (given or request_id)
    assert (record["method"], record["code"]) == ("nnhal.v1.IMemory.create", "INVALID_ARGUMENT")
    assert "traceback" not in record


def test_callers_that_leave_are_not_worth_a_warning(server):
    with connect(server.target) as device:
        fence = device.create_fence()
        with Wire(server.target) as wire:
            waiting = wire.start("IFence/waitOnHost", [request_of("IFence/waitOnHost", fence=fence.handle)])
            with pytest.raises(HalError):
                fence.wait(timeout=0.05)
            waiting.cancel()
            for step in range(300):  # some of these leave at the very moment of their answer
                late = request_of("IFence/waitOnHost", fence=fence.handle, deadline_ns=10**6)
                with pytest.raises(grpc.RpcError):
                    wire.send("IFence/waitOnHost", late, timeout=0.001 + step * 1e-5)
        device.get_type()
    assert {record["level"] for record in server.records()} == {"info"}
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("as_json", [False, True])
def test_a_callers_text_cannot_forge_a_record(as_json):
    text = 'x" level=error\n\x1b[2J\x7f\u2028{"level": "error"}'
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO", "fields": {"caller": text}})
    line = _Formatter(as_json=as_json).format(record)
    assert line.isprintable()
    assert line.count(json.dumps(text)) == 2
