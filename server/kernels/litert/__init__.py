"""The tuned CPU engine: LiteRT with XNNPACK.

operation -> lowering -> guards -> segment (stages) -> emission -> runtime
"""

from collections.abc import Sequence

from nnhal.hal.errors import HalError
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.litert import hazards, sizes  # noqa: F401  (they register the guards)
from nnhal.server.kernels.litert.guards import check_call
from nnhal.server.kernels.litert.lowering import lower
from nnhal.server.kernels.litert.segment import LiteRtSegment
from nnhal.server.kernels.litert.trial import try_out


class LiteRtEngine:
    name = "litert"

    def infer(self, node: Node) -> None:
        """The shape rule of the generic operation. Small results that are known by now become constants."""
        call = Call.from_generic(node)
        check_call(call)
        try_out(call)

    def refusal(self, node: Node) -> str | None:
        try:
            for call in lower(node):
                check_call(call)
        except HalError as error:
            return error.message
        except NotKnownYet:
            return "its shapes and parameters must be known at preparation"
        return None

    def compile(
        self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> LiteRtSegment:
        return LiteRtSegment([call for node in nodes for call in lower(node)], inputs, outputs)
