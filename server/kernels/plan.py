"""A compiled graph: a short loop over steps, each of which an engine or a numpy kernel runs."""

import contextlib
import gc
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid
from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import Array, Shape, fits, format_shape
from nnhal.server.kernels.contract import CompileOptions, Instance, Reserve, Run, Segment


@dataclass
class Host:
    """What the units of one instance share."""

    threads: int
    reserve: Reserve
    options: CompileOptions
    instances: dict["Unit", Instance] = field(default_factory=dict)

    def shared(self, unit: "Unit") -> Instance:
        """A subgraph has one instance, however many operations call it."""
        if unit not in self.instances:
            self.instances[unit] = unit.instantiate(self)
        return self.instances[unit]


class Unit(Protocol):
    """Anything that a plan can run as a step, plans included. Pickled with the Program."""

    def instantiate(self, host: Host) -> Instance: ...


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
    if run.aborted or monotonic() > run.deadline:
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


def hold(holder: object, claim: object) -> None:
    """Keeps a claim on memory for as long as `holder` lives, without wrapping it."""
    weakref.finalize(holder, [claim].clear)


@dataclass(eq=False)
class EngineUnit:
    segment: Segment

    def instantiate(self, host: Host) -> Instance:
        if hasattr(self.segment, "instantiate_in"):
            instance: Instance = self.segment.instantiate_in(host)
            return instance
        return self.segment.instantiate(host.threads)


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
        fresh = {value for step in steps if isinstance(step.unit, EngineUnit) for value in step.outputs}
        self.may_borrow = [index for index, value in enumerate(outputs) if value not in fresh]

    def instantiate(self, host: Host) -> Instance:
        with collector_paused():
            steps = [(unit.instantiate(host), *wiring) for unit, wiring in self.steps]
        constants, output_slots, may_borrow = self.constants, self.outputs, self.may_borrow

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
            outputs = [slots[slot] for slot in output_slots]
            if may_borrow:
                # A kernel may return a view of an input, whose memory the caller is free to reuse.
                lent = {id(_owner(array)) for array in inputs if array is not None}
                for index in may_borrow:
                    owner = _owner(outputs[index])
                    if id(owner) in lent or not owner.flags.owndata:
                        outputs[index] = outputs[index].copy()
            return outputs

        return execute


def _owner(array: Array) -> Array:
    return array.base if isinstance(array.base, np.ndarray) else array
