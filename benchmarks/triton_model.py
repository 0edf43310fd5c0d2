"""LiteRT and ONNX Runtime called directly: the in-process limit, and model.py in Triton's Python backend."""

import json
import os
from collections.abc import Callable

import numpy as np

Run = Callable[..., np.ndarray]  # from a model's inputs to its one output


def load(path: str, threads: int, nv12: bool = False, jpeg: bool = False) -> Run:
    """With `nv12` or `jpeg`, OpenCV makes a .tflite model's input from a frame."""
    if path.endswith(".onnx"):
        return _load_onnx(path, threads)
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path, num_threads=threads)
    interpreter.allocate_tensors()
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()

    def run(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    if not (nv12 or jpeg):
        return run
    import cv2

    cv2.setNumThreads(threads)
    size = source["shape"][2:0:-1].tolist()
    if jpeg:
        return lambda data: run(cv2.resize(cv2.imdecode(data[0], cv2.IMREAD_COLOR_RGB), size)[None])
    return lambda frame: run(cv2.resize(cv2.cvtColor(frame[0], cv2.COLOR_YUV2RGB_NV12), size)[None])


def _load_onnx(path: str, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Threads that spin between runs would take a core from the client.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI the default int8 kernels saturate, and the servers' answers would differ.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [source.name for source in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


class TritonPythonModel:
    def initialize(self, arguments):
        import triton_python_backend_utils

        self.triton = triton_python_backend_utils
        settings = json.loads(json.loads(arguments["model_config"])["parameters"]["load"]["string_value"])
        self.run = load(**settings) if settings["path"] else lambda x: x
        self.stacks = str(settings["path"]).endswith(".onnx")  # the .tflite files fix their batch at 1

    def execute(self, requests):
        response, tensor = self.triton.InferenceResponse, self.triton.Tensor
        inputs = [[x.as_numpy() for x in sorted(request.inputs(), key=tensor.name)] for request in requests]
        if self.stacks and len(requests) > 1:
            outputs = self.run(*map(np.concatenate, zip(*inputs, strict=True)))[:, None]
        else:
            outputs = [self.run(*each) for each in inputs]
        return [response([tensor("y", y)]) for y in outputs]
