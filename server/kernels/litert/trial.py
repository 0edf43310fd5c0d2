"""Asks LiteRT about one operator at preparation, since nobody else knows its rules."""

from nnhal.hal.errors import HalError, concerning
from nnhal.hal.tensor import known
from nnhal.hal.tflite.calls import Call, check_size
from nnhal.server.kernels.litert import guards, runtime
from nnhal.server.kernels.litert.segment import flatbuffer_of, shapes_wait

_FOLDED_BYTES = 2**16
_READ_ONLY_SHAPES = ("SHAPE", "RANK")
_NEVER_FOLDED = ("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL", "TFLite_Detection_PostProcess")


def try_out(call: Call) -> None:
    """Checks and completes the outputs' shapes, and folds arithmetic on shapes so that others' are known."""
    if any(value and known(value.shape) is None for value in call.inputs):
        return
    name = call.builtin.name
    constant = name in _READ_ONLY_SHAPES or all(value.data is not None for value in call.inputs if value)
    flatbuffer, _ = flatbuffer_of([call], (), call.outputs)
    with concerning(name):
        try:
            interpreter = runtime.interpreter_for(flatbuffer.data, xnnpack=False)  # which packs no weights
        except HalError:
            interpreter = runtime.interpreter_for(flatbuffer.data)
        if not constant and shapes_wait(call):
            return
        if not runtime.has_sized_outputs(interpreter, flatbuffer):
            if guards.waits_for_data(call):
                return
            runtime.run_on_zeros(interpreter, flatbuffer)
        for value, port in zip(call.outputs, flatbuffer.sinks, strict=True):
            value.shape = runtime.check_output(interpreter, port)
            check_size(value)
        small = sum(value.nbytes or 0 for value in call.outputs) <= _FOLDED_BYTES
        if constant and small and name not in _NEVER_FOLDED and not call.builtin.states:
            runtime.run_on_zeros(interpreter, flatbuffer)
            for value, array in zip(
                call.outputs, runtime.collect(interpreter, flatbuffer.sinks), strict=True
            ):
                value.data = array
                array.flags.writeable = False
