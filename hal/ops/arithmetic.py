"""Elementwise operators of two tensors, which broadcast, and SELECT, which does not."""

from collections.abc import Callable

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import broadcast_shape, require_shape
from nnhal.hal.ops.signature import BOOL8, FLOATS, I32, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

_NUMBERS = (*FLOATS, *QUANT8, I32)
_FUSED = "x: T[1-4], y: T[1-4], fused: int = 0 -> T"
_ARITHMETIC = Signature(_FUSED, T=_NUMBERS)
_EXTREME = Signature("x: T, y: T -> T", T=_NUMBERS)
_COMPARISON = Signature("x: T, y: T -> TENSOR_BOOL8", T=(*_NUMBERS, BOOL8))
_LOGICAL = Signature("x: T, y: T -> T", T=(BOOL8,))

_TABLE: list[tuple[Op, Signature, Callable[[Array, Array], Array]]] = [
    (Op.ADD, _ARITHMETIC, lambda x, y: x + y),
    (Op.SUB, _ARITHMETIC, lambda x, y: x - y),
    (Op.POW, Signature("x: T, y: T -> T", T=FLOATS), lambda x, y: x**y),
    (Op.MAXIMUM, _EXTREME, lambda x, y: np.maximum(x, y)),
    (Op.MINIMUM, _EXTREME, lambda x, y: np.minimum(x, y)),
    (Op.EQUAL, _COMPARISON, lambda x, y: x == y),
    (Op.NOT_EQUAL, _COMPARISON, lambda x, y: x != y),
    (Op.LESS, _COMPARISON, lambda x, y: x < y),
    (Op.LESS_EQUAL, _COMPARISON, lambda x, y: x <= y),
    (Op.GREATER, _COMPARISON, lambda x, y: x > y),
    (Op.GREATER_EQUAL, _COMPARISON, lambda x, y: x >= y),
    (Op.LOGICAL_AND, _LOGICAL, lambda x, y: x & y),
    (Op.LOGICAL_OR, _LOGICAL, lambda x, y: x | y),
]
for _kind, _signature, _function in _TABLE:
    operator(_kind, _signature, shape=broadcast_shape, real=True)(_function)


def _check_product_scale(node: Node) -> None:
    x, y, output = (value.quantization for value in (node["x"], node["y"], node.outputs[0]))
    if x and y and output and node["x"].type in QUANT8:
        product = np.multiply(x.scale, y.scale, dtype=np.float32)
        require(
            output.scale > product,
            f"the output scale must exceed the inputs' product, {product:.7g}, got {output.scale}",
        )


@operator(Op.MUL, _ARITHMETIC, shape=broadcast_shape, check=_check_product_scale, real=True)
def mul(x: Array, y: Array) -> Array:
    """A quantized output's scale exceeds the product of the inputs'."""
    return np.asarray(x * y)


@operator(Op.DIV, Signature(_FUSED, T=(*FLOATS, I32)), shape=broadcast_shape, real=True)
def div(x: Array, y: Array) -> Array:
    """Integer division rounds down, and gives 0 for a divisor of 0."""
    return np.asarray(x // y if x.dtype.kind == "i" else x / y)


def _prelu_shape(x: Value, alpha: Value) -> Shape:
    return broadcast_shape(x, alpha)


@operator(Op.PRELU, Signature("x: T, alpha: T -> T", T=(*FLOATS, *QUANT8)), shape=_prelu_shape, real=True)
def prelu(x: Array, alpha: Array) -> Array:
    """`alpha * x` where `x` is negative. Both tensors broadcast."""
    result: Array = x.clip(-np.inf, 0) * alpha
    result += x.clip(0, np.inf)
    return result


def _select_shape(condition: Value, x: Value, y: Value) -> Shape:
    require_shape("x", x, *condition.dims)
    require_shape("y", y, *condition.dims)
    return x.dims


@operator(
    Op.SELECT,
    Signature("condition: TENSOR_BOOL8, x: T, y: T -> T", T=_NUMBERS),
    shape=_select_shape,
    real=True,
)
def select(condition: Array, x: Array, y: Array) -> Array:
    """`x` where the condition holds, else `y`. All three have one shape."""
    # np.where branches on each element, and is ten times slower on a condition without a pattern.
    bits = x.view(np.int32) ^ y.view(np.int32)
    bits *= condition
    bits ^= y.view(np.int32)
    return np.asarray(bits.view(x.dtype))
