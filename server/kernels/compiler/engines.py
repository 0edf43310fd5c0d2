"""The places where an operation can run, and the loading of the engines among them."""

import enum
import functools

from nnhal.hal.ops import all_operators
from nnhal.server.kernels.contract import CompileOptions, Engine


class EngineName(enum.StrEnum):
    """As a Partition gives it."""

    LITERT = "litert"
    ONNX_RUNTIME = "onnxruntime"
    EV = "ev"
    NUMPY = "numpy"
    PLAN = "plan"  # IF and WHILE
    FOLDED = "folded"
    DEFERRED = "deferred"  # placed again when the input shapes are known


ENGINE_OF_EXTENSION = {
    None: EngineName.LITERT,
    "nnhal.litert": EngineName.LITERT,
    "nnhal.onnx": EngineName.ONNX_RUNTIME,
    "nnhal.ev": EngineName.EV,
    "nnhal.cvu": EngineName.EV,
    "nnhal.image": EngineName.EV,
}


@functools.lru_cache(maxsize=16)
def load_engine(name: EngineName, options: CompileOptions) -> Engine:
    """Each is imported when the first operation that it might run appears."""
    if name is EngineName.LITERT:
        from nnhal.server.kernels.litert import LiteRtEngine

        return LiteRtEngine(options)
    if name is EngineName.ONNX_RUNTIME:
        from nnhal.server.kernels.onnx import OnnxEngine

        return OnnxEngine(options)
    from nnhal.server.kernels.ev import EvEngine

    return EvEngine()


def load_runtimes() -> None:
    """Does once what every process forked from this one would repeat. numba and OpenCV wait for a model.

    It starts no thread. numpy starts its own on import, unless OPENBLAS_NUM_THREADS is 1.
    """
    from nnhal.server.kernels.litert.interpreter import load_runtime

    all_operators()
    for name in set(ENGINE_OF_EXTENSION.values()):
        load_engine(name, CompileOptions())
    load_runtime()
