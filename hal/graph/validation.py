"""A Model, checked against every rule of the HAL and resolved into a Graph. `export` is the inverse."""

import graphlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnhal.hal.enums import OperandLifeTime as LifeTime
from nnhal.hal.errors import HalError, concerning, invalid, require
from nnhal.hal.graph.ir import Graph, Node, NotKnownYet, State, Value
from nnhal.hal.graph.operands import OperandReader
from nnhal.hal.model import MAX_METADATA_SIZE, Model, ModelInterface, Operation, Subgraph
from nnhal.hal.ops import all_operators
from nnhal.hal.ops.definition import Operator
from nnhal.hal.ops.signature import Binding
from nnhal.hal.tensor import merge

_WRITTEN = (LifeTime.TEMPORARY_VARIABLE, LifeTime.SUBGRAPH_OUTPUT)


def resolve(model: Model) -> Graph:
    """The main subgraph, or INVALID_ARGUMENT. Its constants are read-only views of the model's data."""
    return resolve_all(model)[0]


def resolve_all(model: Model) -> dict[int, Graph]:
    """Every subgraph, each after those it refers to. 0 is the main one and n is `referenced[n - 1]`."""
    referenced: dict[int, Graph] = {}
    resolver = _Resolver(OperandReader(model, referenced))
    for index in _callees_first(model):
        with concerning(f"referenced subgraph {index}"):
            referenced[index] = resolver.subgraph(model.referenced[index])
            require(not referenced[index].states, "only the main subgraph may have state")
    main = resolver.subgraph(model.main)
    _apply_names(main, model.interface)
    _check_metadata(main, model.interface)
    return {index + 1: graph for index, graph in referenced.items()} | {0: main}


def _callees_first(model: Model) -> list[int]:
    count = len(model.referenced)

    def callees(subgraph: Subgraph) -> list[int]:
        indexes = [each.location.offset for each in subgraph.operands if each.lifetime == LifeTime.SUBGRAPH]
        for index in indexes:
            require(0 <= index < count, f"an operand refers to subgraph {index}, and the model has {count}")
        return indexes

    callees(model.main)
    try:
        return list(
            graphlib.TopologicalSorter(dict(enumerate(map(callees, model.referenced)))).static_order()
        )
    except graphlib.CycleError as error:
        raise invalid(f"referenced subgraph {error.args[1][0]} is part of a cycle") from None


class _Resolver:
    def __init__(self, reader: OperandReader) -> None:
        self.reader = reader
        self.operators = {(each.extension, each.code): each for each in all_operators().values()}
        self.payloads: dict[tuple[Operator, int], Any] = {}

    def subgraph(self, subgraph: Subgraph) -> Graph:
        require(subgraph.operands and subgraph.operations, "a subgraph needs operands and operations")
        require(len(subgraph.output_indexes), "a subgraph needs an output")
        values: list[Value] = []
        try:
            for operand in subgraph.operands:
                values.append(self.reader.read(operand))
        except HalError as error:
            raise HalError(error.status, f"operand {len(values)}: {error.message}") from error
        _check_order(subgraph)
        graph = Graph(
            inputs=_listed(subgraph, values, subgraph.input_indexes, LifeTime.SUBGRAPH_INPUT),
            outputs=_listed(subgraph, values, subgraph.output_indexes, LifeTime.SUBGRAPH_OUTPUT),
            states=self._states(subgraph, values),
        )
        for index, operation in enumerate(subgraph.operations):
            name = f"type {operation.type}"
            try:
                operator = self._operator(operation.type)
                name = operator.name
                graph.nodes.append(self._node(operator, operation, values, index))
            except HalError as error:
                raise HalError(error.status, f"operation {index} ({name}): {error.message}") from error
        return graph

    def _operator(self, code: int) -> Operator:
        if operator := self.operators.get((None, code)):
            return operator
        key = extension, number = self.reader.extension_of(code)
        if key not in self.operators:
            name = f"{extension} {number}"
            self.operators[key] = Operator(
                name=name, code=number, extension=extension, signatures=(), shape=_unknown
            )
        return self.operators[key]

    def _node(self, operator: Operator, operation: Operation, values: list[Value], index: int) -> Node:
        inputs = [values[each] for each in operation.inputs]
        outputs = [values[each] for each in operation.outputs]
        if not operator.signatures:  # Nothing more can be checked of an operator that is not installed.
            binding = Binding([], [], {}, {})
            return Node(operator=operator, binding=binding, inputs=inputs, outputs=outputs, index=index)
        payload = self._payload(operator, inputs) if operator.payload else None
        return operator.node(inputs, outputs, payload, index)

    def _payload(self, operator: Operator, inputs: list[Value]) -> Any:
        last = inputs.pop() if inputs else None
        if (
            not last
            or last.type is not None
            or last.data is None
            or last.dtype != np.uint8
            or last.data.ndim != 1
        ):
            raise invalid("the last input must be a constant uint8 extension vector that holds the payload")
        key = (operator, id(last.data))
        if key not in self.payloads:
            self.payloads[key] = operator.decode_payload(last.data.data)
        return self.payloads[key]

    def _states(self, subgraph: Subgraph, values: list[Value]) -> list[State]:
        currents, nexts = [], []
        for index, value in enumerate(values):
            if value not in self.reader.states:
                continue
            if value.data is not None:
                currents.append((value, value.data))
            else:
                temporary = subgraph.operands[index].lifetime == LifeTime.TEMPORARY_VARIABLE
                require(temporary, f"operand {index}: state is a constant or a temporary")
                nexts.append(value)
        require(len(currents) == len(nexts), f"{len(currents)} initial states have {len(nexts)} next values")
        states = []
        for index, ((current, initial), following) in enumerate(zip(currents, nexts, strict=True)):
            with concerning(f"state {index}"):
                require(
                    (current.dtype, current.quantization) == (following.dtype, following.quantization),
                    f"the next value, {following.info}, must be typed and quantized as {current.info} is",
                )
                following.shape = merge(current.shape, following.shape)
            current.data = None
            states.append(State(initial=initial, current=current, next=following))
        return states


def _unknown() -> None:
    raise NotKnownYet


def _check_order(subgraph: Subgraph) -> None:
    """Each temporary and output has one writer, ahead of its readers, and nothing else is written."""
    count = len(subgraph.operands)
    ready = [operand.lifetime not in _WRITTEN for operand in subgraph.operands]
    for number, operation in enumerate(subgraph.operations):
        for index in (*operation.inputs, *operation.outputs):
            if not 0 <= index < count:
                raise invalid(f"operation {number} uses operand {index}, and the subgraph has {count}")
        for index in operation.inputs:
            if not ready[index]:
                raise invalid(f"operation {number} reads operand {index} before it is written")
        for index in operation.outputs:
            if ready[index]:
                raise invalid(f"operation {number} writes operand {index}, which already has a value")
            ready[index] = True
    if not all(ready):
        raise invalid(f"operand {ready.index(False)} is never written")


def _listed(
    subgraph: Subgraph, values: list[Value], indexes: Sequence[int], lifetime: LifeTime
) -> list[Value]:
    expected = [index for index, operand in enumerate(subgraph.operands) if operand.lifetime == lifetime]
    if sorted(indexes) != expected:
        raise invalid(
            f"the {lifetime.name} operands are {expected[:20]}, and the subgraph lists {indexes[:20]}"
        )
    return [values[index] for index in indexes]


def _apply_names(graph: Graph, interface: ModelInterface) -> None:
    for side, values, names, aliases in (
        ("input", graph.inputs, interface.input_names, [each.input_names for each in interface.signatures]),
        (
            "output",
            graph.outputs,
            interface.output_names,
            [each.output_names for each in interface.signatures],
        ),
    ):
        for given in (names, *aliases):
            require(len(given) in (0, len(values)), f"{len(values)} {side}s have {len(given)} names")
        for index, value in enumerate(values):
            value.name = (names[index] if names else "") or f"{side}_{index}"
        require(len({value.name for value in values}) == len(values), f"two {side}s have the same name")


def _check_metadata(graph: Graph, interface: ModelInterface) -> None:
    inputs, outputs = interface.input_metadata, interface.output_metadata
    for side, values, given in (("input", graph.inputs, inputs), ("output", graph.outputs, outputs)):
        require(len(given) in (0, len(values)), f"{len(values)} {side}s have metadata for {len(given)}")
    size = sum(each.size for each in (*inputs, *outputs))
    require(size <= MAX_METADATA_SIZE, f"the model has over {MAX_METADATA_SIZE >> 20} MiB of metadata")
