"""The engine of whole ONNX models: ONNX Runtime."""

from nnhal.server.kernels.onnx.engine import OnnxEngine

__all__ = ["OnnxEngine"]
