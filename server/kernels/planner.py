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
from nnhal.server.kernels.contract import CompileOptions, Instance, Run
from nnhal.server.kernels.control_flow import Callee, IfUnit, WhileUnit
from nnhal.server.kernels.numpy_unit import NumpyUnit
from nnhal.server.kernels.placement import (
    DEFERRED,
    FOLDED,
    NUMPY,
    ONNX_RUNTIME,
    PLAN,
    Placement,
    load_engine,
    place,
)
from nnhal.server.kernels.plan import EngineUnit, Host, Plan, Step, Unit

MAX_SPECIALIZATIONS = 8  # for each instance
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
    steady: bool = True  # for given input shapes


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
        if engine in (NUMPY, PLAN, DEFERRED):
            held += [value for node in nodes for value in node.inputs]
            compiled.nbytes += _BYTES_PER_NODE * len(nodes)
        if engine == NUMPY:
            steps += [Step(NumpyUnit(x, settled=x in placement.settled), x.inputs, x.outputs) for x in nodes]
            scratch = max(scratch, *map(_scratch_bytes, nodes))
            compiled.instance_bytes += sum(map(_converted_bytes, nodes))
        elif engine == PLAN:
            steps += [_control_step(node, callees) for node in nodes]
        elif not outputs:
            continue
        elif engine == DEFERRED:
            deferred = DeferredUnit(Graph(nodes=nodes, inputs=inputs, outputs=outputs))
            steps.append(Step(deferred, inputs, outputs))
            likely = deferred.compile_likely(options)
            compiled.partitions += likely.partitions if likely else [_partition(DEFERRED, nodes, _WAITING)]
            compiled.steady &= likely is not None and likely.steady
            compiled.nbytes += likely.nbytes if likely else 0
        else:
            segment = load_engine(engine, options).compile(nodes, inputs, outputs)
            steps.append(Step(EngineUnit(segment), inputs, outputs))
            compiled.nbytes += segment.nbytes
            compiled.instance_bytes += segment.instance_bytes

    compiled.partitions.sort(key=lambda partition: partition.operations[0])
    compiled.steady &= _is_steady(placement)
    compiled.nbytes += constant_bytes(held)
    only = steps[0] if len(steps) == 1 else None
    if (
        only
        and isinstance(only.unit, EngineUnit | DeferredUnit)
        and only[1:] == (graph.inputs, graph.outputs)
    ):
        compiled.unit = only.unit
    else:
        compiled.unit = Plan(steps, graph.inputs, graph.outputs)
        compiled.instance_bytes += scratch + peak_bytes(steps, graph.outputs)
    return compiled


def _boundaries(
    graph: Graph, runs: Sequence[tuple[str, list[Node]]]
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


def _is_steady(placement: Placement) -> bool:
    """Whether input shapes alone decide how long an execution takes. Deferred operations are judged apart."""
    return all(
        engine in (DEFERRED, FOLDED) or (node in placement.settled and engine not in (PLAN, ONNX_RUNTIME))
        for node, (engine, _) in placement.sites.items()
    )


def _partition(engine: str, nodes: Sequence[Node], note: str) -> Partition:
    names, indexes = [node.operator.name for node in nodes], [node.index for node in nodes]
    return Partition(engine=engine, operators=names, operations=indexes, note=note)


def _partitions(placement: Placement) -> list[Partition]:
    folded = [node for node, site in placement.sites.items() if site.engine == FOLDED]
    return [
        _partition(engine, nodes, placement.sites[nodes[0]].note)
        for engine, nodes in [*placement.runs(), (FOLDED, folded)]
        if nodes and engine != DEFERRED
    ]


@dataclass(eq=False)
class DeferredUnit:
    """Operations that wait for their input shapes. An instance keeps the ones it has used most recently."""

    graph: Graph
    likely: dict[InputShapes, Compiled] = field(default_factory=dict)  # compiled at preparation

    def compile_likely(self, options: CompileOptions) -> Compiled | None:
        """For open extents of 1, if the model allows them: most often that is a batch of one."""
        if any(value.shape is None for value in self.graph.inputs):
            return None
        shapes = tuple(tuple(1 if n is None else n for n in x.shape or ()) for x in self.graph.inputs)
        with contextlib.suppress(HalError):
            self.likely[shapes] = self._compile(shapes, options)
            del _IN_USE[self, shapes]  # Its key would keep this unit alive, and so its value, for ever.
        return self.likely.get(shapes)

    def instantiate(self, host: Host) -> Instance:
        loaded: dict[InputShapes, tuple[Instance, Compiled, object]] = {}  # the latest last

        def load(shapes: InputShapes) -> tuple[Instance, Compiled, object]:
            compiled = self.likely.get(shapes) or self._compile(shapes, host.options)
            nbytes = compiled.instance_bytes + (0 if shapes in self.likely else compiled.nbytes)
            if len(loaded) >= MAX_SPECIALIZATIONS:
                del loaded[next(iter(loaded))]
            while True:
                try:
                    claim = host.reserve(nbytes)
                    return compiled.unit.instantiate(host), compiled, claim
                except HalError as error:
                    if not loaded or not error.status.name.startswith("RESOURCE_EXHAUSTED"):
                        raise
                del loaded[next(iter(loaded))]

        latest: list[tuple[int, ...] | None] | None = None
        call: Instance | None = None

        def execute(inputs: Sequence[Array | None], run: Run) -> Sequence[Array]:
            nonlocal latest, call
            given = []
            for array in inputs:  # a comprehension would cost a call of its own
                given.append(None if array is None else array.shape)
            if given != latest or call is None:
                shapes, call = tuple(given), None
                loaded[shapes] = loaded.pop(shapes) if shapes in loaded else load(shapes)
                latest, call = given, loaded[shapes][0]
            return call(inputs, run)

        # The usual shape is ready for the first call, and preparation gets to see the engines load it.
        for shapes in self.likely:
            with contextlib.suppress(HalError):
                loaded[shapes] = load(shapes)
        return execute

    def _compile(self, shapes: InputShapes, options: CompileOptions) -> Compiled:
        if compiled := _IN_USE.get((self, shapes)):
            return compiled
        placement = place(self.graph.copy(shapes), options, may_defer=False)
        if placement.refusals:
            raise refuse(list(placement.refusals.values()))
        peak = peak_bytes(placement.graph.nodes, placement.graph.outputs)
        if peak > options.max_instance_bytes:
            raise too_large("with these input shapes the model", peak, options.max_instance_bytes)
        compiled = _IN_USE[self, shapes] = compile_graph(placement, options, {})
        compiled.instance_bytes = max(compiled.instance_bytes, peak)
        return compiled


# Instances of one model share what any of them has compiled.
_IN_USE: weakref.WeakValueDictionary[tuple[DeferredUnit, InputShapes], Compiled] = (
    weakref.WeakValueDictionary()
)
