"""Operators that move blocks of pixels between an image's extent and its channels or batch."""

import functools

import numpy as np

from nnhal.hal.enums import OperationType as Op
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.padding import pad, padded_dims
from nnhal.hal.ops.rules import integers, require_at_least, same_quantization
from nnhal.hal.ops.signature import FLOATS, QUANT8, Signature
from nnhal.hal.tensor import Array, Shape

_move = functools.partial(operator, quantization=same_quantization)


def _signature(parameters: str) -> Signature:
    return Signature(f"x: T[nhwc], {parameters} | nchw: bool = False -> T[nhwc]", T=(*FLOATS, *QUANT8))


def _divided(name: str, extent: int, block: int) -> int:
    require(extent % block == 0, f"the {name} must be a multiple of {block}, got {extent}")
    return extent // block


def _depth_to_space_shape(x: Value, block: int) -> Shape:
    require_at_least(1, block=block)
    batch, height, width, channels = x.dims
    return (batch, height * block, width * block, _divided("channels", channels, block**2))


@_move(Op.DEPTH_TO_SPACE, _signature("block: int"), shape=_depth_to_space_shape)
def depth_to_space(x: Array, block: int) -> Array:
    """Reads the channels as [block row, block column, channel]."""
    batch, height, width, channels = x.shape
    depth = channels // block**2
    blocks = x.reshape(batch, height, width, block, block * depth)
    return blocks.swapaxes(2, 3).reshape(batch, height * block, width * block, depth)


def _space_to_depth_shape(x: Value, block: int) -> Shape:
    require_at_least(1, block=block)
    batch, height, width, channels = x.dims
    return (batch, _divided("height", height, block), _divided("width", width, block), channels * block**2)


@_move(Op.SPACE_TO_DEPTH, _signature("block: int"), shape=_space_to_depth_shape)
def space_to_depth(x: Array, block: int) -> Array:
    """The inverse of DEPTH_TO_SPACE."""
    batch, height, width, channels = x.shape
    rows, columns = height // block, width // block
    blocks = x.reshape(batch, rows, block, columns, block * channels)
    return blocks.swapaxes(2, 3).reshape(batch, rows, columns, channels * block**2)


def _batch_to_space_shape(x: Value, block: Value) -> Shape:
    tall, wide = integers("block", block, 2, lowest=1)
    batch, height, width, channels = x.dims
    return (_divided("batch", batch, tall * wide), height * tall, width * wide, channels)


@_move(Op.BATCH_TO_SPACE_ND, _signature("block: TENSOR_INT32[1]"), shape=_batch_to_space_shape)
def batch_to_space(x: Array, block: Array) -> Array:
    """Reads the batch as [block row, block column, image]. `block` is (height, width)."""
    tall, wide = block.tolist()
    batch, height, width, channels = x.shape
    images = batch // (tall * wide)
    blocks = x.reshape(tall, wide, images, height, width, channels)
    return blocks.transpose(2, 3, 0, 4, 1, 5).reshape(images, height * tall, width * wide, channels)


def _space_to_batch_shape(x: Value, block: Value, paddings: Value) -> Shape:
    tall, wide = integers("block", block, 2, lowest=1)
    height, width = padded_dims(x.dims[1:3], paddings)
    rows, columns = _divided("padded height", height, tall), _divided("padded width", width, wide)
    return (x.dims[0] * tall * wide, rows, columns, x.dims[3])


@_move(
    Op.SPACE_TO_BATCH_ND,
    _signature("block: TENSOR_INT32[1], paddings: TENSOR_INT32[2]"),
    shape=_space_to_batch_shape,
)
def space_to_batch(x: Array, block: Array, paddings: Array, node: Node) -> Array:
    """Pads the height and width with real zeros, then inverts BATCH_TO_SPACE_ND."""
    tall, wide = block.tolist()
    padded = pad(x, np.array([(0, 0), *paddings, (0, 0)]), node)
    batch, height, width, channels = padded.shape
    rows, columns = height // tall, width // wide
    blocks = padded.reshape(batch, rows, tall, columns, wide, channels)
    return blocks.transpose(2, 4, 0, 1, 3, 5).reshape(batch * tall * wide, rows, columns, channels)
