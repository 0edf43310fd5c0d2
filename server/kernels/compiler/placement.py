"""Decides where each operation of a graph runs, or why it cannot."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.graph.ir import Graph, Node, NotKnownYet, Value
from nnhal.hal.ops.control import IF, WHILE
from nnhal.server.kernels import analysis
from nnhal.server.kernels.compiler.engines import ENGINE_OF_EXTENSION, EngineName, load_engine
from nnhal.server.kernels.contract import CompileOptions, Trait
from nnhal.server.kernels.plan import as_hal_error


class Site(NamedTuple):
    engine: EngineName
    note: str = ""


@dataclass
class Placement:
    graph: Graph
    sites: dict[Node, Site] = field(default_factory=dict)
    refusals: dict[Node, HalError] = field(default_factory=dict)
    settled: set[Node] = field(default_factory=set)  # those with nothing left for an execution to check
    traits: Trait = Trait.NONE  # of all its operations together

    def runs(self) -> list[tuple[EngineName, list[Node]]]:
        """Consecutive operations at one site, with its engine. Folded ones do not interrupt them."""
        nodes = (node for node, site in self.sites.items() if site.engine != EngineName.FOLDED)
        return [(site.engine, list(run)) for (site, _), run in groupby(nodes, self._run_key)]

    def _run_key(self, node: Node) -> tuple[Site, Node | None]:
        """Each ONNX model has its own session."""
        site = self.sites[node]
        return (
            site,
            node if site.engine == EngineName.ONNX_RUNTIME else None,
        )


def place(graph: Graph, options: CompileOptions, *, may_defer: bool) -> Placement:
    """Infers shapes and folds constants on the way, in the graph itself."""
    placer = _Placer(Placement(graph), options, may_defer)
    for node in graph.nodes:
        try:
            placer.placement.sites[node] = placer.place(node)
        except Exception as error:
            placer.placement.refusals[node] = as_hal_error(error, node)
    return placer.placement


class _Placer:
    def __init__(self, placement: Placement, options: CompileOptions, may_defer: bool) -> None:
        self.placement, self.options, self.may_defer = placement, options, may_defer
        self.folder = analysis.Folder()
        self.deferring = False
        self.inside_litert: set[Value] = set()

    def place(self, node: Node) -> Site:
        operator = node.operator
        if not operator.signatures:
            raise invalid(f"this device has no operation {operator.code} of extension {operator.extension}")
        analysis.check_values(node.inputs, self.options.max_tensor_bytes)
        if operator.function and analysis.lacks_operand(node):
            return Site(EngineName.NUMPY)  # The HAL has this fail at execution.
        if not operator.function and (name := _engine_of(node)):
            load_engine(name, self.options).infer(node)
            if node.outputs and node.outputs[0].data is not None:
                return Site(EngineName.FOLDED)
        settled = analysis.infer(node)
        analysis.check_values(node.outputs, self.options.max_tensor_bytes)
        if settled:
            self.placement.settled.add(node)
            if self.folder.fold(node):
                return Site(EngineName.FOLDED)

        site = self._site(node)
        # Plan steps, ONNX Runtime and EV take any shape as it comes. The others want to know it first,
        # except that LiteRT follows shapes that arise within its own segment.
        known_there = self.inside_litert if site.engine == EngineName.LITERT else ()
        self.deferring = (
            self.may_defer
            and site.engine in (EngineName.LITERT, EngineName.NUMPY)
            and (self.deferring or any(analysis.is_open(x) and x not in known_there for x in node.inputs))
        )
        if self.deferring:
            return Site(EngineName.DEFERRED)
        if site.engine == EngineName.LITERT:
            self.inside_litert.update(node.outputs)
        elif self.inside_litert:
            self.inside_litert = set()
        return site

    def _site(self, node: Node) -> Site:
        operator = node.operator
        name = _engine_of(node)
        if operator.function and (name is None or not self.options.tuned or _has_empty_tensor(node)):
            return self._numpy_site(node)
        if name is None:
            require(operator is IF or operator is WHILE, "it has no kernel")
            return Site(EngineName.PLAN)
        engine = load_engine(name, self.options)
        try:
            reason = engine.refusal(node)
        except NotKnownYet:
            reason = "its shapes and parameters must be known at preparation"
        if reason is None:
            self.placement.traits |= engine.traits(node)
            return Site(name, engine.note(node))
        require(operator.function, reason)
        return self._numpy_site(node)

    def _numpy_site(self, node: Node) -> Site:
        if not node.operator.pure:
            self.placement.traits |= Trait.RANDOM
        return Site(EngineName.NUMPY)


def _engine_of(node: Node) -> EngineName | None:
    """The tuned engine to offer it to."""
    operator = node.operator
    return None if operator is IF or operator is WHILE else ENGINE_OF_EXTENSION.get(operator.extension)


def _has_empty_tensor(node: Node) -> bool:
    return any(value.shape and 0 in value.shape for value in (*node.inputs, *node.outputs))
