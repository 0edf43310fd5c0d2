"""The nearest library equivalent of each operation, on one thread: LiteRT wherever it has the operation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import cv2
import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from benchmarks.operator_workloads import ITERATIONS, normal
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.signature import is_attribute
from nnhal.hal.tensor import Array, Quantization, TensorInfo
from nnhal.hal.tflite.builtins import BUILTINS
from nnhal.hal.tflite.calls import Call, call, constant, like
from nnhal.server.kernels.litert.emission import Emitter
from nnhal.server.kernels.litert.lowering import lower

Operands: TypeAlias = dict[str, Any]  # arrays by name


class Peer(NamedTuple):
    library: str
    run: Callable[[], object]


def _litert(calls: Sequence[Call], outputs: Sequence[Value], arrays: dict[Value, Array]) -> Peer:
    emitter = Emitter()
    for each in calls:
        emitter.add(each)
    interpreter = Interpreter(model_content=emitter.finish(outputs), num_threads=1)
    interpreter.allocate_tensors()
    feeds = [(tensor, arrays[value]) for tensor, value in emitter.fed]
    results = [emitter.indexes[value] for value in outputs]

    def run() -> list[Array]:
        for tensor, array in feeds:
            interpreter.set_tensor(tensor, array)
        interpreter.invoke()
        return [interpreter.get_tensor(tensor) for tensor in results]

    return Peer("LiteRT", run)


_TANH = {"fused_activation_function": 4}
# Builtins that take the HAL's tensors in the HAL's order: which of the HAL's outputs they give, and options.
_ALIKE: dict[str, tuple[slice, dict[str, Any]]] = {
    "RNN": (slice(1, 2), _TANH),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (slice(None), _TANH),
    "BIDIRECTIONAL_SEQUENCE_RNN": (slice(None), _TANH),
    "LSTM": (slice(3, 4), _TANH),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (slice(None), _TANH),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (slice(None), _TANH | {"time_major": False}),
    "SVDF": (slice(1, 2), {"rank": 2}),
    "LSH_PROJECTION": (slice(None), {"type": 2}),
    "HASHTABLE_LOOKUP": (slice(None), {}),
    "TOPK_V2": (slice(None), {}),
    "HARD_SWISH": (slice(None), {}),
    "CAST": (slice(None), {}),
    "RANK": (slice(None), {}),
}


def _alike(node: Node) -> Call:
    name = node.operator.name
    results, options = _ALIKE[name]
    inputs = [None if value.omitted else value for value in node.inputs if not is_attribute(value)]
    if name == "TOPK_V2":
        inputs.append(constant(node["k"].array))
    elif name == "LSH_PROJECTION":
        inputs.pop()
    elif name == "BIDIRECTIONAL_SEQUENCE_LSTM":
        del inputs[48:]  # LiteRT has no layer normalisation here
    states = [replace(node.inputs[position]) for position in BUILTINS[name].states]
    return call(name, inputs, *node.outputs[results], *states, **options)


def _detection(node: Node) -> Call:
    outputs = [like(node["scores"], shape) for shape in [(1, 10, 4), (1, 10), (1, 10), (1,)]]
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    limits = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 90}
    thresholds = {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.5}
    inputs = [node["deltas"], node["scores"], node["anchors"]]
    return call("TFLite_Detection_PostProcess", inputs, *outputs, **scales, **limits, **thresholds)


def _quantized_lstm(node: Node) -> Call:
    inputs = [None if value.omitted else value for value in node.inputs[:24]]
    single = call("LSTM", inputs, node.outputs[2], *node.outputs[:2], **_TANH)
    gate = TensorInfo(shape=(0,), dtype=np.dtype(np.int16), quantization=Quantization(2**-12))
    single.intermediates = [gate] * 4 + [replace(node["output_state"].info, shape=(0,))]
    return single


def _16bit_lstm(node: Node) -> Call:
    """LiteRT's basic cell, which takes all the weights as one matrix and its state as plain inputs."""
    gates = ("input", "cell", "forget", "output")
    blocks = [[node[f"{source}_to_{gate}"].array for source in ("recurrent", "input")] for gate in gates]
    matrix = constant(np.block(blocks), np.uint8, node["input_to_input"].quantization)
    biases = np.concatenate([node[f"{gate}_bias"].array for gate in gates])
    bias = constant(biases, quantization=Quantization(2**-17))
    x, cell = node["x"], node["cell_state"]
    scratch = like(x, (x.dims[0], matrix.dims[1])), like(cell, (x.dims[0], matrix.dims[0]))
    inputs = [x, node["output_state"], matrix, bias, cell]
    single = call("LSTM", inputs, *node.outputs[::-1], *scratch, kernel_type=1, **_TANH)
    return replace(single, builtin=replace(single.builtin, states=[]))


_UNLIKE = {
    "DETECTION_POSTPROCESSING": _detection,
    "QUANTIZED_LSTM": _quantized_lstm,
    "QUANTIZED_16BIT_LSTM": _16bit_lstm,
}


def _onnx(kind: str, fed: Sequence[Array], constants: Sequence[Any] = (), **attributes: Any) -> Peer:
    """The constants follow the fed inputs."""
    feeds = {f"x{index}": np.ascontiguousarray(array) for index, array in enumerate(fed)}
    names = [f"c{index}" for index in range(len(constants))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(kind, [*feeds, *names], ["y"], **attributes)],
        kind,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, constants, strict=True)],
    )
    versions = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return Peer("ONNX Runtime", lambda: session.run(None, feeds))


def _nchw(x: Array) -> Array:
    return x.transpose(0, 3, 1, 2)


def _moved(boxes: Array, deltas: Array) -> Array:
    sizes = boxes[..., 2:] - boxes[..., :2]
    centers = boxes[..., :2] + sizes * (deltas[..., :2] + 0.5)
    halves = np.exp(deltas[..., 2:]) * sizes / 2
    return np.concatenate([centers - halves, centers + halves], axis=-1).clip(0, 800)


def _proposals(o: Operands) -> Peer:
    """Only the suppression of the best boxes: choosing and decoding them is not timed."""
    rows, columns, anchors = np.indices(o["scores"].shape[1:]).reshape(3, -1)
    placed = o["anchors"][anchors] + np.stack([columns, rows] * 2, axis=1).astype(np.float32) * 16
    scores = o["scores"].reshape(len(o["scores"]), 1, -1)
    boxes = _moved(placed, o["deltas"].reshape(len(scores), -1, 4))
    return _onnx("NonMaxSuppression", [boxes, scores], [[300], np.array([0.7], np.float32)])


def _suppression(o: Operands) -> Peer:
    corners = o["boxes"].reshape(*o["scores"].shape, 4)
    boxes = np.concatenate([corners[..., :2], corners[..., 2:] - corners[..., :2]], axis=-1).astype(
        np.float64
    )
    images = list(
        zip(
            *(np.split(each[:, 1:], o["batch_indexes"][-1] + 1) for each in (boxes, o["scores"])), strict=True
        )
    )

    def suppress(boxes: Any, scores: Any) -> object:
        rows, labels = (scores > 0.05).nonzero()
        return cv2.dnn.NMSBoxesBatched(boxes[rows, labels], scores[rows, labels], labels, 0.05, 0.5)[:100]

    return Peer("OpenCV", lambda: [suppress(*image) for image in images])


def _iterate(x: Array) -> Array:
    for _ in range(ITERATIONS):
        x = np.tanh(x)
    return x


_OTHERS: dict[str, Callable[[Operands], Peer]] = {
    "INSTANCE_NORMALIZATION": lambda o: _onnx("InstanceNormalization", [_nchw(o["x"])], [normal(64)] * 2),
    "RANDOM_MULTINOMIAL": lambda o: _onnx("Multinomial", [o["logits"]], sample_size=100),
    "ROI_ALIGN": lambda o: _onnx(
        "RoiAlign",
        [_nchw(o["x"]), o["boxes"], o["batch_indexes"].astype(np.int64)],
        output_height=7,
        output_width=7,
        sampling_ratio=2,
        spatial_scale=1 / 16,
    ),
    "ROI_POOLING": lambda o: _onnx(
        "MaxRoiPool",
        [_nchw(o["x"]), np.pad(o["boxes"], [(0, 0), (1, 0)])],
        pooled_shape=[7, 7],
        spatial_scale=1 / 16,
    ),
    "BOX_WITH_NMS_LIMIT": _suppression,
    "GENERATE_PROPOSALS": _proposals,
    "AXIS_ALIGNED_BBOX_TRANSFORM": lambda o: Peer(
        "numpy", lambda: _moved(o["boxes"][:, None], o["deltas"].reshape(len(o["boxes"]), -1, 4))
    ),
    "HEATMAP_MAX_KEYPOINT": lambda o: Peer("numpy", lambda: o["x"].reshape(len(o["x"]), -1, 17).argmax(1)),
    "CHANNEL_SHUFFLE": lambda o: Peer("numpy", lambda: o["x"].reshape(-1, 2, 32).swapaxes(1, 2).copy()),
    "IF": lambda o: Peer("numpy", lambda: np.tanh(o["arguments"])),
    "WHILE": lambda o: Peer("numpy", lambda: _iterate(o["arguments"])),
}


def peer(node: Node, arrays: dict[Value, Array]) -> Peer:
    name = node.operator.name
    if name in _OTHERS:
        pairs = zip(node.binding.inputs, node.inputs, strict=True)
        return _OTHERS[name]({parameter.name: arrays.get(value, value.data) for parameter, value in pairs})
    if name not in _ALIKE and name not in _UNLIKE:
        return _litert(lower(node), node.outputs, arrays)
    single = _UNLIKE.get(name, _alike)(node)
    # A step of a recurrent operator is of no use without its new state.
    steps = name in ("RNN", "LSTM", "QUANTIZED_LSTM", "SVDF")
    return _litert([single], single.outputs if steps else single.results, arrays)
