"""Runs one operation through the compiler, and writes small tensors briefly."""

from dataclasses import replace

import numpy as np

from nnhal.hal import Quantization
from nnhal.hal.graph.arguments import infer_shapes, make_node
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.signature import is_attribute
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run


def floats(numbers):
    return np.array(numbers, np.float32)


def image(rows):
    return floats(rows)[None, :, :, None]


def bools(numbers):
    return np.array(numbers, bool)


def _quantized(dtype, numbers, scale, zero_point=0, axis=None):
    return Value.constant(np.array(numbers, dtype), Quantization(scale, zero_point, axis).in_float32())


def ints(numbers, scale=None):
    return _quantized(np.int32, numbers, scale) if scale else np.array(numbers, np.int32)


def u8(*arguments):
    return _quantized(np.uint8, *arguments)


def s8(*arguments, axis=None):
    return _quantized(np.int8, *arguments, axis=axis)


def _as_values(tensors):
    listed = tensors if isinstance(tensors, list) else [tensors]
    return [each if isinstance(each, Value) else Value.constant(each) for each in listed]


def operation(name, arguments, like=None):
    """A node of constant operands, whose outputs are typed and quantized `like` those given."""
    keywords, operands = dict(arguments), []
    if "tensors" in keywords:
        operands = keywords.pop("tensors")
    if like is not None:
        outputs = _as_values(like)
        keywords |= {"dtype": outputs[0].dtype, "quantization": [each.quantization for each in outputs]}
    return make_node(find_operator(name), operands, keywords)[0]


def run(name, arguments, *, like=None, late=False, tuned=False):
    """The first tensor arrives with the request. The other operands are constants, unless they are `late`."""
    node = operation(name, arguments, like)
    given = [place for place, value in enumerate(node.inputs) if not value.omitted]
    fed = given if late else [place for place in given if not is_attribute(node.inputs[place])][:1]
    return run_node(node, fed, tuned=tuned)


def run_node(node, fed, *, tuned):
    """The inputs at the places `fed` arrive with the request."""
    node = replace(node, inputs=list(node.inputs), outputs=[replace(value) for value in node.outputs])
    arrays = [node.inputs[place].data for place in fed]
    for place in fed:
        node.inputs[place] = replace(node.inputs[place], data=None)
    infer_shapes(node)
    model = to_model(Graph(nodes=[node], inputs=[node.inputs[place] for place in fed], outputs=node.outputs))
    program = compile_model(model, CompileOptions(tuned=tuned, max_tensor_bytes=2**24))
    return program.instantiate()(arrays, Run())


def assert_outputs(actual, expected, steps=0):
    """Floats are good to a few units in their last place, quantized values to `steps`, the rest exact."""
    for array, value in zip(actual, _as_values(expected), strict=True):
        if value.dtype.kind == "f":
            tolerance = 4 * np.finfo(value.dtype).eps
            np.testing.assert_allclose(array, value.data, tolerance, tolerance, strict=True)
        elif value.quantization:
            np.testing.assert_allclose(array, value.data, 0, steps, strict=True)
        else:
            np.testing.assert_array_equal(array, value.data, strict=True)
