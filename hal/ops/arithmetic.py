"""Elementwise operators of two tensors."""

from nnhal.hal.enums import OperationType
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import broadcast_shape
from nnhal.hal.ops.signature import FLOATS, I32, QUANT8, Signature
from nnhal.hal.tensor import Array

_WITH_ACTIVATION = Signature("x: T[1-4], y: T[1-4], fused: int = 0 -> T", T=(*FLOATS, *QUANT8, I32))


@operator(OperationType.ADD, _WITH_ACTIVATION, shape=broadcast_shape, real=True)
def add(x: Array, y: Array) -> Array:
    return x + y
