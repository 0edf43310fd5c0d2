"""A model as a whole: its subgraphs, its limits, and what the device learns of it."""

import dataclasses
from collections.abc import Sequence

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError
from nnhal.hal.graph.ir import Graph
from nnhal.hal.graph.validation import resolve_all
from nnhal.hal.model import Model
from nnhal.hal.ops import all_operators
from nnhal.hal.ops.control import subgraphs
from nnhal.hal.structs import Extension, ExtensionOperandTypeInformation, Partition
from nnhal.hal.tensor import TENSOR_EXTENSION, with_metadata
from nnhal.server.kernels.analysis import check_values, constant_bytes, peak_bytes, too_large
from nnhal.server.kernels.batching import batching_obstacle
from nnhal.server.kernels.compiler.control_flow import Callee, StatefulUnit
from nnhal.server.kernels.compiler.engines import EngineName
from nnhal.server.kernels.compiler.placement import Placement, place
from nnhal.server.kernels.compiler.planner import compile_graph, refuse
from nnhal.server.kernels.contract import CompileOptions, Program, Trait

_MULTITHREADED = (EngineName.LITERT, EngineName.ONNX_RUNTIME, EngineName.EV, EngineName.DEFERRED)


def supported_extensions() -> list[Extension]:
    names = sorted({operator.extension for operator in all_operators().values() if operator.extension})
    tensor = ExtensionOperandTypeInformation(type=0, is_tensor=True, byte_size=1)
    return [
        Extension(name=name, operand_types=[tensor] if name == TENSOR_EXTENSION else []) for name in names
    ]


def supported_operations(model: Model, options: CompileOptions) -> list[str | None]:
    """For each operation of the main subgraph, why it is refused, or None. An invalid model is an error."""
    placed = _PlacedModel(model, options)
    refusals = (placed.main.refusals.get(node) or placed.refusal for node in placed.main.graph.nodes)
    return [error.message if error else None for error in refusals]


def compile_model(model: Model, options: CompileOptions) -> Program:
    placed = _PlacedModel(model, options)
    if refusals := [*placed.main.refusals.values(), *filter(None, [placed.refusal])]:
        raise refuse(refusals)

    callees: dict[Graph, Callee] = {}
    partitions: list[Partition] = []
    instance_bytes, traits = 0, Trait.NONE
    for number, placement in placed.placements.items():
        compiled = compile_graph(placement, options, callees)
        callees[placement.graph] = Callee(compiled.unit, [value.shape for value in placement.graph.inputs])
        partitions += [dataclasses.replace(each, subgraph=number) for each in compiled.partitions]
        traits |= placement.traits
        instance_bytes += compiled.instance_bytes
    if instance_bytes > options.max_instance_bytes:
        raise too_large("the model", instance_bytes, options.max_instance_bytes)

    graph, initial = placed.graph, [state.initial for state in placed.graph.states]
    return Program(
        unit=StatefulUnit(compiled.unit, initial) if initial else compiled.unit,
        options=options,
        inputs=with_metadata([value.info for value in graph.inputs], model.interface.input_metadata),
        outputs=with_metadata([value.info for value in graph.outputs], model.interface.output_metadata),
        declared_outputs=placed.declared_outputs,
        signatures=model.interface.signatures,
        partitions=sorted(partitions, key=lambda partition: partition.subgraph),
        stateful=bool(initial),
        state_dtypes=[array.dtype for array in initial],
        batching_obstacle=batching_obstacle(graph),
        predictable=compiled.predictable,
        multithreaded=any(each.engine in _MULTITHREADED for each in partitions),
        random=Trait.RANDOM in traits,
        native_loops=Trait.NATIVE_LOOPS in traits,
    )


class _PlacedModel:
    """Everything short of compiling, which is all that decides whether a model is supported."""

    def __init__(self, model: Model, options: CompileOptions) -> None:
        count = sum(len(subgraph.operations) for subgraph in (model.main, *model.referenced))
        if count > options.max_operations:
            raise _over_limit(f"the model has {count:,} operations", options.max_operations)
        graphs = _reachable(resolve_all(model))
        self.graph = graphs[0]
        self.declared_outputs = [value.info for value in self.graph.outputs]
        # From here on, state is further inputs and outputs.
        graphs[0] = Graph(
            nodes=self.graph.nodes,
            inputs=self.graph.inputs + [state.current for state in self.graph.states],
            outputs=self.graph.outputs + [state.next for state in self.graph.states],
        )
        self.placements = {number: place(graph, options, may_defer=True) for number, graph in graphs.items()}
        self.main: Placement = self.placements[0]
        self._refuse_callers(options.max_subgraph_depth)
        self.refusal: HalError | None = None  # of the model as a whole
        try:
            if not self.main.refusals:
                _check_size(list(graphs.values()), options)
        except HalError as error:
            self.refusal = error

    def _refuse_callers(self, max_depth: int) -> None:
        """IF and WHILE are supported only if all that they reach is."""
        depths: dict[Graph, int] = {}
        problems: dict[Graph, HalError] = {}
        for placement in self.placements.values():
            graph = placement.graph
            depths[graph] = 0
            for node in graph.nodes:
                for callee in subgraphs(node):
                    depths[graph] = max(depths[graph], depths[callee] + 1)
                    if depths[callee] >= max_depth:
                        what = f"{node}: subgraphs are nested {depths[callee] + 1} deep"
                        placement.refusals[node] = _over_limit(what, max_depth)
                    elif problem := problems.get(callee):
                        placement.refusals[node] = HalError(problem.status, f"{node}: {problem.message}")
            if placement.refusals:
                problems[graph] = next(iter(placement.refusals.values()))


def _reachable(graphs: dict[int, Graph]) -> dict[int, Graph]:
    reached = {graphs[0]}
    for graph in reversed(graphs.values()):
        if graph in reached:
            reached.update(callee for node in graph.nodes for callee in subgraphs(node))
    return {number: graph for number, graph in graphs.items() if graph in reached}


def _check_size(graphs: Sequence[Graph], options: CompileOptions) -> None:
    nbytes = 0
    for graph in graphs:
        check_values(graph.inputs, options.max_tensor_bytes)
        nbytes += constant_bytes([value for node in graph.nodes for value in node.inputs])
        nbytes += peak_bytes(graph.nodes, graph.outputs)
    if nbytes > options.max_instance_bytes:
        raise too_large("the model", nbytes, options.max_instance_bytes)


def _over_limit(what: str, limit: int) -> HalError:
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, f"{what}, and the limit is {limit:,}")
