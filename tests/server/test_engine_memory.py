"""The ledger follows what the engine processes really hold."""

import numpy as np
import onnx.parser
import psutil
import pytest

from nnhal.client import connect
from nnhal.hal import ExecutionPreference, HalError, ModelBuilder
from tests.networks import adder, status_of
from tests.onnx_models import saved
from tests.server.hazards import HARMFUL, HARMLESS, hazard, with_hazards
from tests.server.specimens import X
from tests.server.watching import Watched
from tests.servers import admit, eventually

MB = 2**20
SUSTAINED = ExecutionPreference.SUSTAINED_SPEED
# n numbers in, one out, and n by n between.
OUTER = """<ir_version: 10, opset_import: ["" : 21]>
    g (float[n, 1] x) => (float[1, 1] y) { t = Transpose(x)  m = MatMul(x, t)  y = ReduceSum(m) }"""
FILL = """<ir_version: 10, opset_import: ["" : 21]>
    g (int64[1] n) => (float[m] y) { y = ConstantOfShape(n) }"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    tokens = admit(folder / "tokens", "ann", "bob")
    hazard("swell").save(folder / "swell.nnhal")
    flags = {"memory_mb": 400, "tokens": folder / "tokens", "model": f"swell={folder}/swell.nnhal"}
    with Watched(folder, with_hazards(folder), threads=2, **flags) as server:
        server.connect = lambda name: connect(server.target, token=tokens[name])
        yield server


def test_working_memory_counts_for_its_model_and_caller_and_gives_way(server, tmp_path):
    with server.connect("ann") as ann, server.connect("bob") as bob:
        model = ann.prepare(saved(onnx.parser.parse_model(OUTER), tmp_path))
        model.run(np.ones((6000, 1), np.float32))
        eventually(lambda: server.metric("nnhal_largest_caller_memory_bytes") > 130 * MB)
        by_model = {
            key[1]: value for key, value in server.metrics().items() if key[0] == "nnhal_model_memory_bytes"
        }
        assert max(by_model.values()) > 130 * MB > by_model["swell"]
        with bob.create_memory(290 * MB):
            assert server.metric("nnhal_engine_memory_bytes", "worker") < 50 * MB
            assert model.run(np.ones((2, 1), np.float32)) == [4]


@pytest.mark.parametrize("named", [False, True])
def test_the_execution_that_grew_is_the_one_that_fails(server, named):
    with server.connect("ann") as ann, server.connect("bob") as bob:
        model, other = ann.open("swell") if named else ann.prepare(hazard("swell")), bob.prepare(adder())
        pending = model.burst().submit(HARMFUL)
        while not pending.done:
            np.testing.assert_array_equal(other.run(X), [X + 1])
        with pytest.raises(HalError, match=r"RESOURCE_EXHAUSTED.*memory"):
            pending.result()
        assert model.run(HARMLESS) == [1]
        assert server.metric("nnhal_memory_used_bytes") < 100 * MB


def test_what_earlier_executions_left_behind_fails_no_later_one(server):
    with server.connect("ann") as ann:
        model = ann.prepare(hazard("hoard"))
        assert [model.run(HARMFUL) for _ in range(8)] == [[2]] * 8


def test_by_default_one_caller_leaves_room_for_the_others(server):
    with server.connect("ann") as ann, server.connect("bob") as bob:
        held = []
        while status_of(lambda: held.append(ann.create_memory(10 * MB))) == "NONE":
            assert len(held) <= 30
        assert len(held) >= 28
        np.testing.assert_array_equal(bob.prepare(adder(3)).run(X), [X + 3])


def test_the_largest_tensor_holds_for_inputs_and_outputs_of_onnx(tmp_path):
    with Watched(tmp_path, max_tensor_mb=1) as server, connect(server.target) as device:
        fill = device.prepare(saved(onnx.parser.parse_model(FILL), tmp_path))
        outer = device.prepare(saved(onnx.parser.parse_model(OUTER), tmp_path))
        assert fill.run(np.int64([MB // 4]))[0].nbytes == MB
        for model, x in ((fill, np.int64([MB // 4 + 1])), (outer, np.ones((MB, 1), np.float32))):
            with pytest.raises(HalError, match=r"PERSISTENT.*limit (is|of) 1,048,576"):
                model.run(x)


def test_workers_share_their_loaders_weights(tmp_path):
    b = ModelBuilder()
    weights = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    network = b.build(b.fully_connected(b.input("x", (8, 4096)), weights, np.zeros(4096, np.float32)))
    with Watched(tmp_path, threads=8) as server, connect(server.target) as device:
        model, x = (
            device.prepare(network, preference=SUSTAINED),
            np.ones((8, 4096), np.float32),
        )
        model.run(x)
        before = server.resident_bytes()
        while server.metric("nnhal_engine_processes", "worker") < 8:
            list(model.map([x] * 32))
        assert server.resident_bytes() - before < weights.nbytes


def test_small_models_of_one_caller_share_a_process_and_those_of_two_do_not(tmp_path):
    tokens = admit(tmp_path / "tokens", "ann", "bob").values()
    with Watched(tmp_path, tokens=tmp_path / "tokens") as server:
        for count, token in enumerate(tokens, 1):
            with connect(server.target, token=token) as device:
                models = [device.prepare(adder(number)) for number in range(40)]
                assert [model.run(X)[0][0, 0] - X[0, 0] for model in models] == list(range(40))
                assert server.metric("nnhal_engine_processes", "loader") == count


def test_idle_workers_retire(tmp_path):
    with Watched(tmp_path, idle_timeout=0.2) as server, connect(server.target) as device:
        model = device.prepare(adder())
        model.run(X)
        eventually(lambda: len(server.processes) == 4)
        np.testing.assert_array_equal(model.run(X), [X + 1])


def test_an_output_that_could_not_be_delivered_does_not_bar_smaller_ones(tmp_path):
    with Watched(tmp_path, caller_memory_mb=64) as server, connect(server.target) as device:
        fill = device.prepare(saved(onnx.parser.parse_model(FILL), tmp_path))
        assert status_of(fill.run, np.int64([14 * MB // 4])).startswith("RESOURCE_EXHAUSTED")
        with fill.burst() as burst:
            assert [len(y) for [y] in burst.map([np.int64([3])] * 64)] == [3] * 64
        with device.create_memory(40 * MB), device.create_memory(MB):
            assert len(fill.run(np.int64([3]))[0]) == 3


def test_pages_that_a_worker_copies_from_its_loader_are_counted(tmp_path):
    b = ModelBuilder()
    wide = b.add(b.add(b.input("x", (1, 1)), np.zeros((2**16, 1))), np.zeros((1, 256)))  # 64 MB of scratch
    with Watched(tmp_path) as server, connect(server.target) as device:
        model = device.prepare(b.build(b.mean(wide, [0, 1], keep_dims=1)), preference=SUSTAINED)
        model.run(np.ones((1, 1), np.float32))
        held = sum(engine.memory_full_info().uss for engine in server.engines)
        assert held > 64 * MB
        eventually(lambda: server.metric("nnhal_memory_used_bytes") > held - 8 * MB, 5)


def test_a_fenced_execution_whose_inputs_cannot_fit_fails(tmp_path):
    b = ModelBuilder()
    network = b.build(b.concatenation([b.input(f"x{n}", (None,)) for n in range(32)], axis=0))
    with Watched(tmp_path, memory_mb=100) as server, connect(server.target) as device:
        model = device.prepare(network)
        buffer = device.create_buffer(shape=(2 * MB,), input_of=[(model, n) for n in range(32)])
        buffer.write(np.zeros(2 * MB, np.float32))
        whole = device.create_buffer(shape=(64,), output_of=[model])
        pending = model.submit(*[buffer] * 32, outputs=[whole], timeout=5)
        assert status_of(pending.wait) == "RESOURCE_EXHAUSTED_PERSISTENT"


def test_one_caller_cannot_take_every_open_file(tmp_path):
    tokens = admit(tmp_path / "tokens", "ann", "bob")
    with (
        Watched(tmp_path, tokens=tmp_path / "tokens") as server,
        connect(server.target, token=tokens["ann"]) as ann,
        connect(server.target, token=tokens["bob"]) as bob,
    ):
        server.processes[1].rlimit(psutil.RLIMIT_NOFILE, (300, 300))
        held = []
        while status_of(lambda: held.append(ann.prepare(adder(len(held))))) == "NONE":
            assert len(held) < 300
        assert len(held) > 150
        np.testing.assert_array_equal(bob.prepare(adder(3)).run(X), [X + 3])


def test_a_tiny_model_keeps_no_working_memory_in_its_loader(tmp_path):
    b = ModelBuilder()
    wide = b.add(b.add(b.input("x", (1, 1)), np.zeros((4096, 1))), np.zeros((1, 4096)))
    with Watched(tmp_path) as server, connect(server.target) as device:
        model = device.prepare(b.build(b.mean(wide, [0, 1], keep_dims=1)))
        assert server.metric("nnhal_engine_memory_bytes", "loader") < 32 * MB
        assert model.run(np.ones((1, 1), np.float32)) == [1]
