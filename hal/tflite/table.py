"""Which HAL operation each LiteRT operator is. The importer reads it one way and the engine the other.

A pairing holds only where both sides mean the same and LiteRT is within the HAL's tolerance, so whatever
the importer turns into a HAL operation, the engine turns back into the very same operator, except where
its recipes avoid a fault in that operator's kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.signature import I32
from nnhal.hal.tensor import Quantization
from nnhal.hal.tflite.builtins import BUILTINS, Builtin
from nnhal.hal.tflite.calls import TENSOR_TYPES, Call, constant

# An operation's operands by their names in its signature: tensors as Values, scalars as numbers.
Arguments: TypeAlias = dict[str, Any]
Condition: TypeAlias = Callable[[Arguments, Value], bool]  # given the first output

# Options that the HAL calls something else.
_HAL_NAMES = {
    "fused_activation_function": "fused",
    "dilation_w_factor": "dilation_w",
    "dilation_h_factor": "dilation_h",
    "depth_multiplier": "multiplier",
    "filter_width": "filter_w",
    "filter_height": "filter_h",
    "half_pixel_centers": "half_pixel",
    "shrink_axis_mask": "shrink_mask",
    "block_size": "block",
    "num_splits": "count",
    "squeeze_dims": "axes",
    "proj_clip": "projection_clip",
}
# Options that the operands' types settle, or that count only with types which the HAL does not have.
_IMPLIED = frozenset({"pot_scale_int16", "asymmetric_quantize_inputs", "quantized_bias_type", "values_count"})


def _unchanged(arguments: Arguments) -> None:
    pass


@dataclass(frozen=True, slots=True)
class Pairing:
    operator: str
    builtin: Builtin
    inputs: list[str]  # the argument that each of the builtin's inputs is
    condition: Condition | None
    # Where the two sides spell an argument differently, these rewrite one spelling to the other.
    to_hal: Callable[[Arguments], None]
    to_litert: Callable[[Arguments], None]

    def holds(self, arguments: Arguments, output: Value) -> bool:
        return self.condition is None or self.condition(arguments, output)

    def arguments_of(self, call: Call) -> Arguments:
        arguments: Arguments = dict.fromkeys(self.inputs)
        arguments |= (
            {"tensors": call.inputs}
            if "tensors" in arguments
            else zip(self.inputs, call.inputs, strict=False)
        )
        for name, value in call.options.items():
            if name not in _IMPLIED:
                arguments[_HAL_NAMES.get(name, name)] = value + 1 if name == "padding" else value
        self.to_hal(arguments)
        return arguments

    def defaults(self) -> Arguments:
        return {_HAL_NAMES.get(name, name): option.default for name, option in self.builtin.options.items()}

    def call_of(self, arguments: Arguments, outputs: Sequence[Value]) -> Call:
        arguments = dict(arguments)
        self.to_litert(arguments)
        given = arguments.get("tensors") or [arguments[name] for name in self.inputs]
        inputs = [each if isinstance(each, Value | None) else constant(each) for each in given]
        options = self.builtin.defaults
        for name in options:
            value = arguments.get(_HAL_NAMES.get(name, name), options[name])
            options[name] = value - 1 if name == "padding" else value
        return Call(self.builtin, inputs, list(outputs), options)


PAIRINGS: dict[str, Pairing] = {}


def _pair(
    names: str,
    inputs: str,
    condition: Condition | None = None,
    to_hal: Callable[[Arguments], None] = _unchanged,
    to_litert: Callable[[Arguments], None] = _unchanged,
) -> None:
    """`names` lists operators, as HAL=LITERT where the two differ."""
    for name in names.split():
        operator, _, builtin = name.partition("=")
        PAIRINGS[operator] = Pairing(
            operator, BUILTINS[builtin or operator], inputs.split(), condition, to_hal, to_litert
        )


def scales_of(value: Value) -> tuple[float, ...]:
    scale = value.quantization.scale if value.quantization else 1.0
    return scale if isinstance(scale, tuple) else (scale,)


def _scale(value: Value) -> float:
    return scales_of(value)[0]


def _unquantized(arguments: Arguments, output: Value) -> bool:
    return bool(arguments["x"].quantization is None or arguments["x"].type == I32)


def _float(arguments: Arguments, output: Value) -> bool:
    return bool(arguments["x"].dtype.kind == "f")


def _if_quantized(condition: Condition) -> Condition:
    return lambda arguments, output: _unquantized(arguments, output) or condition(arguments, output)


@_if_quantized
def _one_quantization(arguments: Arguments, output: Value) -> bool:
    return bool(arguments["x"].quantization == arguments["y"].quantization == output.quantization)


# Fixed-point kernels cover a range of rescaling factors. Outside it they lose precision or abort.
@_if_quantized
def _sum_in_range(arguments: Arguments, output: Value) -> bool:
    return all(2**-10 <= _scale(arguments[name]) / _scale(output) < 2**8 for name in "xy")


@_if_quantized
def _product_in_range(arguments: Arguments, output: Value) -> bool:
    other = arguments.get("y") or arguments.get("filter") or arguments["weights"]
    factor, scales = _scale(arguments["x"]) / _scale(output), scales_of(other)
    return factor * min(scales) >= 2**-32 and factor * max(scales) < 2**8


def _convolvable(arguments: Arguments, output: Value) -> bool:
    """LiteRT's int8 kernels take weights to be symmetric, and its uint8 ones to have a single scale."""
    x, weights = arguments["x"], arguments.get("filter") or arguments["weights"]
    if x.dtype != weights.dtype or (x.dtype == np.int8 and weights.quantization.zero_point):
        return False
    return _product_in_range(arguments, output)


def _bias_to_hal(arguments: Arguments) -> None:
    """The HAL always has a bias, and leaves per-channel scales of it unsaid."""
    x, bias = arguments["x"], arguments["bias"]
    weights = arguments.get("filter") or arguments["weights"]
    if bias is None:
        units = weights.dims[3 if "multiplier" in arguments else 0]
        require(units <= 2**20, "too many units for a bias of zeros")
        arguments["bias"] = Value.constant(np.zeros(units, np.int32 if x.quantization else x.dtype))
    elif bias.dtype == np.int32 and bias.quantization and bias.quantization.axis is not None:
        arguments["bias"] = constant(bias.array)


def _bias_to_litert(arguments: Arguments) -> None:
    x, bias = arguments["x"], arguments["bias"]
    weights = arguments.get("filter") or arguments["weights"]
    if x.quantization and bias.data is not None:
        scales = np.multiply(_scale(x), scales_of(weights), dtype=np.float32).tolist()
        per_channel = weights.quantization.axis is not None
        arguments["bias"] = constant(
            bias.data,
            quantization=Quantization(tuple(scales), 0, 0) if per_channel else Quantization(scales[0]),
        )


def _groups_to_hal(arguments: Arguments) -> None:
    _bias_to_hal(arguments)
    arguments["groups"] = (arguments["x"].shape[3] or 0) // max(arguments["filter"].dims[3], 1)


def _size_to_hal(arguments: Arguments) -> None:
    size = arguments.pop("size")
    require(size.shape == (2,), "a size is a height and a width")
    arguments["height"], arguments["width"] = size.array.tolist()


def _size_to_litert(arguments: Arguments) -> None:
    arguments["size"] = [arguments["height"], arguments["width"]]


def _pad_value_to_hal(arguments: Arguments) -> None:
    value = arguments["value"]
    require(value and value.quantization == arguments["x"].quantization, "the value is quantized as x is")


def _pad_value_to_litert(arguments: Arguments) -> None:
    arguments["value"] = constant(arguments["value"], arguments["x"].dtype, arguments["x"].quantization)


def _crops_to_hal(arguments: Arguments) -> None:
    crops = arguments.pop("crops")
    require(crops.shape == (2, 2) and not crops.array.any(), "the HAL does not crop")


def _squeezed_axes_to_litert(arguments: Arguments) -> None:
    axes = arguments["axes"]
    arguments["axes"] = tuple(
        {axis % len(arguments["x"].shape) for axis in axes.array.tolist()} if axes else ()
    )


def _index_type_to_hal(arguments: Arguments) -> None:
    require(arguments.pop("output_type") == TENSOR_TYPES["int32"], "the HAL's indexes are int32")


def _activation_to_hal(arguments: Arguments) -> None:
    arguments["activation"] = arguments.pop("fused")


def _activation_to_litert(arguments: Arguments) -> None:
    arguments["fused"] = arguments["activation"]


def _recurrable(arguments: Arguments, output: Value) -> bool:
    """LiteRT lacks a sigmoid activation and, in two directions, layer norm and parallel linking."""
    aux_weights = arguments.get("fw_aux_weights") or arguments.get("fw_aux_to_forget")
    parallel = arguments.get("aux_input") and not aux_weights
    normalized = arguments.get("fw_forget_norm") or arguments.get("bw_forget_norm")
    return arguments["activation"] <= 4 and not parallel and not normalized


def _pair_recurrent(name: str) -> None:
    """Both sides list the tensors in one order."""
    parameters = find_operator(name).signatures[0].inputs.parameters
    tensors = [each.name for each in parameters if each.type == "T"][: len(BUILTINS[name].inputs)]
    _pair(name, " ".join(tensors), _recurrable, _activation_to_hal, _activation_to_litert)


def _saturates(arguments: Arguments, output: Value) -> bool:
    """The HAL's CAST saturates. LiteRT's does from floats, and wraps from integers."""
    x = arguments["x"]
    return "f" in (x.dtype.kind, output.dtype.kind) or bool(np.can_cast(x.dtype, output.dtype))


def _is(**expected: Any) -> Condition:
    """For arguments that LiteRT fixes."""
    return lambda arguments, output: all(
        arguments.get(name, value) == value for name, value in expected.items()
    )


def _set(**values: Any) -> Callable[[Arguments], None]:
    return lambda arguments: arguments.update(values)


def _fill_value(arguments: Arguments) -> None:
    value = arguments["value"]
    arguments["value"] = constant(value, np.int32 if isinstance(value, int) else np.float32)


_pair("ADD SUB", "x y", _sum_in_range)
_pair("MUL", "x y", _product_in_range)
_pair("DIV", "x y", _float)  # LiteRT truncates an integer quotient, and the HAL floors it
_pair("POW LOGICAL_AND LOGICAL_OR", "x y")
_pair("MAXIMUM MINIMUM", "x y", _one_quantization)
_pair("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "x y", _unquantized)
_pair("SELECT", "condition x y", _one_quantization)
_pair("PRELU", "x alpha", _float)
_pair("RELU RELU1=RELU_N1_TO_1 RELU6 LOGISTIC TANH SQRT EXP LOG SIN FLOOR ABS NEG LOGICAL_NOT QUANTIZE", "x")
_pair("DEQUANTIZE", "x")
_pair("HARD_SWISH RSQRT", "x", _float)
_pair("ELU", "x", _is(alpha=1))
_pair("CAST", "x", _saturates)

_pair("CONV_2D DEPTHWISE_CONV_2D", "x filter bias", _convolvable, _bias_to_hal, _bias_to_litert)
_pair("GROUPED_CONV_2D=CONV_2D", "x filter bias", _convolvable, _groups_to_hal, _bias_to_litert)
_pair(
    "TRANSPOSE_CONV_2D=TRANSPOSE_CONV",
    "output_shape filter x bias",
    _convolvable,
    _bias_to_hal,
    _bias_to_litert,
)
_pair("FULLY_CONNECTED", "x weights bias", _convolvable, _bias_to_hal, _bias_to_litert)
_pair(
    "BATCH_MATMUL",
    "x y",
    lambda arguments, output: output.type != I32 and _product_in_range(arguments, output),
)
_pair("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", "x")
_pair("SOFTMAX", "x", lambda arguments, output: arguments["beta"] > 0)
_pair("LOG_SOFTMAX", "x", _is(beta=1))
_pair("L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION", "x", _float)
_pair("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "x size", None, _size_to_hal, _size_to_litert)

_pair("MEAN REDUCE_SUM=SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY", "x axes")
_pair(
    "ARGMAX=ARG_MAX ARGMIN=ARG_MIN",
    "x axis",
    None,
    _index_type_to_hal,
    _set(output_type=TENSOR_TYPES["int32"]),
)

_pair("RESHAPE", "x shape")
_pair("SQUEEZE", "x", to_litert=_squeezed_axes_to_litert)
_pair("EXPAND_DIMS REVERSE=REVERSE_V2", "x axis")
_pair("TRANSPOSE", "x perm")
_pair("TILE", "x multiples")
_pair("FILL", "shape value", to_litert=_fill_value)
_pair(
    "CONCATENATION",
    "tensors",
    lambda arguments, output: all(each.quantization == output.quantization for each in arguments["tensors"]),
)
_pair("PACK", "tensors", to_litert=lambda arguments: arguments.update(values_count=len(arguments["tensors"])))
_pair("SPLIT", "axis x")
_pair("SLICE", "x begin size")
_pair("STRIDED_SLICE", "x begin end strides")
_pair("GATHER", "x indices")
_pair("EMBEDDING_LOOKUP", "indices table")
_pair("PAD MIRROR_PAD", "x paddings")
_pair("PAD_V2=PADV2", "x paddings value", None, _pad_value_to_hal, _pad_value_to_litert)
_pair("DEPTH_TO_SPACE SPACE_TO_DEPTH", "x")
_pair("SPACE_TO_BATCH_ND", "x block paddings")
_pair("BATCH_TO_SPACE_ND", "x block crops", None, _crops_to_hal, _set(crops=[[0, 0], [0, 0]]))

for _name in ("RNN", "LSTM"):
    for _kind in ("", "UNIDIRECTIONAL_SEQUENCE_", "BIDIRECTIONAL_SEQUENCE_"):
        _pair_recurrent(_kind + _name)
