import os
import random
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.numpy_helper import from_array

from nnhal.hal import HalError, Model, ModelBuilder
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.onnx.importer import import_onnx
from nnhal.hal.ops.onnx import ONNX_MODEL, OnnxOperation
from nnhal.hal.tensor import TensorInfo
from nnhal.server.kernels.contract import Run
from tests.onnx_models import external, onnx_model, onnxruntime, saved, tensor
from tests.programs import compiled, engines, execute, fails

WEIGHTS = np.arange(2048, dtype=np.float32)
ROW = tensor("y", "float32", [2048])


def imported(model):
    return import_onnx(model.SerializeToString(), path=Path("model.onnx"))


def matmul():
    weights = from_array(WEIGHTS.reshape(512, 4), "w")
    inputs = [tensor("x", "float32", ["batch", 512]), tensor("w", "float32", [512, 4])]
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    return onnx_model([node], inputs, [tensor("y", "float32", ["batch", 4])], initializer=[weights])


def in_graph(weights):
    return onnx_model([helper.make_node("Identity", ["w"], ["y"])], [], [ROW], initializer=[weights])


def in_attribute(weights):
    return onnx_model([helper.make_node("Constant", [], ["y"], value=weights)], [], [ROW])


def in_subgraph(weights):
    branch = in_graph(weights).graph
    node = helper.make_node("If", ["yes"], ["z"], then_branch=branch, else_branch=branch)
    return onnx_model(
        [node], [], [tensor("z", "float32", [2048])], initializer=[from_array(np.array(True), "yes")]
    )


def in_function(weights):
    model = onnx_model([helper.make_node("Weights", [], ["y"], domain="local")], [], [ROW])
    body = in_attribute(weights).graph.node
    model.functions.append(helper.make_function("local", "Weights", [], ["y"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def in_sparse_initializer(weights):
    sparse = helper.make_sparse_tensor(weights, from_array(np.arange(2048), "indices"), [2048])
    return onnx_model([helper.make_node("Identity", ["w"], ["y"])], [], [ROW], sparse_initializer=[sparse])


PLACES = [in_graph, in_attribute, in_subgraph, in_function, in_sparse_initializer]


def unchecked(model, dtype="float32"):
    """As a client that skips the importer might send it."""
    file = Value.constant(np.frombuffer(model.SerializeToString(), np.uint8))
    y = Value.of(TensorInfo(shape=(2048,), dtype=np.dtype(dtype)))
    return to_model(Graph(nodes=[ONNX_MODEL.node([file], [y], OnnxOperation())], outputs=[y]))


def test_named_inputs_and_open_dimensions(device, tmp_path):
    model = device.prepare(saved(matmul(), tmp_path))
    assert [(each.name, each.shape) for each in model.inputs] == [("x", (None, 512))]
    for batch in (1, 3):
        x = np.ones((batch, 512), np.float32)
        np.testing.assert_array_equal(model.run(x=x)[0], x @ WEIGHTS.reshape(512, 4))


@pytest.mark.parametrize("shape", [(), (2, 0), (3,)])
@pytest.mark.parametrize("dtype", ["bool", "int16", "uint64", "float64", ml_dtypes.bfloat16])
def test_dtypes_scalars_and_empty_tensors(device, tmp_path, dtype, shape):
    copy = helper.make_node("Identity", ["x"], ["y"])
    path = saved(onnx_model([copy], [tensor("x", dtype, shape)], [tensor("y", dtype, shape)]), tmp_path)
    [y] = device.prepare(path).run(x := np.ones(shape, dtype))
    np.testing.assert_array_equal(y, x, strict=True)


STALE = {
    "graph": "<float[1, 2] t> { t = Relu(x) n = Shape(t) }",
    "branch": """<bool yes = {1}> { n = If(yes) <
        then_branch = a () => (int64[2] s) <float[1, 2] t> { t = Relu(x) s = Shape(t) },
        else_branch = b () => (int64[2] s) { s = Shape(x) }> }""",
    "branch's output": """{ most = ReduceMax<keepdims=0>(x) any = Cast<to=9>(most) t = If(any) <
        then_branch = a () => (float[1, 2] u) { u = Relu(x) },
        else_branch = b () => (float[1, 2] v) { v = Neg(x) }> n = Shape(t) }""",
    "loop's input": """<int64 once = {1}, bool yes = {1}, int64[2] none = {0, 0}> {
        last, n = Loop(once, yes, x, none) <body = a (int64 i, bool go, float[1, 2] t, int64[2] old)
            => (bool on, float[1, 2] u, int64[2] s) { on = Identity(go) u = Relu(t) s = Shape(t) }> }""",
}


def parsed(text):
    return imported(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}'))


@pytest.mark.parametrize("place", STALE)
def test_an_annotation_left_from_a_fixed_batch_is_not_believed(place):
    model = parsed(f"(float[N, 2] x) => (int64[2] n) {STALE[place]}")
    assert execute(model, np.ones((3, 2), np.float32))[0].tolist() == [3, 2]


def test_a_loop_that_never_runs_gives_scan_outputs_their_declared_shape():
    model = parsed("""(int64 count, float[2] x) => (float[2] last, float[N, M] all) <bool yes = {1}> {
        last, all = Loop(count, yes, x) <body = a (int64 i, bool go, float[2] t)
            => (bool on, float[2] u, float[2] v) { on = Identity(go) u = Relu(t) v = Neg(t) }> }""")
    assert execute(model, np.array(0), np.ones(2, np.float32))[1].shape == (0, 2)


def test_int8_products_do_not_saturate(tmp_path):
    weights = from_array(np.full((64, 64), 127, np.int8), "w")
    node = helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    model = onnx_model(
        [node], [tensor("x", "uint8", [1, 64])], [tensor("y", "int32", [1, 64])], initializer=[weights]
    )
    [y] = execute(Model.load(saved(model, tmp_path)), np.full((1, 64), 255, np.uint8))
    assert (y == 64 * 255 * 127).all()


@pytest.mark.parametrize("place", PLACES)
def test_external_weights_travel_with_the_model(device, tmp_path, place):
    (tmp_path / "weights.bin").write_bytes(b"odd" + WEIGHTS.tobytes() + b"more")
    model = Model.load(saved(place(external("w", WEIGHTS, "weights.bin", offset=3)), tmp_path))
    (tmp_path / "weights.bin").unlink()
    np.testing.assert_array_equal(device.prepare(model).run()[0], WEIGHTS)


@pytest.mark.parametrize("place", PLACES)
def test_the_server_opens_no_path_that_a_model_names(tmp_path, monkeypatch, place):
    WEIGHTS.tofile(tmp_path / "weights.bin")
    monkeypatch.chdir(tmp_path)
    with fails("INVALID_ARGUMENT", "'weights.bin': that file was not sent"):
        compiled(unchecked(place(external("w", WEIGHTS, "weights.bin"))))


@pytest.mark.parametrize(
    "location", ["../outside.bin", "{}/outside.bin", "link.bin", "missing.bin", "", "a\0"]
)
def test_the_client_reads_only_files_beside_the_model(tmp_path, location):
    WEIGHTS.tofile(tmp_path / "outside.bin")
    (folder := tmp_path / "model").mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    with fails("INVALID_ARGUMENT", "external weights"):
        Model.load(saved(in_graph(external("w", WEIGHTS, location.format(tmp_path))), folder))


def test_a_model_in_a_cache_of_links_finds_its_weights(tmp_path):
    for folder in (blobs := tmp_path / "blobs", snapshot := tmp_path / "snapshot"):
        folder.mkdir()
    WEIGHTS.tofile(blobs / "9f86d0")
    (snapshot / "weights.bin").symlink_to(blobs / "9f86d0")
    (snapshot / "model.onnx").symlink_to(saved(in_graph(external("w", WEIGHTS, "weights.bin")), blobs))
    model = Model.load(snapshot / "model.onnx")
    assert WEIGHTS.tobytes() in b"".join([model.operand_values, *(pool.data for pool in model.pools)])


@pytest.mark.parametrize("entries", [{"offset": 4}, {"offset": -1}, {"offset": "x"}, {"length": 4096}])
def test_external_weights_must_lie_within_their_file(tmp_path, entries):
    WEIGHTS.tofile(tmp_path / "weights.bin")
    with fails("INVALID_ARGUMENT"):
        compiled(Model.load(saved(in_graph(external("w", WEIGHTS, "weights.bin", **entries)), tmp_path)))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (unchecked(in_graph(from_array(WEIGHTS, "w")), "float64"), r"'y' is float32\[2048\] in the graph"),
        (unchecked(onnx_model([helper.make_node("Magic", [], ["y"])], [], [ROW])), "Magic"),
        (unchecked(onnx_model([helper.make_node("EPContext", [], ["y"])], [], [ROW])), "native code"),
    ],
    ids=["dtype", "unknown", "native"],
)
def test_what_cannot_run_is_unsupported(device, model, message):
    assert device.get_supported_operations(model) == [False]
    with fails("INVALID_ARGUMENT", message):
        device.prepare(model)


def test_text_is_refused_by_name(tmp_path):
    words = helper.make_tensor_value_info("words", onnx.TensorProto.STRING, [1])
    with fails("INVALID_ARGUMENT", "'words' must hold numbers.*STRING"):
        Model.load(saved(onnx_model([], [words], [words]), tmp_path))


def test_corrupt_files_are_refused_or_imported(tmp_path):
    data, rng, refused = matmul().SerializeToString(), random.Random(0), 0
    for _ in range(1000):
        corrupt = bytearray(data[: rng.choice([len(data), len(data), rng.randrange(100, len(data))])])
        corrupt[rng.randrange(-100, 100)] = rng.randrange(256)
        try:
            assert import_onnx(bytes(corrupt), path=tmp_path / "model.onnx").main.operations
        except HalError:
            refused += 1
    assert 300 < refused < 1000


def test_importing_copies_no_weights(tmp_path):
    data = in_graph(from_array(np.ones(2**16, np.float32), "w")).SerializeToString()
    [pool] = import_onnx(data, path=tmp_path / "model.onnx").pools
    assert np.shares_memory(np.frombuffer(pool.data, np.uint8), np.frombuffer(data, np.uint8))


def counting_loop():
    flags = [tensor(name, "bool", []) for name in ("go", "again")]
    number, count = tensor("i", "int64", []), tensor("n", "int64", [])
    steps = [helper.make_node("Identity", ["go"], ["again"]), helper.make_node("Identity", ["i"], ["j"])]
    body = helper.make_graph(steps, "body", [number, flags[0], count], [flags[1], tensor("j", "int64", [])])
    loop = helper.make_node("Loop", ["turns", "", "turns"], ["last"], body=body)
    return onnx_model([loop], [tensor("turns", "int64", [])], [tensor("last", "int64", [])])


def test_a_deadline_frees_the_worker(device, tmp_path):
    """More endless runs than there are workers: the last call is answered only if they were stopped."""
    model = device.prepare(saved(counting_loop(), tmp_path))
    for _ in range(os.cpu_count() + 2):
        with pytest.raises(HalError, match="MISSED_DEADLINE"):
            model.run(np.array(10**12), timeout=0.03)
    assert model.run(np.array(3), timeout=30)[0] == 2


def drawing(op_type, inputs=("x",), **attributes):
    node = helper.make_node(op_type, inputs, ["y"], **attributes)
    constants = [from_array(WEIGHTS, "x"), from_array(np.array(True), "training")]
    return onnx_model([node], [], [ROW], initializer=constants)


def test_a_model_says_whether_it_is_random_or_loops():
    def traits(model):
        program = compiled(imported(model))
        return program.random, program.native_loops

    branch = drawing("RandomUniform", [], shape=[2048]).graph
    branch.output[0].name = branch.node[0].output[0] = "drawn"
    del branch.initializer[:]
    assert traits(matmul()) == traits(drawing("Dropout")) == (False, False)
    assert traits(drawing("Dropout", ["x", "", "training"])) == (True, False)
    assert traits(drawing("If", ["training"], then_branch=branch, else_branch=branch)) == (True, False)
    assert traits(counting_loop()) == (False, True)


def test_a_model_loads_once_for_its_first_instance_and_others_draw_their_own_numbers(monkeypatch):
    loads, load = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: loads.append(1) or load(*a, **k))
    program = compiled(imported(drawing("RandomNormalLike")))
    first = program.instantiate()
    assert len(loads) == 1
    assert not np.array_equal(first([], Run())[0], program.instantiate()([], Run())[0])


def test_a_run_is_held_to_the_memory_limit(tmp_path):
    node = helper.make_node("ConstantOfShape", ["shape"], ["y"])
    model = onnx_model([node], [tensor("shape", "int64", [1])], [tensor("y", "float32", ["n"])])
    model = Model.load(saved(model, tmp_path))
    tight, roomy = (compiled(model, max_instance_bytes=n).instantiate() for n in (2**22, 2**30))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT"):
        tight([np.array([2**21])], Run())
    assert tight([np.array([4])], Run())[0].shape == (4,)
    assert roomy([np.array([2**21])], Run())[0].shape == (2**21,)


def test_hal_stages_around_an_onnx_model(tmp_path):
    b = ModelBuilder()
    inner = Model.load(saved(matmul(), tmp_path))
    model = b.build(b.neg(b.inline(inner, b.relu(b.input("x", (None, 512))))))
    assert engines(compiled(model)) == [("litert", "RELU"), ("onnxruntime", "onnx.model"), ("litert", "NEG")]
    x = np.ones((2, 512), np.float32)
    np.testing.assert_array_equal(execute(model, x)[0], -x @ WEIGHTS.reshape(512, 4))
