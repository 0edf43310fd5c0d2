"""LiteRT called directly: the in-process limit, and the model.py of Triton's Python backend."""

import json
from collections.abc import Callable

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def load(
    path: str, threads: int, nv12: bool = False, jpeg: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    """A model of one input and one output. With `nv12` or `jpeg`, OpenCV makes the input from a frame."""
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


class TritonPythonModel:
    def initialize(self, arguments):
        import triton_python_backend_utils

        self.triton = triton_python_backend_utils
        settings = json.loads(json.loads(arguments["model_config"])["parameters"]["load"]["string_value"])
        self.run = load(**settings) if settings["path"] else lambda x: x

    def execute(self, requests):
        response, tensor = self.triton.InferenceResponse, self.triton.Tensor
        return [response([tensor("y", self.run(request.inputs()[0].as_numpy()))]) for request in requests]
