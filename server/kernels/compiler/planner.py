"""Compiles a placed graph into a unit: at preparation, and again for each input shape that was left open."""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError
from nnhal.hal.graph.ir import Graph, Node, Value
from nnhal.hal.ops.control import IF, subgraphs
from nnhal.hal.structs import Partition
from nnhal.hal.tensor import Array
from nnhal.server.kernels.analysis import constant_bytes, peak_bytes, too_large
from nnhal.server.kernels.compiler.control_flow import Callee, ControlUnit, IfUnit, WhileUnit
from nnhal.server.kernels.compiler.engines import EngineName, load_engine
from nnhal.server.kernels.compiler.placement import Placement, place
from nnhal.server.kernels.contract import CompileOptions, Host, Instance, Run, Unit
from nnhal.server.kernels.numpy import NumpyUnit
from nnhal.server.kernels.plan import Plan, Step

_BYTES_PER_NODE = 2048  # of Python objects, where a unit keeps its part of the graph
_LISTED_REFUSALS = 100
_WAITING = "compiled for each input shape on first use"

InputShapes: TypeAlias = tuple[tuple[int, ...] | None, ...]  # None is an omitted input


@dataclass(eq=False)
class Compiled:
    unit: Unit = field(init=False)
    partitions: list[Partition] = field(default_factory=list)
    nbytes: int = 0
    instance_bytes: int = 0
    predictable: bool = True  # for given input shapes


def refuse(refusals: Sequence[HalError]) -> HalError:
    """One error that lists them all."""
    message = "; ".join(error.message for error in refusals[:_LISTED_REFUSALS])
    if len(refusals) > _LISTED_REFUSALS:
        message += f"; and {len(refusals) - _LISTED_REFUSALS} more"
    exhausted = ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT
    over_limit = any(error.status == exhausted for error in refusals)
    return HalError(exhausted if over_limit else ErrorStatus.INVALID_ARGUMENT, message)


def compile_graph(placement: Placement, options: CompileOptions, callees: Mapping[Graph, Callee]) -> Compiled:
    graph, runs = placement.graph, placement.runs()
    compiled = Compiled(partitions=_partitions(placement))
    steps: list[Step] = []
    held = [value for value in graph.outputs if value.data is not None]  # the constants that the plan keeps
    scratch = 0
    for (engine, nodes), (inputs, outputs) in zip(runs, _boundaries(graph, runs), strict=True):
        if engine in (EngineName.NUMPY, EngineName.PLAN, EngineName.DEFERRED):
            held += [value for node in nodes for value in node.inputs]
            compiled.nbytes += _BYTES_PER_NODE * len(nodes)
        if engine == EngineName.NUMPY:
            steps += [Step(NumpyUnit(x, settled=x in placement.settled), x.inputs, x.outputs) for x in nodes]
            scratch = max(scratch, *map(_scratch_bytes, nodes))
            compiled.instance_bytes += sum(map(_converted_bytes, nodes))
        elif engine == EngineName.PLAN:
            steps += [_control_step(node, callees) for node in nodes]
        elif not outputs:
            continue
        elif engine == EngineName.DEFERRED:
            deferred = DeferredUnit(Graph(nodes=nodes, inputs=inputs, outputs=outputs))
            steps.append(Step(deferred, inputs, outputs))
            likely = deferred.compile_likely(options)
            compiled.partitions += (
                likely.partitions if likely else [_partition(EngineName.DEFERRED, nodes, _WAITING)]
            )
            compiled.predictable &= likely is not None and likely.predictable
            compiled.nbytes += likely.nbytes if likely else 0
        else:
            segment = load_engine(engine, options).compile(nodes, inputs, outputs)
            steps.append(Step(segment, inputs, outputs))
            compiled.nbytes += segment.nbytes
            compiled.instance_bytes += segment.instance_bytes

    compiled.partitions.sort(key=lambda partition: partition.operations[0])
    compiled.predictable &= _is_predictable(placement)
    compiled.nbytes += constant_bytes(held)
    only = steps[0] if len(steps) == 1 else None
    if (
        only
        and not isinstance(only.unit, NumpyUnit | ControlUnit)
        and only[1:] == (graph.inputs, graph.outputs)
    ):
        compiled.unit = only.unit
    else:
        compiled.unit = Plan(steps, graph.inputs, graph.outputs)
        compiled.instance_bytes += scratch + peak_bytes(steps, graph.outputs)
    return compiled


def _boundaries(
    graph: Graph, runs: Sequence[tuple[EngineName, list[Node]]]
) -> list[tuple[list[Value], list[Value]]]:
    """What each run reads from outside, and makes for outside. The graph's own come first, in its order."""
    order = {value: index for values in (graph.inputs, graph.outputs) for index, value in enumerate(values)}
    needed = set(graph.outputs)
    boundaries = []
    for _, nodes in reversed(runs):
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in nodes for value in node.inputs if value.data is None)
        inputs = [value for value in read if value not in made and not value.omitted]
        outputs = [value for value in made if value in needed]
        needed.update(inputs)
        for values in (inputs, outputs):
            values.sort(key=lambda value: order.get(value, len(order)))
        boundaries.append((inputs, outputs))
    return boundaries[::-1]


def _control_step(node: Node, callees: Mapping[Graph, Callee]) -> Step:
    kind = IfUnit if node.operator is IF else WhileUnit
    unit = kind(str(node), [callees[each] for each in subgraphs(node)], [x.shape for x in node.outputs])
    return Step(unit, [value for value in node.inputs if not value.subgraph], node.outputs)


def _scratch_bytes(node: Node) -> int:
    """An estimate: a float32 copy of each tensor that passes through the kernel."""
    tensors = (value for value in (*node.inputs, *node.outputs) if value.data is None)
    return sum(4 * (value.nbytes or 0) // value.dtype.itemsize for value in tensors)


def _converted_bytes(node: Node) -> int:
    constants = (value.data for value in node.inputs if value.data is not None and node.operator.real)
    return sum(4 * data.size for data in constants if data.dtype != "float32")


def _is_predictable(placement: Placement) -> bool:
    """Whether input shapes alone decide how long an execution takes. Deferred operations are judged apart."""
    return all(
        engine in (EngineName.DEFERRED, EngineName.FOLDED)
        or (node in placement.settled and engine not in (EngineName.PLAN, EngineName.ONNX_RUNTIME))
        for node, (engine, _) in placement.sites.items()
    )


def _partition(engine: EngineName, nodes: Sequence[Node], note: str) -> Partition:
    names, indexes = [node.operator.name for node in nodes], [node.index for node in nodes]
    return Partition(engine=engine.value, operators=names, operations=indexes, note=note)


def _partitions(placement: Placement) -> list[Partition]:
    folded = [node for node, site in placement.sites.items() if site.engine == EngineName.FOLDED]
    return [
        _partition(engine, nodes, placement.sites[nodes[0]].note)
        for engine, nodes in [*placement.runs(), (EngineName.FOLDED, folded)]
        if nodes and engine != EngineName.DEFERRED
    ]


@dataclass(eq=False)
class DeferredUnit:
    """Operations that wait for their input shapes."""

    graph: Graph
    likely: dict[InputShapes, Compiled] = field(default_factory=dict)  # compiled at preparation

    def compile_likely(self, options: CompileOptions) -> Compiled | None:
        """For open extents of 1, if the model allows them: most often that is a batch of one."""
        if any(value.shape is None for value in self.graph.inputs):
            return None
        shapes = tuple(tuple(1 if n is None else n for n in x.shape or ()) for x in self.graph.inputs)
        with contextlib.suppress(HalError):
            self.likely[shapes] = self._compile(shapes, options)
        return self.likely.get(shapes)

    def instantiate(self, host: Host) -> Instance:
        # The likely shape is ready for the first call, and is never evicted.
        resident: dict[InputShapes, Instance] = {}
        for shapes, compiled in self.likely.items():
            with contextlib.suppress(HalError):
                resident[shapes] = compiled.unit.instantiate(host)
        cache, owner = host.shapes, object()

        def load(shapes: InputShapes, run: Run) -> Instance:
            with run.compiling():
                compiled = self._compile(shapes, host.options)
                nbytes = compiled.nbytes + compiled.instance_bytes
                return cache.add(owner, shapes, nbytes, lambda: compiled.unit.instantiate(host))

        def execute(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            shapes: InputShapes = ()
            for array in inputs:  # a comprehension would cost a call of its own
                shapes += (None if array is None else array.shape,)
            return (resident.get(shapes) or cache.get(owner, shapes) or load(shapes, run))(inputs, run)

        weakref.finalize(execute, cache.forget, owner).atexit = False
        return execute

    def _compile(self, shapes: InputShapes, options: CompileOptions) -> Compiled:
        placement = place(self.graph.copy(shapes), options, may_defer=False)
        if placement.refusals:
            raise refuse(list(placement.refusals.values()))
        peak = peak_bytes(placement.graph.nodes, placement.graph.outputs)
        if peak > options.max_instance_bytes:
            raise too_large("with these input shapes the model", peak, options.max_instance_bytes)
        compiled = compile_graph(placement, options, {})
        compiled.instance_bytes = max(compiled.instance_bytes, peak)
        return compiled
