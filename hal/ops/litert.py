"""The generic operation, which carries a LiteRT operator that no HAL operation matches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.model import TensorSpec
from nnhal.hal.ops.definition import Operator, declared_shapes, register
from nnhal.hal.ops.signature import Signature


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


GENERIC = register(
    Operator(
        name="litert.builtin",
        code=0,
        extension="nnhal.litert",
        payload=LiteRtOperation,
        signatures=[Signature("*inputs?: any -> *outputs: any")],
        shape=declared_shapes,
        pure=False,
    )
)
