"""A LiteRT interpreter, with its failures as HalErrors and its results held to their declarations."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.errors import HalError, invalid
from nnhal.hal.tensor import Array, DType, Shape, fits, format_shape, known
from nnhal.hal.tflite.calls import call, constant, like
from nnhal.server.kernels.analysis import check_tensor
from nnhal.server.kernels.litert.emission import Emitter

# The object under LiteRT's Python Interpreter, whose own methods cost microseconds each. It has no stubs.
NativeInterpreter: TypeAlias = Any

_WITH_XNNPACK, _WITHOUT_XNNPACK = 1, 3  # op resolvers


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
    max_tensor_bytes: int  # of a sink

    @property
    def is_open(self) -> bool:
        return any(port.shape is None or None in port.shape for port in self.sources)


class Interpreter:
    def __init__(self, flatbuffer: Flatbuffer, threads: int = 1, *, xnnpack: bool = True) -> None:
        self.flatbuffer = flatbuffer
        self._reported = ""
        create = load_runtime()
        with self._failures():
            self.native = create(flatbuffer.data, threads, _WITH_XNNPACK if xnnpack else _WITHOUT_XNNPACK)

    def allocate(self) -> None:
        """The arena is untouched until a run, so an oversized result is refused before it costs memory."""
        try:
            with self._failures():
                self.native.AllocateTensors()
        finally:  # If allocating failed too, the size is the likely cause.
            for port in self.flatbuffer.sinks:
                check_tensor(port.dtype, self._shape_of(port), self.flatbuffer.max_tensor_bytes)

    def resize_and_feed(self, arrays: Sequence[Array]) -> None:
        positions = {tensor: position for position, tensor in enumerate(self.native.InputIndices().tolist())}
        with self._failures():
            for port, array in zip(self.flatbuffer.sources, arrays, strict=True):
                if port.tensor in positions:
                    shape = np.array(array.shape, np.int32)
                    self.native.ResizeInputTensor(positions[port.tensor], shape, False)
            self.allocate()
            self._feed(arrays)

    def run_on_zeros(self) -> None:
        with self._failures():
            self._feed([np.zeros(known(port.shape) or (), port.dtype) for port in self.flatbuffer.sources])
            self.native.Invoke(0)

    def has_sized_outputs(self) -> bool:
        """Some kernels size their outputs only as they run."""
        try:
            for port in self.flatbuffer.sinks:
                self.native.tensor(self.native, port.tensor, 0)
        except ValueError:
            return False
        return True

    def output_shape(self, port: Port) -> tuple[int, ...]:
        shape, dtype = self._shape_of(port), np.dtype(self.native.TensorType(port.tensor, 0))
        if dtype != port.dtype or not fits(shape, port.shape):
            declared = f"{port.dtype}{format_shape(port.shape)}"
            raise invalid(f"a result is declared {declared}, and LiteRT gives {dtype}{format_shape(shape)}")
        check_tensor(dtype, shape, self.flatbuffer.max_tensor_bytes)
        return shape

    def outputs(self) -> list[Array]:
        outputs = []
        for port in self.flatbuffer.sinks:
            shape = self.output_shape(port)
            array = np.empty(shape, port.dtype) if 0 in shape else self.native.GetTensor(port.tensor, 0)
            outputs.append(np.asarray(array))
        return outputs

    def failure(self, error: ValueError | RuntimeError) -> HalError:
        """What fails inside LiteRT is an operand that it does not accept."""
        text = str(error)
        if isinstance(error, RuntimeError):  # It starts with all that this interpreter has reported before.
            text, self._reported = text.removeprefix(self._reported), text
        return invalid(f"LiteRT: {' '.join(text.split())[:500]}")

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            raise self.failure(error) from None

    def _feed(self, arrays: Sequence[Array]) -> None:
        for port, array in zip(self.flatbuffer.sources, arrays, strict=True):
            self.native.SetTensor(port.tensor, array, 0)

    def _shape_of(self, port: Port) -> tuple[int, ...]:
        try:
            return tuple(self.native.TensorSize(port.tensor, 0).tolist())
        except ValueError:  # its kernel has not sized it
            return ()


@functools.cache
def load_runtime() -> Callable[[bytes, int, int], NativeInterpreter]:
    from ai_edge_litert._pywrap_litert_interpreter_wrapper import CreateWrapperFromBuffer

    def create(data: bytes, threads: int, resolver: int) -> NativeInterpreter:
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
