"""What the device asks of compiled models, and what the compiler asks of engines."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from nnhal.hal.enums import DEFAULT_LOOP_TIMEOUT_DURATION_NS
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.model import ModelSignature
from nnhal.hal.structs import Partition
from nnhal.hal.tensor import Array, TensorInfo


class Run:
    """One execution, as the steps of a plan see it."""

    # Defaults live on the class, so that making a run costs nothing.
    deadline: float = math.inf  # on time.monotonic
    loop_timeout: float = DEFAULT_LOOP_TIMEOUT_DURATION_NS / 1e9
    # None starts from the initial state and keeps nothing. Otherwise the list, empty at first, is read
    # at the start and refilled when the execution succeeds.
    state: list[Array] | None = None
    # Set from another thread when the deadline passes or the caller leaves; plans stop between steps.
    aborted: bool = False
    # A step that can be interrupted puts here the way to do it, and then checks `aborted`.
    interrupt: Callable[[], None] | None = None


# Runs on one thread at a time. Inputs are read-only, perhaps unaligned, and agree with the declared dtypes
# and shapes; None is an omitted one. Outputs are C-contiguous and never written again. Failure is a HalError.
Instance: TypeAlias = Callable[[Sequence[Array | None], Run], Sequence[Array]]

# Claims that many bytes of the caller's memory budget, or raises RESOURCE_EXHAUSTED. The claim lasts as
# long as the object returned.
Reserve: TypeAlias = Callable[[int], object]


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    tuned: bool = True  # False leaves to numpy every operation that numpy can run
    max_operations: int = 200_000
    max_subgraph_depth: int = 32
    max_tensor_bytes: int = 2**31 - 1
    max_instance_bytes: int = 2**40


class Program(Protocol):
    """A compiled model. It is pickled from the helper process, so it holds nothing native."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]  # shapes as inferred
    declared_outputs: Sequence[TensorInfo]  # shapes as the model gave them, which requests are held to
    signatures: Sequence[ModelSignature]
    partitions: Sequence[Partition]
    stateful: bool
    batching_obstacle: str  # why requests may not be stacked along the first axis; empty if they may
    steady: bool  # no loops, no ONNX: with the same input shapes, every execution takes about as long
    threaded: bool  # whether an instance gains from more than one thread
    nbytes: int  # its own size; instances reserve theirs

    def instantiate(self, threads: int, reserve: Reserve) -> Instance:
        """Loads the engines and builds the kernels. Slow, so never called on the event loop."""


class Segment(Protocol):
    """Operations that one engine has compiled together. Pickled with the Program.

    One that claims memory as it runs has `instantiate_in(host)` too, which is then called instead.
    """

    nbytes: int
    instance_bytes: int  # an estimate

    def instantiate(self, threads: int) -> Instance: ...


class Engine(Protocol):
    """It may also have `note(node) -> str`, which becomes the note of that operation's Partition."""

    name: str

    def refusal(self, node: Node) -> str | None:
        """Why the engine will not run this operation, or None if it will."""

    def compile(self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> Segment:
        """`inputs` are the values that `nodes` read and do not make, constants aside."""
