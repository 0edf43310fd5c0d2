import threading

import grpc
import numpy as np
import pytest

from nnhal.client import connect
from nnhal.hal import ModelBuilder
from tests.networks import adder
from tests.server.excesses import EXCESSES, MB, ONE_GIGABYTE, field, outer_sum
from tests.server.specimens import Wire, X, request_of
from tests.server.watching import Watched
from tests.servers import eventually

EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Watched(tmp_path_factory.mktemp("limits"), max_objects=300, max_calls=200, **ONE_GIGABYTE) as server:
        yield server


@pytest.fixture
def wire(server):
    """Whatever the test does, the server stays within its gigabyte, keeps serving and gets it all back."""
    serving = server.processes[1]
    with Wire(server.target) as wire, wire.session():
        yield wire
    eventually(lambda: server.front_bytes() < MB)
    with connect(server.target) as device:
        np.testing.assert_array_equal(device.prepare(adder()).run(X), [X + 1])
    assert server.processes[1] == serving
    assert not server.records("error")
    assert server.peak_bytes() < 2**30


def outcome(replies):
    try:
        list(replies)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("name", EXCESSES)
def test_input_past_a_limit_is_refused(wire, name):
    assert outcome(wire.start(*EXCESSES[name](wire))) in (EXHAUSTED, grpc.StatusCode.INVALID_ARGUMENT)


def test_requests_that_never_come_hold_up_no_others(device):
    never = threading.Event()
    with grpc.insecure_channel(device.target) as channel:
        methods = ["/nnhal.v1.IDevice/getType", "/grpc.health.v1.Health/Check"]
        silent = [channel.stream_unary(name).future(iter(never.wait, True)) for name in methods * 7]
        try:
            assert all(channel.unary_unary(name)(b"", timeout=10) for name in methods)
            assert not silent[0].done()
        finally:
            never.set()


def test_a_caller_holds_only_so_many_objects(wire):
    outcomes = [outcome(wire.start("IFence/create", [b""])) for _ in range(300)]
    assert outcomes == [grpc.StatusCode.OK] * 299 + [EXHAUSTED]  # the session is one


def test_a_caller_opens_only_so_many_calls(wire):
    wait = request_of("IFence/waitOnHost", fence=wire.call("IFence/create").fence)
    calls = [wire.start("IFence/waitOnHost", [wait], timeout=1.5) for _ in range(250)]
    assert [outcome(call) for call in calls].count(EXHAUSTED) >= 51


def test_uploads_that_stall_hold_no_more_than_the_ledger(wire):
    resume = threading.Event()

    def chunks():
        yield request_of("IDevice/uploadModel", size=100 * MB, data=bytes(MB))
        resume.wait(30)

    uploads = [wire.start("IDevice/uploadModel", chunks()) for _ in range(20)]
    eventually(lambda: sum(upload.done() for upload in uploads) >= 13)
    resume.set()
    assert [outcome(upload) for upload in uploads].count(EXHAUSTED) == 13


def test_a_flood_of_large_requests_is_received_a_few_at_a_time(wire):
    request = field(3, bytes(24 * MB))
    calls = [wire.start("IMemory/write", [request]) for _ in range(45)]
    assert set(map(outcome, calls)) <= {grpc.StatusCode.NOT_FOUND, EXHAUSTED}


def spreader(size):
    b = ModelBuilder()
    return b.build(b.tile(b.input("x", (1,)), [size // 4]))


@pytest.mark.parametrize(
    ("model", "length"), [(outer_sum(), 400), (spreader(2**17), 1)], ids=["open shape", "fixed shape"]
)
def test_replies_that_nobody_reads_are_on_the_ledger_and_leave_room_for_others(server, wire, model, length):
    handle, stop = wire.prepare(model), threading.Event()

    def frames(burst):
        yield request_of("IBurst/exchange", burst=burst)
        shapes = {"ranks_and_extents": [1, length]}
        for _ in range(8):
            inputs = [bytes(4 * length)] * 250
            yield request_of("IBurst/exchange", ids=range(250), input_shapes=shapes, inputs=inputs)
        stop.wait(30)

    bursts = [wire.call("IPreparedModel/configureExecutionBurst", prepared_model=handle) for _ in range(20)]
    streams = [wire.start("IBurst/exchange", frames(each.burst)) for each in bursts]
    eventually(lambda: server.metric("nnhal_memory_used_bytes") > 500 * MB)
    eventually(lambda: not server.metric("nnhal_executions_waiting"), 60)
    with connect(server.target) as device:
        np.testing.assert_array_equal(device.prepare(adder(5)).run(device.upload(X)), [X + 5])
        device.upload(np.zeros(50 * MB, np.uint8))
    stop.set()
    for stream in streams:
        stream.cancel()
