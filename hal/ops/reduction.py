"""Operators that summarise a tensor along axes."""

from collections.abc import Callable

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import at_least_1d, checked_axes, checked_axis, same_quantization, with_extent
from nnhal.hal.ops.signature import BOOL8, FLOATS, I32, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

_Reduction = Callable[[Array, int], Array]  # along one axis


def _reduced(dims: tuple[int, ...], axes: set[int], keep_dims: int) -> tuple[int, ...]:
    if keep_dims > 0:
        return tuple(1 if axis in axes else extent for axis, extent in enumerate(dims))
    return at_least_1d(extent for axis, extent in enumerate(dims) if axis not in axes)


def _reduced_shape(x: Value, axes: Value, keep_dims: int) -> Shape:
    return _reduced(x.dims, checked_axes(axes, len(x.dims)), keep_dims)


def _define(kind: Op, types: tuple[OperandType, ...], reduce: _Reduction, flag: str = "bool = False") -> None:
    signature = Signature(f"x: T[1-4], axes: TENSOR_INT32[1], keep_dims: {flag} -> T", T=types)

    @operator(kind, signature, shape=_reduced_shape, quantization=same_quantization, real=True)
    def kernel(x: Array, axes: Array, keep_dims: int) -> Array:
        chosen = set((axes % x.ndim).tolist())
        shape = _reduced(x.shape, chosen, keep_dims)
        # Outermost first: numpy then works on long rows, and a sum loses less to rounding.
        for done, axis in enumerate(sorted(chosen)):
            x = np.asarray(reduce(x, axis - done))
        return x.reshape(shape)


def _product(x: Array, axis: int) -> Array:
    product: Array = x.prod(axis)
    # A zero wins even over factors that have already overflowed.
    return np.where(x.all(axis), product, 0) if np.isnan(product).any() else product


_define(Op.MEAN, (*FLOATS, *QUANT8), lambda x, axis: x.sum(axis) / x.shape[axis], flag="int = 0")
_define(Op.REDUCE_SUM, FLOATS, lambda x, axis: x.sum(axis))
_define(Op.REDUCE_PROD, FLOATS, _product)
_define(Op.REDUCE_MAX, (*FLOATS, *QUANT8), lambda x, axis: x.max(axis, initial=-np.inf))
_define(Op.REDUCE_MIN, (*FLOATS, *QUANT8), lambda x, axis: x.min(axis, initial=np.inf))
_define(Op.REDUCE_ALL, (BOOL8,), lambda x, axis: np.asarray(x.all(axis)))
_define(Op.REDUCE_ANY, (BOOL8,), lambda x, axis: np.asarray(x.any(axis)))

_ORDERED = (*FLOATS, *QUANT8, I32)
_ARG = Signature("x: T, axis: int = -1 -> TENSOR_INT32", T=_ORDERED)


def _arg_shape(x: Value, axis: int) -> Shape:
    require(x.dims[checked_axis(axis, len(x.dims))], f"axis {axis} of {x.info} is empty")
    return at_least_1d(with_extent(x.dims, axis))


@operator(Op.ARGMAX, _ARG, shape=_arg_shape)
def argmax(x: Array, axis: int) -> Array:
    """The first of equals wins."""
    return np.atleast_1d(x.argmax(axis))


@operator(Op.ARGMIN, _ARG, shape=_arg_shape)
def argmin(x: Array, axis: int) -> Array:
    """The first of equals wins."""
    return np.atleast_1d(x.argmin(axis))


def _top_k_shapes(x: Value, k: int) -> list[Shape]:
    require(1 <= k <= x.dims[-1], f"k must be 1 to {x.dims[-1]}, got {k}")
    return [with_extent(x.dims, -1, k)] * 2


def _ordered_integers(x: Array) -> Array:
    """int32s that sort as `x` does."""
    if x.dtype.kind != "f":
        return x.astype(np.int32, copy=False)
    bits = np.add(x, 0, dtype=np.float32).view(np.int32)  # adding 0 turns -0 into 0
    return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@operator(
    Op.TOPK_V2,
    Signature("x: T, k: int -> values: T, indices: TENSOR_INT32", T=_ORDERED),
    shape=_top_k_shapes,
    quantization=same_quantization,
)
def top_k(x: Array, k: int) -> list[Array]:
    """The `k` largest along the last axis, in descending order. Of equals, the later comes first."""
    # With its index in the low half every key is distinct, so an unstable selection will do.
    keys = np.left_shift(_ordered_integers(x), 32, dtype=np.int64)
    keys |= np.arange(x.shape[-1])
    keys.partition(-k)
    indices = np.sort(keys[..., -k:])[..., ::-1] & 0xFFFFFFFF
    return [np.take_along_axis(x, indices, -1), indices]
