"""The limit on one tensor's size, in every engine."""

import numpy as np
import onnx
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph
from nnhal.hal.tflite.calls import call, constant, like
from nnhal.server.kernels.contract import Run
from tests.programs import compiled, execute, fails
from tests.server.kernels.test_onnx import imported

LIMIT = 2**16
INTEGER, ONE = constant([0]), constant(1, np.float32)


def refused():
    return fails("RESOURCE_EXHAUSTED_PERSISTENT", f"the limit is {LIMIT:,}")


def generic_model(*calls):
    made = [value for each in calls for value in each.outputs]
    read = dict.fromkeys(value for each in calls for value in each.inputs)
    inputs = [value for value in read if value.data is None and value not in made]
    return to_model(Graph(nodes=[each.as_generic() for each in calls], inputs=inputs, outputs=made[-1:]))


def assert_holds(model, largest, *too_large):
    """The instance takes the input that just fits, before and after each refusal."""
    instance = compiled(model, max_tensor_bytes=LIMIT).instantiate()
    [expected] = execute(model, largest)
    for data in too_large:
        np.testing.assert_array_equal(instance([largest], Run())[0], expected)
        for _ in range(2):
            with refused():
                instance([data], Run())
    np.testing.assert_array_equal(instance([largest], Run())[0], expected)


def test_litert_results_that_an_operand_sizes():
    model = generic_model(call("FILL", [like(INTEGER, (2,)), ONE], like(ONE, None)))
    assert_holds(model, np.int32([128, 128]), np.int32([128, 129]), np.int32([2**30, 2**30]))
    model = generic_model(call("RANGE", [constant(0), like(INTEGER, ()), constant(1)], like(INTEGER, None)))
    assert_holds(model, *(np.array(n, np.int32) for n in (2**14, 2**14 + 1, 2**31 - 1)))


def test_a_large_result_within_the_limit_is_made():
    flag = constant(True, bool)
    model = generic_model(call("FILL", [like(INTEGER, (1,)), flag], like(flag, None)))
    assert execute(model, np.int32([2**26 + 1]))[0].size == 2**26 + 1


def test_litert_results_that_data_sizes():
    model = generic_model(call("WHERE", [like(ONE, (2**13, 1))], like(constant(0, np.int64), (None, 2))))
    assert_holds(model, *(np.float32(np.arange(2**13) < n)[:, None] for n in (2**12, 2**12 + 1)))


def test_litert_results_that_grow_with_a_resized_input():
    column, row = like(ONE, (None, None)), like(ONE, (None, None))
    model = generic_model(
        call("FILL", [like(INTEGER, (2,)), ONE], column),
        call("TRANSPOSE", [column, constant([1, 0])], row),
        call("MAXIMUM", [column, row], like(ONE, (None, None))),
    )
    assert_holds(model, np.int32([128, 1]), np.int32([129, 1]), np.int32([2**14, 1]))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "the limit is 2,147,483,647"):
        execute(model, np.int32([2**22, 1]))


@pytest.mark.parametrize("side", [129, 2**22])
def test_litert_results_that_only_its_kernel_can_infer(side):
    model = generic_model(call("MAXIMUM", [like(ONE, (side, 1)), like(ONE, (1, side))], like(ONE, None)))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "a tensor float32"):
        compiled(model, max_tensor_bytes=max(LIMIT, 4 * side))


def test_numpy_results():
    b = ModelBuilder()
    model = b.build(b.fill(b.input("shape", (2,), "int32"), 1.0))
    assert_holds(model, np.int32([128, 128]), np.int32([128, 129]))


def parsed(text):
    return imported(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}'))


def outer_product(rows):
    body = "t = Transpose(x)  square = MatMul(x, t)  y = ReduceSum(square)"
    return parsed(f"g (float[{rows}, 1] x) => (float[1, 1] y) {{ {body} }}")


def test_onnx_tensors_of_fixed_size_are_refused_at_preparation():
    compiled(outer_product(128), max_tensor_bytes=LIMIT)
    with refused():
        compiled(outer_product(129), max_tensor_bytes=LIMIT)


@pytest.mark.parametrize("rows", ["N", "?"])
def test_onnx_tensors_that_follow_from_the_input_shapes(rows):
    assert_holds(outer_product(rows), *(np.ones((n, 1), np.float32) for n in (128, 129, 2**14)))


def test_onnx_tensors_that_data_sizes():
    filled = parsed("g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }")
    assert_holds(filled, np.int64([2**14]), np.int64([2**14 + 1]))
    summed = parsed("g (int64[1] n) => (float[1] y) { x = ConstantOfShape(n)  y = ReduceSum(x) }")
    with refused():
        execute(summed, np.int64([2**24]), max_tensor_bytes=LIMIT, max_instance_bytes=2**24)
