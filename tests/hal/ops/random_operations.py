"""Valid operations with random shapes, strides, paddings and quantization.

Half of the draws keep to the edges: extents of 1, extents just past a vector's width, windows and strides
larger than the image, the highest ranks, and the ends of each type's range.
"""

import random
from dataclasses import replace

import numpy as np

from nnhal.hal import Quantization
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.windows import AXES, SAME, VALID
from tests.hal.ops.lstm_cells import FEATURES, quantized_cell, random_cell

FLOATS = ("float32", "float16")
REALS = (*FLOATS, "uint8", "int8")
NUMBERS = (*REALS, "int32")
GENERATORS = {}


class Draw(random.Random):
    def __init__(self, seed, dtypes):
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.dtype = np.dtype(self.choice(dtypes))
        self.quantized = self.dtype.name in ("uint8", "int8")
        self.edgy = self.flag()

    def pick(self, usual, *edges):
        return self.choice(edges) if self.edgy and self.flag() else usual

    def extent(self, most=6):
        return self.pick(self.randint(1, most), 1, 1, 1, 2, 17, 33)

    def shape(self, rank=None, highest=4):
        rank = rank or self.pick(self.randint(1, 4), 1, min(highest, 6), self.randint(1, highest))
        shape = [self.extent() for _ in range(rank)]
        while np.prod(shape) > 2000:
            shape[self.randrange(rank)] = self.randint(1, 2)
        return shape

    def quantization(self, scale=0.02):
        limits = np.iinfo(self.dtype)
        zero_point = self.choice([limits.min, limits.max - 127, self.randint(limits.min, limits.max)])
        scale *= self.pick(1, 1, 1 / 64, 64) * 4 ** self.uniform(-1, 1)
        return Quantization(scale, self.pick(zero_point, zero_point, limits.max)).in_float32()

    def tensor(self, shape, quantization=None, low=-2, extremes=()):
        """Some elements may be `extremes`: numbers that are hard for the operator, and exact in any order."""
        if self.dtype.kind == "b":
            return Value.constant(self.numbers.random(shape) < self.choice([0.02, 0.5, 0.98]))
        if self.quantized:
            limits = np.iinfo(self.dtype)
            data, extremes = self.numbers.integers(0, 256, shape), (limits.min, limits.max)
            quantization = quantization or self.quantization()
        else:
            data = self.numbers.uniform(low, 2, shape) * (20 if self.dtype.kind == "i" else 1)
        if extremes and (share := self.pick(0, 0.3, 1)):
            data = np.where(self.numbers.random(shape) < share, self.numbers.choice(extremes, shape), data)
        return Value.constant(data.astype(self.dtype), quantization)

    def ends(self):
        """Of the range of the dtype."""
        if self.dtype.kind == "f":
            return (0.0, -0.0, np.finfo(self.dtype).min, np.finfo(self.dtype).max, np.inf, -np.inf)
        return (0, -(2**31), 2**31 - 1, 2**24 + 1, 2**24)

    def result(self, scale=0.05):
        return self.tensor([1], self.quantization(scale) if self.quantized else None)

    def flag(self):
        return self.random() < 0.5

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def image(self, channels, smallest=(1, 1), sides=None, batch=None, **keywords):
        sides = sides or [least - 1 + self.extent() for least in smallest]
        shape, nchw = [batch or self.randint(1, 2), *sides, channels], self.flag()
        x = self.tensor([shape[axis] for axis in (0, 3, 1, 2)] if nchw else shape, **keywords)
        return {"x": x, "nchw": nchw}

    def taps(self, most):
        return [self.pick(self.randint(1, most), 1, 1, 5, 7, 8, 12) for _ in "hw"]

    def window(self, spans, most_padding):
        """Strides and padding, and the least height and width of an image that the window fits."""
        window = {f"stride_{axis}": self.pick(self.randint(1, 3), 1, 2, 4, 9) for axis in "hw"}
        window["fused"] = self.pick(self.randrange(4), 0)
        if self.flag():
            padding = self.choice([SAME, VALID])
            return window | {"padding": padding}, spans if padding == VALID else (1, 1)
        smallest = []
        for span, most, sides in zip(
            spans, most_padding, (("top", "bottom"), ("left", "right")), strict=True
        ):
            pads = {f"pad_{side}": self.pick(self.randint(0, most), 0, most) for side in sides}
            window |= pads
            smallest.append(max(1, span - sum(pads.values())))
        return window, smallest

    def weights(self, shape, axis, per_channel=True):
        weights = self.tensor(shape)
        if not self.quantized:
            # As in a trained network, so that the sums stay where the tolerances are meant to apply.
            weights.data /= max(1, np.prod(shape) / shape[axis] / 16) ** 0.5
            return weights, self.tensor([shape[axis]])
        if per_channel and self.flag():
            scales = tuple(self.numbers.uniform(0.002, 0.02, shape[axis]).tolist())
            weights = Value.constant(weights.data.view(np.int8), Quantization(scales, 0, axis).in_float32())
        return weights, self.numbers.integers(-999, 999, shape[axis], np.int32)


def generator(names, dtypes):
    def define(function):
        GENERATORS.update(dict.fromkeys(names.split(), (function, dtypes)))
        return function

    return define


@generator("CONV_2D DEPTHWISE_CONV_2D GROUPED_CONV_2D", REALS)
def convolution(draw, name):
    taps, depth, factor = draw.taps(3), draw.pick(draw.randint(1, 5), 1, 9), draw.randint(1, 3)
    dilations = [1 if name == "GROUPED_CONV_2D" else draw.pick(draw.randint(1, 2), 1, 5) for _ in taps]
    extra = dict(zip(("dilation_h", "dilation_w"), dilations, strict=True))
    shape, axis, channels = [draw.randint(1, 2) * factor, *taps, depth], 0, depth
    if name == "DEPTHWISE_CONV_2D":
        shape, axis, extra = [1, *taps, depth * factor], 3, extra | {"multiplier": factor}
    elif name == "GROUPED_CONV_2D":
        channels, extra = depth * factor, {"groups": factor}
    filter, bias = draw.weights(shape, axis)
    spans = [(length - 1) * dilation + 1 for length, dilation in zip(taps, dilations, strict=True)]
    window, smallest = draw.window(spans, [draw.pick(3, 9)] * 2)
    arguments = draw.image(channels, smallest) | window | extra
    return arguments | {"filter": filter, "bias": bias}, draw.result(0.2)


@generator("TRANSPOSE_CONV_2D", REALS)
def transposed_convolution(draw, name):
    depth, units, taps = draw.randint(1, 4), draw.pick(3, 1, 9), draw.taps(4)
    filter, bias = draw.weights([units, *taps, depth], 0)
    window, _ = draw.window(taps, [2, 2])
    sides, sizes = [], []
    for length, (axis, head, tail) in zip(taps, AXES, strict=True):
        stride, side = window[f"stride_{axis}"], min(draw.extent(), 9)
        while (side - 1) * stride + length <= window.get(head, 0) + window.get(tail, 0):
            side += 1
        sides.append(side)
        last = 1 if window.get("padding") == SAME else length
        sizes.append((side - 1) * stride + last + draw.randrange(stride))
        if tail in window:
            window[tail] = draw.pick(window[tail], window[tail], 1 - stride)
    arguments = draw.image(depth, sides=sides) | window | {"filter": filter, "bias": bias}
    if "padding" in window:
        batch = arguments["x"].shape[0]
        arguments["output_shape"] = [batch, units, *sizes] if arguments["nchw"] else [batch, *sizes, units]
    return arguments, draw.result(0.2)


@generator("L2_POOL_2D", FLOATS)
@generator("AVERAGE_POOL_2D MAX_POOL_2D", REALS)
def pool(draw, name):
    taps = draw.taps(4)
    window, smallest = draw.window(taps, [length - 1 for length in taps])
    sides = None
    if draw.edgy and draw.flag():  # a window that overhangs the image on both sides, and moves
        sides = [draw.randint(4, 9) for _ in taps]
        taps = [side + draw.randint(1, 5) for side in sides]
        window = {"padding": SAME, "stride_h": draw.randint(2, 3), "stride_w": draw.randint(1, 3)}
    # No infinities: as in Android's reference, even no fused activation may clamp to the finite floats.
    extremes = [each for each in draw.ends() if np.isfinite(each) and name == "MAX_POOL_2D"]
    image = draw.image(draw.extent(4), smallest, sides, extremes=extremes)
    return image | window | {"filter_h": taps[0], "filter_w": taps[1]}, None


@generator("FULLY_CONNECTED", REALS)
def dense(draw, name):
    shape = draw.shape(draw.randint(2, 4))
    weights, bias = draw.weights(
        [draw.randint(1, 9), shape[-1] * draw.choice([1, shape[-2]])], 0, per_channel=False
    )
    return {
        "x": draw.tensor(shape),
        "weights": weights,
        "bias": bias,
        "fused": draw.randrange(4),
    }, draw.result(0.2)


@generator("BATCH_MATMUL", (*FLOATS, "int8"))
def matrices(draw, name):
    *batch, rows, depth, columns = draw.shape(draw.randint(3, 5))
    adj_x, adj_y = draw.flag(), draw.flag()
    x = draw.tensor([*batch, *[rows, depth][:: -1 if adj_x else 1]])
    y = draw.tensor([*(draw.choice([1, each]) for each in batch), *[depth, columns][:: -1 if adj_y else 1]])
    return {"x": x, "y": y, "adj_x": adj_x, "adj_y": adj_y}, draw.result(0.2)


COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"


@generator("DIV POW", FLOATS)
@generator("PRELU", REALS)
@generator("LOGICAL_AND LOGICAL_OR", ("bool",))
@generator(f"ADD SUB MUL MAXIMUM MINIMUM {COMPARISONS}", NUMBERS)
def broadcasting(draw, name):
    fuses, compares = name in ("ADD", "SUB", "MUL", "DIV"), name in COMPARISONS.split()
    shape = draw.shape(highest=4 if fuses else 8)
    extremes = draw.ends() if compares or name in ("MAXIMUM", "MINIMUM") else (0, 1, -1, 2, 0.5)
    x, y = (
        draw.tensor(
            [draw.choice([1, each, each]) for each in shape][draw.randrange(len(shape)) :], extremes=extremes
        )
        for _ in "xy"
    )
    arguments = {"x": x, "alpha" if name == "PRELU" else "y": y}
    if fuses:
        arguments["fused"] = 0 if draw.dtype == np.int32 else draw.randrange(4)
    result = draw.result(0.05 if name == "MUL" else draw.choice([0.05, 0.005, 1e-7]))
    if draw.quantized and name == "MUL":
        least = 1.01 * x.quantization.scale * y.quantization.scale
        result.quantization = replace(
            result.quantization, scale=max(result.quantization.scale, least)
        ).in_float32()
    elif draw.quantized and draw.random() < 0.3:
        y.quantization = result.quantization = x.quantization
    return arguments, None if compares else result


@generator("SELECT", NUMBERS)
def select(draw, name):
    shape, result = draw.shape(highest=8), draw.result()
    shared = draw.choice([None, result.quantization])
    x, y = (draw.tensor(shape, shared, extremes=draw.ends()) for _ in "xy")
    return {"condition": draw.numbers.random(shape) < 0.5, "x": x, "y": y}, result


@generator("EXP SIN FLOOR ELU SQRT LOG", FLOATS)
@generator("ABS NEG", (*FLOATS, "int32"))
@generator("LOGICAL_NOT", ("bool",))
@generator("RELU RELU1 RELU6 LOGISTIC TANH HARD_SWISH RSQRT", REALS)
def elementwise(draw, name):
    positive = name in ("SQRT", "RSQRT", "LOG")
    quantization = draw.quantization(draw.choice([0.001, 0.02, 1])) if draw.quantized else None
    if quantization and positive:
        quantization = Quantization(quantization.scale, np.iinfo(draw.dtype).min)
    extremes = (0, 1e-4, 1, 3, 6, 10, 100, 6e4, *[np.inf] * (draw.dtype.kind == "f"))
    extremes += () if positive else tuple(-each for each in extremes)
    shape = draw.shape(highest=4 if name.startswith(("RELU", "LOGIS", "TANH", "FLOOR")) else 8)
    x = draw.tensor(shape, quantization, 0 if positive else -2, extremes)
    alpha = {"alpha": draw.choice([1.0, 0.25, -2.0, 0.0])} if name == "ELU" else {}
    return {"x": x} | alpha, draw.result() if name in ("HARD_SWISH", "RSQRT") else None


@generator("QUANTIZE DEQUANTIZE", ("uint8", "int8"))
def conversion(draw, name):
    codes, dtype = draw.tensor(draw.shape()), np.dtype(draw.choice(FLOATS))
    if name == "DEQUANTIZE":
        if draw.flag():
            axis = draw.choice([None, draw.randrange(len(codes.shape))])
            scale = 0.5 if axis is None else tuple(draw.numbers.uniform(0.01, 1, codes.shape[axis]).tolist())
            codes = Value.constant(codes.data.view(np.int8), Quantization(scale, 0, axis).in_float32())
        return {"x": codes}, np.zeros(1, dtype)
    draw.dtype, draw.quantized = dtype, False
    return {"x": draw.tensor(codes.shape, extremes=draw.ends())}, codes


@generator("CAST", (*FLOATS, "int32", "uint8"))
def cast(draw, name):
    x = draw.tensor(draw.shape(highest=8), extremes=(*draw.ends(), 255.5, 256, -1, 65520))
    draw.dtype = np.dtype(draw.choice((*FLOATS, "int32", "uint8")[: 3 if x.dtype == np.int32 else 4]))
    draw.quantized = draw.dtype == np.uint8
    return {"x": x}, draw.result()


@generator("LOG_SOFTMAX LOCAL_RESPONSE_NORMALIZATION", FLOATS)
@generator("SOFTMAX L2_NORMALIZATION", REALS)
def normalization(draw, name):
    shape = draw.shape()
    quantization = draw.quantization(draw.choice([1e-9, 0.02, 0.02, 50])) if draw.quantized else None
    x = draw.tensor(shape, quantization, extremes=draw.choice([(0,), (0, 1e-7), (-1000, 0, 1000)]))
    extra = {} if name == "L2_NORMALIZATION" else {"beta": draw.choice([1.0, 0.5, 2.0, 2**-20])}
    if name == "LOCAL_RESPONSE_NORMALIZATION":
        extra |= {"radius": draw.randrange(8), "bias": 2.0, "alpha": 0.25}
    return {"x": x, "axis": draw.axis(shape)} | extra, None


@generator("INSTANCE_NORMALIZATION", FLOATS)
def instance_normalization(draw, name):
    return draw.image(draw.extent(4)) | {"gamma": 1.5, "beta": -0.5, "epsilon": 2**-10}, None


@generator("REDUCE_SUM REDUCE_PROD", FLOATS)
@generator("REDUCE_ALL REDUCE_ANY", ("bool",))
@generator("MEAN REDUCE_MAX REDUCE_MIN", REALS)
def reduction(draw, name):
    shape = [min(extent, 3) if name in ("REDUCE_SUM", "REDUCE_PROD") else extent for extent in draw.shape()]
    axes = [draw.axis(shape) for _ in range(draw.randint(1, 4))]
    x = draw.tensor(shape, extremes=draw.ends() if name in ("REDUCE_MAX", "REDUCE_MIN") else (0,))
    return {"x": x, "axes": axes, "keep_dims": draw.flag()}, None


@generator("ARGMAX ARGMIN TOPK_V2", NUMBERS)
def ranking(draw, name):
    x = draw.tensor([*draw.shape(highest=8)[1:], draw.choice([1, 5, 40])], extremes=draw.ends())
    if draw.pick(True, False):  # for ties
        x.data = np.floor(x.data) if draw.dtype.kind == "f" else x.data // 16
    return {"x": x} | (
        {"k": draw.randint(1, x.shape[-1])} if name == "TOPK_V2" else {"axis": draw.axis(x.shape)}
    ), None


@generator("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", REALS)
def resize(draw, name):
    size = {side: draw.pick(draw.randint(1, 16), 1, 1, draw.randint(17, 50)) for side in ("width", "height")}
    factors = {"scale_w": draw.choice([0.5, 1.25, 2.0]), "scale_h": draw.choice([0.75, 1.0, 3.0])}
    mode = draw.choice([{}, {"align_corners": True}, {"half_pixel": True}])
    target, smallest = draw.choice([(size, (1, 1)), (factors, (2, 2))])
    return draw.image(draw.extent(4), smallest) | target | mode, None


@generator("STRIDED_SLICE", REALS)
def strided_slice(draw, name):
    shape, spans, masks = draw.shape(), [], dict.fromkeys(("begin_mask", "end_mask", "shrink_mask"), 0)
    for axis, extent in enumerate(shape):
        chosen = []
        while not chosen:
            span = draw.randint(-8, 8), draw.randint(-8, 8), draw.choice([1, 1, 2, 5, -1, -2])
            begin, end = draw.random() < 0.2, draw.random() < 0.2
            chosen = range(extent)[None if begin else span[0] : None if end else span[1] : span[2]]
        spans.append(span)
        for key, bit in zip(
            masks, (begin, end, len(chosen) == 1 and span[2] > 0 and draw.flag()), strict=True
        ):
            masks[key] |= bit << axis
    return {"x": draw.tensor(shape)} | dict(
        zip(("begin", "end", "strides"), np.int32(spans).T, strict=True)
    ) | masks, None


@generator("PAD PAD_V2 MIRROR_PAD", REALS)
def padding(draw, name):
    shape = draw.shape(highest=8 if name == "MIRROR_PAD" else 4)
    extra = {
        "PAD": {},
        "PAD_V2": {"value": 7 if draw.quantized else 0.5},
        "MIRROR_PAD": {"mode": draw.randrange(2)},
    }
    widest = [extent - 1 + extra[name].get("mode", 2) for extent in shape]
    pads = [[draw.pick(draw.randint(0, most), 0, 0, most) for _ in range(2)] for most in widest]
    for axis in draw.sample(range(len(shape)), max(0, len(shape) - 3)):
        pads[axis] = [0, min(1, widest[axis])]
    return {"x": draw.tensor(shape), "paddings": pads} | extra[name], None


@generator("CONCATENATION", REALS)
def concatenation(draw, name):
    shape, result = draw.shape(), draw.result()
    axis, tensors = draw.axis(shape), []
    for _ in range(draw.randint(1, 7)):
        shape[axis] = draw.extent()
        tensors.append(draw.tensor(shape, draw.choice([None, result.quantization])))
    return {"tensors": tensors, "axis": axis}, result


@generator("PACK", NUMBERS)
def pack(draw, name):
    shape, result = draw.shape(highest=7), draw.result()
    tensors = [draw.tensor(shape, result.quantization) for _ in range(draw.randint(1, 7))]
    return {"tensors": tensors, "axis": draw.randint(0, len(shape))}, result


@generator("TRANSPOSE CHANNEL_SHUFFLE SQUEEZE", REALS)
@generator("GATHER TILE REVERSE EXPAND_DIMS SPLIT SLICE RESHAPE EMBEDDING_LOOKUP", NUMBERS)
def movement(draw, name):
    shape = draw.shape(highest=4 if name in ("TRANSPOSE", "CHANNEL_SHUFFLE", "SQUEEZE", "RESHAPE") else 7)
    axis = draw.axis(shape)
    if name == "EMBEDDING_LOOKUP":
        table = draw.tensor([*shape, draw.extent()], extremes=draw.ends())
        return {"indices": draw.numbers.integers(0, shape[0], draw.extent(), np.int32), "table": table}, None
    divisor = draw.choice([each for each in range(1, 34) if shape[axis] % each == 0])
    begin = [draw.randrange(extent) for extent in shape]
    ones = [place - len(shape) * draw.flag() for place, extent in enumerate(shape) if extent == 1]
    options = {
        "TRANSPOSE": {"perm": draw.pick(draw.sample(range(len(shape)), len(shape)), None)},
        "CHANNEL_SHUFFLE": {"groups": divisor, "axis": axis},
        "SQUEEZE": {"axes": draw.choices(ones, k=2) if ones and draw.flag() else None},
        "GATHER": {"axis": axis, "indices": draw.numbers.integers(0, shape[axis], draw.shape(2), np.int32)},
        "TILE": {"multiples": [draw.randint(1, 3 if len(shape) < 5 else 2) for _ in shape]},
        "REVERSE": {"axis": [axis]},
        "EXPAND_DIMS": {"axis": draw.axis([*shape, 1])},
        "SPLIT": {"axis": axis, "count": divisor},
        "SLICE": {
            "begin": begin,
            "size": [
                draw.randint(0, extent - start) or -1 for extent, start in zip(shape, begin, strict=True)
            ],
        },
        "RESHAPE": {"shape": draw.choice([[-1], [divisor, -1], [1, 1, -1, 1, divisor, 1, 1], shape[::-1]])},
    }
    return {"x": draw.tensor(shape, extremes=draw.ends())} | options[name], None


@generator("DEPTH_TO_SPACE SPACE_TO_DEPTH BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND", REALS)
def blocks(draw, name):
    block, sides, depth = [draw.randint(1, 3) for _ in "hw"], draw.shape(2), draw.extent(3)
    if name == "DEPTH_TO_SPACE":
        return draw.image(depth * block[0] ** 2, sides=sides) | {"block": block[0]}, None
    if name == "SPACE_TO_DEPTH":
        return draw.image(depth, sides=[side * block[0] for side in sides]) | {"block": block[0]}, None
    if name == "BATCH_TO_SPACE_ND":
        return draw.image(depth, sides=sides, batch=draw.randint(1, 2) * block[0] * block[1]) | {
            "block": block
        }, None
    heads = [draw.randrange(5) for _ in sides]
    pads = [[head, -(head + side) % step] for head, side, step in zip(heads, sides, block, strict=True)]
    return draw.image(depth, sides=sides) | {"block": block, "paddings": pads}, None


@generator("FILL", (*FLOATS, "int32"))
def fill(draw, name):
    value = draw.tensor([1], extremes=draw.ends())
    return {"shape": draw.shape(highest=8), "value": value.data[0]}, value


@generator("LSH_PROJECTION", ("float32", "int32", "uint8"))
def projection(draw, name):
    x, kind = draw.tensor(draw.shape()), draw.choice([2, 3])
    seeds = draw.numbers.random([draw.randint(1, 4), draw.pick(draw.randint(1, 8), 1, 29)], np.float32)
    weights = draw.choice([None, draw.numbers.normal(size=x.shape[0]).astype(np.float32)])
    return {"seeds": seeds, "x": x, "weights": weights, "kind": kind}, None


@generator("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN", FLOATS)
@generator("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM", FLOATS)
def recurrent(draw, name):
    steps, batch, size, aux_size = draw.randint(1, 3), *(min(draw.extent(4), 9) for _ in range(3))
    is_lstm, sides = "LSTM" in name, ("fw_", "bw_") if "BIDI" in name else ("",)
    options, leading = {"activation": draw.choice([0, 1, 2, 3, 4, 4])}, [batch]
    if "SEQUENCE" in name:
        time_major, merged = draw.flag(), len(sides) == 2 and draw.flag()
        states = len(sides) * (1 + is_lstm) * draw.flag()
        options |= {"time_major": time_major, "outputs": len(sides) - merged + states}
        options |= {"merge_outputs": merged} if len(sides) == 2 else {}
        leading = [steps, batch] if time_major else [batch, steps]
    if is_lstm:
        options |= {"cell_clip": draw.choice([0.0, 0.25]), "projection_clip": draw.choice([0.0, 0.125])}
    shapes, linked = {"x": [*leading, size]}, len(sides) == 2 and draw.flag()
    shapes |= {"aux_input": [*leading, aux_size]} if linked else {}
    for side in sides:
        if side != "bw_" or draw.pick(False, True):
            units = min(draw.extent(), 9)
            width = draw.pick(draw.randint(1, units), units + 1, units + 20)
        cell = {
            "weights": [units, size],
            "recurrent_weights": [units, units],
            "bias": [units],
            "state": [batch, units],
        }
        if is_lstm:
            variant = [each for each in FEATURES if draw.flag() and (each != "norm" or not side)]
            cell = {
                key: array.shape for key, array in random_cell(variant, 0, batch, size, units, width).items()
            }
        for key in list(cell) if linked else ():
            if key == "weights" or key.startswith("input_to_"):
                cell[f"aux_{key.removeprefix('input_')}"] = [units, aux_size]
        shapes |= {side + key: shape for key, shape in cell.items()}
    return {key: draw.tensor(shape).data / 4 for key, shape in shapes.items()} | options, None


@generator("QUANTIZED_LSTM", ("int8",))
def quantized_lstm(draw, name):
    variant = [each for each in FEATURES if draw.flag()]
    batch, size, units = (min(draw.extent(), 17) for _ in range(3))
    x, zero_point = draw.numbers.uniform(-0.9, 0.9, (batch, size)), draw.choice([0, 5, -20])
    cell = quantized_cell(
        random_cell(variant, draw.getrandbits(16), batch, size, units, draw.choice([units, draw.extent()]))
        | {"x": x},
        zero_point,
    )
    clips = {"cell_clip": draw.choice([0.0, 0.75]), "projection_clip": draw.choice([0.0, 0.5])}
    return cell | clips | {"hidden_zero_point": zero_point}, None


def random_operation(name, seed):
    """The draw, the operation's arguments, and what its outputs are like if the inputs leave that open."""
    generate, dtypes = GENERATORS[name]
    draw = Draw(f"{name} {seed}", dtypes)
    with np.errstate(all="ignore"):
        return draw, *generate(draw, name)
