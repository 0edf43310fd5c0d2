"""Operators that cut tensors apart, pick from them and join them."""

import functools

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.graph.open_shapes import is_open_extent
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import (
    at_least_1d,
    checked_axis,
    integers,
    quantization_of,
    require_one_quantization,
    require_shape,
    same_quantization,
    with_extent,
)
from nnhal.hal.ops.signature import F32, FLOATS, I32, Q8, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

_REALS = (*FLOATS, *QUANT8)
_NUMBERS = (*_REALS, I32)
_move = functools.partial(operator, quantization=same_quantization)


def _concatenation_shape(tensors: list[Value], axis: int) -> Shape:
    first = tensors[0]
    for other in tensors:
        if len(other.dims) != len(first.dims) or with_extent(other.dims, axis) != with_extent(
            first.dims, axis
        ):
            raise invalid(f"tensors may differ only along axis {axis}, got {first.info} and {other.info}")
    return with_extent(first.dims, axis, sum(each.dims[axis] for each in tensors))


@operator(
    Op.CONCATENATION, Signature("*tensors: T[1-4], axis: int -> T", T=_REALS), shape=_concatenation_shape
)
def concatenation(tensors: list[Array], axis: int, node: Node) -> Array:
    """Quantized tensors are rescaled to the output's quantization."""
    target = node.outputs[0].quantization
    pieces = [
        target.quantize(source.dequantize(piece), piece.dtype)
        if source and target and source != target
        else piece
        for piece, source in zip(tensors, (value.quantization for value in node.inputs), strict=False)
    ]
    return np.concatenate(pieces, axis)


def _pack_shape(axis: int, tensors: list[Value]) -> Shape:
    dims = tensors[0].dims
    for other in tensors:
        require_shape("every tensor", other, *dims)
    require(0 <= axis <= len(dims), f"axis must be 0 to {len(dims)}, got {axis}")
    return (*dims[:axis], len(tensors), *dims[axis:])


@operator(
    Op.PACK,
    Signature("axis: int, *tensors: T -> T", T=_NUMBERS),
    shape=_pack_shape,
    check=require_one_quantization,
)
def pack(axis: int, tensors: list[Array]) -> Array:
    """Stacks tensors of one shape and quantization along a new axis."""
    return np.stack(tensors, axis)


def _split_shapes(x: Value, axis: int, count: int, node: Node) -> list[Shape]:
    require(
        count == len(node.outputs), f"count must be the number of outputs, {len(node.outputs)}, got {count}"
    )
    extent = x.dims[checked_axis(axis, len(x.dims))]
    require(extent % count == 0, f"an extent of {extent} does not split into {count} equal parts")
    return [with_extent(x.dims, axis, extent // count)] * count


@_move(
    Op.SPLIT,
    Signature("x: T, axis: int, count: int -> *parts: T", T=_NUMBERS),
    shape=_split_shapes,
    check=require_one_quantization,
)
def split(x: Array, axis: int, count: int) -> list[Array]:
    """Into `count` equal parts."""
    return np.split(x, count, axis)


def _slice_shape(x: Value, begin: Value, size: Value) -> Shape:
    starts = integers("begin", begin, len(x.dims), lowest=0)
    lengths = integers("size", size, len(x.dims), lowest=-1)
    room = [extent - start for extent, start in zip(x.dims, starts, strict=True)]
    require(
        all(max(length, 0) <= left for length, left in zip(lengths, room, strict=True)),
        f"a slice of size {lengths} from {starts} does not fit {x.info}",
    )
    return tuple(left if length == -1 else length for length, left in zip(lengths, room, strict=True))


@_move(
    Op.SLICE,
    Signature("x: T, begin: TENSOR_INT32[1], size: TENSOR_INT32[1] -> T", T=_NUMBERS),
    shape=_slice_shape,
)
def slice_(x: Array, begin: Array, size: Array) -> Array:
    """A size of -1 runs to the end."""
    spans = zip(begin.tolist(), size.tolist(), strict=True)
    return x[tuple(slice(start, None if length == -1 else start + length) for start, length in spans)]


def _strided_slices(begin: Array, end: Array, strides: Array, begin_mask: int, end_mask: int) -> list[slice]:
    spans = zip(begin.tolist(), end.tolist(), strides.tolist(), strict=True)
    return [
        slice(None if begin_mask >> axis & 1 else start, None if end_mask >> axis & 1 else stop, step)
        for axis, (start, stop, step) in enumerate(spans)
    ]


def _cut_length(extent: int, cut: slice) -> int:
    """A cut is clamped to the extent, so that of an open one is open too."""
    return abs(extent) if is_open_extent(extent) else len(range(extent)[cut])


def _shrunk(dims: tuple[int, ...], shrink_mask: int) -> tuple[int, ...]:
    return at_least_1d(extent for axis, extent in enumerate(dims) if not shrink_mask >> axis & 1)


def _strided_slice_shape(
    x: Value, begin: Value, end: Value, strides: Value, begin_mask: int, end_mask: int, shrink_mask: int
) -> Shape:
    require_shape("begin", begin, len(x.dims))
    require_shape("end", end, len(x.dims))
    steps = integers("strides", strides, len(x.dims))
    require(all(steps), f"strides may not hold 0, got {steps}")
    cuts = _strided_slices(begin.array, end.array, strides.array, begin_mask, end_mask)
    dims = tuple(map(_cut_length, x.dims, cuts))
    for axis, (length, step) in enumerate(zip(dims, steps, strict=True)):
        require(
            not shrink_mask >> axis & 1 or (length == 1 and step > 0),
            f"shrinking axis {axis} needs one element and a positive stride, got {length} and {step}",
        )
    return _shrunk(dims, shrink_mask)


@_move(
    Op.STRIDED_SLICE,
    Signature(
        """x: T[1-4], begin: TENSOR_INT32[1], end: TENSOR_INT32[1], strides: TENSOR_INT32[1],
        begin_mask: int = 0, end_mask: int = 0, shrink_mask: int = 0 -> T""",
        T=_REALS,
    ),
    shape=_strided_slice_shape,
)
def strided_slice(
    x: Array, begin: Array, end: Array, strides: Array, begin_mask: int, end_mask: int, shrink_mask: int
) -> Array:
    """Python's slices. Bit `i` of a mask leaves axis `i`'s begin or end open, or drops that axis."""
    cut = x[tuple(_strided_slices(begin, end, strides, begin_mask, end_mask))]
    return cut.reshape(_shrunk(cut.shape, shrink_mask))


def _gather_shape(x: Value, axis: int, indices: Value) -> Shape:
    return with_extent(x.dims, axis, *indices.dims)


@_move(
    Op.GATHER, Signature("x: T, axis: int = 0, indices: TENSOR_INT32 -> T", T=_NUMBERS), shape=_gather_shape
)
def gather(x: Array, axis: int, indices: Array) -> Array:
    """An index that is negative or too large fails the execution."""
    outside = indices[indices.view(np.uint32) >= x.shape[axis]]
    if outside.size:
        raise invalid(f"indices must be 0 to {x.shape[axis] - 1}, got {outside[0]}")
    return np.asarray(x.take(indices, axis))


def _embedding_shape(indices: Value, table: Value) -> Shape:
    require(len(table.dims) >= 2, f"table must have rank 2 or more, got {table.info}")
    return _gather_shape(table, 0, indices)


@operator(
    Op.EMBEDDING_LOOKUP,
    Signature("indices: TENSOR_INT32[1], table: T -> T", T=_NUMBERS),
    shape=_embedding_shape,
    quantization=quantization_of("table"),
)
def embedding_lookup(indices: Array, table: Array) -> Array:
    """Rows of `table`. An index that is negative or too large fails the execution."""
    return gather(table, 0, indices)


def _require_ascending(keys: Array) -> None:
    require((keys[:-1] <= keys[1:]).all(), "keys must be in ascending order")


def _hashtable_shapes(lookups: Value, keys: Value, values: Value) -> list[Shape]:
    require_shape("keys", keys, values.dims[0])
    if keys.data is not None:
        _require_ascending(keys.data)
    return [_gather_shape(values, 0, lookups), lookups.dims]


@operator(
    Op.HASHTABLE_LOOKUP,
    Signature(
        "lookups: TENSOR_INT32[1], keys: TENSOR_INT32[1], values: T -> output: T, hits: TENSOR_QUANT8_ASYMM",
        T=(F32, I32, Q8),
    ),
    shape=_hashtable_shapes,
    quantization=quantization_of("values"),
)
def hashtable_lookup(lookups: Array, keys: Array, values: Array, node: Node) -> list[Array]:
    """Rows of `values` by their ascending `keys`. A miss gives zero bytes, and 0 in `hits`."""
    if node["keys"].data is None:
        _require_ascending(keys)
    if not keys.size:
        return [np.zeros((len(lookups), *values.shape[1:])), np.zeros(len(lookups))]
    # Searching in ascending order is several times faster, even after paying for the sort.
    order, rows = lookups.argsort(), np.empty(len(lookups), np.intp)
    rows[order] = keys[:-1].searchsorted(lookups[order])
    found, hits = values.take(rows, 0), keys[rows] == lookups
    found[np.flatnonzero(~hits)] = 0
    return [found, hits]
