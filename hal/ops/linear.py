"""Matrix products."""

import math

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import broadcast_dims, check_bias_scale, require_shape
from nnhal.hal.ops.signature import FLOATS, I32, Q8_SIGNED, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape


def _fully_connected_shape(x: Value, weights: Value, bias: Value) -> Shape:
    units, width = weights.dims
    require_shape("bias", bias, units)
    elements = math.prod(x.dims)
    require(width > 0 and elements % width == 0, f"x, {x.info}, does not divide into rows of {width}")
    return (elements // width, units)


@operator(
    Op.FULLY_CONNECTED,
    Signature(
        "x: T[2-4], weights: T[2], bias: B[1], fused: int = 0 -> T",
        T=(*FLOATS, *QUANT8),
        B=(*FLOATS, I32, I32),
    ),
    shape=_fully_connected_shape,
    check=check_bias_scale,
    real=True,
)
def fully_connected(x: Array, weights: Array, bias: Array) -> Array:
    """The weights are [units, inputs], and `x` is read as rows of that many inputs."""
    result: Array = x.reshape(-1, weights.shape[1]) @ weights.T
    result += bias
    return result


def _batch_matmul_shape(x: Value, y: Value, adj_x: bool, adj_y: bool) -> Shape:
    require(len(x.dims) == len(y.dims), f"x and y must have one rank, got {x.info} and {y.info}")
    rows, x_depth = x.dims[:-3:-1] if adj_x else x.dims[-2:]
    y_depth, columns = y.dims[:-3:-1] if adj_y else y.dims[-2:]
    require(x_depth == y_depth, f"cannot multiply {rows}x{x_depth} by {y_depth}x{columns} matrices")
    return (*broadcast_dims(x.dims[:-2], y.dims[:-2]), rows, columns)


@operator(
    Op.BATCH_MATMUL,
    Signature(
        "x: T[2-4], y: T[2-4], adj_x: bool = False, adj_y: bool = False -> T", T=(*FLOATS, Q8_SIGNED, I32)
    ),
    shape=_batch_matmul_shape,
    real=True,
)
def batch_matmul(x: Array, y: Array, adj_x: bool, adj_y: bool) -> Array:
    """Multiplies the matrices in the last two axes; `adj_x` and `adj_y` transpose them first."""
    return np.asarray((x.mT if adj_x else x) @ (y.mT if adj_y else y))
