"""Decides where each operation of a graph runs, or why it cannot."""

import functools
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.graph.ir import Graph, Node, NotKnownYet, Value
from nnhal.hal.ops.control import IF, WHILE
from nnhal.hal.ops.litert import GENERIC
from nnhal.server.kernels import analysis
from nnhal.server.kernels.contract import CompileOptions, Engine
from nnhal.server.kernels.plan import as_hal_error

LITERT, ONNX_RUNTIME, EV = "litert", "onnxruntime", "ev"
NUMPY, PLAN, FOLDED = "numpy", "plan", "folded"
DEFERRED = "deferred"  # placed again when the input shapes are known

ENGINE_OF_EXTENSION = {
    None: LITERT,
    "nnhal.litert": LITERT,
    "nnhal.onnx": ONNX_RUNTIME,
    "nnhal.ev": EV,
    "nnhal.cvu": EV,
    "nnhal.image": EV,
}


@functools.lru_cache(maxsize=16)
def load_engine(name: str, options: CompileOptions) -> Engine:
    """Each is imported when the first operation that it might run appears."""
    if name == LITERT:
        from nnhal.server.kernels.litert import LiteRtEngine

        return LiteRtEngine()
    if name == ONNX_RUNTIME:
        from nnhal.server.kernels.onnx import OnnxEngine

        return OnnxEngine(options)
    from nnhal.server.kernels.ev import EvEngine

    return EvEngine()


class Site(NamedTuple):
    engine: str
    note: str = ""


@dataclass
class Placement:
    graph: Graph
    sites: dict[Node, Site] = field(default_factory=dict)
    refusals: dict[Node, HalError] = field(default_factory=dict)
    settled: set[Node] = field(default_factory=set)  # those with nothing left for an execution to check

    def runs(self) -> list[tuple[str, list[Node]]]:
        """Consecutive operations at one site, with its engine. Folded ones do not interrupt them."""
        nodes = (node for node, site in self.sites.items() if site.engine != FOLDED)
        return [(site.engine, list(run)) for (site, _), run in groupby(nodes, self._run_key)]

    def _run_key(self, node: Node) -> tuple[Site, Node | None]:
        site = self.sites[node]
        return site, node if site.engine == ONNX_RUNTIME else None  # each ONNX model has its own session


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
            return Site(NUMPY)  # The HAL has this fail at execution.
        if operator is GENERIC:
            load_engine(LITERT, self.options).infer(node)  # type: ignore[attr-defined]
            if node.outputs[0].data is not None:
                return Site(FOLDED)
        settled = analysis.infer(node)
        analysis.check_values(node.outputs, self.options.max_tensor_bytes)
        if settled:
            self.placement.settled.add(node)
            if self.folder.fold(node):
                return Site(FOLDED)

        site = self._site(node)
        # Plan steps, ONNX Runtime and EV take any shape as it comes. The others want to know it first,
        # except that LiteRT follows shapes that arise within its own segment.
        known_there = self.inside_litert if site.engine == LITERT else ()
        self.deferring = (
            self.may_defer
            and site.engine in (LITERT, NUMPY)
            and (self.deferring or any(analysis.is_open(x) and x not in known_there for x in node.inputs))
        )
        if self.deferring:
            return Site(DEFERRED)
        if site.engine == LITERT:
            self.inside_litert.update(node.outputs)
        elif self.inside_litert:
            self.inside_litert = set()
        return site

    def _site(self, node: Node) -> Site:
        operator = node.operator
        if operator is IF or operator is WHILE:
            return Site(PLAN)
        name = ENGINE_OF_EXTENSION.get(operator.extension)
        if operator.function and (name is None or not self.options.tuned or _has_empty_tensor(node)):
            return Site(NUMPY)
        if name is None:
            raise invalid("it has no kernel")
        engine = load_engine(name, self.options)
        try:
            reason = engine.refusal(node)
        except NotKnownYet:
            reason = "its shapes and parameters must be known at preparation"
        if reason is None:
            return Site(name, engine.note(node) if hasattr(engine, "note") else "")
        require(operator.function, reason)
        return Site(NUMPY)


def _has_empty_tensor(node: Node) -> bool:
    return any(value.shape and 0 in value.shape for value in (*node.inputs, *node.outputs))
