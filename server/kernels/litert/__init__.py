"""The tuned CPU engine: LiteRT with XNNPACK.

operation -> lowering -> guards -> segment (stages) -> emission -> runtime
"""

from collections.abc import Sequence

from nnhal.hal.errors import HalError
from nnhal.hal.graph import Node, NotKnownYet, Value
from nnhal.hal.ops.litert import GENERIC
from nnhal.server.kernels.litert.guards import check_call
from nnhal.server.kernels.litert.lowering import lower
from nnhal.server.kernels.litert.segment import LiteRtSegment, try_out


class LiteRtEngine:
    name = "litert"

    def refusal(self, node: Node) -> str | None:
        try:
            for call in lower(node):
                check_call(call)
                if node.operator is GENERIC:
                    try_out(call)
        except HalError as error:
            return error.message
        except NotKnownYet:
            return "its shapes and parameters must be known at preparation"
        return None

    def compile(
        self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> LiteRtSegment:
        return LiteRtSegment([call for node in nodes for call in lower(node)], inputs, outputs)
