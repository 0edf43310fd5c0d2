"""The HAL operators, and the forms of them, that take more than one LiteRT operator."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.convolution import transposed_slides
from nnhal.hal.ops.lstm import GATES
from nnhal.hal.ops.rules import checked_axes, checked_axis
from nnhal.hal.ops.windows import SAME, VALID, Slide, slides
from nnhal.hal.tensor import Quantization, Shape, TensorInfo
from nnhal.hal.tflite.calls import call, constant, like
from nnhal.hal.tflite.table import PAIRINGS, Arguments
from nnhal.server.kernels.litert.tape import Tape, is_quantized, permuted, real, twin_of

Recipe: TypeAlias = Callable[[Tape, str, Arguments, Sequence[Value]], None]

RECIPES: dict[str, Recipe] = {}
_SWAP_HEIGHT_AND_WIDTH = (0, 2, 1, 3)


def _recipe(names: str) -> Callable[[Recipe], Recipe]:
    def define(recipe: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names.split(), recipe))
        return recipe

    return define


def _rank(value: Value) -> int:
    return len(value.shape or ())


@_recipe("ADD SUB MUL DIV POW MAXIMUM MINIMUM")
def _broadcasting(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """Between quantized tensors XNNPACK makes a table of one constant number, and forgets its rank."""
    keys = PAIRINGS[name].inputs
    for key, other in (keys, keys[::-1]):
        value, missing = arguments[key], _rank(outputs[0]) - _rank(arguments[key])
        if missing and value.data is None and set(arguments[other].shape) == {1}:
            arguments = arguments | {key: tape.reshape(value, like(value, (1,) * missing + value.dims))}
    tape.paired(name, arguments, outputs)


@_recipe("PRELU")
def _prelu(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """LiteRT broadcasts only alpha."""
    x, shape = arguments["x"], outputs[0].shape
    if x.shape != shape:
        x = tape.put("BROADCAST_TO", [x, constant(outputs[0].dims)], like(x, shape))
    tape.paired(name, arguments | {"x": x}, outputs)


@_recipe("RSQRT")
def _reciprocal_root(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """XNNPACK refines an estimate, which for 0 and for infinity gives NaN."""
    root = tape.map("SQRT", tape.dequantized(arguments)["x"])
    tape.put_real("DIV", [constant(1, np.float32), root], outputs[0])


@_recipe("FULLY_CONNECTED")
def _weighted(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """Per-channel weights need int8 data, and asymmetric ones uint8. Either is the other, shifted by 128."""
    x, key = arguments["x"], "filter" if "filter" in arguments else "weights"
    weights = arguments[key]
    if x.dtype == weights.dtype and not (x.dtype == np.int8 and weights.quantization.zero_point):
        tape.paired(name, arguments, outputs)
        return
    flipped = {"x": tape.flipped(x), key: tape.flipped(weights) if x.dtype == weights.dtype else weights}
    result = twin_of(outputs[0])
    tape.paired(name, arguments | flipped, [result])
    tape.put("QUANTIZE", [result], outputs[0])


def _implicit_padding(travel: Sequence[Slide]) -> int | None:
    """SAME or VALID, if either makes the same stops."""

    def is_same(slide: Slide) -> bool:
        count = -(-slide.size // slide.stride)
        return (slide.count, slide.before) == (
            count,
            max(0, (count - 1) * slide.stride + slide.span - slide.size) // 2,
        )

    if all(each.before == 0 and each.count == (each.size - each.span) // each.stride + 1 for each in travel):
        return VALID
    return SAME if all(map(is_same, travel)) else None


def _padded(tape: Tape, x: Value, travel: Sequence[Slide], value: float | None = None) -> Value:
    pads = [(0, 0), *((each.before, each.after) for each in travel), (0, 0)]
    result = like(x, tuple(extent + sum(pad) for extent, pad in zip(x.dims, pads, strict=True)))
    require(math.prod(result.dims) <= 16 * math.prod(x.dims) + 2**16, "its padding dwarfs the image")
    if value is None:
        return tape.put("PAD", [x, constant(pads)], result)
    return tape.put("PADV2", [x, constant(pads), constant(value, x.dtype, x.quantization)], result)


@_recipe("CONV_2D DEPTHWISE_CONV_2D GROUPED_CONV_2D")
def _convolution(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    if arguments["padding"] is None:
        x = arguments["x"]
        travel = slides(x.dims[1:3], arguments["filter"].dims[1:3], arguments)
        padding = _implicit_padding(travel)
        arguments = arguments | {"padding": padding or VALID, "x": x if padding else _padded(tape, x, travel)}
    _weighted(tape, name, arguments, outputs)


@_recipe("TRANSPOSE_CONV_2D")
def _transposed_convolution(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    [output], padding = outputs, arguments["padding"]
    if padding is None:
        travel = transposed_slides(arguments["x"].dims[1:3], arguments["filter"].dims[1:3], None, arguments)
        padding = _implicit_padding(travel)
    if padding:
        _weighted(tape, name, arguments | {"padding": padding, "output_shape": output.dims}, outputs)
        return
    require(all(-each.after < each.stride for each in travel), "its negative padding exceeds the stride")
    sizes = [each.before + each.size + max(each.after, 0) for each in travel]
    require(math.prod(sizes) <= 16 * math.prod(output.dims[1:3]) + 2**10, "its padding dwarfs the image")
    whole = like(output, (output.dims[0], *sizes, output.dims[3]))
    _weighted(tape, name, arguments | {"padding": VALID, "output_shape": whole.dims}, [whole])
    begin = constant([0, *(each.before for each in travel), 0])
    tape.put("SLICE", [whole, begin, constant(output.dims)], output)


def may_lose_cells(pool: Arguments) -> bool:
    """XNNPACK's float mean does, where a window overhangs both the top and the bottom."""
    _, height, _, _ = _image_shape(pool["x"])
    return bool(pool["x"].dtype.kind == "f" and pool["padding"] == SAME and pool["filter_h"] > (height or 1))


def _image_shape(image: Value) -> Shape:
    return image.shape or (None,) * 4


def _average_each_axis(tape: Tape, arguments: Arguments, output: Value) -> None:
    """The mean of each row's mean, in windows one cell tall. It needs no extent to be known."""

    def along_width(x: Value, axis: str, width: int | None, fused: int) -> Value:
        batch, height, _, channels = _image_shape(x)
        window = {"filter_w": arguments[f"filter_{axis}"], "stride_w": arguments[f"stride_{axis}"]}
        window |= {"filter_h": 1, "stride_h": 1, "padding": SAME, "fused": fused}
        means = real((batch, height, width, channels))
        tape.paired("AVERAGE_POOL_2D", window | {"x": x}, [means])
        return means

    _, height, width, _ = _image_shape(output)
    columns = tape.transpose(along_width(arguments["x"], "w", width, 0), _SWAP_HEIGHT_AND_WIDTH)
    tape.transpose(along_width(columns, "h", height, arguments["fused"]), _SWAP_HEIGHT_AND_WIDTH, output)


@_recipe("MAX_POOL_2D AVERAGE_POOL_2D L2_POOL_2D")
def _pool(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    x, [output], padding = arguments["x"], outputs, arguments["padding"]
    if padding is None:
        travel = slides(x.dims[1:3], (arguments["filter_h"], arguments["filter_w"]), arguments)
        padding = _implicit_padding(travel)
    if name == "AVERAGE_POOL_2D" and may_lose_cells(arguments | {"padding": padding}):
        _average_each_axis(tape, arguments, output)
    elif padding:
        tape.paired(name, arguments | {"padding": padding}, outputs)
    elif name == "MAX_POOL_2D":
        lowest = np.iinfo(x.dtype).min if is_quantized(x) else -np.inf
        tape.paired(name, arguments | {"padding": VALID, "x": _padded(tape, x, travel, lowest)}, outputs)
    else:  # Padding counts in LiteRT's mean once it is in the image, so the mean is scaled back up.
        x, diluted = tape.dequantized({"x": x})["x"], real(output.shape)
        tape.paired(
            name, arguments | {"padding": VALID, "x": _padded(tape, x, travel), "fused": 0}, [diluted]
        )
        ratios = np.outer(*(each.taps / (1 + np.diff(each.bounds(), axis=0)) for each in travel))[..., None]
        factors = constant(np.sqrt(ratios) if name == "L2_POOL_2D" else ratios, np.float32)
        tape.put_real("MUL", [diluted, factors], output, fused_activation_function=arguments["fused"])


@_recipe("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION LOCAL_RESPONSE_NORMALIZATION")
def _along_axis(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """LiteRT normalizes along the last axis."""
    x, [output] = arguments["x"], outputs
    order, axis = list(range(_rank(x))), checked_axis(arguments["axis"], _rank(x))
    if axis != order[-1]:
        order[axis], order[-1] = order[-1], axis
        result = permuted(output, order)
        _along_axis(tape, name, arguments | {"x": tape.transpose(x, order), "axis": -1}, [result])
        tape.transpose(result, order, output)
    elif name == "LOG_SOFTMAX" and arguments["beta"] != 1:
        tape.put(name, [tape.map("MUL", x, arguments["beta"])], output)
    elif name == "LOCAL_RESPONSE_NORMALIZATION" and _rank(x) != 4:
        shape = (1,) * (4 - _rank(x)) + x.dims
        result = like(output, shape)
        tape.paired(name, arguments | {"x": tape.reshape(x, like(x, shape))}, [result])
        tape.reshape(result, output)
    else:
        tape.paired(name, arguments, outputs)


@_recipe("INSTANCE_NORMALIZATION")
def _instance_normalization(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    def mean(value: Value) -> Value:
        batch, _, _, channels = value.dims
        return tape.put("MEAN", [value, constant([1, 2])], real((batch, 1, 1, channels)), keep_dims=True)

    centered = tape.map("SUB", arguments["x"], mean(arguments["x"]))
    deviation = tape.map("SQRT", tape.map("ADD", mean(tape.map("SQUARE", centered)), arguments["epsilon"]))
    gain = tape.put("DIV", [constant(arguments["gamma"], np.float32), deviation], real(deviation.shape))
    tape.put("ADD", [tape.map("MUL", centered, gain), constant(arguments["beta"], np.float32)], outputs[0])


@_recipe("ELU")
def _elu(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    x, alpha = arguments["x"], arguments["alpha"]
    if alpha == 1:
        tape.paired(name, arguments, outputs)
    else:
        below = tape.map("MUL", tape.map("ELU", tape.map("MINIMUM", x, 0)), alpha)
        tape.put("ADD", [tape.map("RELU", x), below], outputs[0])


def _dropping(tape: Tape, name: str, arguments: Arguments, output: Value, axes: int) -> None:
    """With every axis dropped LiteRT gives a scalar, and the HAL a vector of one."""
    if axes < _rank(arguments["x"]):
        tape.paired(name, arguments, [output])
    else:
        scalar = like(output, ())
        tape.paired(name, arguments, [scalar])
        tape.reshape(scalar, output)


@_recipe("MEAN REDUCE_SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY")
def _reduction(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    keep, axes = arguments["keep_dims"] > 0, sorted(checked_axes(arguments["axes"], _rank(arguments["x"])))
    _dropping(tape, name, arguments | {"keep_dims": keep, "axes": axes}, outputs[0], 0 if keep else len(axes))


@_recipe("ARGMAX ARGMIN")
def _extreme(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    _dropping(tape, name, arguments, outputs[0], 1)


@_recipe("STRIDED_SLICE")
def _strided_slice(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """LiteRT reads a shrunk axis at `begin` whatever the mask, and does not clamp it."""
    x, every_axis = arguments["x"], (1 << _rank(arguments["x"])) - 1
    masks = {key: arguments[key] & every_axis for key in ("begin_mask", "end_mask", "shrink_mask")}
    begin = arguments["begin"].array.tolist()
    for axis, start in enumerate(begin):
        if masks["shrink_mask"] >> axis & 1:
            begin[axis] = (
                0 if masks["begin_mask"] >> axis & 1 else slice(start, None).indices(x.dims[axis])[0]
            )
    _dropping(tape, name, arguments | masks | {"begin": begin}, outputs[0], masks["shrink_mask"].bit_count())


@_recipe("SQUEEZE")
def _squeeze(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    if outputs[0].shape == (1,):
        tape.reshape(arguments["x"], outputs[0])
    else:
        tape.paired(name, arguments, outputs)


@_recipe("TRANSPOSE")
def _transpose(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    perm = arguments["perm"] or range(_rank(arguments["x"]))[::-1]
    tape.paired(name, arguments | {"perm": perm}, outputs)


@_recipe("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    if arguments["height"] is None:
        arguments = arguments | {"height": outputs[0].dims[1], "width": outputs[0].dims[2]}
    tape.paired(name, arguments, outputs)


@_recipe("CHANNEL_SHUFFLE")
def _channel_shuffle(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    x, groups = arguments["x"], arguments["groups"]
    axis = checked_axis(arguments["axis"], _rank(x))
    shape = (math.prod(x.dims[:axis]), groups, x.dims[axis] // groups, math.prod(x.dims[axis + 1 :]))
    tape.reshape(tape.transpose(tape.reshape(x, like(x, shape)), (0, 2, 1, 3)), outputs[0])


@_recipe("TOPK_V2")
def _top_k(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """Of equals the HAL puts the later first, and LiteRT the earlier. So LiteRT gets each row backwards."""
    x, (values, indices) = arguments["x"], outputs
    backwards = tape.put("REVERSE_V2", [x, constant([_rank(x) - 1])], like(x, x.shape))
    from_end = like(indices, indices.shape)
    tape.calls.append(call(name, [backwards, constant(arguments["k"])], values, from_end))
    tape.put("SUB", [constant(x.dims[-1] - 1), from_end], indices)


@_recipe("LSH_PROJECTION")
def _projection(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    kinds = {2: 2, 3: 1}
    require(arguments["kind"] in kinds, "LiteRT lacks the deprecated sparse kind")
    inputs = [arguments["seeds"], arguments["x"], *filter(None, [arguments["weights"]])]
    tape.put(name, inputs, outputs[0], type=kinds[arguments["kind"]])


def _require_activation(name: str, arguments: Arguments) -> None:
    require(
        "LSTM" not in name or arguments["activation"], "without an activation LiteRT skips the cell state"
    )


@_recipe("RNN LSTM")
def _one_step(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """The HAL gives the state and then the output, and before both, an LSTM's scratch space."""
    _require_activation(name, arguments)
    *states, output = outputs[name == "LSTM" :]
    tape.paired(name, arguments, [output, *states])
    if name == "LSTM":
        tape.put("FILL", [constant(outputs[0].dims), constant(0, np.float32)], outputs[0])


@_recipe("QUANTIZED_LSTM")
def _quantized_lstm(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    output_state, cell_state, output = outputs
    require(
        not arguments["cell_to_output"] or cell_state.dims == output.dims,
        "LiteRT takes the peepholes to be as long as the output",
    )
    require(
        not (arguments["projection"] and arguments["projection_clip"])
        or not arguments["output_state"].quantization.zero_point,
        "LiteRT clips the projection about the stored 0, not the real one",
    )
    step = PAIRINGS["LSTM"].call_of(arguments | {"activation": 4}, [output, output_state, cell_state])
    scales = [Quantization(arguments[f"{gate}_scale"] or 1.0) for gate in GATES]
    hidden = Quantization(arguments["hidden_scale"], arguments["hidden_zero_point"])
    step.intermediates = [
        *(TensorInfo(shape=(0,), dtype=cell_state.dtype, quantization=scale) for scale in scales),
        TensorInfo(shape=(0,), dtype=output.dtype, quantization=hidden),
    ]
    tape.calls.append(step)


@_recipe("UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN")
@_recipe("UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM")
def _sequence(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    """The HAL's state outputs are optional."""
    _require_activation(name, arguments)
    pairing = PAIRINGS[name]
    if "LSTM" in name and arguments.get("merge_outputs") and not arguments["time_major"]:
        # LiteRT would look for each sequence's state at the merged output's stride.
        merged, *last_states = outputs
        halves = [
            like(merged, (*merged.dims[:2], arguments[f"{side}_output_state"].dims[1]))
            for side in ("fw", "bw")
        ]
        _sequence(tape, name, arguments | {"merge_outputs": False}, [*halves, *last_states])
        tape.put("CONCATENATION", [*halves], merged, axis=2)
        return
    if len(outputs) <= len(pairing.builtin.outputs):
        states = (arguments[pairing.inputs[position]] for position in pairing.builtin.states)
        outputs = [*outputs, *(like(state, state.shape) for state in states)]
    tape.paired(name, arguments, outputs)
