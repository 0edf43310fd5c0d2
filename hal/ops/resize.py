"""Image resizing, to a size or by a factor."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.graph.open_shapes import is_open_extent
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import same_quantization
from nnhal.hal.ops.signature import FLOAT16, FLOAT32, FLOATS, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape, round_half_away


def _signatures(before_layout: str) -> list[Signature]:
    flags = "nchw: bool = False | align_corners: bool = False | half_pixel: bool = False"
    tail = f"{before_layout} {flags} -> T[nhwc]"
    types = (*FLOATS, *QUANT8)
    return [
        Signature(f"x: T[nhwc], width: int, height: int{tail}", T=types),
        Signature(
            f"x: T[nhwc], scale_w: S, scale_h: S{tail}", T=types, S=(FLOAT32, FLOAT16, FLOAT32, FLOAT32)
        ),
    ]


def _scaled(extent: int, factor: float) -> Any:
    """Rounded down, unless it is not finite."""
    if is_open_extent(extent):
        return extent * factor
    with np.errstate(all="ignore"):
        scaled = np.floor(np.multiply(extent, factor, dtype=np.float32))
    return int(scaled) if np.isfinite(scaled) else float(scaled)


def _target(dims: tuple[int, ...], parameters: dict[str, Any]) -> tuple[int, int]:
    height, width = parameters["height"], parameters["width"]
    if height is None:
        height, width = map(_scaled, dims[1:3], (parameters["scale_h"], parameters["scale_w"]))
    require(1 <= height < 2**31 and 1 <= width < 2**31, f"cannot resize to width {width} and height {height}")
    return height, width


def _resize_shape(x: Value, align_corners: bool, half_pixel: bool, **parameters: Any) -> Shape:
    require(not (align_corners and half_pixel), "align_corners and half_pixel exclude each other")
    require(all(x.dims[1:3]), f"cannot resize the empty images of {x.info}")
    return (x.dims[0], *_target(x.dims, parameters), x.dims[3])


def _resize(x: Array, parameters: dict[str, Any], sample: Callable[[Array, Array, int], Array]) -> Array:
    """Samples one axis at a time, starting with the one that leaves the smaller image."""
    height, width = _target(x.shape, parameters)
    for axis, count in sorted([(2, width), (1, height)], key=lambda each: each[1] / x.shape[each[0]]):
        ends = parameters["align_corners"] and count > 1
        step = np.float32(x.shape[axis] - ends) / np.float32(count - ends)
        x = sample(x, (np.arange(count, dtype=np.float32) + 0.5 * parameters["half_pixel"]) * step, axis)
    return x


_resizer = functools.partial(operator, shape=_resize_shape, quantization=same_quantization)


@_resizer(Op.RESIZE_BILINEAR, *_signatures(" |"), real=True)
def resize_bilinear(x: Array, **parameters: Any) -> Array:
    """With factors, the new size is the old times the factor, rounded down."""

    def interpolate(image: Array, places: Array, axis: int) -> Array:
        places = np.maximum(places - 0.5 * parameters["half_pixel"], 0)
        fractions, cells = np.modf(places)
        low, high = (image.take(cells.astype(np.intp) + side, axis, mode="clip") for side in (0, 1))
        high -= low
        high *= fractions.reshape(-1, *[1] * (3 - axis))
        high += low
        return np.asarray(high)

    return _resize(x, parameters, interpolate)


@_resizer(Op.RESIZE_NEAREST_NEIGHBOR, *_signatures(","))
def resize_nearest_neighbor(x: Array, **parameters: Any) -> Array:
    """With factors, the new size is the old times the factor, rounded down."""

    def pick(image: Array, places: Array, axis: int) -> Array:
        cells = round_half_away(places) if parameters["align_corners"] else places
        return np.asarray(image.take(cells.astype(np.intp), axis, mode="clip"))

    return _resize(x, parameters, pick)
