"""numpy and LiteRT agree on random shapes, strides, paddings and quantization."""

import random

import numpy as np
import pytest

from nnhal.hal import ModelBuilder, Quantization
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.windows import SAME, VALID
from nnhal.server.kernels.litert import LiteRtEngine
from tests.hal.ops.harness import run
from tests.programs import compiled, engines, execute

FLOATS = ("float32", "float16")
REALS = (*FLOATS, "uint8", "int8")
NUMBERS = (*REALS, "int32")
GENERATORS = {}


class Draw(random.Random):
    def __init__(self, seed, dtypes):
        super().__init__(seed)
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.dtype = np.dtype(self.choice(dtypes))
        self.quantized = self.dtype.itemsize == 1

    def shape(self, rank=None):
        return [self.randint(1, 6) for _ in range(rank or self.randint(1, 4))]

    def quantization(self, scale=0.02):
        limits = np.iinfo(self.dtype)
        zero_point = self.choice([limits.min, limits.max - 127, self.randint(limits.min, limits.max)])
        return Quantization(scale * 4 ** self.uniform(-1, 1), zero_point).in_float32()

    def tensor(self, shape, quantization=None, low=-2):
        if self.quantized:
            codes = self.numbers.integers(0, 256, shape).astype(self.dtype)
            return Value.constant(codes, quantization or self.quantization())
        return Value.constant(
            (self.numbers.uniform(low, 2, shape) * (20 if self.dtype.kind == "i" else 1)).astype(self.dtype)
        )

    def result(self, scale=0.05):
        return self.tensor([1], self.quantization(scale) if self.quantized else None)

    def flag(self):
        return self.random() < 0.5

    def axis(self, shape):
        return self.randrange(-len(shape), len(shape))

    def image(self, channels, smallest=1):
        shape = [self.randint(1, 2), smallest + self.randrange(6), smallest + self.randrange(6), channels]
        nchw = self.flag()
        return {"x": self.tensor([shape[axis] for axis in (0, 3, 1, 2)] if nchw else shape), "nchw": nchw}

    def window(self, most_padding):
        strides = {"stride_w": self.randint(1, 3), "stride_h": self.randint(1, 3), "fused": self.randrange(4)}
        if self.flag():
            return strides | {"padding": self.choice([SAME, VALID])}
        return strides | {
            f"pad_{side}": self.randint(0, most_padding) for side in ("left", "right", "top", "bottom")
        }

    def weights(self, shape, axis, per_channel=True):
        weights = self.tensor(shape)
        if not self.quantized:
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
    taps, depth, factor = [draw.randint(1, 3), draw.randint(1, 3)], draw.randint(1, 5), draw.randint(1, 3)
    extra = {"dilation_w": draw.randint(1, 2), "dilation_h": draw.randint(1, 2)}
    shape, axis, channels = [2 * factor, *taps, depth], 0, depth
    if name == "DEPTHWISE_CONV_2D":
        shape, axis, extra = [1, *taps, depth * factor], 3, extra | {"multiplier": factor}
    elif name == "GROUPED_CONV_2D":
        channels, extra = depth * factor, {"groups": factor}
    filter, bias = draw.weights(shape, axis)
    return draw.image(channels, 5) | draw.window(3) | extra | {"filter": filter, "bias": bias}, draw.result(
        0.2
    )


@generator("TRANSPOSE_CONV_2D", REALS)
def transposed_convolution(draw, name):
    depth, taps = draw.randint(1, 4), [draw.randint(1, 4), draw.randint(1, 4)]
    filter, bias = draw.weights([3, *taps, depth], 0)
    arguments = draw.image(depth, 5) | draw.window(2) | {"filter": filter, "bias": bias}
    if padding := arguments.get("padding"):
        shape, first = list(arguments["x"].shape), 2 if arguments["nchw"] else 1
        for axis, length, stride in zip(
            (first, first + 1), taps, (arguments["stride_h"], arguments["stride_w"]), strict=True
        ):
            shape[axis] = (
                (shape[axis] - 1) * stride + (1 if padding == SAME else length) + draw.randrange(stride)
            )
        shape[1 if arguments["nchw"] else 3] = 3
        arguments["output_shape"] = shape
    return arguments, draw.result(0.2)


@generator("L2_POOL_2D", FLOATS)
@generator("AVERAGE_POOL_2D MAX_POOL_2D", REALS)
def pool(draw, name):
    taps = {"filter_w": draw.randint(1, 4), "filter_h": draw.randint(1, 4)}
    return draw.image(draw.randint(1, 4), 4) | taps | draw.window(min(taps.values()) - 1), None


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


@generator("DIV", FLOATS)
@generator("PRELU", REALS)
@generator("ADD SUB MUL MAXIMUM MINIMUM EQUAL LESS GREATER_EQUAL", NUMBERS)
def broadcasting(draw, name):
    shape = draw.shape()
    x, y = (
        draw.tensor([draw.choice([1, each, each]) for each in shape][draw.randrange(len(shape)) :])
        for _ in "xy"
    )
    arguments = {"x": x, "alpha" if name == "PRELU" else "y": y}
    if name in ("ADD", "SUB", "MUL", "DIV"):
        arguments["fused"] = 0 if draw.dtype == np.int32 else draw.randrange(4)
    compares = name in ("EQUAL", "LESS", "GREATER_EQUAL")
    return arguments, None if compares else draw.result(
        0.05 if name == "MUL" else draw.choice([0.05, 0.005, 1e-7])
    )


@generator("EXP SIN FLOOR ABS NEG ELU", FLOATS)
@generator("RELU RELU1 RELU6 LOGISTIC TANH HARD_SWISH", REALS)
def elementwise(draw, name):
    x = draw.tensor(
        draw.shape(), draw.quantization(draw.choice([0.001, 0.02, 1])) if draw.quantized else None
    )
    alpha = {"alpha": draw.choice([1.0, 0.25, -2.0])} if name == "ELU" else {}
    return {"x": x} | alpha, draw.result() if name == "HARD_SWISH" else None


@generator("LOG_SOFTMAX LOCAL_RESPONSE_NORMALIZATION", FLOATS)
@generator("SOFTMAX L2_NORMALIZATION", REALS)
def normalization(draw, name):
    shape = draw.shape()
    x = draw.tensor(shape, draw.quantization(draw.choice([1e-9, 0.02, 0.02, 50])) if draw.quantized else None)
    extra = {} if name == "L2_NORMALIZATION" else {"beta": draw.choice([1.0, 0.5, 2.0, 2**-20])}
    if name == "LOCAL_RESPONSE_NORMALIZATION":
        extra |= {"radius": draw.randrange(8), "bias": 2.0, "alpha": 0.25}
    return {"x": x, "axis": draw.axis(shape)} | extra, None


@generator("INSTANCE_NORMALIZATION", FLOATS)
def instance_normalization(draw, name):
    return draw.image(draw.randint(1, 4), 2) | {"gamma": 1.5, "beta": -0.5, "epsilon": 2**-10}, None


@generator("REDUCE_SUM REDUCE_PROD", FLOATS)
@generator("MEAN REDUCE_MAX REDUCE_MIN", REALS)
def reduction(draw, name):
    shape = [min(extent, 3) for extent in draw.shape()]
    axes = [draw.axis(shape) for _ in range(draw.randint(1, 4))]
    return {"x": draw.tensor(shape), "axes": axes, "keep_dims": draw.flag()}, None


@generator("ARGMAX ARGMIN TOPK_V2", NUMBERS)
def ranking(draw, name):
    x = draw.tensor([*draw.shape()[1:], draw.choice([1, 5, 40])])
    x.data = x.data // 1 if draw.dtype.kind == "f" else x.data // 16  # for ties
    return {"x": x} | (
        {"k": draw.randint(1, x.shape[-1])} if name == "TOPK_V2" else {"axis": draw.axis(x.shape)}
    ), None


@generator("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", REALS)
def resize(draw, name):
    size = {"width": draw.randint(1, 16), "height": draw.randint(1, 16)}
    factors = {"scale_w": draw.choice([0.5, 1.25, 2.0]), "scale_h": draw.choice([0.75, 3.0])}
    mode = draw.choice([{}, {"align_corners": True}, {"half_pixel": True}])
    return draw.image(draw.randint(1, 4), 2) | draw.choice([size, factors]) | mode, None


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
    shape = draw.shape()
    extra = {
        "PAD": {},
        "PAD_V2": {"value": 7 if draw.quantized else 0.5},
        "MIRROR_PAD": {"mode": draw.randrange(2)},
    }
    pads = [[draw.randrange(extent), draw.randrange(extent)] for extent in shape]
    return {"x": draw.tensor(shape), "paddings": pads} | extra[name], None


@generator("CONCATENATION", REALS)
def concatenation(draw, name):
    shape, result = draw.shape(), draw.result()
    tensors = [
        draw.tensor(shape, draw.choice([None, result.quantization])) for _ in range(draw.randint(1, 7))
    ]
    return {"tensors": tensors, "axis": draw.axis(shape)}, result


@generator("TRANSPOSE CHANNEL_SHUFFLE SQUEEZE GATHER TILE REVERSE EXPAND_DIMS SPLIT", REALS)
def movement(draw, name):
    shape = draw.shape()
    axis = draw.axis(shape)
    divisor = draw.choice([each for each in range(1, 7) if shape[axis] % each == 0])
    options = {
        "TRANSPOSE": {"perm": draw.sample(range(len(shape)), len(shape))},
        "CHANNEL_SHUFFLE": {"groups": divisor, "axis": axis},
        "SQUEEZE": {},
        "GATHER": {"axis": axis, "indices": draw.numbers.integers(0, shape[axis], draw.shape(2), np.int32)},
        "TILE": {"multiples": [draw.randint(1, 3) for _ in shape]},
        "REVERSE": {"axis": [axis]},
        "EXPAND_DIMS": {"axis": axis},
        "SPLIT": {"axis": axis, "count": divisor},
    }
    return {"x": draw.tensor(shape)} | options[name], None


@pytest.fixture
def refusals(monkeypatch):
    reasons, refusal = [], LiteRtEngine.refusal
    monkeypatch.setattr(
        LiteRtEngine, "refusal", lambda *given: reasons.append(refusal(*given)) or reasons[-1]
    )
    return reasons


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GENERATORS)
def test_litert_computes_what_numpy_does(name, count, refusals):
    generate, dtypes = GENERATORS[name]
    for seed in range(count):
        arguments, like = generate(Draw(f"{name} {seed}", dtypes), name)
        expected = run(name, arguments, like=like)
        for actual, wanted in zip(run(name, arguments, like=like, tuned=True), expected, strict=True):
            # The vendor suite's tolerances, except that indexes and int32 sums must be exact.
            tolerances = {
                "float32": (5 * 2**-23, 1e-5),
                "float16": (5 * 2**-10,) * 2,
                "int8": (0, 1),
                "uint8": (0, 1),
            }
            rtol, atol = tolerances.get(wanted.dtype.name, (0, 0))
            np.testing.assert_allclose(actual, wanted, rtol, atol, strict=True, err_msg=f"seed {seed}")
    assert refusals == [None] * count


def test_a_fill_too_large_to_fold():
    builder = ModelBuilder()
    model = builder.build(builder.fill([300, 300], 1.5))
    assert engines(compiled(model)) == [("litert", "FILL")]
    np.testing.assert_array_equal(execute(model)[0], np.full((300, 300), 1.5, np.float32), strict=True)
