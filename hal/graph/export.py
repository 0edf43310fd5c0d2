"""A Graph as a Model. Equal graphs give equal bytes, since those are hashed for the cache token."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from nnhal.hal import serde
from nnhal.hal.enums import EXTENSION_TYPE_LOW_BITS_TYPE
from nnhal.hal.enums import OperandLifeTime as LifeTime
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Graph, Node, Value
from nnhal.hal.model import (
    DataLocation,
    ExtensionNameAndPrefix,
    Memory,
    Model,
    ModelInterface,
    Operand,
    Operation,
    Subgraph,
    SymmPerChannelQuantParams,
)
from nnhal.hal.ops.control import IDENTITY
from nnhal.hal.tensor import SCALAR_TYPES, TENSOR_EXTENSION, Array
from nnhal.hal.wire.model_file import MAX_POOLS

_SMALLEST_POOL = 16 * 1024
_NOWHERE = DataLocation()


def to_model(graph: Graph, *, relaxed: bool = False) -> Model:
    """Large constants are shared with the graph, not copied."""
    writer = _ModelWriter()
    main = _SubgraphWriter(writer, graph).subgraph
    referenced = []
    for inner in writer.referenced:  # which grows as bodies refer to others
        require(not inner.states, "only the main subgraph may have state")
        referenced.append(_SubgraphWriter(writer, inner).subgraph)
    return Model(
        main=main,
        referenced=referenced,
        operand_values=bytes(writer.values),
        pools=writer.pools,
        relax_computation_float32to_float16=relaxed,
        extension_name_to_prefix=[
            ExtensionNameAndPrefix(name=name, prefix=prefix) for name, prefix in writer.prefixes.items()
        ],
        interface=ModelInterface(
            input_names=_names(graph.inputs, "input"),
            output_names=_names(graph.outputs, "output"),
        ),
    )


def _names(values: Sequence[Value], side: str) -> list[str]:
    names: dict[str, None] = {}
    for index, value in enumerate(values):
        name = value.name or f"{side}_{index}"
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return list(names)


class _ModelWriter:
    """What subgraphs share."""

    def __init__(self) -> None:
        self.values = bytearray()
        self.pools: list[Memory] = []
        self.prefixes: dict[str, int] = {}
        self.referenced: list[Graph] = []
        self.offsets: dict[Graph, int] = {}
        # By the array's identity. Holding the array keeps that from being reused.
        self.stored: dict[int, tuple[Array, LifeTime, DataLocation]] = {}

    def code(self, extension: str, number: int) -> int:
        prefix = self.prefixes.setdefault(extension, len(self.prefixes) + 1)
        return prefix << EXTENSION_TYPE_LOW_BITS_TYPE | number

    def refer(self, graph: Graph) -> DataLocation:
        if graph not in self.offsets:
            self.offsets[graph] = len(self.referenced)
            self.referenced.append(graph)
        return DataLocation(offset=self.offsets[graph])

    def store(self, array: Array) -> tuple[LifeTime, DataLocation]:
        if id(array) not in self.stored:
            if array.nbytes >= _SMALLEST_POOL and len(self.pools) < MAX_POOLS:
                place = LifeTime.CONSTANT_POOL, DataLocation(pool_index=len(self.pools), length=array.nbytes)
                self.pools.append(Memory(data=np.ravel(array).view(np.uint8).data))
            else:
                self.values += bytes(-len(self.values) % array.itemsize)
                place = LifeTime.CONSTANT_COPY, DataLocation(offset=len(self.values), length=array.nbytes)
                self.values += array.tobytes()
            self.stored[id(array)] = (array, *place)
        return self.stored[id(array)][1:]


class _SubgraphWriter:
    def __init__(self, model: _ModelWriter, graph: Graph) -> None:
        self.model = model
        self.subgraph = Subgraph()
        self.indexes: dict[Value, int] = {}
        self.scalars: dict[object, int] = {}
        self.nodes = list(graph.nodes)
        self.unclaimed = {value for node in graph.nodes for value in node.outputs}

        self.subgraph.input_indexes = [self._add(value, LifeTime.SUBGRAPH_INPUT) for value in graph.inputs]
        self.subgraph.output_indexes = [
            self._add(self._claim(value), LifeTime.SUBGRAPH_OUTPUT) for value in graph.outputs
        ]
        for state in graph.states:
            initial = dataclasses.replace(state.current, shape=state.initial.shape, data=state.initial)
            self.indexes[state.current] = self._add(initial, is_state=True)
            self._add(self._claim(state.next), LifeTime.TEMPORARY_VARIABLE, is_state=True)
        self.subgraph.operations = [self._operation(node) for node in self.nodes]

    def _claim(self, value: Value) -> Value:
        """An operand has one lifetime, so a value that already has a part to play is copied."""
        if value in self.unclaimed:
            self.unclaimed.remove(value)
            return value
        copy = dataclasses.replace(value, data=None)
        self.nodes.append(IDENTITY.node([value], [copy]))
        return copy

    def _operation(self, node: Node) -> Operation:
        operator = node.operator
        inputs = [self._index(value) for value in node.inputs]
        if operator.payload:
            payload = np.frombuffer(operator.encode_payload(node.payload), np.uint8)
            inputs.append(self._add(Value.constant(payload)))
        return Operation(
            type=self.model.code(operator.extension, operator.code) if operator.extension else operator.code,
            inputs=inputs,
            outputs=[self._index(value) for value in node.outputs],
        )

    def _index(self, value: Value) -> int:
        if value.data is not None and value.type in SCALAR_TYPES:
            # Most of a network's operands are a few strides and flags, over and over.
            key = value.type, value.data.tobytes()
            if key not in self.scalars:
                self.scalars[key] = self._add(value)
            return self.scalars[key]
        return self.indexes[value] if value in self.indexes else self._add(value)

    def _add(self, value: Value, lifetime: LifeTime | None = None, *, is_state: bool = False) -> int:
        location = _NOWHERE
        if lifetime is None:
            if value.subgraph:
                lifetime, location = LifeTime.SUBGRAPH, self.model.refer(value.subgraph)
            elif value.omitted:
                lifetime = LifeTime.NO_VALUE
            elif value.data is not None:
                lifetime, location = self.model.store(np.asarray(value.data, value.dtype))
            else:
                lifetime = LifeTime.TEMPORARY_VARIABLE
        if value.type is None or is_state:
            spec = dataclasses.replace(value.info.to_spec(), name="", is_state=is_state)
            operand = Operand(type=self.model.code(TENSOR_EXTENSION, 0), extra_params=serde.to_bytes(spec))
        else:
            operand = Operand(type=value.type, dimensions=[extent or 0 for extent in value.shape or ()])
            _quantize(operand, value)
        operand.lifetime, operand.location = lifetime, location
        self.indexes[value] = len(self.subgraph.operands)
        self.subgraph.operands.append(operand)
        return self.indexes[value]


def _quantize(operand: Operand, value: Value) -> None:
    if quantization := value.quantization:
        if isinstance(quantization.scale, tuple):
            scales, axis = list(quantization.scale), quantization.axis or 0
            operand.extra_params = SymmPerChannelQuantParams(scales=scales, channel_dim=axis)
        else:
            operand.scale, operand.zero_point = quantization.scale, np.asarray(quantization.zero_point).item()
