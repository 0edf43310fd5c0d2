"""Operators that add a border to a tensor. `paddings` holds a row (before, after) for each axis."""

import functools
from collections.abc import Sequence

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import integers, same_quantization
from nnhal.hal.ops.signature import FLOAT16, FLOAT32, FLOATS, I32, INT32, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

REFLECT, SYMMETRIC = 0, 1
_move = functools.partial(operator, quantization=same_quantization)


def padded_dims(dims: Sequence[int], paddings: Value) -> tuple[int, ...]:
    pads = integers("paddings", paddings, len(dims), 2, lowest=0)
    return tuple(map(sum, zip(pads[::2], dims, pads[1::2], strict=True)))


def stored_zero(value: Value) -> int:
    """The stored number that means 0."""
    return int(np.asarray(value.quantization.zero_point)) if value.quantization else 0


def _pad_shape(x: Value, paddings: Value) -> Shape:
    return padded_dims(x.dims, paddings)


@_move(Op.PAD, Signature("x: T[1-4], paddings: TENSOR_INT32[2] -> T", T=(*FLOATS, *QUANT8)), shape=_pad_shape)
def pad(x: Array, paddings: Array, node: Node) -> Array:
    """With real zeros. `paddings` holds a row (before, after) for each axis."""
    return pad_v2(x, paddings, stored_zero(node["x"]))


def _pad_v2_shape(x: Value, paddings: Value, value: float) -> Shape:
    if x.type in QUANT8:
        limits = np.iinfo(x.dtype)
        require(limits.min <= value <= limits.max, f"value must be {limits.min} to {limits.max}, got {value}")
    return _pad_shape(x, paddings)


@_move(
    Op.PAD_V2,
    Signature(
        "x: T[1-4], paddings: TENSOR_INT32[2], value: S -> T",
        T=(*FLOATS, *QUANT8),
        S=(FLOAT32, FLOAT16, INT32, INT32),
    ),
    shape=_pad_v2_shape,
)
def pad_v2(x: Array, paddings: Array, value: float) -> Array:
    """With `value`, which for a quantized tensor is the stored number."""
    return np.pad(x, paddings.tolist(), constant_values=value)


def _mirror_pad_shape(x: Value, paddings: Value, mode: int) -> Shape:
    require(mode in (REFLECT, SYMMETRIC), f"mode must be 0 (reflect) or 1 (symmetric), got {mode}")
    shape = _pad_shape(x, paddings)
    for extent, pads in zip(x.dims, paddings.array.tolist(), strict=True):
        most = max(0, extent - (mode == REFLECT))
        require(max(pads) <= most, f"an extent of {extent} mirrors at most {most} cells, got {pads}")
    return shape


@_move(
    Op.MIRROR_PAD,
    Signature("x: T, paddings: TENSOR_INT32[2], mode: int = 0 -> T", T=(*FLOATS, *QUANT8, I32)),
    shape=_mirror_pad_shape,
)
def mirror_pad(x: Array, paddings: Array, mode: int) -> Array:
    """Mode 0 reflects about the edge cell; mode 1 repeats it."""
    return np.pad(x, paddings.tolist(), "reflect" if mode == REFLECT else "symmetric")
