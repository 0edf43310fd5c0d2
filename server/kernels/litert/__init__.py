"""The tuned CPU engine: LiteRT with XNNPACK.

operation -> lowering -> screening -> segment (stages) -> emission -> interpreter -> runtime
"""

from collections.abc import Sequence

from nnhal.hal.errors import HalError
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.ops.litert import GENERIC
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.contract import CompileOptions, Engine, Trait
from nnhal.server.kernels.litert.lowering import lower
from nnhal.server.kernels.litert.randomness import RANDOM, infer_random
from nnhal.server.kernels.litert.screening import check_call
from nnhal.server.kernels.litert.segment import LiteRtSegment
from nnhal.server.kernels.litert.trial import try_out

_LARGEST_TENSOR_BYTES = 2**31 - 1  # LiteRT counts in an int32


class LiteRtEngine(Engine):
    def __init__(self, options: CompileOptions) -> None:
        self._max_tensor_bytes = min(options.max_tensor_bytes, _LARGEST_TENSOR_BYTES)

    def infer(self, node: Node) -> None:
        """The shape rule of the generic operation. Small results that are known by now become constants."""
        if node.operator is GENERIC:
            call = Call.from_generic(node)
            check_call(call, self._max_tensor_bytes)
            if call.builtin in RANDOM:
                infer_random(call)
            else:
                try_out(call, self._max_tensor_bytes)

    def refusal(self, node: Node) -> str | None:
        try:
            for call in lower(node):
                check_call(call, self._max_tensor_bytes)
        except HalError as error:
            return error.message
        except NotKnownYet:
            return "its shapes and parameters must be known at preparation"
        return None

    def traits(self, node: Node) -> Trait:
        if node.operator is not GENERIC:
            return super().traits(node)
        return Trait.RANDOM if Call.from_generic(node).builtin in RANDOM else Trait.NONE

    def compile(
        self, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> LiteRtSegment:
        calls = [call for node in nodes for call in lower(node)]
        return LiteRtSegment(calls, inputs, outputs, self._max_tensor_bytes)
