"""What each of LiteRT's kernels takes on trust.

Given otherwise, a kernel strays out of bounds, gives a wrong result, or ends its process without saying
why. A guard turns that into an error that names the cause, or sends a valid HAL operation to numpy.
"""

import math

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.rules import broadcast_dims, checked_axis
from nnhal.hal.tflite.calls import MAX_RANK, Call, name_of
from nnhal.hal.tflite.matching import hal_inputs
from nnhal.hal.tflite.table import PAIRINGS, scales_of
from nnhal.server.kernels.litert.guards import guard, numbers, require_within
from nnhal.server.kernels.litert.tape import real

_COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_CONVOLUTIONS = "CONV_2D DEPTHWISE_CONV_2D CONV_3D"
_POOLS = "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D"
_LSTMS = "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM"
_RNNS = "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN"
_WEIGHTED = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL"
_MAX_WINDOW_CELLS = 2**27  # XNNPACK keeps a pointer for each cell under each place of a window

# Input 0, the weights and the result; or the input and the result.
_DTYPES = {
    "SOFTMAX": {"float32 float32", "float16 float16", "uint8 uint8", "int8 int8", "int16 int16"}
    | {"uint8 int16", "int8 int16"},
    "BATCH_MATMUL": {"float32 float32 float32", "float16 float16 float16", "float32 int8 float32"}
    | {"int8 int8 int8", "int8 int8 int32", "int16 int16 int16", "int16 int8 int16"},
    "FULLY_CONNECTED": {"float32 float32 float32", "float16 float16 float16", "float32 float16 float32"}
    | {"float32 int8 float32", "float32 uint8 float32", "uint8 uint8 uint8", "uint8 uint8 int16"}
    | {"int8 int8 int8", "int8 int8 int16", "int16 int8 int16", "int16 int16 int16"},
}


def _operands(call: Call) -> list[Value]:
    return [value for value in (*call.inputs, *call.outputs) if value]


def _is_narrow(value: Value) -> bool:
    return value.dtype.kind in "iu" and value.dtype.itemsize <= 2


def _require_quantized(*values: Value) -> None:
    for value in values:
        if _is_narrow(value) and not value.quantization:
            raise invalid(f"{value.info} must be quantized")


def _require_dtypes(values: list[Value | None], *dtypes: str) -> None:
    for value in values:
        if value and name_of(value.dtype) not in dtypes:
            raise invalid(f"expected {' or '.join(dtypes)}, got {value.info}")


@guard(f"{_WEIGHTED} {_LSTMS} {_RNNS} SVDF SOFTMAX LOG_SOFTMAX LOG SQRT RSQRT EXP SQUARED_DIFFERENCE")
@guard("LOGISTIC TANH ELU GELU HARD_SWISH LEAKY_RELU PRELU L2_NORMALIZATION TFLite_Detection_PostProcess")
def _quantized(call: Call) -> None:
    _require_quantized(*_operands(call))


@guard(" ".join(_DTYPES))
def _dtypes(call: Call) -> None:
    given = " ".join(name_of(value.dtype) for value in (*filter(None, call.inputs[:2]), call.outputs[0]))
    require(given in _DTYPES[call.builtin.name], f"it has no kernel for {given}")


@guard("ADD SUB SQUARED_DIFFERENCE")
def _rescaled_sum(call: Call) -> None:
    x, y, output = operands = _operands(call)
    plain_sum = (
        call.builtin.name == "ADD" and x.dtype == np.int16 and not any(each.quantization for each in operands)
    )
    if not _is_narrow(x) or plain_sum:
        return
    _require_quantized(*operands)
    widest = 2 * max(scales_of(x)[0], scales_of(y)[0])
    if call.builtin.name == "SQUARED_DIFFERENCE":
        factor = widest**2 / 2**14 / scales_of(output)[0]
    else:
        factor = widest / 2 ** (15 if x.dtype == np.int16 else 20) / scales_of(output)[0]
    require(factor < 0.999, "the output's scale is too small for the inputs'")
    if x.dtype == np.int16 and call.options.get("pot_scale_int16"):
        powers_of_two = all(abs(math.remainder(math.log2(scales_of(each)[0]), 1)) < 2e-3 for each in operands)
        require(
            not powers_of_two or x.dims == y.dims, "with scales that are powers of two it cannot broadcast"
        )


@guard(_COMPARISONS)
def _compared_scales(call: Call) -> None:
    if call[0].dtype.itemsize == 1 and _is_narrow(call[0]):
        _require_quantized(call[0], call[1])
        require(max(scales_of(call[0]) + scales_of(call[1])) < 0.999, "scales must be below 1")


@guard("DIV FLOOR_DIV FLOOR_MOD")
def _division(call: Call) -> None:
    """The kernels report a zero divisor obscurely, and trap on an overflow."""
    if call[1].dtype.kind == "i" and call[1].dtype.itemsize >= 4:
        divisor, lowest = call[1].array, np.iinfo(call[1].dtype).min
        require(divisor.all(), "division by zero")
        if (divisor == -1).any() and (call[0].array == lowest).any():
            overflows = (divisor == -1) & (call[0].array == lowest)
            require(not overflows.any(), f"{lowest} divided by -1 overflows")


@guard("STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_AND")
@guard("STABLEHLO_SHIFT_LEFT ATAN2 ADD_N")
def _equal_shapes(call: Call) -> None:
    require(len({value.dims for value in call.inputs if value}) == 1, "its inputs must have one shape")


@guard("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION REVERSE_V2 MATRIX_DIAG CUMSUM TOPK_V2 ARG_MAX ARG_MIN")
def _has_an_axis(call: Call) -> None:
    require(call[0].dims, "input 0 may not be a scalar")


@guard("MATRIX_DIAG MATRIX_SET_DIAG")
def _diagonal_dtypes(call: Call) -> None:
    """Any other is taken for float32."""
    _require_dtypes([call[0]], "float32", "int64", "int32", "int16", "int8", "uint8")


@guard("REVERSE_V2 TRANSPOSE STRIDED_SLICE")
def _names_an_axis(call: Call) -> None:
    require(all(call[1].dims), "input 1 may not be empty")


@guard(
    f"{_WEIGHTED} {_POOLS} {_LSTMS} {_RNNS} SVDF CONV_3D CONV_3D_TRANSPOSE LSH_PROJECTION RFFT2D MULTINOMIAL"
)
@guard("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SOFTMAX LOG_SOFTMAX TFLite_Detection_PostProcess")
@guard("REVERSE_SEQUENCE")
def _not_empty(call: Call) -> None:
    for value in filter(None, call.inputs):
        if 0 in value.dims:
            raise invalid(f"it cannot take the empty {value.info}")


@guard(f"{_CONVOLUTIONS} {_POOLS}")
def _window(call: Call) -> None:
    options, pooling = call.options, len(call.inputs) == 1
    taps = options["filter_width"] * options["filter_height"] if pooling else math.prod(call[1].dims[1:3])
    stops = math.prod(
        -(-size // options[f"stride_{axis}"]) for size, axis in zip(call[0].dims[1:3], "hw", strict=True)
    )
    if options["padding"] == 0 or not pooling:
        require(
            stops * taps <= _MAX_WINDOW_CELLS, f"a window of {taps:,} cells at {stops:,} places is too much"
        )


@guard("RESHAPE")
def _new_shape(call: Call) -> None:
    require(call[1].dims[0] <= MAX_RANK, f"a shape has at most {MAX_RANK} extents")


@guard("TRANSPOSE")
def _permutation(call: Call) -> None:
    rank = len(call[0].dims)
    order = numbers(call[1], rank, lowest=-rank)
    require({checked_axis(axis, rank) for axis in order} == set(range(rank)), f"{order} is not a permutation")


@guard("BROADCAST_ARGS")
def _broadcastable(call: Call) -> None:
    broadcast_dims(tuple(numbers(call[0])), tuple(numbers(call[1])))


@guard("SPLIT SPLIT_V")
def _parts(call: Call) -> None:
    require(call.options["num_splits"] == len(call.outputs), "num_splits must be the number of outputs")
    numbers(call[0 if call.builtin.name == "SPLIT" else 2], 1, lowest=-MAX_RANK)
    if call.builtin.name == "SPLIT_V":
        require_within("sizes", call[1].array, -1, max(call[0].dims, default=0))


@guard("SLICE")
def _slice(call: Call) -> None:
    dims = call[0].dims
    begin, size = numbers(call[1], len(dims)), numbers(call[2], len(dims), lowest=-1)
    inside = all(
        start + max(length, 0) <= extent for start, length, extent in zip(begin, size, dims, strict=True)
    )
    require(inside, f"a slice of size {size} from {begin} does not fit {list(dims)}")


@guard("STRIDED_SLICE")
def _offset_lengths(call: Call) -> None:
    """With `offset`, `end` is read as the model loads, even if it has no data, and masks overrun."""
    if call.options["offset"]:
        require(call[2].data is not None, "with offset, end must be a constant")
        require(not (call.options["begin_mask"] or call.options["end_mask"]), "offsets take no masks")


@guard("STRIDED_SLICE")
def _strided_slice(call: Call) -> None:
    """A shrunk axis is read at `begin`, unchecked."""
    options, dims, [count] = call.options, call[0].dims, call[1].dims
    require(call[2].dims == call[3].dims == (count,), "begin, end and strides must have one length")
    require(
        all(0 <= options[name] < 1 << count for name in ("ellipsis_mask", "new_axis_mask")),
        "a mask is too wide",
    )
    ellipsis, added = options["ellipsis_mask"], options["new_axis_mask"] & ~options["ellipsis_mask"]
    spare = len(dims) - (count - added.bit_count() - ellipsis.bit_count())
    require(ellipsis.bit_count() <= 1 and spare >= 0, f"it indexes more axes than {call[0].info} has")
    require(0 <= options["shrink_axis_mask"] < 1 << count, "a mask is too wide")
    require(not options["shrink_axis_mask"] & (ellipsis | added), "only an indexed axis can shrink")
    axis = 0
    for entry, stride in enumerate(numbers(call[3], lowest=-(2**30))):
        require(0 < abs(stride) <= 2**30, f"a stride cannot be {stride}")
        if options["shrink_axis_mask"] >> entry & 1:
            start = 0 if options["begin_mask"] >> entry & 1 else call[1].array[entry]
            require(stride > 0 and -dims[axis] <= start < dims[axis], f"index {start} is outside axis {axis}")
        axis += spare if ellipsis >> entry & 1 else not added >> entry & 1
    if options["offset"]:  # `end` then counts from `begin`, and is not clamped
        require(not ellipsis | added and min(numbers(call[3])) > 0, "offsets go forward, along existing axes")
        spans = zip(numbers(call[1]), numbers(call[2]), dims, strict=False)
        require(all(start + length <= extent for start, length, extent in spans), "an offset is out of range")


@guard("MATRIX_SET_DIAG")
def _diagonal(call: Call) -> None:
    dims = call[0].dims
    require(len(dims) >= 2 and call[1].dims == (*dims[:-2], min(dims[-2:])), "the diagonal does not fit")


@guard("EMBEDDING_LOOKUP")
def _rows(call: Call) -> None:
    table, output = call[1], call.outputs[0]
    dequantizes = table.quantization and table.dtype.itemsize == 1 and output.dtype == np.float32
    require(dequantizes or table.dtype == output.dtype, f"rows of {table.dtype} cannot become {output.dtype}")


@guard("EMBEDDING_LOOKUP_SPARSE SPARSE_TO_DENSE")
def _sparse_indexes(call: Call) -> None:
    position = call.builtin.name == "EMBEDDING_LOOKUP_SPARSE"
    indexes, shape = call[position].array, numbers(call[position + 1])
    require(
        shape and (indexes.shape[1:] or (1,)) == (len(shape),),
        f"indexes {call[position].info} do not fit {shape}",
    )
    require(((indexes >= 0) & (indexes < shape)).all(), f"an index is outside {shape}")


@guard("SCATTER_ND")
def _scattered_indexes(call: Call) -> None:
    indexes, shape = call[0].array, numbers(call[2])
    require(
        indexes.ndim and 0 < indexes.shape[-1] <= len(shape), f"indexes {call[0].info} do not fit {shape}"
    )
    require(((indexes >= 0) & (indexes < shape[: indexes.shape[-1]])).all(), f"an index is outside {shape}")


@guard("REVERSE_SEQUENCE")
def _lengths(call: Call) -> None:
    require_within("lengths", call[1].array, 0, max(call[0].dims, default=0))


@guard("SVDF")
def _svdf_dtypes(call: Call) -> None:
    x, features, times, bias, state = call.inputs
    if call[0].dtype == np.float32:
        _require_dtypes([bias, state], "float32")
        _require_dtypes([features], "float32", "int8", "uint8")
        _require_dtypes([times], name_of(call[1].dtype))
    else:
        _require_dtypes([x, features], "int8")
        _require_dtypes([times, state], "int16")
        _require_dtypes([bias], "int32")


def _check_recurrent_sizes(call: Call, operands: dict[str, Value]) -> None:
    """The kernels use one size where another is meant."""
    cells = {value.dims for key, value in operands.items() if key.endswith("recurrent_to_output")}
    require(len(cells) <= 1, "both directions must have one size")
    require(all(size <= units for units, size in cells), "the output may not be longer than the cell state")
    time_major = call.options.get("time_major")
    if cells and call.options.get("merge_outputs") and not time_major:
        require(call[0].dims[0] == 1, "a batch of merged outputs must be time-major")
    if time_major and "fw_aux_weights" in operands:
        require(operands["aux_input"].dims == operands["x"].dims, "aux_input must have the input's shape")


@guard(f"{_RNNS} {_LSTMS}")
def _recurrent(call: Call) -> None:
    """Whatever their dtypes, the operands have the shapes that the HAL's float operation asks for."""
    name = call.builtin.name
    operator, pairing = find_operator(name), PAIRINGS[name]
    floats = Call(call.builtin, [value and real(value.dims) for value in call.inputs], [], call.options)
    for value in filter(None, floats.inputs):
        value.data = np.broadcast_to(np.float32(0), value.dims)  # so that none can still be omitted
    outputs = [real(None) for _ in range(len(call.outputs) + (name == "LSTM"))]
    operator.infer(operator.node(hal_inputs(pairing, pairing.arguments_of(floats)), outputs))

    by_name = {key: value for key, value in zip(pairing.inputs, call.inputs, strict=False) if value}
    _check_recurrent_sizes(call, by_name)
    matrices = [key for key in by_name if "_to_" in key or key.endswith(("weights", "projection"))]
    if call[0].dtype == np.float32:
        _require_dtypes([call[2]], "float32", "int8", "uint8")
        for key, value in by_name.items():
            _require_dtypes([value], name_of(call[2].dtype) if key in matrices else "float32")
        return
    require(len(call.intermediates) == 5, "an integer LSTM needs 5 intermediates")
    normalized = "forget_norm" in by_name
    require(
        all(each.quantization for each in call.intermediates[0 if normalized else 4 :]), "they need scales"
    )
    _require_dtypes([call[0], by_name["output_state"]], "int8")
    for key, value in by_name.items():
        if key not in ("x", "output_state"):
            wide = key.startswith("cell_to") or key not in matrices
            _require_dtypes([value], "int32" if key.endswith("bias") else "int16" if wide else "int8")
            require(value.data is not None or key == "cell_state", f"{key} must be a constant")


@guard("TFLite_Detection_PostProcess")
def _detection(call: Call) -> None:
    options, (_, boxes, _) = call.options, call[0].dims
    require(call[2].dims == (boxes, 4), f"expected an anchor for each of {boxes} boxes, got {call[2].info}")
    require(
        options["max_classes_per_detection"] <= options["num_classes"], "it reports more classes than exist"
    )
