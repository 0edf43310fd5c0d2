"""The rules of ONNX's operators. A parameter that moved from an attribute to an input has one name."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from nnhal.server.kernels.batching import computation, movement, sizes
from nnhal.server.kernels.batching.computation import along, arithmetic, elementwise, matmul, per_sample
from nnhal.server.kernels.batching.rule import ALL, Rules
from nnhal.server.kernels.batching.sizes import (
    UNKNOWN,
    Element,
    Obstacle,
    Product,
    counts_batch,
    quotient,
    unknown_size,
)
from nnhal.server.kernels.batching.tensors import (
    Extent,
    Parameter,
    Rows,
    Tensor,
    broadcast,
    elements_of,
    extent_of,
    integer,
    integers,
    matched,
    off_batch,
    size_of,
)

RULES = Rules()
rule = RULES.add

# Elementwise

rule(
    """Abs Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu
    Cos Cosh Elu Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu Xor com.microsoft.BiasGelu
    com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu ai.onnx.ml.Binarizer""",
    rows=ALL,
)(elementwise)
rule("Clip com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid")(elementwise)
rule("com.microsoft.QLinearAdd com.microsoft.QLinearMul", "x scale zero y", rows="x y")(elementwise)
rule("Identity", sizes="x")(lambda x: x)
rule("CastLike", "x like", rows="x like", sizes="like")(lambda x: Tensor(x.shape))

_ARITHMETIC: dict[str, Callable[..., Element]] = {
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": sizes.divide,
    "Equal": sizes.equal,
    "Where": sizes.select,
}
for _name, _function in _ARITHMETIC.items():
    rule(_name, rows=ALL, sizes=ALL)(functools.partial(arithmetic, _function))


@rule("Cast", sizes="x")
def _cast(x: Tensor, to: int) -> Tensor:
    return arithmetic(sizes.to_integer if to in (TensorProto.INT32, TensorProto.INT64) else sizes.forget, [x])


@rule("Dropout", "x ratio training_mode")
def _dropout(x: Tensor, training_mode: Parameter = 0) -> list[Tensor]:
    if integer(training_mode):
        raise Obstacle("draws random numbers")
    return [Tensor(x.shape)] * 2


@rule("QuantizeLinear DequantizeLinear", "x scale")
def _quantize(x: Tensor, scale: Tensor, axis: int = 1) -> Tensor:
    """There is one scale, one for each entry of `axis`, or one for each block of the whole tensor."""
    return along(x, range(x.rank) if scale.rank > 1 else [] if scale.shape in ((), (1,)) else [axis])


@rule("DynamicQuantizeLinear com.microsoft.DynamicQuantizeLSTM com.microsoft.DynamicQuantizeMatMul")
def _quantize_dynamically() -> Tensor:
    raise Obstacle(computation.DYNAMIC_QUANTIZATION)


# Layers

rule("MatMul", "x y", rows="x y")(matmul)


@rule("MatMulInteger", "x y x_zero y_zero", rows="x y")
@rule("QLinearMatMul", "x x_scale x_zero y y_scale y_zero", rows="x y")
def _quantized_matmul(
    x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    for operand, zero in ((x, x_zero), (y, y_zero)):
        if operand.has_rows and zero and zero.shape not in ((), (1,)):
            raise Obstacle("has a zero point for each row or column")
    return matmul(x, y)


@rule("Gemm", "x y bias", rows="x y bias")
@rule("com.microsoft.QGemm", "x x_scale x_zero y y_scale y_zero bias")
def _gemm(x: Tensor, y: Tensor, bias: Tensor | None = None, transA: int = 0, transB: int = 0) -> Tensor:
    result = matmul(x, y, transA, transB)
    return elementwise([result, bias]) if bias else result


@rule("Einsum", rows=ALL)
def _einsum(operands: list[Tensor], equation: bytes) -> Tensor:
    terms, result = equation.replace(b" ", b"").split(b"->")
    if b"." in equation:
        raise Obstacle("has an ellipsis, which is not followed")
    extents: dict[int, Extent] = {}
    for term, x in zip(terms.split(b","), operands, strict=True):
        for letter, extent in zip(term, x.shape, strict=True):
            [extents[letter]] = broadcast([extents.get(letter, 1)], [extent])
    off_batch(*[extent for letter, extent in extents.items() if letter not in result])
    return Tensor(extents[letter] for letter in result)


@rule("Conv ConvInteger", "x weights")
@rule("QLinearConv", "x x_scale x_zero weights")
@rule("AveragePool LpPool MaxPool")
def _slide_window(
    x: Tensor,
    weights: Tensor | None = None,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: bytes = b"NOTSET",
    ceil_mode: int = 0,
) -> Tensor:
    channels, *image = off_batch(*x.shape[1:])
    window = weights.shape[2:] if weights else kernel_shape
    extents: list[Extent] = [weights.shape[0] if weights else channels]
    for axis, (extent, width) in enumerate(zip(image, window, strict=True)):
        stride, dilation = strides[axis] if strides else 1, dilations[axis] if dilations else 1
        before, after = pads[axis :: len(image)] if pads and auto_pad == b"NOTSET" else (0, 0)
        if not (isinstance(extent, int) and isinstance(width, int)):
            extents.append(unknown_size())
        elif auto_pad.startswith(b"SAME"):
            extents.append(math.ceil(extent / stride) if dilation == 1 else unknown_size())
        else:
            room = before + extent + after - dilation * (width - 1) - 1
            steps = math.ceil(room / stride) if ceil_mode else room // stride
            # Runtimes disagree about a window that does not fit, or that starts beyond the image.
            certain = room >= 0 and not (ceil_mode and steps * stride >= before + extent)
            extents.append(steps + 1 if certain else unknown_size())
    return per_sample(x, extents)


@rule("ConvTranspose DepthToSpace SpaceToDepth")
def _per_image(x: Tensor) -> Tensor:
    return per_sample(x, [unknown_size() for _ in x.shape[1:]])


@rule("GlobalAveragePool GlobalLpPool GlobalMaxPool com.microsoft.QLinearGlobalAveragePool")
def _global_pool(x: Tensor, channels_last: int = 0) -> Tensor:
    ones = [1] * (x.rank - 2)
    return per_sample(x, [*ones, x.shape[-1]] if channels_last else [x.shape[1], *ones])


@rule("BatchNormalization GroupNormalization InstanceNormalization LRN")
def _normalize_channels(x: Tensor, training_mode: int = 0) -> Tensor:
    return along(x, range(0 if training_mode else min(1, x.rank - 1), x.rank))


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _normalize_layer(x: Tensor, operands: list[Tensor], axis: int = -1) -> Tensor:
    return along(elementwise(operands), range(x.axis(axis), x.rank))


@rule("Softmax LogSoftmax Hardmax")
def _softmax(x: Tensor, opset: int, axis: int | None = None) -> Tensor:
    if opset < 13:  # it took all axes from `axis` on as one
        return along(x, range(x.axis(1 if axis is None else axis), x.rank))
    return along(x, [-1 if axis is None else axis])


rule("CumSum LpNormalization", "x axis")(lambda x, axis=-1: along(x, integers(axis)))
rule("Trilu")(lambda x: along(x, [-2, -1]))


@rule("RNN GRU LSTM", "x weights recurrence bias lengths hidden cell", rows="x hidden cell")
def _recur(
    x: Tensor,
    recurrence: Tensor,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    layout: int = 0,
) -> list[Tensor]:
    if lengths or layout:
        raise Obstacle("has sequence lengths or a layout, which are not followed")
    steps, _ = off_batch(x.shape[0], x.shape[2])
    batch = x.shape[1]
    for initial in filter(None, (hidden, cell)):
        off_batch(initial.shape[0], initial.shape[2])
        matched(batch, initial.shape[1])
    state = Tensor([recurrence.shape[0], batch, recurrence.shape[2]])
    return [Tensor([steps, *state.shape]), state, state]


@rule("Resize", "x roi scales sizes", sizes="sizes")
@rule("Upsample", "x scales")
def _resize(
    x: Tensor,
    opset: int,
    roi: Tensor | None = None,
    scales: Parameter | None = None,
    sizes: Tensor | None = None,
    axes: Sequence[int] = (),
    mode: bytes = b"nearest",
    coordinate_transformation_mode: bytes = b"",
    keep_aspect_ratio_policy: bytes = b"stretch",
) -> Tensor:
    if coordinate_transformation_mode.startswith(b"tf_") or keep_aspect_ratio_policy != b"stretch":
        raise Obstacle("may shift or scale the batch")
    shape = list(x.shape)
    lengths = elements_of(sizes) if sizes else []
    factors = [] if lengths else elements_of((roi if opset == 10 and roi else scales) or [])
    for axis, given in zip(axes or range(x.rank), lengths or factors, strict=True):
        if given != (size_of(shape[axis]) if lengths else 1):
            off_batch(shape[axis])
            [shape[axis]] = off_batch(extent_of(given if lengths else UNKNOWN))
    if x.rank < 4 and mode != b"nearest":  # every axis is interpolated, and a weight of 0 still spreads NaN
        off_batch(*x.shape)
    return per_sample(x, shape[1:]) if x.has_rows else Tensor(shape)


# Reductions


@rule(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum
    ReduceSumSquare""",
    "x axes",
)
def _reduce(
    x: Tensor,
    axes: Parameter = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    *,
    multiplies: bool = False,
) -> Tensor:
    chosen = integers(axes) or range(0 if noop_with_empty_axes else x.rank)
    return computation.reduce(x, chosen, bool(keepdims), multiplies=multiplies)


rule("ReduceProd", "x axes", sizes="x")(functools.partial(_reduce, multiplies=True))
rule("ArgMax ArgMin")(lambda x, axis=0, keepdims=1: _reduce(x, axis, keepdims))
rule("TopK", "x k")(computation.top_k)

# Shapes and movement

rule("Shape", sizes="x")(movement.shape_of)
rule("Size", sizes="x")(lambda x: Tensor((), size_of(*x.shape)))
rule("Squeeze", "x axes", sizes="x")(movement.squeeze)
rule("Unsqueeze", "x axes", sizes="x")(movement.unsqueeze)
rule("Transpose")(movement.transpose)
rule("Concat", rows=ALL, sizes=ALL)(lambda operands, axis: movement.concatenate(operands, axis))
rule("Gather", "x indices", rows="x indices", sizes="x")(movement.gather)
rule("Expand", "x shape", sizes="shape")(movement.expand)
rule("Tile", "x multiples", sizes="multiples")(movement.tile)
rule("Range", "start limit delta")(computation.count_up)
rule("OneHot", "x depth")(lambda x, depth, axis=-1: computation.one_hot(x, depth, axis))
rule("ConstantOfShape", "shape", sizes="shape")(
    lambda shape, value=None: movement.fill(shape, value or Tensor(()))
)
rule("Split", "x split", sizes="x")(
    lambda x, outputs, axis=0, split=None: movement.split(x, axis, outputs, split)
)


@rule("Constant")
def _constant(
    value: Tensor | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Tensor:
    [given] = [x for x in (value, value_int, value_ints, value_float, value_floats) if x is not None]
    return given if isinstance(given, Tensor) else Tensor(np.shape(given), given)


@rule("Reshape", "x shape", sizes="x shape")
def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    wanted = elements_of(shape)
    for axis, (extent, element) in enumerate(zip(() if allowzero else x.shape, wanted, strict=False)):
        if element == 0:  # which stands for the extent that `x` has there
            wanted[axis] = size_of(extent)
        elif isinstance(extent, Rows) and not (isinstance(element, int) or counts_batch(element)):
            # This may turn out to be 0 as well, which is harmless only if it makes the axis empty.
            is_factor = isinstance(element, Product) and quotient(size_of(extent), element)
            if not is_factor:
                raise Obstacle("reshapes across the rows of the batch")
    return movement.reshape_to(x, wanted)


@rule("Flatten")
def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return movement.reshape_to(x, [size_of(*x.shape[:axis]), size_of(*x.shape[axis:])])


@rule("Slice", "x starts ends axes steps", sizes="x ends")
def _slice(
    x: Tensor, starts: Parameter, ends: Parameter, axes: Parameter | None = None, steps: Tensor | None = None
) -> Tensor:
    firsts = elements_of(starts)
    chosen = range(len(firsts)) if axes is None else integers(axes)
    strides = integers(steps) if steps else [1] * len(firsts)
    slices = {}
    for axis, start, stop, step in zip(chosen, firsts, elements_of(ends), strides, strict=True):
        # Going backwards, the runtime clamps bounds that lie outside the axis as Python does not.
        certain = step > 0 or (start == -1 and isinstance(stop, int) and stop < 0)
        slices[x.axis(axis)] = slice(start if certain else UNKNOWN, stop, step)
    return movement.cut(x, slices)


@rule("Pad", "x pads value axes")
def _pad(x: Tensor, pads: Parameter, axes: Tensor | None = None) -> Tensor:
    amounts, chosen = elements_of(pads), integers(axes) if axes else range(x.rank)
    pairs = zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True)
    return movement.pad(x, {axis: (before, after) for axis, before, after in pairs})


@rule("GatherElements", "x indices", rows="x indices")
def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Along other axes an index's own position picks the element, so `indices` may be the shorter."""
    off_batch(x.shape[axis])
    for other, pair in enumerate(zip(x.shape, indices.shape, strict=True)):
        if other != x.axis(axis):
            matched(*pair)
    return Tensor(indices.shape)


# Classical models, whose input is a table of samples and their features


def _samples(x: Tensor) -> Extent:
    samples, features = x.shape
    off_batch(features)
    return samples


rule("ai.onnx.ml.Imputer ai.onnx.ml.Normalizer ai.onnx.ml.Scaler")(
    lambda x: Tensor([_samples(x), x.shape[1]])
)
rule("ai.onnx.ml.LinearRegressor ai.onnx.ml.SVMRegressor ai.onnx.ml.TreeEnsembleRegressor")(
    lambda x: Tensor([_samples(x), unknown_size()])
)
rule("ai.onnx.ml.LinearClassifier ai.onnx.ml.SVMClassifier ai.onnx.ml.TreeEnsembleClassifier")(
    lambda x: [Tensor([_samples(x)]), Tensor([_samples(x), unknown_size()])]
)


@rule("ai.onnx.ml.ArrayFeatureExtractor", "x indices", rows="x indices")
def _extract_features(x: Tensor, indices: Tensor) -> Tensor:
    table = x if x.rank > 1 else movement.unsqueeze(x, 0)
    return movement.gather(table, movement.reshape_to(indices, [-1]), -1)
