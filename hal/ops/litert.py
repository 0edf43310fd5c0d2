"""The generic operation, which carries a LiteRT operator that no HAL operation matches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.graph import Node
from nnhal.hal.model import TensorSpec
from nnhal.hal.ops.definition import Operator, register
from nnhal.hal.ops.signature import Signature
from nnhal.hal.tensor import Shape


@dataclass(slots=True, kw_only=True)
class LiteRtOption:
    name: str
    values: Sequence[float]


@dataclass(slots=True, kw_only=True)
class LiteRtOperation:
    """See protos/v1/litert.proto."""

    builtin_code: int
    custom_name: str = ""
    options: list[LiteRtOption] = field(default_factory=list)
    intermediates: list[TensorSpec] = field(default_factory=list)


def _declared_shapes(node: Node) -> list[Shape | None]:
    """Only LiteRT knows the rule, so the engine holds the model to what it declares."""
    return [value.shape for value in node.outputs]


GENERIC = register(
    Operator(
        name="litert.builtin",
        code=0,
        extension="nnhal.litert",
        payload=LiteRtOperation,
        signatures=[Signature("*inputs?: any -> *outputs: any")],
        shape=_declared_shapes,
        pure=False,
    )
)
