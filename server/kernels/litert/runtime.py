"""One flatbuffer, loaded into a LiteRT interpreter. The function that `load` returns is the hot path."""

from collections.abc import Sequence

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, require
from nnhal.hal.tensor import Array
from nnhal.server.kernels.contract import Instance, Run
from nnhal.server.kernels.litert.interpreter import Flatbuffer, Interpreter

OMITTED = "an input that the model needs was omitted"


def load(flatbuffer: Flatbuffer, threads: int) -> Instance:
    instance = _load(flatbuffer, threads)
    if not flatbuffer.is_open:
        return instance

    def run_open(inputs: Sequence[Array | None], context: Run) -> Sequence[Array]:
        nonlocal instance
        try:
            return instance(inputs, context)
        except HalError as error:
            # The interpreter has taken the oversized shapes, and would not check them a second time.
            if error.status is ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT:
                instance = _load(flatbuffer, threads)
            raise

    return run_open


def _load(flatbuffer: Flatbuffer, threads: int) -> Instance:
    interpreter = Interpreter(flatbuffer, threads)
    if not flatbuffer.is_open:
        interpreter.allocate()
    put, invoke, get = interpreter.native.SetTensor, interpreter.native.Invoke, interpreter.native.GetTensor
    sources = [port.tensor for port in flatbuffer.sources]
    sinks = [port.tensor for port in flatbuffer.sinks]
    # Output shapes are held to the declared ones whenever they differ from the last run's.
    checked: list[tuple[int, ...]] = []

    def run(inputs: Sequence[Array | None], _: Run) -> Sequence[Array]:
        nonlocal checked
        try:
            for tensor, array in zip(sources, inputs):  # noqa: B905
                put(tensor, array, 0)
        except ValueError:  # LiteRT checks each shape as it copies
            arrays = [array for array in inputs if array is not None]
            require(len(arrays) == len(inputs), OMITTED)
            interpreter.resize_and_feed(arrays)
        try:
            invoke(0)
            outputs = [get(tensor, 0) for tensor in sinks]
        except RuntimeError as error:
            raise interpreter.failure(error) from None
        except ValueError:  # an empty tensor has no data to get
            return interpreter.outputs()
        shapes = [array.shape for array in outputs]
        if shapes != checked:
            outputs = interpreter.outputs()
            checked = shapes
        return outputs

    def run_with_scalars(inputs: Sequence[Array | None], context: Run) -> Sequence[Array]:
        return [np.asarray(each) for each in run(inputs, context)]

    if not all(port.shape for port in flatbuffer.sinks):
        return run_with_scalars
    if len(sources) != 1 or len(sinks) != 1 or flatbuffer.is_open:
        return run
    [source], [sink] = sources, sinks
    expected = tuple([extent or 1 for extent in flatbuffer.sinks[0].shape or ()])

    def run_single(inputs: Sequence[Array | None], context: Run) -> Sequence[Array]:
        """Most models have one input and one output, and loops would double the cost of calling them."""
        try:
            put(source, inputs[0], 0)
            invoke(0)
            output = get(sink, 0)
        except RuntimeError as error:
            raise interpreter.failure(error) from None
        except ValueError:
            return run(inputs, context)
        return [output] if output.shape == expected else interpreter.outputs()

    return run_single
