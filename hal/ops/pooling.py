"""The three pools. Padding takes no part in a window's result."""

import functools
from typing import Any

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import same_quantization
from nnhal.hal.ops.signature import FLOATS, QUANT8, Signature
from nnhal.hal.ops.windows import PADDINGS, STRIDES, Slide, slides
from nnhal.hal.tensor import Array, Shape


def _signatures(*types: OperandType) -> list[Signature]:
    tail = "filter_w: int, filter_h: int, fused: int = 0 | nchw: bool = False"
    return [
        Signature(f"x: T[nhwc], {padding}, {STRIDES}, {tail} -> T[nhwc]", T=types) for padding in PADDINGS
    ]


def _slides(dims: tuple[int, ...], parameters: dict[str, Any]) -> list[Slide]:
    return slides(dims[1:3], (parameters["filter_h"], parameters["filter_w"]), parameters)


def _pool_shape(x: Value, **parameters: Any) -> Shape:
    rows, columns = _slides(x.dims, parameters)
    for slide in (rows, columns):
        pad = max(slide.before, slide.after)
        require(pad < slide.taps, f"padding must be less than the window's {slide.taps} cells, got {pad}")
    return (x.dims[0], rows.count, columns.count, x.dims[3])


def _reduce(ufunc: np.ufunc, identity: float, x: Array, rows: Slide, columns: Slide) -> Array:
    """One axis at a time, starting with the one that shrinks the image more."""
    for axis, slide in sorted([(1, rows), (2, columns)], key=lambda each: each[1].count / each[1].size):
        x = slide.reduce(ufunc, identity, x, axis)
    return x


_pool = functools.partial(operator, shape=_pool_shape, quantization=same_quantization, real=True)


@_pool(Op.MAX_POOL_2D, *_signatures(*FLOATS, *QUANT8))
def max_pool_2d(x: Array, **parameters: Any) -> Array:
    return _reduce(np.maximum, -np.inf, x, *_slides(x.shape, parameters))


@_pool(Op.AVERAGE_POOL_2D, *_signatures(*FLOATS, *QUANT8))
def average_pool_2d(x: Array, **parameters: Any) -> Array:
    """The mean of the window's cells that lie inside the image."""
    rows, columns = _slides(x.shape, parameters)
    heights, widths = (last - first + 1 for first, last in (rows.bounds(), columns.bounds()))
    sums = _reduce(np.add, 0, x, rows, columns)
    sums /= np.outer(heights, widths).astype(np.float32)[..., None]
    return sums


@_pool(Op.L2_POOL_2D, *_signatures(*FLOATS))
def l2_pool_2d(x: Array, **parameters: Any) -> Array:
    """The root mean square of the window's cells that lie inside the image."""
    return np.sqrt(average_pool_2d(x * x, **parameters))
