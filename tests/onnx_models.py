"""Small ONNX models, and ONNX Runtime in process as the reference."""

import os

import numpy as np
import onnx
from onnx import helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


def tensor(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def onnx_model(nodes, inputs, outputs, **graph_fields):
    graph = helper.make_graph(nodes, "graph", inputs, outputs, **graph_fields)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def saved(model, folder):
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return path


def external(name, array, location, **entries):
    """A tensor like `array` that says that its data is at `location`."""
    proto = onnx.numpy_helper.from_array(array, name)
    proto.ClearField("raw_data")
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def reference_session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)
