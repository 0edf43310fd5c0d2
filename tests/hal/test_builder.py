import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnhal.hal import FusedActivationFunc, ModelBuilder, OperandType, Quantization
from nnhal.hal.graph.single_op import single_op_model
from tests.programs import execute, fails

rng = np.random.default_rng(0)


def test_a_two_layer_network_with_an_open_batch(device):
    w1, b1, w2, b2 = (rng.normal(size=shape) for shape in [(8, 5), 8, (3, 8), 3])
    b = ModelBuilder()
    hidden = b.fully_connected(b.input("x", (None, 5)), w1, b1, fused=FusedActivationFunc.RELU)
    model = device.prepare(b.build(scores=b.softmax(b.fully_connected(hidden, w2, b2))))
    assert [(each.name, each.shape) for each in model.outputs] == [("scores", (None, 3))]
    for batch in (1, 4):
        x = rng.normal(size=(batch, 5)).astype(np.float32)
        expected = np.exp(np.maximum(x @ w1.T + b1, 0) @ w2.T + b2)
        np.testing.assert_allclose(model.run(x)[0], expected / expected.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize(
    ("keywords", "count", "shape"),
    [
        ({}, 10, (1, 6, 6, 4)),
        ({"padding": "same", "stride_w": 2}, 7, (1, 8, 4, 4)),
        ({"pad_left": 1}, 10, (1, 6, 7, 4)),
        ({"padding": "valid", "dilation_h": 2}, 10, (1, 4, 6, 4)),
    ],
)
def test_keywords_pick_the_shortest_form(keywords, count, shape):
    b = ModelBuilder()
    y = b.conv_2d(b.input("x", (1, 8, 8, 3)), np.ones((4, 3, 3, 3)), np.zeros(4), **keywords)
    assert y.shape == shape
    assert len(b.build(y).main.operations[0].inputs) == count


def test_numbers_take_the_type_that_the_signature_wants():
    b = ModelBuilder()
    model = b.build(b.softmax(b.add(b.input("x", (2,), "float16"), 1), beta=2))
    assert {each.type for each in model.main.operands} == {
        OperandType.TENSOR_FLOAT16,
        OperandType.FLOAT16,
        OperandType.INT32,
    }


def test_tensors_pass_over_scalar_parameters():
    b = ModelBuilder()
    x = b.input("x", (2, 3))
    parts = b.split(b.concatenation([x, b.gather(x, [1, 0])], axis=1), 1, 2)
    data = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(execute(b.build(*parts), data), [data, data[::-1]])


def test_a_quantized_layer():
    b = ModelBuilder()
    x = b.quantize(b.input("x", (1, 2)), dtype="int8", quantization=Quantization(0.1))
    weights = b.constant(np.int8([[10, 20]]), Quantization(0.05))
    y = b.fully_connected(x, weights, [200], quantization=Quantization(0.1, -5))
    assert b.softmax(y).quantization == Quantization(1 / 256, -128)
    np.testing.assert_allclose(execute(b.build(b.dequantize(y)), np.float32([[1, 2]]))[0], [[3.5]])


def test_the_model_keeps_its_own_copy_of_an_array():
    b, offsets = ModelBuilder(), np.ones(8192, np.float32)
    model = b.build(b.add(b.input("x", (1,)), offsets))
    offsets[:] = 7
    assert execute(model, np.float32([1]))[0].max() == 2


@given(st.integers(0, 6), st.integers(1, 6), st.integers(1, 3), st.integers(1, 9))
def test_an_extent_is_fixed_only_if_no_batch_changes_it(begin, length, stride, batch):
    b = ModelBuilder()
    y = b.strided_slice(b.input("x", (None, 2)), [begin, 0], [begin + length, 2], [stride, 1])
    x = np.ones((batch, 2), np.float32)
    assert y.shape[1] == 2
    assert execute(b.build(y), x, tuned=False)[0].shape == x[begin : begin + length : stride].shape


def test_stages_go_in_front_of_an_inlined_model():
    b = ModelBuilder()
    total = b.state([0.0])
    b.set_state(total, y := b.add(total, b.dequantize(b.input("x", (1,), "uint8", Quantization(0.5)))))
    inner = b.build(y)

    b = ModelBuilder()
    pixels = b.input("pixels", (1,), "uint8")
    model = b.build(b.add(b.inline(inner, pixels), b.inline(inner, pixels)))
    assert execute(model, np.uint8([6]))[0].tolist() == [6]
    with fails("INVALID_ARGUMENT", r"x must be uint8\[1\]"):
        b.inline(inner, b.input("real", (1,)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.add(x, np.ones(3)), r"ADD: shapes \[2\] and \[3\] do not broadcast"),
        (lambda b, x: b.add(x), "y must be given"),
        (lambda b, x: b.exp(x, x), "too many operands"),
        (lambda b, x: b.softmax(x, axes=1), "there is no axes"),
        (lambda b, x: b.softmax(x, axis=0.5), "axis must be INT32"),
        (lambda b, x: b.tile(x, [2**32 + 1]), "multiples must be TENSOR_INT32"),
        (lambda b, x: b.add(x, "one"), "expected a tensor, an array or a number"),
        (lambda b, x: b.add(x, b.input("i", (2,), "int32")), "y must be TENSOR_FLOAT32"),
        (lambda b, x: b.quantize(x), "quantization="),
        (lambda b, x: b.cast(x, dtype="int64"), "cannot be int64"),
        (lambda b, x: b.op("FROBNICATE", x), "no operator called"),
        (lambda b, x: b.input("x", (1,)), "two inputs"),
        (lambda b, x: b.build(x, x=x), "two outputs"),
        (lambda b, x: ModelBuilder().exp(x), "another builder"),
        (lambda b, x: b.while_(lambda i: b.less(i, 1.0), lambda i: b.add(i, x), 0.0), "edge of a body"),
    ],
)
def test_a_mistake_is_reported_where_it_is_made(build, message):
    b = ModelBuilder()
    with fails("INVALID_ARGUMENT", message):
        build(b, b.input("x", (2,)))


def test_a_single_operation_suits_any_values_of_its_inputs():
    model, arrays = single_op_model("RESHAPE", [np.arange(6.0), np.array([2, 3])])
    assert [array.dtype for array in arrays] == ["float32", "int32"]
    assert execute(model, *arrays)[0].shape == (2, 3)
    assert execute(model, arrays[0], np.int32([6, 1]))[0].shape == (6, 1)


def test_run_op(device):
    x = np.arange(6, dtype=np.uint8).reshape(2, 3)
    np.testing.assert_array_equal(device.run_op("TRANSPOSE", [x, None])[0], x.T)
    np.testing.assert_array_equal(device.run_op("CAST", [x], dtype="float32")[0], x)
    assert device.run_op("MEAN", [x.astype(np.float32)], axes=[1])[0].tolist() == [1, 4]
