"""The protocol as a client in another language meets it: generated stubs, and no session."""

import queue

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_status import rpc_status

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.serde import to_proto
from nnhal.protos import status
from nnhal.protos.v1 import (
    burst_pb2,
    burst_pb2_grpc,
    device_pb2,
    device_pb2_grpc,
    prepared_model_pb2,
    prepared_model_pb2_grpc,
    session_pb2,
    session_pb2_grpc,
)
from nnhal.protos.v1.status_pb2 import HalStatus
from tests.networks import accumulator, adder, floats, request_for, row

Code = grpc.StatusCode


class Stubs:
    def __init__(self, channel):
        self.channel = channel
        self.device = device_pb2_grpc.IDeviceStub(channel)
        self.model = prepared_model_pb2_grpc.IPreparedModelStub(channel)
        self.burst = burst_pb2_grpc.IBurstStub(channel)
        self.session = session_pb2_grpc.ISessionStub(channel)

    def prepare(self, network):
        return self.device.prepareModel(
            device_pb2.PrepareModelRequest(model=to_proto(network))
        ).prepared_model

    def open_burst(self, network, **fields):
        request = prepared_model_pb2.ConfigureExecutionBurstRequest(
            prepared_model=self.prepare(network), **fields
        )
        return self.model.configureExecutionBurst(request).burst

    def exchange(self, frames):
        """Each id's outputs or status, which must come exactly once."""
        answers = []
        for frame in self.burst.exchange(iter(frames)):
            answers += zip(frame.ids, map(floats, frame.outputs), strict=True)
            answers += [(reply.id, ErrorStatus(reply.error.status).name) for reply in frame.replies]
        assert len(dict(answers)) == len(answers)
        return dict(answers)


@pytest.fixture
def stubs(device):
    with grpc.insecure_channel(device.target) as channel:
        yield Stubs(channel)


def failure_of(call, request):
    with pytest.raises(grpc.RpcError) as raised:
        call(request)
    detail = HalStatus()
    assert rpc_status.from_call(raised.value).details[0].Unpack(detail)
    return raised.value.code(), ErrorStatus(detail.status)


def test_absent_fields_mean_the_hals_defaults(stubs):
    handle = stubs.prepare(adder())
    for fields in ({"inputs": [row(1).tobytes()]}, {"request": to_proto(request_for([row(1)], [16]))}):
        result = stubs.model.executeSynchronously(
            prepared_model_pb2.ExecuteRequest(prepared_model=handle, **fields)
        )
        assert floats(result.outputs[0]) == [2] * 4
        assert not result.timing.HasField("time_on_device_ns") or result.timing.time_on_device_ns == -1
        expired = prepared_model_pb2.ExecuteRequest(prepared_model=handle, deadline_ns=0, **fields)
        assert failure_of(stubs.model.executeSynchronously, expired) == (
            Code.DEADLINE_EXCEEDED,
            ErrorStatus.MISSED_DEADLINE_PERSISTENT,
        )


def test_handles_that_name_nothing(stubs):
    def run(handle):
        return failure_of(
            stubs.model.executeSynchronously, prepared_model_pb2.ExecuteRequest(prepared_model=handle)
        )

    released = stubs.prepare(adder())
    stubs.session.release(session_pb2.ReleaseRequest(handles=[released]))
    for handle in ("", "nonsense", "é" * 50_000, released, stubs.open_burst(adder())):
        assert run(handle) == (Code.NOT_FOUND, ErrorStatus.INVALID_ARGUMENT)
    assert run("0" * 8 + released[8:]) == (Code.UNAVAILABLE, ErrorStatus.DEVICE_UNAVAILABLE)
    miss = device_pb2.PrepareModelFromCacheRequest(token=b"?" * 32)
    assert failure_of(stubs.device.prepareModelFromCache, miss) == (
        Code.NOT_FOUND,
        ErrorStatus.GENERAL_FAILURE,
    )


def test_uploads(stubs, tmp_path):
    adder().save(tmp_path / "model")
    data = (tmp_path / "model").read_bytes()
    chunks = [device_pb2.ModelChunk(size=len(data), data=data[:9]), device_pb2.ModelChunk(data=data[9:])]
    upload = stubs.device.uploadModel(iter(chunks)).upload
    assert stubs.device.prepareModel(device_pb2.PrepareModelRequest(upload=upload)).inputs[0].name == "x"
    for wrong in ([], chunks[:1], [*chunks, chunks[1]]):
        assert failure_of(stubs.device.uploadModel, iter(wrong))[0] == Code.INVALID_ARGUMENT


def test_bytes_that_are_no_request(stubs):
    for method in ("IDevice/prepareModel", "IPreparedModel/executeSynchronously"):
        assert (
            failure_of(stubs.channel.unary_unary(f"/nnhal.v1.{method}"), b"\xff\xff\xff")[0]
            == Code.INVALID_ARGUMENT
        )


def test_errors_stay_within_their_execution_and_half_closing_drains(stubs):
    good, frame = row(1).tobytes(), burst_pb2.BurstFrame
    answers = stubs.exchange(
        [
            frame(burst=stubs.open_burst(adder()), ids=[1, 2, 3], inputs=[good, b"short", good]),
            frame(ids=[4, 5, 6], inputs=[good] * 3, deadlines_ns=[0, -2, 2**63 - 1]),
            frame(ids=[7, 8], inputs=[good]),
            frame(ids=[9], inputs=[good], input_shapes={"ranks_and_extents": [3, 1]}),
            frame(calls=[{"id": 10}], cancel=[77]),
            frame(ids=range(100, 3100), inputs=[good] * 3000),
        ]
    )
    expected = dict.fromkeys([1, 3, 6, *range(100, 3100)], [2] * 4) | dict.fromkeys(
        [2, 5, 7, 8, 9, 10], "INVALID_ARGUMENT"
    )
    assert answers == expected | {4: "MISSED_DEADLINE_PERSISTENT"}


def test_a_refused_execution_ends_a_stateful_burst(stubs):
    one = row(1)[0, :1].tobytes()
    burst = stubs.open_burst(accumulator(), stateful=True)
    answers = stubs.exchange(
        [burst_pb2.BurstFrame(burst=burst, ids=[1, 2, 3, 4], inputs=[one, one, b"", one])]
    )
    assert answers == {1: [1], 2: [2], 3: "INVALID_ARGUMENT", 4: "GENERAL_FAILURE"}


def test_a_burst_by_single_calls(stubs):
    burst = stubs.open_burst(adder())
    request = burst_pb2.BurstExecuteRequest(
        burst=burst, request=to_proto(request_for([row(1)], [16])), memory_identifier_tokens=[0, -1]
    )
    stubs.burst.executeSynchronously(request)
    request.request.pools[0].pool.ClearField("data")
    assert floats(stubs.burst.executeSynchronously(request).outputs[0]) == [2] * 4
    stubs.burst.releaseMemoryResource(burst_pb2.ReleaseMemoryResourceRequest(burst=burst))
    assert failure_of(stubs.burst.executeSynchronously, request)[0] == Code.INVALID_ARGUMENT


def test_a_client_that_does_not_read_is_slowed(stubs):
    frames = queue.Queue(1)
    call = stubs.burst.exchange(iter(frames.get, None))
    frames.put(burst_pb2.BurstFrame(burst=stubs.open_burst(adder(shape=(2**18,)))))

    def flood():
        for tag in range(1000):
            frames.put(burst_pb2.BurstFrame(ids=[tag], inputs=[bytes(2**20)]), timeout=1)

    with pytest.raises(queue.Full):
        flood()
    call.cancel()


def test_health_and_reflection(stubs):
    reply = health_pb2_grpc.HealthStub(stubs.channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(stubs.channel)
    assert {"nnhal.v1.IDevice", "nnhal.v1.IBurst"} <= set(database.get_services())
    assert database.FindFileContainingSymbol("nnhal.v1.IDevice").service[0].name == "IDevice"
    assert stubs.device.getType(Empty()).type == 2


CODES = (
    ["UNAVAILABLE", "INTERNAL", "OUT_OF_RANGE", "INVALID_ARGUMENT"]
    + ["DEADLINE_EXCEEDED"] * 2
    + ["RESOURCE_EXHAUSTED"] * 2
)


@pytest.mark.parametrize(("error_status", "code"), list(zip(list(ErrorStatus)[1:], CODES, strict=True)))
def test_every_status_maps_to_its_code_and_back(error_status, code):
    sent_code, details, trailers = status.to_grpc(HalError(error_status, "why\n" + "é" * 10_000))
    error = grpc.aio.AioRpcError(sent_code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)
    assert (sent_code.name, status.from_grpc(error).status) == (code, error_status)
    assert status.from_grpc(error).message.startswith("why\né")
    assert (b"RetryInfo" in trailers[0][1]) == (error_status == ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT)
