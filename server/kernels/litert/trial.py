"""Asks LiteRT about one operator at preparation, since nobody else knows its rules."""

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, concerning
from nnhal.hal.tensor import known
from nnhal.hal.tflite.calls import Call, check_size
from nnhal.server.kernels.litert.guards import builtins_named
from nnhal.server.kernels.litert.interpreter import Flatbuffer, Interpreter
from nnhal.server.kernels.litert.screening import waits_for_data
from nnhal.server.kernels.litert.segment import flatbuffer_of, shapes_wait

_FOLDED_BYTES = 2**16
_READ_ONLY_SHAPES = builtins_named("SHAPE RANK")
_NEVER_FOLDED = builtins_named("TFLite_Detection_PostProcess")


def try_out(call: Call, max_tensor_bytes: int) -> None:
    """Checks and completes the outputs' shapes, and folds arithmetic on shapes so that others' are known."""
    if any(value and known(value.shape) is None for value in call.inputs):
        return
    builtin = call.builtin
    constant = builtin in _READ_ONLY_SHAPES or all(value.data is not None for value in call.inputs if value)
    flatbuffer, _ = flatbuffer_of([call], (), call.outputs, max_tensor_bytes)
    with concerning(builtin.name):
        try:
            interpreter = _allocated(flatbuffer, xnnpack=False)  # which packs no weights
        except HalError as error:
            if error.status is ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT:
                raise
            interpreter = _allocated(flatbuffer, xnnpack=True)
        if not constant and shapes_wait(call):
            return
        if not interpreter.has_sized_outputs():
            if waits_for_data(call, max_tensor_bytes):
                return
            interpreter.run_on_zeros()
        for value, port in zip(call.outputs, flatbuffer.sinks, strict=True):
            value.shape = interpreter.output_shape(port)
            check_size(value)
        small = sum(value.nbytes or 0 for value in call.outputs) <= _FOLDED_BYTES
        if constant and small and builtin not in _NEVER_FOLDED and not builtin.states:
            interpreter.run_on_zeros()
            for value, array in zip(call.outputs, interpreter.outputs(), strict=True):
                value.data = array
                array.flags.writeable = False


def _allocated(flatbuffer: Flatbuffer, *, xnnpack: bool) -> Interpreter:
    interpreter = Interpreter(flatbuffer, xnnpack=xnnpack)
    interpreter.allocate()
    return interpreter
