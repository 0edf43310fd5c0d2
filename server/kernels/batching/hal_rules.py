"""The rules of HAL operators and of LiteRT's, which share a rule where they share a name or a meaning.

A HAL operation's operands go by the names in its signature. The names given here are for LiteRT's order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from nnhal.hal.graph.ir import Node
from nnhal.hal.ops.litert import GENERIC
from nnhal.server.kernels.batching import computation, movement, sizes
from nnhal.server.kernels.batching.computation import along, arithmetic, elementwise, per_sample
from nnhal.server.kernels.batching.rule import ALL, Rules
from nnhal.server.kernels.batching.sizes import Element, Obstacle, product, quotient, unknown_size
from nnhal.server.kernels.batching.tensors import (
    Parameter,
    Rows,
    Tensor,
    elements_of,
    extent_of,
    integer,
    integers,
    matched,
    off_batch,
    opaque,
    size_of,
)

RULES = Rules()
rule = RULES.add


def _at_least_1d(x: Tensor, node: Node) -> Tensor:
    """The HAL has no tensors of rank 0."""
    return x if x.shape or node.operator is GENERIC else movement.with_shape(x, [1])


def _refuse_hybrid(node: Node) -> None:
    """LiteRT quantizes the float input of a layer whose weights are integers."""
    if node.outputs[0].dtype.kind == "f" and any(x.dtype in ("int8", "uint8") for x in node.inputs):
        raise Obstacle(computation.DYNAMIC_QUANTIZATION)


# Elementwise

rule(
    """ABS ADD_N ATAN2 BITWISE_XOR BUCKETIZE CEIL COMPLEX_ABS COS DEQUANTIZE DIV ELU EQUAL EXP FAKE_QUANT
    FLOOR FLOOR_MOD GELU GREATER GREATER_EQUAL HARD_SWISH IMAG LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND
    LOGICAL_NOT LOGICAL_OR LOGISTIC MAXIMUM MINIMUM NEG NOT_EQUAL POW PRELU QUANTIZE REAL RELU RELU1 RELU6
    RELU_0_TO_1 RELU_N1_TO_1 RIGHT_SHIFT ROUND RSQRT SELECT_V2 SIGN SIN SQRT SQUARE SQUARED_DIFFERENCE TANH
    ZEROS_LIKE""",
    rows=ALL,
)(elementwise)
rule("tensor.identity", sizes="x")(lambda x: x)


def _arithmetic(
    function: Callable[..., Element],
    x: Tensor,
    y: Tensor,
    fused: Parameter = 0,
    fused_activation_function: int = 0,
) -> Tensor:
    return arithmetic(sizes.forget if integer(fused) or fused_activation_function else function, [x, y])


for _name, _function in {
    "ADD": sizes.add,
    "SUB": sizes.subtract,
    "MUL": sizes.multiply,
    "FLOOR_DIV": sizes.divide,
}.items():
    rule(_name, "x y", rows="x y", sizes="x y")(functools.partial(_arithmetic, _function))


@rule("CAST", sizes="x")
def _cast(x: Tensor, node: Node) -> Tensor:
    return arithmetic(sizes.to_integer if node.outputs[0].dtype in ("int32", "int64") else sizes.forget, [x])


@rule("SELECT", rows=ALL)
def _select(operands: list[Tensor]) -> Tensor:
    """It does not broadcast: LiteRT lays a condition of rank 1 along the first axis."""
    condition, x, y = operands
    shape = [matched(*pair) for pair in zip(x.shape, y.shape, strict=True)]
    return Tensor([*map(matched, condition.shape, shape), *shape[condition.rank :]])


# Layers


@rule("""AVERAGE_POOL_2D CONV_2D CONV_3D DEPTHWISE_CONV_2D DEPTH_TO_SPACE GROUPED_CONV_2D
    INSTANCE_NORMALIZATION L2_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SPACE_TO_DEPTH""")
def _per_image(x: Tensor, node: Node) -> Tensor:
    _refuse_hybrid(node)
    image = off_batch(*x.shape[1:])
    constant = all(value.data is not None or value.omitted for value in node.inputs[1:])
    fixed = [extent for extent in image if isinstance(extent, int)]
    if node.operator is GENERIC or not constant or fixed != image:
        return per_sample(x, [unknown_size() for _ in image])
    one = dataclasses.replace(node.inputs[0], shape=(1, *fixed))
    [shape] = node.operator.infer(dataclasses.replace(node, inputs=[one, *node.inputs[1:]]))
    return per_sample(x, [unknown_size() if extent is None else int(extent) for extent in (shape or ())[1:]])


@rule("TRANSPOSE_CONV TRANSPOSE_CONV_2D", "output_shape filter x", sizes="output_shape")
def _transpose_conv(x: Tensor, node: Node, output_shape: Tensor | None = None) -> Tensor:
    if output_shape is None:
        return _per_image(x, node)
    _refuse_hybrid(node)
    batch, *image = map(extent_of, elements_of(output_shape))
    matched(x.shape[0], batch)
    return per_sample(x, off_batch(*image))


@rule("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "x block")
def _move_blocks(x: Tensor, block: Tensor, operator: str) -> Tensor:
    """The position within a block is the outer part of the first axis."""
    rows, cells = x.shape[0], product(*integers(block))
    image = [unknown_size() for _ in off_batch(*x.shape[1:])]
    if not isinstance(rows, Rows):
        return Tensor([unknown_size(), *image])
    outer = product(rows.outer, cells) if operator == "SPACE_TO_BATCH_ND" else quotient(rows.outer, cells)
    if outer is None:
        raise Obstacle("makes one image of several rows of the batch")
    return Tensor([Rows(outer, rows.inner), *image])


@rule("FULLY_CONNECTED", "x weights")
def _fully_connected(x: Tensor, weights: Tensor, node: Node, keep_num_dims: bool = False) -> Tensor:
    _refuse_hybrid(node)
    if not keep_num_dims:
        x = movement.reshape_to(x, [-1, size_of(weights.shape[1])])
    return computation.matmul(x, weights, adj_y=True)


@rule("BATCH_MATMUL", "x y", rows="x y")
def _batch_matmul(x: Tensor, y: Tensor, adj_x: Parameter, adj_y: Parameter, node: Node) -> Tensor:
    _refuse_hybrid(node)
    return computation.matmul(x, y, adj_x, adj_y)


@rule("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION CHANNEL_SHUFFLE")
@rule("CUMSUM REVERSE REVERSE_V2", "x axis")
def _along(x: Tensor, axis: Parameter = -1) -> Tensor:
    return along(x, integers(axis))


# Reductions


@rule("MEAN SUM REDUCE_SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", "x axes", sizes="x")
def _reduce(x: Tensor, axes: Tensor, keep_dims: Parameter, operator: str, node: Node) -> Tensor:
    multiplies = operator == "REDUCE_PROD"
    return _at_least_1d(
        computation.reduce(x, integers(axes), integer(keep_dims) > 0, multiplies=multiplies), node
    )


@rule("ARGMAX ARGMIN ARG_MAX ARG_MIN", "x axis")
def _arg_extreme(x: Tensor, axis: Tensor, node: Node) -> Tensor:
    return _at_least_1d(computation.reduce(x, [integer(axis)], keep_dims=False), node)


rule("TOPK_V2", "x k")(computation.top_k)

# Shapes and movement

rule("SHAPE", sizes="x")(movement.shape_of)
rule("RANK", sizes="x")(lambda x: Tensor((), x.rank))
rule("RESHAPE", "x shape", sizes="x shape")(movement.reshape)
rule("EXPAND_DIMS", "x axis", sizes="x")(lambda x, axis: movement.unsqueeze(x, axis))
rule("TRANSPOSE", "x perm")(movement.transpose)
rule("BROADCAST_TO", "x shape", sizes="shape")(movement.expand)
rule("TILE", "x multiples", sizes="multiples")(movement.tile)
rule("FILL", "shape value", sizes="shape")(movement.fill)
rule("RANGE", "start limit delta")(computation.count_up)
rule("ONE_HOT", "x depth")(computation.one_hot)
rule("SPLIT", "axis x")(lambda x, axis, outputs: movement.split(x, axis, outputs))
rule("SPLIT_V", "x lengths axis")(lambda x, lengths, axis, outputs: movement.split(x, axis, outputs, lengths))
rule("EMBEDDING_LOOKUP", "indices table", rows="indices table")(
    lambda indices, table: movement.gather(table, indices)
)


@rule("SQUEEZE", sizes="x")
def _squeeze(x: Tensor, node: Node, axes: Tensor | None = None, squeeze_dims: Sequence[int] = ()) -> Tensor:
    return _at_least_1d(movement.squeeze(x, axes or squeeze_dims or None), node)


@rule("CONCATENATION", rows=ALL, sizes=ALL)
def _concatenation(
    operands: list[Tensor], axis: Parameter, node: Node, fused_activation_function: int = 0
) -> Tensor:
    joined = movement.concatenate(operands if node.operator is GENERIC else operands[:-1], axis)
    return opaque(joined.shape, joined) if fused_activation_function else joined


@rule("PACK", rows=ALL, sizes=ALL)
def _pack(operands: list[Tensor], axis: Parameter, node: Node) -> Tensor:
    tensors = operands if node.operator is GENERIC else operands[1:]
    return movement.concatenate([movement.unsqueeze(x, axis) for x in tensors], axis)


@rule("UNPACK", sizes="x")
def _unpack(x: Tensor, axis: int, outputs: int) -> list[Tensor]:
    return [movement.gather(x, Tensor((), index), axis) for index in range(outputs)]


@rule("GATHER", "x indices", rows="x indices", sizes="x")
def _gather(x: Tensor, indices: Tensor, axis: Parameter, batch_dims: int = 0) -> Tensor:
    if not batch_dims:
        return movement.gather(x, indices, axis)
    lead = [matched(*pair) for pair in zip(x.shape, indices.shape[:batch_dims], strict=False)]
    table, picks = (opaque(each.shape[len(lead) :], each) for each in (x, indices))
    picked = movement.gather(table, picks, range(len(lead), x.rank).index(x.axis(integer(axis))))
    return Tensor([*lead, *picked.shape])


@rule("PAD PAD_V2 PADV2 MIRROR_PAD", "x paddings")
def _pad(x: Tensor, paddings: Tensor) -> Tensor:
    amounts = elements_of(paddings)
    return movement.pad(x, {axis: (amounts[2 * axis], amounts[2 * axis + 1]) for axis in range(x.rank)})


@rule("SLICE", "x begin size", sizes="x size")
def _slice(x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    slices = {}
    for axis, (start, length) in enumerate(zip(elements_of(begin), elements_of(size), strict=True)):
        stop = None if length == -1 else length if start == 0 else sizes.add(start, length)
        slices[axis] = slice(start, stop, 1)
    return movement.cut(x, slices)


@rule("STRIDED_SLICE", "x begin end strides", sizes="x end")
def _strided_slice(
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    begin_mask: Parameter,
    end_mask: Parameter,
    node: Node,
    shrink_mask: Parameter = 0,
    shrink_axis_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    offset: bool = False,
) -> Tensor:
    if ellipsis_mask or new_axis_mask or offset:
        raise Obstacle("has an ellipsis, a new axis or an offset, which are not followed")
    slices, dropped = {}, []
    spans = zip(elements_of(begin), elements_of(end), integers(strides), strict=True)
    for axis, (start, stop, step) in enumerate(spans):
        first = None if integer(begin_mask) >> axis & 1 else start
        slices[axis] = slice(first, None if integer(end_mask) >> axis & 1 else stop, step)
        if (integer(shrink_mask) | shrink_axis_mask) >> axis & 1:
            dropped.append(axis)
            if node.operator is GENERIC:  # LiteRT reads only where such an axis begins
                slices[axis] = slice(first, None if first == -1 else sizes.add(first or 0, 1), step)
    piece = movement.cut(x, slices)
    return _at_least_1d(movement.squeeze(piece, dropped), node) if dropped else piece
