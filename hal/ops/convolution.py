"""The four convolutions."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import check_bias_scale, integers, require_at_least, require_shape
from nnhal.hal.ops.signature import FLOATS, I32, Q8_PER_CHANNEL, QUANT8, Signature
from nnhal.hal.ops.windows import AXES, PADDINGS, STRIDES, Slide, overlap, slides
from nnhal.hal.tensor import Array, Shape

_PATCH_ELEMENTS = 1 << 17  # unrolled at a time: they stay in the cache until they are multiplied
_OPTIONAL_TAIL = "fused: int = 0 | nchw: bool = False | dilation_w: int = 1, dilation_h: int = 1"
_TAIL = "fused: int = 0, nchw: bool = False"


def _signatures(tail: str, paddings: tuple[str, str] = PADDINGS) -> list[Signature]:
    return [
        Signature(
            f"x: T[nhwc], filter: W[4], bias: B[1], {padding}, {STRIDES}, {tail} -> T[nhwc]",
            T=(*FLOATS, *QUANT8, *QUANT8),
            W=(*FLOATS, *QUANT8, Q8_PER_CHANNEL, Q8_PER_CHANNEL),
            B=(*FLOATS, I32, I32, I32, I32),
        )
        for padding in paddings
    ]


def _check_scales(node: Node, channel_axis: int = 0) -> None:
    quantization = node["filter"].quantization
    axis = quantization.axis if quantization else None
    require(
        axis in (None, channel_axis), f"the filter's scales must lie along axis {channel_axis}, got {axis}"
    )
    check_bias_scale(node)


def _check_channels(x: Value, filter: Value, bias: Value, groups: int = 1) -> None:
    outputs, height, width, _ = filter.dims
    require_at_least(1, groups=groups, channels=min(x.dims[3], outputs))
    require(
        x.dims[3] % groups == outputs % groups == 0,
        f"{groups} groups must divide the {x.dims[3]} input and {outputs} output channels",
    )
    require_shape("filter", filter, outputs, height, width, x.dims[3] // groups)
    require_shape("bias", bias, outputs)


def _slid_shape(x: Value, filter: Value, bias: Value, parameters: dict[str, Any]) -> Shape:
    rows, columns = slides(x.dims[1:3], filter.dims[1:3], parameters)
    return (x.dims[0], rows.count, columns.count, *bias.dims)


def _patches(x: Array, rows: Slide, columns: Slide) -> Iterator[Array]:
    """What lies under the filter at each output pixel, a run at a time: [pixels, taps, channels]."""
    batch, height, width, channels = x.shape
    total, taps = batch * rows.count * columns.count, rows.taps * columns.taps
    if all(each.taps == each.stride == 1 and each.count == each.size for each in (rows, columns)):
        yield x.reshape(total, 1, channels)
        return
    # A border of zeros one pixel wide stands for all the padding, however wide that is.
    bordered = np.zeros((batch, height + 2, width + 2, channels), x.dtype)
    bordered[:, 1:-1, 1:-1] = x
    pixels = bordered.reshape(-1, channels)
    step = max(1, _PATCH_ELEMENTS // (taps * channels))
    # Indexes are worked out for many runs at once, since that costs as much for few as for many.
    for run in _runs(total, max(step, _PATCH_ELEMENTS // taps)):
        image, row, column = np.unravel_index(
            np.arange(run.start, run.stop), (batch, rows.count, columns.count)
        )
        lines = (image * (height + 2) + rows.cells(row) + 1) * (width + 2) + 1
        cells = (lines[:, None] + columns.cells(column)).reshape(taps, -1).T
        for part in _runs(len(cells), step):
            yield pixels.take(cells[part], axis=0)


def _runs(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def _convolve(
    x: Array, filter: Array, bias: Array, parameters: dict[str, Any], weigh: Callable[[Array], Array]
) -> Array:
    rows, columns = slides(x.shape[1:3], filter.shape[1:3], parameters)
    result = np.empty((len(x), rows.count, columns.count, len(bias)), np.float32)
    pixels = result.reshape(-1, len(bias))
    for patches in _patches(x, rows, columns):
        np.add(weigh(patches).reshape(-1, len(bias)), bias, out=pixels[: len(patches)])
        pixels = pixels[len(patches) :]
    return result


def _conv_shape(x: Value, filter: Value, bias: Value, **parameters: Any) -> Shape:
    _check_channels(x, filter, bias, parameters.get("groups", 1))
    return _slid_shape(x, filter, bias, parameters)


_convolution = functools.partial(operator, check=_check_scales, real=True)


@_convolution(Op.CONV_2D, *_signatures(_OPTIONAL_TAIL), shape=_conv_shape)
@_convolution(Op.GROUPED_CONV_2D, *_signatures(f"groups: int, {_TAIL}"), shape=_conv_shape)
def conv_2d(x: Array, filter: Array, bias: Array, **parameters: Any) -> Array:
    """The filter is [output channels, height, width, input channels of one group]."""
    groups, depth = parameters.get("groups", 1), filter.shape[3]
    weights = filter.reshape(groups, len(filter) // groups, -1).transpose(0, 2, 1)

    def weigh(patches: Array) -> Array:
        pixels, taps, _ = patches.shape
        by_group = patches.reshape(pixels, taps, groups, depth).transpose(2, 0, 1, 3)
        return np.asarray(by_group.reshape(groups, pixels, taps * depth) @ weights).swapaxes(0, 1)

    return _convolve(x, filter, bias, parameters, weigh)


def _depthwise_shape(x: Value, filter: Value, bias: Value, multiplier: int, **parameters: Any) -> Shape:
    require_at_least(1, multiplier=multiplier, channels=x.dims[3])
    require_shape("filter", filter, 1, *filter.dims[1:3], x.dims[3] * multiplier)
    require_shape("bias", bias, filter.dims[3])
    return _slid_shape(x, filter, bias, parameters)


@_convolution(
    Op.DEPTHWISE_CONV_2D,
    *_signatures(f"multiplier: int = 1, {_OPTIONAL_TAIL}"),
    shape=_depthwise_shape,
    check=functools.partial(_check_scales, channel_axis=3),
)
def depthwise_conv_2d(x: Array, filter: Array, bias: Array, multiplier: int, **parameters: Any) -> Array:
    """The filter is [1, height, width, input channels * multiplier]."""
    weights = filter.reshape(-1, x.shape[3], multiplier)
    return _convolve(x, filter, bias, parameters, lambda patches: np.einsum("ptc,tcm->pcm", patches, weights))


def transposed_slides(
    sizes: tuple[int, ...], taps: tuple[int, ...], output_shape: Array | None, parameters: dict[str, Any]
) -> list[Slide]:
    """The slides of the convolution that takes a transposed convolution's output back to its input."""
    if output_shape is not None:
        wanted = output_shape[2:] if parameters["nchw"] else output_shape[1:3]
        return slides(wanted.tolist(), taps, parameters)
    result = []
    for size, length, (axis, head, tail) in zip(sizes, taps, AXES, strict=True):
        stride, before, after = parameters[f"stride_{axis}"], parameters[head], parameters[tail]
        require_at_least(1, **{f"stride_{axis}": stride, f"filter_{axis}": length})
        require_at_least(0, **{head: before})  # a negative trailing pad lengthens the output
        extent = (size - 1) * stride + length - before - after
        require(size > 0 and extent > 0, f"{head} {before} and {tail} {after} leave no output")
        result.append(Slide(size=extent, taps=length, stride=stride, before=before, after=after))
    return result


def _transposed_shape(
    x: Value, filter: Value, bias: Value, output_shape: Value | None, **parameters: Any
) -> Shape:
    _check_channels(x, filter, bias)
    wanted = np.array(integers("output_shape", output_shape, 4)) if output_shape else None
    rows, columns = transposed_slides(x.dims[1:3], filter.dims[1:3], wanted, parameters)
    require(
        (rows.count, columns.count) == x.dims[1:3],
        f"an output of {rows.size}x{columns.size} needs an input of {rows.count}x{columns.count}, "
        f"got {x.dims[1]}x{x.dims[2]}",
    )
    return (x.dims[0], rows.size, columns.size, *bias.dims)


def _stamps(slide: Slide) -> Iterator[tuple[slice, slice, slice]]:
    """Input cells, taps and the output cells they reach: by tap or by input cell, whichever are fewer."""
    for index in range(min(slide.taps, slide.count)):
        one = slice(index, index + 1)
        if slide.taps <= slide.count:
            inputs, outputs = overlap(slide.count, slide.stride, index - slide.before, slide.size)
            yield inputs, one, outputs
        else:
            yield one, *overlap(slide.taps, 1, index * slide.stride - slide.before, slide.size)


@_convolution(
    Op.TRANSPOSE_CONV_2D,
    *_signatures(_TAIL, (f"output_shape: TENSOR_INT32[1], {PADDINGS[0]}", PADDINGS[1])),
    shape=_transposed_shape,
)
def transpose_conv_2d(
    x: Array, filter: Array, bias: Array, output_shape: Array | None, **parameters: Any
) -> Array:
    """The filter is [output channels, height, width, input channels]. Padding crops the output."""
    rows, columns = transposed_slides(x.shape[1:3], filter.shape[1:3], output_shape, parameters)
    result = np.zeros((len(x), rows.size, columns.size, len(bias)), np.float32)
    for down, across in itertools.product(_stamps(rows), _stamps(columns)):
        inputs, taps, outputs = ((slice(None), *pair) for pair in zip(down, across, strict=True))
        products = np.tensordot(x[inputs], filter[taps], (3, 3))
        result[outputs] += products.transpose(0, 1, 4, 2, 5, 3).reshape(result[outputs].shape)
    result += bias
    return result
