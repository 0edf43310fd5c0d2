"""A model with its indexes resolved: what operators, the builder and the compiler work on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nnhal.hal.enums import OperandType
from nnhal.hal.tensor import Array, DType, Quantization, Shape, TensorInfo, known

if TYPE_CHECKING:
    from nnhal.hal.ops.definition import Operator
    from nnhal.hal.ops.signature import Binding


class NotKnownYet(Exception):
    """A shape rule asked for something that only an execution will supply."""


@dataclass(eq=False, slots=True, kw_only=True)
class Value:
    """An operand. Values compare by identity."""

    type: OperandType | None  # None for a tensor of the extension "nnhal.tensor"
    dtype: DType
    shape: Shape | None
    quantization: Quantization | None = None
    data: Array | None = field(default=None, repr=False)  # of a constant
    subgraph: "Graph | None" = field(default=None, repr=False)
    omitted: bool = False
    name: str = ""

    @staticmethod
    def of(info: TensorInfo, data: Array | None = None) -> "Value":
        """A tensor of the HAL type that describes it, or an extension tensor if none does."""
        return Value(
            type=info.operand_type,
            dtype=info.dtype,
            shape=info.shape,
            quantization=info.quantization,
            data=data,
            name=info.name,
        )

    @staticmethod
    def constant(data: Array, quantization: Quantization | None = None) -> "Value":
        return Value.of(TensorInfo(shape=data.shape, dtype=data.dtype, quantization=quantization), data)

    @property
    def nbytes(self) -> int | None:
        dims = known(self.shape)
        return None if dims is None else math.prod(dims) * self.dtype.itemsize

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape, for a rule that cannot do without it."""
        if (dims := known(self.shape)) is None:
            raise NotKnownYet
        return dims

    @property
    def array(self) -> Array:
        """The data, for a rule that cannot do without it."""
        if self.data is None:
            raise NotKnownYet
        return self.data

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(name=self.name, shape=self.shape, dtype=self.dtype, quantization=self.quantization)


@dataclass(eq=False, slots=True, weakref_slot=True, kw_only=True)
class Node:
    """An operation whose operands match one of its operator's signatures."""

    operator: "Operator"
    binding: "Binding"
    inputs: list[Value]
    outputs: list[Value]
    payload: Any = None  # an extension operation's decoded attributes, which are not among `inputs`
    index: int = 0  # in its subgraph

    def __str__(self) -> str:
        return f"operation {self.index} ({self.operator.name})"

    def __getitem__(self, name: str) -> Value:
        """The input that the signature calls `name`."""
        position = self.binding.positions[name]
        assert isinstance(position, int), f"{name} is variadic"
        return self.inputs[position]


@dataclass(eq=False, slots=True, kw_only=True)
class State:
    """A tensor carried from one execution to the next: a hidden input and the output that feeds it."""

    initial: Array
    current: Value
    next: Value


@dataclass(eq=False, slots=True, kw_only=True)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    def copy(self, input_shapes: Sequence[Shape | None]) -> "Graph":
        """The same operations and constants, on inputs of these shapes. None is an omitted input."""
        copies = {
            value: replace(value, shape=shape, omitted=shape is None)
            for value, shape in zip(self.inputs, input_shapes, strict=True)
        }
        inputs = list(copies.values())
        return Graph(nodes=self.copy_nodes(copies), inputs=inputs, outputs=[copies[x] for x in self.outputs])

    def copy_nodes(self, copies: dict[Value, Value]) -> list[Node]:
        """Copies that read what `copies` maps their inputs to. Their outputs are added to it."""
        copies.update((value, replace(value)) for node in self.nodes for value in node.outputs)
        return [
            replace(
                node,
                inputs=[copies.get(value, value) for value in node.inputs],
                outputs=[copies[value] for value in node.outputs],
            )
            for node in self.nodes
        ]
