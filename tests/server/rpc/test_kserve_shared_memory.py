"""Triton's system shared memory, through unmodified tritonclient, and who may use it."""

import contextlib
import os
import secrets
import socket
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, shared_memory

from nnhal.hal import HalError
from nnhal.protos.kserve import inference_pb2 as pb
from nnhal.protos.kserve.inference_pb2_grpc import GRPCInferenceServiceStub
from nnhal.server.device.caller import Caller, Origin
from nnhal.server.device.ledger import Account
from nnhal.server.rpc.kserve.peers import users_at
from nnhal.server.rpc.kserve.shared_memory import MOST_REGIONS, Placement, Regions
from tests.server.rpc.test_kserve import A, B, arithmetic, streaming, tensors
from tests.servers import Served, admit

MB = 2**20
OTHER_USER = 4242
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    arithmetic().save(path := tmp_path_factory.mktemp("models") / "arithmetic.nnhal")
    return f"arithmetic={path}"


@pytest.fixture(scope="module")
def server(model):
    with Served(model=model, memory_mb=256) as served:
        yield served


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client
        client.unregister_system_shared_memory()


@pytest.fixture
def new_path():
    """Gives unused names in /dev/shm, and removes whatever gets them."""
    paths = []
    yield lambda: paths.append(Path("/dev/shm", f"nnhal-test-{secrets.token_hex(8)}")) or paths[-1]
    for path in paths:
        path.unlink(missing_ok=True)


@pytest.fixture
def memory(new_path):
    """Holds A, B and room for two outputs."""
    (path := new_path()).write_bytes(A.tobytes() + B.tobytes() + bytes(24))
    return path


def source(name, offset, nbytes=12, shape=(1, 3)):
    return triton.InferInput(name, shape, "FP32").set_shared_memory("io", nbytes, offset)


def sink(name, offset, nbytes=12):
    (output := triton.InferRequestedOutput(name)).set_shared_memory("io", nbytes, offset)
    return output


def rows(path):
    return np.fromfile(path, np.float32).reshape(-1, 3).tolist()


def refused(text):
    return pytest.raises(InferenceServerException, match=text)


@contextlib.contextmanager
def acting_as(user):
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def test_tensors_go_through_a_region_that_tritonclient_made(client):
    key = f"/nnhal-test-{secrets.token_hex(8)}"
    handle = shared_memory.create_shared_memory_region("io", key, 56)
    try:
        client.register_system_shared_memory("io", key, 48, offset=8)
        client.unregister_cuda_shared_memory()  # Triton's examples call it, and it leaves this region alone
        status = client.get_system_shared_memory_status(as_json=True)["regions"]
        assert status == {"io": {"name": "io", "key": key, "offset": "8", "byte_size": "48"}}
        for scale in (1, 2):  # the second request is known already, but its data is new
            shared_memory.set_shared_memory_region(handle, [scale * A, B], offset=8)
            outputs = [sink("difference", 36), sink("sum", 24, nbytes=24)]
            result = client.infer("arithmetic", [source("b", 12), source("a", 0)], outputs=outputs)
            assert list(result.get_output("sum").shape) == [1, 3]
            assert result.get_response().raw_output_contents == [b"", b""]
            written = shared_memory.get_contents_as_numpy(handle, np.float32, [2, 3], offset=32).tolist()
            assert written == np.concatenate([scale * A + B, scale * A - B]).tolist()
    finally:
        shared_memory.destroy_shared_memory_region(handle)
    assert "system_shared_memory" in client.get_server_metadata().extensions


def test_shared_and_inline_tensors_mix(server, client, memory):
    client.register_system_shared_memory("io", memory.name, 48)
    for inputs in ([source("a", 0), *tensors(b=B)], [*tensors(a=A), source("b", 12)], tensors(a=A, b=B)):
        outputs = [sink("sum", 24), triton.InferRequestedOutput("difference")]
        for _ in range(2):
            memory.write_bytes(memory.read_bytes()[:24] + bytes(24))
            result = client.infer("arithmetic", inputs, outputs=outputs)
            assert result.as_numpy("difference").tolist() == (A - B).tolist()
            assert rows(memory)[2:] == [[11, 25, 33], [0, 0, 0]]

    request = pb.ModelInferRequest(model_name="arithmetic")
    request.inputs.add().ParseFromString(source("a", 0)._get_tensor().SerializeToString())
    request.inputs.add(name="b", datatype="FP32", shape=[1, 3], contents={"fp32_contents": B[0]})
    with grpc.insecure_channel(server.target) as channel:
        stub = GRPCInferenceServiceStub(channel)
        assert stub.ModelInfer(request).raw_output_contents[1] == (A - B).tobytes()
        request.inputs[0].contents.fp32_contents[:] = A[0]
        with pytest.raises(grpc.RpcError, match="either contents or shared memory"):
            stub.ModelInfer(request)
        request.inputs[0].ClearField("contents")
        del request.inputs[0].parameters["shared_memory_byte_size"]
        with pytest.raises(grpc.RpcError, match="an integer as shared_memory_byte_size"):
            stub.ModelInfer(request)


def test_a_stream_uses_regions_and_outlives_their_failures(server, client, memory):
    client.register_system_shared_memory("io", memory.name, 48)
    inputs = [source("a", 0), source("b", 12)]
    with streaming(server) as (send, receive):
        send("arithmetic", inputs, outputs=[sink("sum", 24)], request_id="first")
        send("arithmetic", inputs, outputs=[sink("sum", 36, nbytes=8)])
        send("arithmetic", inputs, outputs=[sink("difference", 36)])
        assert receive().get_response().id == "first"
        assert "OUTPUT_INSUFFICIENT_SIZE: output 'sum' has 12 bytes" in receive().message()
        assert receive().get_output("difference")
        assert rows(memory)[2:] == [[11, 25, 33], [-9, -15, -27]]
        client.unregister_system_shared_memory("io")
        send("arithmetic", inputs, outputs=[sink("sum", 24)])
        assert "no shared memory region is called 'io'" in receive().message()


@pytest.mark.parametrize(
    ("first", "output", "text"),
    [
        (source("a", 40), sink("sum", 24), "12 at offset 40 do not fit"),
        (source("a", 0), sink("sum", 2**63 - 1), "do not fit"),
        (source("a", -4), sink("sum", 24), "input 'a': the parameter 'shared_memory_offset' takes"),
        (source("a", 0, nbytes=16), sink("sum", 24), "expected 12 bytes of shared memory, got 16"),
        (source("a", 0), sink("sum", 24, nbytes=11), "has 12 bytes, and its shared_memory_byte_size is 11"),
    ],
)
def test_a_tensor_must_fit_its_place(client, memory, first, output, text):
    client.register_system_shared_memory("io", memory.name, 48)
    before = memory.read_bytes()
    with refused(text):
        client.infer("arithmetic", [first, source("b", 12)], outputs=[output])
    assert memory.read_bytes() == before


@pytest.mark.parametrize("size", [0, 20, 30])
def test_a_region_that_shrinks_fails_only_its_requests(client, memory, size):
    client.register_system_shared_memory("io", memory.name, 48)
    os.truncate(memory, size)
    with refused("has shrunk"):
        client.infer("arithmetic", [source("a", 0), source("b", 12)], outputs=[sink("sum", 24)])
    assert memory.stat().st_size == size
    assert client.infer("arithmetic", tensors(a=A, b=B)).as_numpy("sum").tolist() == (A + B).tolist()


def test_only_a_plain_name_of_a_plain_object_is_opened(client, memory, new_path):
    for key in (
        "",
        "/",
        "..",
        "/.",
        f"//{memory.name}",
        f"../shm/{memory.name}",
        str(memory),
        "a\0b",
        "x" * 256,
    ):
        with refused("is one name"):
            client.register_system_shared_memory("io", key, 4)
    (symbolic := new_path()).symlink_to(memory)
    os.mkfifo(pipe := new_path())
    (hard := new_path()).hardlink_to(memory)
    for path in (symbolic, pipe, hard):
        with refused("a link or a special file"):
            client.register_system_shared_memory("io", path.name, 0)
    hard.unlink()
    with refused("owns no shared memory object"):
        client.register_system_shared_memory("io", new_path().name, 4)
    with refused("has 48 bytes, and the region ends at 49"):
        client.register_system_shared_memory("io", memory.name, 48, offset=1)
    assert not client.get_system_shared_memory_status().regions


def test_regions_are_bounded_and_give_back_their_descriptors(server, client, memory):
    for number in range(MOST_REGIONS):
        client.register_system_shared_memory(str(number), memory.name, 48)
    with refused("registered already"):
        client.register_system_shared_memory("0", memory.name, 48)
    with refused("the limit"):
        client.register_system_shared_memory("more", memory.name, 48)
    client.unregister_system_shared_memory("0")
    with refused("NOT_FOUND"):
        client.get_system_shared_memory_status("0")
    assert list(client.get_system_shared_memory_status("1").regions) == ["1"]
    client.unregister_system_shared_memory()
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert str(memory) not in [file.path for file in process.open_files()]


def test_regions_and_their_inputs_count_on_the_ledger(client, memory):
    os.truncate(memory, 300 * MB)
    with refused("the shared memory region needs"):
        client.register_system_shared_memory("io", memory.name, 300 * MB)
    client.register_system_shared_memory("io", memory.name, 96 * MB)
    with refused("reading the inputs needs"):
        client.infer("arithmetic", [source(name, 0, 96 * MB, (8 * MB, 3)) for name in "ab"])


def test_a_region_belongs_to_its_caller(model, memory, tmp_path):
    tokens = admit(tmp_path / "tokens", "alice", "bob")
    alice, bob = ({"headers": {"authorization": f"Bearer {token}"}} for token in tokens.values())
    with (
        Served(model=model, tokens=tmp_path / "tokens") as served,
        triton.InferenceServerClient(served.target) as client,
    ):
        client.register_system_shared_memory("io", memory.name, 48, **alice)
        assert not client.get_system_shared_memory_status(**bob).regions
        with refused("no shared memory region"):
            client.infer("arithmetic", [source("a", 0), source("b", 12)], **bob)
        client.unregister_system_shared_memory(**bob)
        assert client.infer("arithmetic", [source("a", 0), source("b", 12)], **alice).get_output("sum")


def test_a_region_belongs_to_its_user(memory):
    caller, regions, place = Caller("", Account(MB)), Regions(int), Placement("io", 0, 12)
    owner, other = (Origin(caller, caller.client(""), peer=str(os.geteuid() + i)) for i in (0, 1))
    regions.register(owner, "io", memory.name, 0, 48)
    with pytest.raises(HalError, match="owns no shared memory object"):
        regions.register(other, "io", memory.name, 0, 48)
    with pytest.raises(HalError, match="no shared memory region"):
        regions.holding(other, [place])
    assert regions.status(other, "") == []
    regions.unregister(other, "")
    region = regions.holding(owner, [place])["io"]
    assert region.read(place) == A.tobytes()

    regions.unregister(owner, "")
    with pytest.raises(HalError, match="unregistered before the request ended"):
        region.write(place, B.tobytes())
    assert caller.account.used == 0


@needs_root
def test_even_root_may_register_only_its_own(client, memory):
    os.chown(memory, OTHER_USER, -1)
    with refused("user 0 owns no shared memory object"):
        client.register_system_shared_memory("io", memory.name, 48)


def test_a_server_behind_a_proxy_takes_no_region(memory):
    with Served(behind_tls_proxy=True) as served, triton.InferenceServerClient(served.target) as client:
        client.unregister_system_shared_memory()
        with refused("behind a proxy"):
            client.register_system_shared_memory("io", memory.name, 48)


@pytest.mark.parametrize("user", [os.geteuid(), pytest.param(OTHER_USER, marks=needs_root)])
@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_the_kernel_names_a_tcp_peers_user_only_while_it_is_connected(name, user):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        user_of = users_at(f"{name}:{listener.getsockname()[1]}", behind_proxy=False)
        with acting_as(user) if user != os.geteuid() else contextlib.nullcontext():
            theirs = socket.create_connection(listener.getsockname())
        with theirs, listener.accept()[0]:
            peer = f"ipv4:127.0.0.1:{theirs.getsockname()[1]}"
            assert user_of(peer) == user
            theirs.close()
            for gone in (peer, f"ipv4:127.0.0.1:{listener.getsockname()[1]}", "ipv4:192.0.2.1:5000", ""):
                with pytest.raises(HalError, match="not from this host"):
                    user_of(gone)


@pytest.mark.parametrize("address", ["0.0.0.0:5000", "[::]:5000"])
def test_peers_of_a_wildcard_address_are_unknown(address):
    with pytest.raises(HalError, match="listen on one"):
        users_at(address, behind_proxy=False)("ipv4:127.0.0.1:5001")


@pytest.mark.parametrize(
    ("folder", "file", "private"), [(0o755, 0o755, True), (0o700, 0o777, True), (0o750, 0o775, False)]
)
def test_a_unix_peer_is_known_only_if_no_other_user_can_connect(tmp_path, folder, file, private):
    (path := tmp_path / "socket").touch()
    path.chmod(file)
    tmp_path.chmod(folder)
    user_of = users_at(f"unix:{path}", behind_proxy=False)
    if private:
        assert user_of("unix:") == os.geteuid()
        tmp_path.chmod(0o755)
    path.chmod(0o777 if private else 0o700)  # those who connected before may still be there
    with pytest.raises(HalError, match="other users may have connected"):
        user_of("unix:")
