"""ONNX graphs whose verdict is known, and ONNX's own node tests with their first axis opened."""

import random

import numpy as np
import onnx
import pytest

from nnhal.hal import HalError
from nnhal.hal.onnx.importer import import_onnx
from tests.onnx_models import tensor
from tests.programs import compiled
from tests.server.kernels.batching.oracle import Stacking, runner, try_stacking
from tests.server.kernels.test_onnx_suite import MODULES, cases_of, numeric


def program_of(model):
    return compiled(import_onnx(model.SerializeToString(), path=None))


def parsed(shape, body, opset=21, annotations=""):
    """From float `x` to `y`. Constants that the body names are there to be used."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "local" : 1'
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: [{imports}]>
        g (float[{shape}] x) => (float[] y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] rest = {{-1}},
         float[4, 4] w = {{1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7}}, float half = {{0.5}}
         {annotations}>
        {{ {body} }}
        <domain: "local", opset_import: ["" : {opset}]> Relu (a) => (b) {{ b = Softmax<axis=0>(a) }}""")
    return program_of(model)


def sample(program):
    shape = [extent or 4 for extent in program.inputs[0].shape]
    return [np.random.default_rng(0).normal(size=shape).astype(np.float32)]


STACKABLE = {
    "a CNN that flattens to a fixed width": (
        "N, 1, 9, 9",
        """ks = Constant<value_ints=[4, 1, 2, 2]>() k = Reshape(w, ks) c = Conv<pads=[1, 1, 0, 0]>(x, k)
        p = MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1>(c)
        s = Constant<value_ints=[-1, 100]>() y = Reshape(p, s)""",
    ),
    "attention with heads folded into the batch": (
        "N, S, 4",
        """n = Shape<end=1>(x) s = Shape<start=1, end=2>(x) heads = Mul(n, two) shape = Shape(x)
        t = Transpose<perm=[1, 0, 2]>(x) split = Concat<axis=0>(s, heads, two) r = Reshape(t, split)
        q = Transpose<perm=[1, 0, 2]>(r) k = Transpose<perm=[1, 2, 0]>(r) scores = MatMul(q, k)
        weights = Softmax(scores) mixed = MatMul(weights, q) back = Transpose<perm=[1, 0, 2]>(mixed)
        tokens = Mul(s, n) flat = Concat<axis=0>(tokens, rest) rows = Reshape(back, flat)
        dense = Gemm(rows, w) whole = Concat<axis=0>(s, n, rest) u = Reshape(dense, whole)
        y = Transpose<perm=[1, 0, 2]>(u)""",
    ),
    "a class token expanded as PyTorch exports it": (
        "N, S, 4",
        """n = Shape<end=1>(x) wanted = Concat<axis=0>(n, rest, rest) length = Shape(wanted)
        ones = ConstantOfShape<value=int64[1]{1}>(length) minus = Mul(ones, rest) open = Equal(wanted, minus)
        shape = Where(open, ones, wanted) token = Expand(w, shape) y = Concat<axis=1>(token, x)""",
    ),
    "an LSTM whose first state is zeros": (
        "N, S, 4",
        """n = Shape<end=1>(x) shape = Concat<axis=0>(one, n, one) h = ConstantOfShape(shape)
        t = Transpose<perm=[1, 0, 2]>(x) wi = Unsqueeze(w, zero) wr = Slice(wi, zero, one, two)
        all, last = LSTM<hidden_size=1>(t, wi, wr, , , h, h) y = Squeeze(last, zero)""",
    ),
    "static quantization": ("N, 4", "q = QuantizeLinear(x, half) y = DequantizeLinear(q, half)"),
    "a linear regression": (
        "N, 2",
        "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0], intercepts=[0.5]>(x)",
    ),
}


@pytest.mark.parametrize("name", STACKABLE)
def test_stackable(name):
    program = parsed(*STACKABLE[name])
    assert program.batching_obstacle == ""
    assert try_stacking(program, sample(program)) is Stacking.RIGHT


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Softmax<axis=0>(x)", "node 0 (Softmax) works across the rows"),
        ("m = ReduceMean(x) y = Sub(x, m)", "(ReduceMean) works across the rows"),
        ("t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x)", "pairs each row of the batch with the others"),
        ("t = Transpose(x) s = Shape(x) y = Reshape(t, s)", "reshapes across the rows"),
        ("n = Shape<end=1>(x) f = Cast<to=1>(n) y = Div(x, f)", "(Cast) depends on the size of the batch"),
        (
            "n = Shape<end=1>(x) p = Slice(w, zero, n) y = Add(x, p)",
            "(Slice) depends on the size of the batch",
        ),
        (
            "n = Shape<end=1>(x) last = Squeeze(n) z = Squeeze(zero) step = Squeeze(one) "
            "r = Range(z, last, step) y = Cast<to=1>(r)",
            "(Range) depends on the size of the batch",
        ),
        ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", "quantizes dynamically"),
        ("y = RandomUniformLike<seed=1.0>(x)", "(RandomUniformLike) is not known to keep the rows"),
        ("y = local.Relu(x)", "(local.Relu) is a function"),
        (
            "g = Gather(w, zero) s = Squeeze(g) "
            "y, mean, variance = BatchNormalization<training_mode=1>(x, s, s, s, s)",
            "(BatchNormalization) works across the rows",
        ),
    ],
)
def test_what_would_be_silently_wrong_is_named(body, cause):
    program = parsed("N, 4", body)
    assert cause in program.batching_obstacle
    assert try_stacking(program, sample(program)) is Stacking.WRONG


@pytest.mark.parametrize(
    ("shape", "body", "cause"),
    [
        ("4, N", "y = Relu(x)", "input 'x' is float32[4, ?], with no open first axis"),
        ("N, 4", "y = Transpose(x)", "the first axis of output 'y' is not the batch"),
        ("N, 4", "y = Reshape(x, rest)", "the first axis of output 'y' is not the batch"),
        ("N, 4", "y = Identity(w)", "the first axis of output 'y' is not the batch"),
        ("N, 4", "y = Add(x, w)", "lines the batch up with another axis"),
        ("N, 1, 4", "y = Squeeze(x)", "drops whichever axes have an extent of 1"),
        (
            "N, 1, 4",
            "p, i = MaxPool<kernel_shape=[2]>(x) y = Cast<to=1>(i)",
            "has an output that is not known",
        ),
    ],
)
def test_other_obstacles(shape, body, cause):
    assert cause in parsed(shape, body).batching_obstacle


def test_an_old_softmax_spans_every_later_axis():
    body = "t = Transpose<perm=[1, 2, 0]>(x) s = Softmax<axis=1>(t) y = Transpose<perm=[2, 0, 1]>(s)"
    assert not parsed("N, 2, 2", body, opset=13).batching_obstacle
    old = parsed("N, 2, 2", body, opset=12)
    assert "works across the rows" in old.batching_obstacle
    assert try_stacking(old, sample(old)) is Stacking.WRONG


def test_an_annotation_left_from_a_fixed_batch_is_no_obstacle():
    body = """t = Relu(x) n = Shape<end=1>(t) flat = Concat<axis=0>(n, rest) rows = Reshape(t, flat)
        shares = Softmax(rows) shape = Shape(x) y = Reshape(shares, shape)"""
    stale = parsed("N, 2, 2", body, annotations=", float[1, 2, 2] t")
    assert not stale.batching_obstacle
    assert try_stacking(stale, sample(stale)) is Stacking.RIGHT


def test_shape_arithmetic_cannot_grow_without_bound():
    squares = " ".join(f"s{n + 1} = Mul(s{n}, s{n})" for n in range(200))
    program = parsed("N, S", f"s0 = Shape<start=1>(x) {squares} f = Cast<to=1>(s200) y = Add(x, f)")
    assert "(Mul) has extents that cannot be followed" in program.batching_obstacle


def opened(case, arrays, batched):
    """The case's model, with an open first axis on the `batched` inputs and constants for the others."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, names = model.graph, [value.name for value in model.graph.input]
    del graph.input[:]
    for position, (name, array) in enumerate(zip(names, arrays, strict=True)):
        if position in batched:
            graph.input.append(tensor(name, array.dtype, [None, *array.shape[1:]]))
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def stack_node_tests(modules):
    stacked = set()
    for case in cases_of(modules):
        [(arrays, _)] = [map(numeric, data) for data in case.data_sets]
        if not arrays or not arrays[0].ndim or not arrays[0].size or case.name.endswith("_expanded"):
            continue
        alike = tuple(n for n, array in enumerate(arrays) if array.shape[:1] == arrays[0].shape[:1])
        for batched in {(0,), alike}:
            try:
                program = program_of(opened(case, arrays, batched))
            except HalError:
                continue
            if not program.batching_obstacle and runner(program)([arrays[n] for n in batched]):
                inputs = [np.concatenate([arrays[n], np.flip(arrays[n])]) for n in batched]
                verdict = try_stacking(program, inputs, [(1, len(inputs[0]) - 1)])
                assert verdict is Stacking.RIGHT, case.name
                stacked.add(case.model.graph.node[0].op_type)
    print(len(stacked), "operators were stacked")
    return stacked


def test_a_sample_of_the_node_tests():
    assert len(stack_node_tests(random.Random(0).sample(MODULES, 25))) > 8


@pytest.mark.slow
def test_all_the_node_tests():
    assert len(stack_node_tests(MODULES)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(("file", "stackable"), [("model.onnx", True), ("model_quantized.onnx", False)])
def test_minilm(file, stackable):
    from huggingface_hub import hf_hub_download

    program = program_of(onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")))
    ids = np.random.default_rng(0).integers(1000, 30_000, (4, 9))
    verdict = try_stacking(program, [ids, np.int64(ids % 5 > 0), np.zeros_like(ids)])
    assert verdict is (Stacking.RIGHT if stackable else Stacking.WRONG)
    assert program.batching_obstacle == "" if stackable else "dynamically" in program.batching_obstacle
