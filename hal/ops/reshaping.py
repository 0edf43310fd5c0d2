"""Operators that give a tensor's elements a new shape or order, and those that deal in shapes."""

import functools
import math

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import (
    at_least_1d,
    checked_axes,
    checked_axis,
    extents,
    integers,
    require_at_least,
    same_quantization,
    with_extent,
)
from nnhal.hal.ops.signature import FLOAT16, FLOAT32, FLOATS, I32, INT32, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

_REALS = (*FLOATS, *QUANT8)
_NUMBERS = (*_REALS, I32)
_move = functools.partial(operator, quantization=same_quantization)


def _reshape_shape(x: Value, shape: Value) -> Shape:
    wanted, elements = extents("shape", shape, lowest=-1), math.prod(x.dims)
    require(wanted.count(-1) <= 1, f"shape may hold one -1, got {wanted}")
    given = abs(math.prod(wanted))
    dims = tuple(elements // given if extent == -1 and given else extent for extent in wanted)
    require(math.prod(dims) == elements and -1 not in dims, f"cannot reshape {x.info} to {wanted}")
    return dims


@_move(Op.RESHAPE, Signature("x: T[1-4], shape: TENSOR_INT32[1] -> T", T=_NUMBERS), shape=_reshape_shape)
def reshape(x: Array, shape: Array) -> Array:
    """One extent may be -1, for whatever is left."""
    return x.reshape(shape.tolist())


def _squeeze_shape(x: Value, axes: Value | None) -> Shape:
    ones = {axis for axis, extent in enumerate(x.dims) if extent == 1}
    chosen = checked_axes(axes, len(x.dims)) if axes else ones
    require(chosen <= ones, f"axes {sorted(chosen - ones)} of {x.info} do not have extent 1")
    return at_least_1d(extent for axis, extent in enumerate(x.dims) if axis not in chosen)


@_move(Op.SQUEEZE, Signature("x: T[1-4], axes?: TENSOR_INT32[1] -> T", T=_REALS), shape=_squeeze_shape)
def squeeze(x: Array, axes: Array | None) -> Array:
    """Drops `axes`, or without them every axis of extent 1."""
    return np.atleast_1d(x.squeeze(None if axes is None else tuple(set((axes % x.ndim).tolist()))))


def _expand_dims_shape(x: Value, axis: int) -> Shape:
    axis = checked_axis(axis, len(x.dims) + 1)
    return (*x.dims[:axis], 1, *x.dims[axis:])


@_move(Op.EXPAND_DIMS, Signature("x: T, axis: int -> T", T=_NUMBERS), shape=_expand_dims_shape)
def expand_dims(x: Array, axis: int) -> Array:
    return np.expand_dims(x, axis)


def _transpose_shape(x: Value, perm: Value | None) -> Shape:
    axes = list(range(len(x.dims)))
    order = integers("perm", perm, len(axes)) if perm else axes[::-1]
    require(sorted(order) == axes, f"perm must be a permutation of {axes}, got {order}")
    return tuple(x.dims[axis] for axis in order)


@_move(Op.TRANSPOSE, Signature("x: T[1-4], perm?: TENSOR_INT32[1] -> T", T=_REALS), shape=_transpose_shape)
def transpose(x: Array, perm: Array | None) -> Array:
    """Without `perm`, reverses the axes."""
    return x.transpose(None if perm is None else perm.tolist())


def _reverse_shape(x: Value, axis: Value) -> Shape:
    checked_axis(integers("axis", axis, 1)[0], len(x.dims))
    return x.dims


@_move(Op.REVERSE, Signature("x: T, axis: TENSOR_INT32[1] -> T", T=_NUMBERS), shape=_reverse_shape)
def reverse(x: Array, axis: Array) -> Array:
    """Along the one axis that `axis` holds."""
    return np.flip(x, axis.item())


def _channel_shuffle_shape(x: Value, groups: int, axis: int) -> Shape:
    require_at_least(1, groups=groups)
    channels = x.dims[checked_axis(axis, len(x.dims))]
    require(channels % groups == 0, f"{groups} groups do not divide {channels} channels")
    return x.dims


@_move(
    Op.CHANNEL_SHUFFLE,
    Signature("x: T[1-4], groups: int, axis: int = -1 -> T", T=_REALS),
    shape=_channel_shuffle_shape,
)
def channel_shuffle(x: Array, groups: int, axis: int) -> Array:
    """Interleaves `groups` equal runs of channels."""
    axis %= x.ndim
    grouped = x.reshape(with_extent(x.shape, axis, groups, x.shape[axis] // groups))
    return grouped.swapaxes(axis, axis + 1).reshape(x.shape)


def _tile_shape(x: Value, multiples: Value) -> Shape:
    counts = integers("multiples", multiples, len(x.dims), lowest=0)
    return tuple(extent * count for extent, count in zip(x.dims, counts, strict=True))


@_move(Op.TILE, Signature("x: T, multiples: TENSOR_INT32[1] -> T", T=_NUMBERS), shape=_tile_shape)
def tile(x: Array, multiples: Array) -> Array:
    return np.tile(x, multiples.tolist())


@operator(
    Op.FILL,
    Signature("shape: TENSOR_INT32[1], value: S -> T", S=(FLOAT32, FLOAT16, INT32), T=(*FLOATS, I32)),
    shape=lambda shape: tuple(extents("shape", shape, lowest=0)),
)
def fill(shape: Array, value: float, node: Node) -> Array:
    return np.full(shape.tolist(), value, node.outputs[0].dtype)


@operator(
    Op.RANK,
    Signature("x: T -> int", T=[kind for kind in OperandType if kind.name.startswith("TENSOR_")]),
    shape=lambda: (),
)
def rank(x: Array) -> Array:
    return np.array(x.ndim)
