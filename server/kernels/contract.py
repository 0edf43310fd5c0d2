"""What the device asks of compiled models, and what the compiler asks of engines. It imports neither."""

import abc
import contextlib
import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Protocol, TypeAlias

import numpy as np

from nnhal.hal.enums import DEFAULT_LOOP_TIMEOUT_DURATION_NS
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.model import ModelSignature
from nnhal.hal.structs import Partition
from nnhal.hal.tensor import Array, DType, TensorInfo
from nnhal.server.kernels.shape_cache import ShapeCache

_PRIVATE_CACHE_BYTES = 2**28  # for an instance that is given no cache of shapes


class Run:
    """One execution, as the steps of a plan see it."""

    # Defaults live on the class, so that making a run costs nothing.
    deadline: float = math.inf  # on time.monotonic; plans check it between steps
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT_DURATION_NS / 1e9
    # None starts from the initial state and keeps nothing. Otherwise the list, empty at first, is read
    # at the start and refilled when the execution succeeds.
    state: list[Array] | None = None

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """Entered while a new input shape is compiled and loaded, which is not time spent running."""
        return contextlib.nullcontext()


# Inputs are read-only, aligned, and agree with the declared dtypes and shapes; None is an omitted one.
# Outputs and the next state are C-contiguous, and may be views of the inputs or of the previous state.
# Failure is a HalError.
Instance: TypeAlias = Callable[[Sequence[Array | None], Run], Sequence[Array]]


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    tuned: bool = True  # False leaves to numpy every operation that numpy can run
    max_operations: int = 200_000
    max_subgraph_depth: int = 32
    max_tensor_bytes: int = 2**31 - 1
    max_instance_bytes: int = 2**40


@dataclass(eq=False, kw_only=True)
class ModelInfo:
    """What a process that loads no runtime knows of a compiled model. It can be pickled."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]  # shapes as inferred
    declared_outputs: Sequence[TensorInfo]  # shapes as the model gave them, which requests are held to
    signatures: Sequence[ModelSignature]
    partitions: Sequence[Partition]
    stateful: bool
    state_dtypes: Sequence[DType]
    batching_obstacle: str  # why requests may not be stacked along the first axis; empty if they may
    predictable: bool  # no loops, no ONNX: with the same input shapes, every execution takes about as long
    multithreaded: bool  # an instance gains from more than one thread
    random: bool  # equal inputs may give unequal outputs, so forked copies would repeat each other
    native_loops: bool  # a runtime loops by itself, where no deadline or loop timeout is checked


@dataclass(frozen=True, eq=False)
class Host:
    """What the units of one instance share."""

    threads: int
    shapes: ShapeCache
    options: CompileOptions
    subgraphs: dict["Unit", Instance] = field(default_factory=dict)

    def shared(self, subgraph: "Unit") -> Instance:
        """A subgraph has one instance, however many operations call it."""
        if subgraph not in self.subgraphs:
            self.subgraphs[subgraph] = subgraph.instantiate(self)
        return self.subgraphs[subgraph]


class Unit(Protocol):
    """Anything that a plan can run as a step, plans included."""

    def instantiate(self, host: Host) -> Instance: ...


@dataclass(eq=False, kw_only=True)
class Program(ModelInfo):
    """A compiled model. It stays in the process that compiled it, and in those forked from that."""

    unit: Unit
    options: CompileOptions

    @property
    def info(self) -> ModelInfo:
        return ModelInfo(**{each.name: vars(self)[each.name] for each in fields(ModelInfo)})

    def instantiate(self, threads: int = 1, shapes: ShapeCache | None = None) -> Instance:
        """Loads the engines and builds the kernels. An instance of one thread survives a fork."""
        if self.random:
            np.random.seed()  # A plug-in may use numpy's global generator, which a fork copies.
        host = Host(threads, shapes or ShapeCache(_PRIVATE_CACHE_BYTES), self.options)
        instance = self.unit.instantiate(host)
        host.subgraphs.clear()  # They refer to the host, and a cycle would keep their memory.
        return instance


class Segment(Unit, Protocol):
    """Operations that one engine has compiled together."""

    nbytes: int
    instance_bytes: int  # an estimate


class Trait(enum.Flag):
    """What an operation may do as it runs. ModelInfo says what each means."""

    NONE = 0
    RANDOM = enum.auto()
    NATIVE_LOOPS = enum.auto()


class Engine(abc.ABC):
    """The compiler calls the methods in this order."""

    def infer(self, node: Node) -> None:  # noqa: B027  (most engines have no such operation)
        """Completes the outputs of an operation whose shape rule only the engine knows."""

    @abc.abstractmethod
    def refusal(self, node: Node) -> str | None:
        """Why the engine will not run this operation, or None if it will. Past a limit, it may raise."""

    def note(self, node: Node) -> str:
        """The note of the operation's Partition."""
        return ""

    def traits(self, node: Node) -> Trait:
        return Trait.NONE if node.operator.pure else Trait.RANDOM

    @abc.abstractmethod
    def compile(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Segment:
        """`inputs` are the values that `nodes` read and do not make, constants aside."""
