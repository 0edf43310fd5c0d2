"""Models written in Python, an operation at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from nnhal.hal.enums import OperandType, OperationType
from nnhal.hal.errors import concerning, require
from nnhal.hal.graph.arguments import infer_shapes, make_node
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph, Node, State, Value
from nnhal.hal.graph.validation import resolve
from nnhal.hal.model import Model
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.control import IDENTITY, IF, WHILE
from nnhal.hal.tensor import OPERAND_DTYPES, Quantization, TensorInfo, dtype_named, fits

Body: TypeAlias = Callable[..., Value | Sequence[Value]]
_NARROWER = {"float64": np.float32, "int64": np.int32}


class ModelBuilder:
    """Infers each operation's output types and shapes. Every HAL operation is a method, in lower case.

    b = ModelBuilder()
    x = b.input("x", (None, 64))
    model = b.build(b.softmax(b.fully_connected(x, weights, bias)))
    """

    def __init__(self) -> None:
        self._graph = self._main = Graph()
        self._visible: set[Value] = set()

    def input(
        self,
        name: str,
        shape: Sequence[int | None] | None,
        dtype: npt.DTypeLike = "float32",
        quantization: Quantization | None = None,
    ) -> Value:
        """None is an open extent, or an open rank."""
        require(self._graph is self._main, "a body takes its inputs as arguments")
        require(all(each.name != name for each in self._main.inputs), f"two inputs are called {name!r}")
        info = TensorInfo(
            name=name,
            shape=None if shape is None else tuple(shape),
            dtype=dtype_named(dtype if isinstance(dtype, str) else np.dtype(dtype).name),
            quantization=quantization and quantization.in_float32(),
        )
        self._main.inputs.append(value := Value.of(info))
        self._visible.add(value)
        return value

    def constant(self, data: npt.ArrayLike, quantization: Quantization | None = None) -> Value:
        """A copy of the stored numbers. Python numbers become float32 or int32, of rank 1 or more."""
        array = np.array(data)
        if not isinstance(data, np.ndarray | np.generic):
            array = np.array(data, _NARROWER.get(array.dtype.name), ndmin=1)
        return Value.constant(array, quantization and quantization.in_float32())

    def op(self, name: str, /, *operands: Any, **keywords: Any) -> Any:
        """Adds an operation, and returns its output, or the list of them if there are several.

        Keywords name operands, or fields of an extension's payload. Where the inputs do not settle them,
        `dtype`, `quantization` and `outputs` (a count) describe the outputs.
        """
        operator = find_operator(name)
        with concerning(name):
            node, _ = make_node(operator, operands, keywords)
            return self._add(node)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.upper() not in OperationType.__members__:
            raise AttributeError(f"there is no HAL operation called {name.upper()}")
        return functools.partial(self.op, name.upper())

    def if_(self, condition: Value, then: Body, otherwise: Body, *arguments: Any) -> Any:
        """Each branch is a function of `arguments` that adds its operations to this builder."""
        with concerning("IF"):
            values = self._values(arguments)
            branches = [self._subgraph(body, values) for body in (then, otherwise)]
            outputs = [_like(value, shape=None) for value in branches[0].outputs]
            return self._add(IF.node([condition, *map(_reference, branches), *values], outputs))

    def while_(self, condition: Body, body: Body, *arguments: Any) -> Any:
        """`body` returns the next values of the first few arguments, and the loop returns their last."""
        with concerning("WHILE"):
            values = self._values(arguments)
            graphs = [self._subgraph(each, values) for each in (condition, body)]
            outputs = [_like(value, shape=None) for value in graphs[1].outputs]
            return self._add(WHILE.node([*map(_reference, graphs), *values], outputs))

    def state(self, initial: npt.ArrayLike, quantization: Quantization | None = None) -> Value:
        """A tensor that a stateful burst carries from each execution to the next."""
        require(self._graph is self._main, "a body takes state as an argument")
        constant = self.constant(initial, quantization)
        current = _like(constant)
        self._main.states.append(State(initial=constant.array, current=current, next=current))
        self._visible.add(current)
        return current

    def set_state(self, state: Value, value: Value) -> None:
        """Makes `value` what `state` holds in the next execution."""
        matching = [each for each in self._graph.states if each.current is state]
        require(matching, "expected a value that state() returned, outside any body")
        self._check_visible([value])
        matching[0].next = value

    def inline(self, model: Model, *inputs: Any) -> Any:
        """Adds all of `model`'s operations, and returns its outputs as `op` does."""
        graph = resolve(model)
        require(len(inputs) == len(graph.inputs), f"expected {len(graph.inputs)} inputs, got {len(inputs)}")
        copies = dict(zip(graph.inputs, map(self._adapt, self._values(inputs), graph.inputs), strict=True))
        copies |= {each.current: self.state(each.initial, each.current.quantization) for each in graph.states}
        for node in graph.copy_nodes(copies):
            with concerning(node):
                self._add(node)
        for state in graph.states:
            self.set_state(copies[state.current], copies[state.next])
        return _one_or_all([copies[value] for value in graph.outputs])

    def build(self, *outputs: Value, **named_outputs: Value) -> Model:
        values = [*outputs, *named_outputs.values()]
        require(values and all(isinstance(x, Value) for x in values), "build takes one or more tensors")
        self._check_visible(values)
        model = to_model(dataclasses.replace(self._main, outputs=values))
        names = model.interface.output_names = [*model.interface.output_names[: len(outputs)], *named_outputs]
        require(len(set(names)) == len(names), f"two outputs have the same name among {names}")
        return model

    def _add(self, node: Node) -> Any:
        self._check_visible(node.inputs)
        infer_shapes(node)
        self._graph.nodes.append(node)
        self._visible.update(node.outputs)
        return _one_or_all(node.outputs)

    def _check_visible(self, values: Sequence[Value]) -> None:
        require(
            all(x in self._visible or x.data is not None or x.omitted or x.subgraph for x in values),
            "a tensor belongs to another builder, or crosses the edge of a body without being its argument",
        )

    def _values(self, arguments: Sequence[Any]) -> list[Value]:
        return [each if isinstance(each, Value) else self.constant(each) for each in arguments]

    def _subgraph(self, body: Body, arguments: Sequence[Value]) -> Graph:
        outer = self._graph, self._visible
        self._graph = graph = Graph(inputs=[_like(value) for value in arguments])
        self._visible = set(graph.inputs)
        try:
            results = body(*graph.inputs)
            graph.outputs = self._values(results if isinstance(results, list | tuple) else [results])
            self._check_visible(graph.outputs)
        finally:
            self._graph, self._visible = outer
        return graph

    def _adapt(self, value: Value, wanted: Value) -> Value:
        """Plain integers are taken as the stored numbers of a quantized input."""
        require(
            value.dtype == wanted.dtype
            and fits(value.shape, wanted.shape)
            and value.quantization in (None, wanted.quantization),
            f"{wanted.name} must be {wanted.info} with {wanted.quantization or 'no quantization'}, "
            f"got {value.info} with {value.quantization or 'none'}",
        )
        if wanted.type in (value.type, None) and value.quantization == wanted.quantization:
            return value
        adapted: Value = self._add(IDENTITY.node([value], [_like(wanted)]))
        return adapted


def _like(value: Value, **changes: Any) -> Value:
    return dataclasses.replace(value, data=None, name="", **changes)


def _reference(graph: Graph) -> Value:
    return Value(
        type=OperandType.SUBGRAPH, dtype=OPERAND_DTYPES[OperandType.SUBGRAPH], shape=(), subgraph=graph
    )


def _one_or_all(values: list[Value]) -> Value | list[Value]:
    return values[0] if len(values) == 1 else list(values)
