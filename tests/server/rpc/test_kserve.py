"""The Open Inference service, through unmodified tritonclient and through raw messages."""

import asyncio
import contextlib
import queue
import signal
import subprocess
import sys

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio as triton_aio
from click.testing import CliRunner
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from nnhal.cli.main import main
from nnhal.client import connect
from nnhal.hal import HalError, ModelBuilder, Priority
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve.datatypes import DATATYPES
from nnhal.protos.kserve.inference_pb2_grpc import GRPCInferenceServiceStub
from nnhal.server.rpc.kserve.request import priority_of
from tests.servers import Served, eventually

A = np.array([[1, 5, 3]], np.float32)
B = np.array([[10, 20, 30]], np.float32)
TYPED = [name for name in DATATYPES if "float16" not in name]
ONE = np.ones(1, np.float32)


def arithmetic():
    b = ModelBuilder()
    x, y = b.input("a", (None, 3)), b.input("b", (None, 3))
    return b.build(sum=b.add(x, y), difference=b.sub(x, y))


def echo(dtypes):
    b = ModelBuilder()
    copies = {name: b.op("tensor.identity", b.input(name, (None,), name), dtype=name) for name in dtypes}
    return b.build(**{f"{name}_copy": value for name, value in copies.items()})


def ranking():
    """Scores by row, beside tensors that have no rows."""
    b = ModelBuilder()
    x, flat, fixed = b.input("x", (None, 3)), b.input("flat", (None,), "int64"), b.input("fixed", (3, 1))
    copy = b.op("tensor.identity", flat, dtype="int64")
    return b.build(rows=b.add(x, x), vector=copy, column=b.add(fixed, fixed))


def running_total():
    b = ModelBuilder()
    before = b.state(np.zeros(1, np.float32))
    b.set_state(before, total := b.add(before, b.input("x", (1,))))
    return b.build(total=total)


def count_up():
    """Takes as long as its input says."""
    b = ModelBuilder()
    limit = b.input("limit", (1,))
    return b.build(b.while_(lambda i, n: b.less(i, n), lambda i, n: b.add(i, ONE), 0 * ONE, limit))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for path, model in {
        "arithmetic/2/model.nnhal": count_up(),
        "arithmetic/10/model.nnhal": arithmetic(),
        "ranking.nnhal": ranking(),
        "echo.nnhal": echo(DATATYPES),
        "typed.nnhal": echo(TYPED),
        "count/anything.nnhal": count_up(),
        ".elsewhere/total.nnhal": running_total(),
    }.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        model.save(folder / path)
    with Served(models_dir=folder, model=f"total={folder}/.elsewhere/total.nnhal") as served:
        yield served


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.target) as channel:
        yield GRPCInferenceServiceStub(channel)


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


@contextlib.contextmanager
def streaming(server):
    """Gives a function that sends a request, and one that takes the next result or error."""
    outcomes = queue.Queue()
    with triton.InferenceServerClient(server.target) as client:
        client.start_stream(lambda result, error: outcomes.put(error or result))
        yield client.async_stream_infer, lambda: outcomes.get(timeout=20)


def samples(name):
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    return np.array([limits.min, limits.max, 1] if limits else [0, -1.5, 3], dtype)


def test_the_proto_agrees_with_tritonclients_in_the_same_process():
    theirs = service_pb2.DESCRIPTOR.pool

    def check(message):
        for field in message.fields:
            twin = theirs.FindFieldByName(field.full_name)
            assert (field.number, field.type, field.is_repeated) == (twin.number, twin.type, twin.is_repeated)
        for nested in message.nested_types:
            check(nested)

    assert pb.DESCRIPTOR.pool is not theirs
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        check(message)
    assert pb.DataType.items() == model_config_pb2.DataType.items()


def test_nnhal_may_be_imported_before_tritonclient():
    code = "import nnhal.client, nnhal.protos.kserve.inference_pb2_grpc, tritonclient.grpc"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reflection_describes_both_protocols(server):
    with grpc.insecure_channel(server.target) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        for service in ("inference.GRPCInferenceService", "nnhal.v1.IDevice"):
            assert service in database.get_services()
            assert service.endswith(database.FindFileContainingSymbol(service).service[0].name)


def test_health_and_the_repository(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata().name == "nnhal"
    index = {model.name: (model.version, model.state) for model in client.get_model_repository_index().models}
    assert index == {"arithmetic": ("10", "READY")} | dict.fromkeys(
        ["echo", "typed", "count", "total", "ranking"], ("1", "READY")
    )
    assert client.is_model_ready("arithmetic")
    assert client.is_model_ready("arithmetic", "10")
    assert not client.is_model_ready("arithmetic", "2")
    assert not client.is_model_ready("absent")


def test_readiness_fails_before_the_server_drains():
    with Served(drain_delay=30) as server, triton.InferenceServerClient(server.target) as client:
        assert client.is_server_ready()
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: not client.is_server_ready())
        assert client.is_server_live()


def test_metadata_and_config(client):
    metadata = client.get_model_metadata("arithmetic")
    assert [(x.name, x.datatype, x.shape) for x in metadata.outputs] == [
        ("sum", "FP32", [-1, 3]),
        ("difference", "FP32", [-1, 3]),
    ]
    batched = client.get_model_config("arithmetic").config
    assert batched.max_batch_size > 0
    assert (batched.input[0].dims, batched.input[0].data_type) == ([3], model_config_pb2.TYPE_FP32)
    assert not batched.HasField("sequence_batching")
    stateful = client.get_model_config("total").config
    assert (stateful.max_batch_size, stateful.input[0].dims) == (0, [1])
    assert stateful.HasField("sequence_batching")


def test_the_native_client_opens_the_same_models(server):
    with connect(server.target) as device:
        assert sorted(device.list_models()) == ["arithmetic", "count", "echo", "ranking", "total", "typed"]
        np.testing.assert_array_equal(device.open("arithmetic").run(A, B), [A + B, A - B])
        with pytest.raises(HalError, match="no model is called 'absent'"):
            device.open("absent")


@pytest.mark.parametrize("rows", [1, 400_000, 2])
def test_inputs_go_by_name_in_any_order_and_size(client, rows):
    a, b = A.repeat(rows, 0), B.repeat(rows, 0)
    result = client.infer("arithmetic", tensors(b=b, a=a), request_id=f"r{rows}")
    assert (result.get_response().id, result.get_response().model_version) == (f"r{rows}", "10")
    np.testing.assert_array_equal(result.as_numpy("sum"), a + b)
    np.testing.assert_array_equal(result.as_numpy("difference"), a - b)


def test_only_the_requested_outputs_come(client):
    result = client.infer(
        "arithmetic", tensors(a=A, b=B), outputs=[triton.InferRequestedOutput("difference")]
    )
    assert result.as_numpy("sum") is None
    np.testing.assert_array_equal(result.as_numpy("difference"), A - B)


def test_classification(client):
    wanted = [triton.InferRequestedOutput("sum", class_count=2)]
    result = client.infer(
        "arithmetic", tensors(a=np.vstack([A, -A]), b=np.zeros((2, 3), "f")), outputs=wanted
    )
    assert result.as_numpy("sum").tolist() == [
        [b"5.000000:1", b"3.000000:2"],
        [b"-1.000000:0", b"-3.000000:2"],
    ]


def test_each_output_is_ranked_by_its_own_shape(client):
    wanted = [triton.InferRequestedOutput(name, class_count=1) for name in ("rows", "vector", "column")]
    inputs = tensors(x=np.vstack([A, B]), flat=np.int64([2**60, 2**60 + 1, -(2**63)]), fixed=A.T)
    result = client.infer("ranking", inputs, outputs=wanted)
    assert result.as_numpy("rows").tolist() == [[b"10.000000:1"], [b"60.000000:2"]]
    assert result.as_numpy("vector").tolist() == [b"%d:1" % (2**60 + 1)]
    assert result.as_numpy("column").tolist() == [b"10.000000:1"]


def test_every_datatype_travels_raw(client):
    arrays = {name: samples(name) for name in DATATYPES}
    result = client.infer("echo", tensors(**arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}_copy"), array, strict=True)


def typed(model, **arrays):
    request = pb.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        datatype = DATATYPES[array.dtype.name]
        field = datatype if array.itemsize == 8 or "FP" in datatype else datatype.rstrip("0123456789")
        contents = {f"{field.lower()}_contents": array.ravel().tolist()}
        request.inputs.add(name=name, datatype=datatype, shape=array.shape, contents=contents)
    return request


def test_typed_contents(stub):
    arrays = {name: samples(name) for name in TYPED}
    response = stub.ModelInfer(typed("typed", **dict(reversed(arrays.items()))))
    assert response.raw_output_contents == [array.tobytes() for array in arrays.values()]


def test_typed_contents_that_do_not_fit_are_refused(stub):
    request = typed("typed", **{name: samples(name) for name in TYPED})
    request.inputs[1].contents.int_contents[2] = 128
    with pytest.raises(grpc.RpcError, match="128 is out of range for INT8"):
        stub.ModelInfer(request)
    request.inputs[0].contents.bool_contents.pop()
    with pytest.raises(grpc.RpcError, match="expected 3 bool_contents, got 2"):
        stub.ModelInfer(request)
    request.raw_input_contents.extend([b""] * len(request.inputs))
    with pytest.raises(grpc.RpcError, match="not both"):
        stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("model", "inputs", "options", "code", "message"),
    [
        ("absent", tensors(a=A), {}, "NOT_FOUND", "no model is called 'absent'"),
        ("arithmetic", tensors(a=A, b=B), {"model_version": "2"}, "NOT_FOUND", "version 10, not '2'"),
        ("arithmetic", tensors(a=A), {}, "INVALID_ARGUMENT", "lacks the input 'b'"),
        ("arithmetic", tensors(a=A, c=B), {}, "INVALID_ARGUMENT", "no input called 'c'; it has: a, b"),
        ("arithmetic", tensors(a=A) * 2, {}, "INVALID_ARGUMENT", "'a' is named twice"),
        ("arithmetic", tensors(a=A, b=B.astype("d")), {}, "INVALID_ARGUMENT", "expected FP32, got 'FP64'"),
        ("arithmetic", tensors(a=A, b=B.T), {}, "INVALID_ARGUMENT", r"got shape \[3, 1\]"),
        ("total", [tensors(x=ONE.repeat(2))[0].set_shape([1])], {}, "INVALID_ARGUMENT", "expected 4 bytes"),
        ("total", [tensors(x=ONE)[0].set_shared_memory("r", 4)], {}, "NOT_FOUND", "no shared memory region"),
        ("total", tensors(x=ONE), {"sequence_id": 1}, "INVALID_ARGUMENT", "through ModelStreamInfer"),
        ("count", tensors(limit=ONE * 1e9), {"timeout": 20_000}, "DEADLINE_EXCEEDED", "deadline"),
    ],
)
def test_failures_name_their_cause(client, model, inputs, options, code, message):
    with pytest.raises(InferenceServerException, match=message) as failure:
        client.infer(model, inputs, **options)
    assert failure.value.status() == f"StatusCode.{code}"


@given(
    shape=st.lists(st.integers(-2, 3) | st.integers(-(2**63), 2**63 - 1), max_size=3),
    data=st.lists(st.integers(0, 6).map(lambda count: bytes(4 * count)), max_size=3),
    parameters=st.dictionaries(
        st.sampled_from(["priority", "timeout", "sequence_id"]),
        st.sampled_from([{}, {"int64_param": -1}, {"uint64_param": 2**64 - 1}, {"string_param": "1"}]),
    ),
)
def test_any_request_is_answered_or_refused_as_invalid(stub, shape, data, parameters):
    inputs = [{"name": name, "datatype": "FP32", "shape": shape} for name in "ab"]
    request = pb.ModelInferRequest(
        model_name="arithmetic", inputs=inputs, raw_input_contents=data, parameters=parameters
    )
    [reply] = stub.ModelStreamInfer(iter([request]))
    assert (
        reply.error_message.startswith("INVALID_ARGUMENT") or reply.infer_response.outputs[0].shape == shape
    )


def test_priority_levels():
    requests = [pb.ModelInferRequest(parameters={"priority": {"uint64_param": level}}) for level in range(4)]
    assert list(map(priority_of, requests)) == [Priority.MEDIUM, Priority.HIGH, Priority.MEDIUM, Priority.LOW]


def test_statistics_count_executions(client):
    def counts():
        [model] = client.get_inference_statistics("count").model_stats
        return np.array([model.inference_count, model.inference_stats.fail.count])

    before = counts()
    assert client.infer("count", tensors(limit=ONE * 3), priority=1).as_numpy("output_0") == 3
    with pytest.raises(InferenceServerException):
        client.infer("count", tensors(limit=ONE * 1e9), timeout=1000)
    assert list(counts() - before) == [1, 1]
    assert len(client.get_inference_statistics().model_stats) == len(
        client.get_model_repository_index().models
    )


def test_a_stream_answers_in_order_and_outlives_failures(server):
    with streaming(server) as (send, receive):
        send("count", tensors(limit=ONE * 1e9), timeout=50_000)
        send("absent", tensors(a=A))
        for i in range(1500):
            send("arithmetic", tensors(a=A * i, b=B), request_id=str(i))
        assert "MISSED_DEADLINE" in str(receive())
        assert "no model is called" in str(receive())
        for i in range(1500):
            result = receive()
            assert result.get_response().id == str(i)
            assert (result.as_numpy("sum") == A * i + B).all()


def test_leaving_a_stream_cancels_its_work(server, client, stub):
    def failures():
        return client.get_inference_statistics("count").model_stats[0].inference_stats.fail.count

    before, requests = failures(), queue.Queue()
    replies = stub.ModelStreamInfer(iter(requests.get, None))
    *endless, late = [typed("count", limit=ONE * 1e9) for _ in range(41)]
    late.parameters["timeout"].int64_param = 1
    for request in (*endless, late):
        requests.put(request)
    eventually(lambda: failures() > before)  # so all have arrived
    replies.cancel()
    requests.put(None)
    eventually(lambda: failures() == before + 41, seconds=2)  # left alone, each would loop for that long


async def test_the_asyncio_client(server):
    async def requests():
        for i in range(20):
            yield {"model_name": "arithmetic", "inputs": tensors(a=A * i, b=B)}

    async with triton_aio.InferenceServerClient(server.target) as client:
        single = await asyncio.gather(*[client.infer(**request) async for request in requests()])
        streamed = [result async for result, _ in client.stream_infer(requests())]
    for results in (single, streamed):
        np.testing.assert_array_equal([x.as_numpy("sum") for x in results], [A * i + B for i in range(20)])


def test_every_single_call_starts_from_the_initial_state(client):
    assert [client.infer("total", tensors(x=ONE)).as_numpy("total") for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("identifier", [{}, {"sequence_id": 0}, {"sequence_id": ""}])
def test_tritonclient_cannot_start_a_sequence_without_an_id(server, identifier):
    with streaming(server) as (send, receive):
        send("total", tensors(x=ONE), sequence_start=True, **identifier)
        assert "needs a sequence_id" in str(receive())


@pytest.mark.parametrize("flag", ["sequence_start", "sequence_end"])
@pytest.mark.parametrize("identifier", [None, {}, {"int64_param": 0}, {"string_param": ""}])
def test_a_sequences_flag_without_an_id_is_refused(stub, flag, identifier):
    request = typed("total", x=ONE)
    request.parameters[flag].bool_param = True
    if identifier is not None:
        request.parameters["sequence_id"].CopyFrom(pb.InferParameter(**identifier))
    [reply] = stub.ModelStreamInfer(iter([request]))
    assert "needs a sequence_id" in reply.error_message
    with pytest.raises(grpc.RpcError, match="through ModelStreamInfer"):
        stub.ModelInfer(request)


def test_a_sequence_keeps_its_state_to_itself(server):
    with streaming(server) as (send, receive), streaming(server) as (other_send, other_receive):
        for step in range(3):
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            send("total", tensors(x=ONE), sequence_id=7, **flags)
            send("total", tensors(x=ONE * 10), sequence_id="seven", **flags)
            other_send("total", tensors(x=ONE * 100), sequence_id=7, **flags)
        assert [receive().as_numpy("total") for _ in range(6)] == [1, 10, 2, 20, 3, 30]
        assert [other_receive().as_numpy("total") for _ in range(3)] == [100, 200, 300]
        send("total", tensors(x=ONE), sequence_id=7)
        assert "sequence 7 is not open" in str(receive())


def test_a_sequence_ends_at_its_first_failure(server):
    with streaming(server) as (send, receive):
        send("total", tensors(x=ONE), sequence_id=1, sequence_start=True)
        send("total", tensors(x=A), sequence_id=1)
        send("total", tensors(x=ONE), sequence_id=1)
        send("total", tensors(x=ONE), sequence_id=1, sequence_start=True)
        assert receive().as_numpy("total") == 1
        assert "got shape [1, 3]" in str(receive())
        assert "state was lost" in str(receive())
        assert receive().as_numpy("total") == 1


def test_the_load_tester_streams_to_a_model_with_state(server):
    flags = ["--target", server.target, "--protocol", "kserve-stream", "-n", "20", "--max-errors", "0"]
    result = CliRunner().invoke(main, ["bench", "total", *flags])
    assert result.exit_code == 0, result.output
