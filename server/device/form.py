"""What a model is like for one set of input shapes: how to read its inputs, and how long it takes."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nnhal.hal.errors import invalid
from nnhal.hal.model import Bytes
from nnhal.hal.tensor import Array, DType, fits
from nnhal.server.kernels.contract import Program

# One for each input; None where it is omitted.
Shapes: TypeAlias = tuple[tuple[int, ...] | None, ...]

# Below about two thread hops, a model is better run on the event loop than handed to a worker.
_QUICK_SECONDS = 150e-6
# Threads within one execution gain nothing on less work than this.
_HEAVY_SECONDS = 400e-6


class Form:
    def __init__(self, program: Program, shapes: Shapes) -> None:
        if len(shapes) != len(program.inputs):
            raise invalid(f"expected {len(program.inputs)} inputs, got {len(shapes)}")
        self._program = program
        self._inputs = []
        for info, shape in zip(program.inputs, shapes, strict=True):
            if shape is not None and (
                not fits(info.shape, shape) or len(shape) > 64 or min(shape, default=0) < 0
            ):
                raise invalid(f"input {info.name!r} is {info}, got shape {list(shape[:65])}")
            self._inputs.append((shape or (), info.dtype, math.prod(shape or ()) * info.dtype.itemsize))
        self.output_bytes = sum(info.nbytes or 0 for info in program.outputs)  # until one has been seen
        self.seconds = 0.0  # a moving average of one execution on one thread
        self.quick = self.heavy = False
        self.fastest = math.inf

    def read(self, data: Sequence[Bytes], count: int = 1) -> list[tuple[Array, ...]]:
        """The inputs of `count` executions, from the data of each in turn."""
        step = len(self._inputs)
        if len(data) != count * step:
            raise invalid(f"expected {count * step} inputs, got {len(data)}")
        columns = []
        for position, (shape, dtype, nbytes) in enumerate(self._inputs):
            column = data[position::step]
            if wrong := set(map(len, column)) - {nbytes}:
                name = self._program.inputs[position].name
                raise invalid(
                    f"input {name!r}: expected {nbytes} bytes for {dtype}{list(shape)}, got {wrong.pop()}"
                )
            columns.append(as_arrays(column, dtype, shape))
        return list(zip(*columns, strict=True)) if columns else [()] * count

    def observe(self, seconds: float, outputs: Sequence[Array]) -> None:
        if seconds < self.fastest / 2:  # the runs so far had cold caches, and say little
            self.seconds = seconds
            self.output_bytes = sum(array.nbytes for array in outputs)
        self.seconds += (seconds - self.seconds) / 8
        self.fastest = min(self.fastest, seconds)
        self.quick = self._program.steady and self.fastest < _QUICK_SECONDS > self.seconds / 4
        self.heavy = self._program.threaded and self.fastest > _HEAVY_SECONDS


def as_arrays(items: Sequence[Bytes], dtype: DType, shape: Sequence[int]) -> list[Array]:
    if dtype.kind == "b":  # any byte but zero is true
        return [np.ndarray(shape, np.uint8, data).astype(bool) for data in items]
    return [np.ndarray(shape, dtype, data) for data in items]
