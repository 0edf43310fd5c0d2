"""A compiled graph: a short loop over steps, each of which an engine or a numpy kernel runs."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid
from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import Array, Shape, fits, format_shape
from nnhal.server.kernels.contract import Host, Instance, Run, Unit


class Step(NamedTuple):
    unit: Unit
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def as_hal_error(error: Exception, subject: object) -> HalError:
    if isinstance(error, HalError):
        return HalError(error.status, f"{subject}: {error.message}")
    if isinstance(error, MemoryError):
        return HalError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, f"{subject}: out of memory")
    return HalError(ErrorStatus.GENERAL_FAILURE, f"{subject}: {type(error).__name__}: {error}")


def check_deadline(run: Run) -> None:
    if monotonic() > run.deadline:
        raise HalError(ErrorStatus.MISSED_DEADLINE_TRANSIENT, "the execution ran past its deadline")


def check_shapes(what: str, arrays: Sequence[Array | None], shapes: Sequence[Shape | None]) -> None:
    for index, (array, shape) in enumerate(zip(arrays, shapes, strict=True)):
        if array is not None and array.shape != shape and not fits(array.shape, shape):
            got = format_shape(array.shape)
            raise invalid(f"{what} {index} must have shape {format_shape(shape)}, got {got}")


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While many lasting objects are made, garbage collection finds nothing and triples the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Plan:
    """Tensors live in numbered slots, each emptied after its last use. It keeps no Values."""

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        slots = {value: slot for slot, value in enumerate(inputs)}

        def number(values: Sequence[Value]) -> list[int]:
            return [slots.setdefault(value, len(slots)) for value in values]

        self.outputs = number(outputs)
        self.steps = []
        needed = set(self.outputs)
        for unit, read, written in reversed(steps):
            reads, writes = number(read), number(written)
            frees = set(reads + writes) - needed
            needed |= frees
            self.steps.append((unit, (tuple(reads), tuple(writes), tuple(frees))))
        self.steps.reverse()
        self.constants = [value.data for value in slots][len(inputs) :]

    def instantiate(self, host: Host) -> Instance:
        with collector_paused():
            steps = [(unit.instantiate(host), *wiring) for unit, wiring in self.steps]
        constants, output_slots = self.constants, self.outputs

        def execute(inputs: Sequence[Array | None], run: Run) -> list[Array]:
            slots: list[Any] = [*inputs, *constants]
            with np.errstate(all="ignore"):
                for call, reads, writes, frees in steps:
                    check_deadline(run)
                    results = call([slots[slot] for slot in reads], run)
                    for index, slot in enumerate(writes):
                        slots[slot] = results[index]
                    del results
                    for slot in frees:
                        slots[slot] = None
            return [slots[slot] for slot in output_slots]

        return execute
