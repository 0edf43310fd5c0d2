"""A realistic use of every HAL operation, and the same with `n` times the work."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal import Model, ModelBuilder, OperandType, Quantization
from nnhal.hal.graph.arguments import infer_shapes, make_node
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Value
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.lstm import GATES
from nnhal.hal.tensor import Array

Arguments: TypeAlias = dict[str, Any]

_rng = np.random.default_rng(0)
_FED = "fed"
_MAP = (56, 56, 64)  # a feature map from early in a ResNet
_UNITS = 256
_STEP = Quantization(0.05)


def fed(array: Array, quantization: Quantization | None = None) -> Value:
    """An input of the model. Everything else is a constant."""
    return replace(Value.constant(array, quantization and quantization.in_float32()), name=_FED)


def normal(*shape: int) -> Array:
    return _rng.standard_normal(shape, np.float32)


def uniform(*shape: int) -> Array:
    return _rng.random(shape, np.float32)


def weights(*shape: int) -> Array:
    return np.asarray(normal(*shape) / shape[-1] ** 0.5)


def integers(low: int, high: int, *shape: int, dtype: str = "int32") -> Array:
    return _rng.integers(low, high, shape).astype(dtype)


def maps(n: int) -> Value:
    return fed(normal(n, *_MAP))


def masks(n: int) -> Value:
    return fed(normal(n, *_MAP) > 0)


def codes(*shape: int) -> Value:
    return fed(integers(-128, 128, *shape, dtype="int8"), _STEP)


def boxes(*shape: int, size: float = 800) -> Array:
    corner = uniform(*shape, 2) * 0.7
    return np.concatenate([corner, corner + 0.03 + uniform(*shape, 2) * 0.25], axis=-1) * size


def _convolution(x: Value, *filter_shape: int, channels: int = 64) -> Arguments:
    if x.quantization:
        filter = Value.constant(integers(-127, 128, *filter_shape, dtype="int8"), Quantization(2**-11))
        return {
            "x": x,
            "filter": filter,
            "bias": integers(-99, 99, channels),
            "padding": 1,
            "quantization": _STEP,
        }
    return {"x": x, "filter": weights(*filter_shape), "bias": normal(channels), "padding": 1}


def _rnn(batch: int, prefix: str = "") -> Arguments:
    matrices = {prefix + name: weights(_UNITS, _UNITS) for name in ("weights", "recurrent_weights")}
    return matrices | {f"{prefix}bias": normal(_UNITS), f"{prefix}state": fed(normal(batch, _UNITS))}


def _gates(prefix: str, matrix: Callable[[], Any], bias: Any) -> Arguments:
    matrices = {
        f"{prefix}{source}_to_{gate}": matrix() for source in ("input", "recurrent") for gate in GATES
    }
    return matrices | {f"{prefix}{gate}_bias": bias for gate in GATES}


def _lstm(batch: int, prefix: str = "") -> Arguments:
    states = {f"{prefix}{name}_state": fed(normal(batch, _UNITS)) for name in ("output", "cell")}
    return _gates(prefix, lambda: weights(_UNITS, _UNITS), normal(_UNITS)) | states


def _integer_lstm(batch: int, dtype: str, zero_point: int) -> Arguments:
    def stored(*shape: int) -> Array:
        return integers(zero_point - 127, zero_point + 128, *shape, dtype=dtype)

    def matrix() -> Value:
        value = Value.constant(stored(_UNITS, _UNITS), Quantization(2**-10, zero_point))
        return value if zero_point else replace(value, type=OperandType.TENSOR_QUANT8_SYMM)

    unit = Quantization(1 / 128, zero_point)
    return _gates("", matrix, integers(-999, 999, _UNITS)) | {
        "x": fed(stored(batch, _UNITS), unit),
        "output_state": fed(stored(batch, _UNITS), unit),
        "cell_state": fed(integers(-4000, 4000, batch, _UNITS, dtype="int16"), Quantization(2**-11)),
    }


def _regions(n: int) -> Arguments:
    placed = {"boxes": fed(boxes(30 * n)), "batch_indexes": np.zeros(30 * n, np.int32)}
    bins = {"output_height": 7, "output_width": 7, "height_stride": 16, "width_stride": 16}
    return {"x": fed(normal(1, 50, 50, 256))} | placed | bins


_POOL = {"padding": 1, "stride_w": 2, "stride_h": 2, "filter_w": 3, "filter_h": 3}
_BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]

# The keys list operations that take the same arguments. A suffix marks a variant.
_ARGUMENTS: dict[str, Callable[[int], Arguments]] = {
    "ADD SUB MUL DIV MAXIMUM MINIMUM": lambda n: {"x": maps(n), "y": maps(n)},
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": lambda n: {"x": maps(n), "y": maps(n)},
    "ADD:int8": lambda n: {"x": codes(n, *_MAP), "y": codes(n, *_MAP), "quantization": Quantization(0.1)},
    "POW": lambda n: {"x": fed(uniform(n, *_MAP)), "y": maps(n)},
    "PRELU": lambda n: {"x": maps(n), "alpha": uniform(64)},
    "SELECT": lambda n: {"condition": masks(n), "x": maps(n), "y": maps(n)},
    "LOGICAL_AND LOGICAL_OR": lambda n: {"x": masks(n), "y": masks(n)},
    "LOGICAL_NOT": lambda n: {"x": masks(n)},
    "RELU RELU1 RELU6 LOGISTIC TANH HARD_SWISH ELU EXP SIN FLOOR ABS NEG RANK": lambda n: {"x": maps(n)},
    "L2_NORMALIZATION INSTANCE_NORMALIZATION": lambda n: {"x": maps(n)},
    "LOGISTIC:int8 HARD_SWISH:int8": lambda n: {
        "x": codes(n, *_MAP),
        "quantization": Quantization(2**-8, -128),
    },
    "LOG SQRT RSQRT": lambda n: {"x": fed(uniform(n, *_MAP) + 0.1)},
    "QUANTIZE": lambda n: {"x": maps(n), "dtype": "int8", "quantization": _STEP},
    "DEQUANTIZE": lambda n: {"x": codes(n, *_MAP)},
    "CAST": lambda n: {"x": maps(n), "dtype": "int32"},
    "CONV_2D": lambda n: _convolution(maps(n), 64, 3, 3, 64),
    "CONV_2D:int8": lambda n: _convolution(codes(n, *_MAP), 64, 3, 3, 64),
    "DEPTHWISE_CONV_2D": lambda n: _convolution(maps(n), 1, 3, 3, 64),
    "DEPTHWISE_CONV_2D:int8": lambda n: _convolution(codes(n, *_MAP), 1, 3, 3, 64),
    "GROUPED_CONV_2D": lambda n: _convolution(maps(n), 64, 3, 3, 16) | {"groups": 4},
    "TRANSPOSE_CONV_2D": lambda n: (
        _convolution(fed(normal(n, 28, 28, 64)), 64, 4, 4, 64)
        | {"output_shape": [n, *_MAP], "stride_w": 2, "stride_h": 2}
    ),
    "FULLY_CONNECTED": lambda n: {
        "x": fed(normal(8 * n, 1280)),
        "weights": weights(1000, 1280),
        "bias": normal(1000),
    },
    "BATCH_MATMUL": lambda n: {"x": fed(normal(n, 12, 128, 64)), "y": fed(normal(n, 12, 64, 128))},
    "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D": lambda n: {"x": maps(n)} | _POOL,
    "SOFTMAX LOG_SOFTMAX ARGMAX ARGMIN": lambda n: {"x": fed(normal(100 * n, 1000))},
    "TOPK_V2": lambda n: {"x": fed(normal(100 * n, 1000)), "k": 5},
    "LOCAL_RESPONSE_NORMALIZATION": lambda n: {"x": maps(n), "radius": 2, "alpha": 1e-4, "beta": 0.75},
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda n: {"x": maps(n), "width": 112, "height": 112},
    "MEAN REDUCE_SUM REDUCE_MAX REDUCE_MIN": lambda n: {"x": maps(n), "axes": [1, 2]},
    "REDUCE_PROD": lambda n: {"x": fed(1 + normal(n, *_MAP) / 100), "axes": [1, 2]},
    "REDUCE_ALL REDUCE_ANY": lambda n: {"x": masks(n), "axes": [3]},
    "RESHAPE": lambda n: {"x": maps(n), "shape": [n, -1]},
    "SQUEEZE": lambda n: {"x": fed(normal(n * 3136, 1, 64)), "axes": [1]},
    "EXPAND_DIMS": lambda n: {"x": maps(n), "axis": 1},
    "TRANSPOSE": lambda n: {"x": maps(n), "perm": [0, 3, 1, 2]},
    "REVERSE": lambda n: {"x": maps(n), "axis": [2]},
    "CHANNEL_SHUFFLE": lambda n: {"x": maps(n), "groups": 2},
    "TILE": lambda n: {"x": maps(n), "multiples": [1, 1, 2, 1]},
    "FILL": lambda n: {"shape": [n, *_MAP], "value": 1.5},
    "CONCATENATION PACK": lambda n: {"tensors": [maps(n), maps(n)], "axis": 3},
    "SPLIT": lambda n: {"x": maps(n), "axis": 3, "count": 2},
    "SLICE": lambda n: {"x": maps(n), "begin": [0, 4, 4, 0], "size": [n, 48, 48, 64]},
    "STRIDED_SLICE": lambda n: {"x": maps(n), "begin": [0] * 4, "end": [n, *_MAP], "strides": [1, 2, 2, 1]},
    "GATHER": lambda n: {"x": normal(10_000, 384), "indices": fed(integers(0, 10_000, 512 * n))},
    "EMBEDDING_LOOKUP": lambda n: {
        "table": normal(10_000, 384),
        "indices": fed(integers(0, 10_000, 512 * n)),
    },
    "HASHTABLE_LOOKUP": lambda n: {
        "lookups": fed(integers(0, 20_000, 2000 * n)),
        "keys": np.arange(0, 20_000, 2),
        "values": normal(10_000, 64),
    },
    "PAD MIRROR_PAD": lambda n: {"x": maps(n), "paddings": _BORDER},
    "PAD_V2": lambda n: {"x": maps(n), "paddings": _BORDER, "value": 1.5},
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": lambda n: {"x": maps(n), "block": 2},
    "SPACE_TO_BATCH_ND": lambda n: {"x": maps(n), "block": [2, 2], "paddings": [[2, 2], [2, 2]]},
    "BATCH_TO_SPACE_ND": lambda n: {"x": fed(normal(4 * n, 28, 28, 64)), "block": [2, 2]},
    "RNN": lambda n: {"x": fed(normal(16 * n, _UNITS))} | _rnn(16 * n),
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda n: {"x": fed(normal(4, 50 * n, _UNITS))} | _rnn(4),
    "BIDIRECTIONAL_SEQUENCE_RNN": lambda n: (
        {"x": fed(normal(4, 50 * n, _UNITS))} | _rnn(4, "fw_") | _rnn(4, "bw_")
    ),
    "LSTM": lambda n: {"x": fed(normal(16 * n, _UNITS))} | _lstm(16 * n),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda n: {"x": fed(normal(4, 50 * n, _UNITS))} | _lstm(4),
    "BIDIRECTIONAL_SEQUENCE_LSTM": lambda n: (
        {"x": fed(normal(4, 50 * n, _UNITS))} | _lstm(4, "fw_") | _lstm(4, "bw_")
    ),
    "QUANTIZED_LSTM": lambda n: _integer_lstm(16 * n, "int8", 0),
    "QUANTIZED_16BIT_LSTM": lambda n: _integer_lstm(16 * n, "uint8", 128),
    "SVDF": lambda n: {
        "x": fed(normal(16 * n, _UNITS)),
        "feature_weights": weights(512, _UNITS),
        "time_weights": weights(512, 16),
        "bias": normal(256),
        "state": fed(normal(16 * n, 512 * 16)),
        "rank": 2,
    },
    "LSH_PROJECTION": lambda n: {"seeds": normal(16, 8), "x": fed(integers(0, 9999, 50 * n, 2)), "kind": 2},
    "RANDOM_MULTINOMIAL": lambda n: {"logits": fed(normal(8 * n, 10_000)), "samples": 100, "seeds": [1, 2]},
    "ROI_ALIGN": lambda n: _regions(n) | {"height_samples": 2, "width_samples": 2},
    "ROI_POOLING": _regions,
    "HEATMAP_MAX_KEYPOINT": lambda n: {"x": fed(normal(10 * n, 56, 56, 17)), "boxes": fed(boxes(10 * n))},
    "AXIS_ALIGNED_BBOX_TRANSFORM": lambda n: {
        "boxes": fed(boxes(300 * n)),
        "deltas": fed(normal(300 * n, 81 * 4) / 5),
        "batch_indexes": np.zeros(300 * n, np.int32),
        "image_sizes": [[800, 800]],
    },
    "BOX_WITH_NMS_LIMIT": lambda n: {
        "scores": fed(uniform(300 * n, 81) ** 100),
        "boxes": fed(boxes(300 * n, 81).reshape(300 * n, -1)),
        "batch_indexes": np.arange(n).repeat(300),
        "max_detections": 100,
    },
    "GENERATE_PROPOSALS": lambda n: {
        "scores": fed(uniform(n, 50, 50, 9)),
        "deltas": fed(normal(n, 50, 50, 36) / 5),
        "anchors": (uniform(9, 2) * 100 + 16)[:, [0, 1, 0, 1]] * [-1, -1, 1, 1],
        "image_sizes": [[800, 800]] * n,
        "height_stride": 16,
        "width_stride": 16,
        "pre_nms_limit": 6000,
        "post_nms_limit": 300,
    },
    "DETECTION_POSTPROCESSING": lambda n: {
        "scores": fed(uniform(1, 1917 * n, 91) ** 100),
        "deltas": fed(normal(1, 1917 * n, 4)),
        "anchors": uniform(1917 * n, 4) * [1, 1, 0.3, 0.3] + 0.01,
        "score_threshold": 0.3,
    },
}
_BY_NAME = {name: arguments for names, arguments in _ARGUMENTS.items() for name in names.split()}
NAMES = sorted([*_BY_NAME, "IF", "WHILE"])
ITERATIONS = 10


def workload(name: str, n: int) -> tuple[Model, list[Array]]:
    """A model of that one operation, and its inputs."""
    if name in ("IF", "WHILE"):
        return _control_flow(name, n)
    arguments = _BY_NAME[name](n)
    node, _ = make_node(find_operator(name.partition(":")[0]), arguments.pop("tensors", []), arguments)
    inputs = [value for value in node.inputs if value.name == _FED]
    arrays = [value.array for value in inputs]
    for value in inputs:
        value.data = None
    infer_shapes(node)
    return to_model(Graph(nodes=[node], inputs=inputs, outputs=node.outputs)), arrays


def _control_flow(name: str, n: int) -> tuple[Model, list[Array]]:
    b = ModelBuilder()
    x = b.input("x", (n, *_MAP))
    if name == "IF":
        result = b.if_(b.input("condition", [1], bool), b.tanh, b.neg, x)
        return b.build(result), [normal(n, *_MAP), np.array([True])]
    _, result = b.while_(
        lambda i, x: b.less(i, [ITERATIONS]), lambda i, x: (b.add(i, [1]), b.tanh(x)), [0], x
    )
    return b.build(result), [normal(n, *_MAP)]
