"""One flatbuffer, loaded into a LiteRT interpreter. The function that `load` returns is the hot path."""

import functools
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.tensor import Array, DType, Shape, fits, format_shape, known
from nnhal.hal.tflite.calls import call, constant, like
from nnhal.server.kernels.contract import Instance, Run
from nnhal.server.kernels.litert.emission import Emitter

OMITTED = "an input that the model needs was omitted"
_WITH_XNNPACK, _WITHOUT_XNNPACK = 1, 3  # op resolvers
_MAX_ELEMENTS = 2**29
_FIRST_USE = threading.Lock()


@dataclass(frozen=True, slots=True)
class Port:
    tensor: int
    dtype: DType
    shape: Shape | None


@dataclass(frozen=True, slots=True)
class Flatbuffer:
    data: bytes
    sources: list[Port]
    sinks: list[Port]

    @property
    def is_open(self) -> bool:
        return any(port.shape is None or None in port.shape for port in self.sources)


def interpreter_for(data: bytes, threads: int = 1, *, allocate: bool = True, xnnpack: bool = True) -> Any:
    """The native object under LiteRT's Python Interpreter, whose own methods cost microseconds each."""
    with _FIRST_USE:
        create = _load_runtime()
    try:
        interpreter = create(data, threads, _WITH_XNNPACK if xnnpack else _WITHOUT_XNNPACK)
        if allocate:
            interpreter.AllocateTensors()
    except (ValueError, RuntimeError) as error:
        raise _failure(error) from None
    return interpreter


def load(flatbuffer: Flatbuffer, threads: int) -> Instance:
    interpreter = interpreter_for(flatbuffer.data, threads, allocate=not flatbuffer.is_open)
    put, invoke, get = interpreter.SetTensor, interpreter.Invoke, interpreter.GetTensor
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
            _resize(interpreter, flatbuffer.sources, inputs)
        try:
            invoke(0)
            outputs = [get(tensor, 0) for tensor in sinks]
        except RuntimeError as error:
            raise _failure(error) from None
        except ValueError:  # an empty tensor has no data to get
            return collect(interpreter, flatbuffer.sinks)
        shapes = [array.shape for array in outputs]
        if shapes != checked:
            outputs = collect(interpreter, flatbuffer.sinks)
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
        except (ValueError, RuntimeError):
            return run(inputs, context)
        return [output] if output.shape == expected else collect(interpreter, flatbuffer.sinks)

    return run_single


def _resize(interpreter: Any, ports: Sequence[Port], inputs: Sequence[Array | None]) -> None:
    arrays = [array for array in inputs if array is not None]
    require(len(arrays) == len(inputs), OMITTED)
    positions = {tensor: position for position, tensor in enumerate(interpreter.InputIndices().tolist())}
    try:
        for port, array in zip(ports, arrays, strict=True):
            if port.tensor in positions:
                interpreter.ResizeInputTensor(positions[port.tensor], np.array(array.shape, np.int32), False)
        interpreter.AllocateTensors()
        for tensor in range(interpreter.NumTensors(0)):
            if math.prod(_shape_of(interpreter, tensor)) > _MAX_ELEMENTS:
                message = f"these input shapes make a tensor of over {_MAX_ELEMENTS:,} elements"
                # Leaves nothing allocated, so that the same shapes come this way again.
                for position in positions.values():
                    interpreter.ResizeInputTensor(position, np.zeros(1, np.int32), False)
                raise HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)
        for port, array in zip(ports, arrays, strict=True):
            interpreter.SetTensor(port.tensor, array, 0)
    except (ValueError, RuntimeError) as error:
        raise _failure(error) from None


def collect(interpreter: Any, ports: Sequence[Port]) -> list[Array]:
    outputs = []
    for port in ports:
        shape = check_output(interpreter, port)
        array = np.empty(shape, port.dtype) if 0 in shape else interpreter.GetTensor(port.tensor, 0)
        outputs.append(np.asarray(array))
    return outputs


def has_sized_outputs(interpreter: Any, flatbuffer: Flatbuffer) -> bool:
    """Some kernels size their outputs only as they run."""
    try:
        for port in flatbuffer.sinks:
            interpreter.tensor(interpreter, port.tensor, 0)
    except ValueError:
        return False
    return True


def run_on_zeros(interpreter: Any, flatbuffer: Flatbuffer) -> None:
    try:
        for port in flatbuffer.sources:
            interpreter.SetTensor(port.tensor, np.zeros(known(port.shape) or (), port.dtype), 0)
        interpreter.Invoke(0)
    except (ValueError, RuntimeError) as error:
        raise _failure(error) from None


def check_output(interpreter: Any, port: Port) -> tuple[int, ...]:
    shape, dtype = _shape_of(interpreter, port.tensor), np.dtype(interpreter.TensorType(port.tensor, 0))
    if dtype != port.dtype or not fits(shape, port.shape):
        declared = f"{port.dtype}{format_shape(port.shape)}"
        raise invalid(f"a result is declared {declared}, and LiteRT gives {dtype}{format_shape(shape)}")
    return shape


def _shape_of(interpreter: Any, tensor: int) -> tuple[int, ...]:
    try:
        return tuple(interpreter.TensorSize(tensor, 0).tolist())
    except ValueError:  # a kernel's scratch tensor that it never sized
        return ()


def _failure(error: Exception) -> HalError:
    """What fails inside LiteRT is an operand that it does not accept."""
    return invalid(f"LiteRT: {' '.join(str(error).split())[:500]}")


@functools.cache
def _load_runtime() -> Any:
    from ai_edge_litert._pywrap_litert_interpreter_wrapper import CreateWrapperFromBuffer

    def create(data: bytes, threads: int, resolver: int) -> Any:
        return CreateWrapperFromBuffer(data, resolver, [], [], False, False, threads, *[False] * 4)

    # The first interpreter announces XNNPACK on stderr, and no setting stops it. So it is this one.
    x = like(constant([0], np.float32), (1,))
    emitter, y = Emitter(), like(x, x.shape)
    emitter.add(call("RELU", [x], y))
    first = emitter.finish([y])
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        create(first, 1, _WITH_XNNPACK).AllocateTensors()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null)
    return create
