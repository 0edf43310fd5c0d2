"""The operation that carries a whole ONNX model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.definition import Operator, declared_shapes, register
from nnhal.hal.ops.signature import Signature


@dataclass(slots=True, kw_only=True)
class OnnxOperation:
    """See protos/v1/onnx.proto."""

    external_files: Sequence[str] = field(default_factory=list)


def split_inputs(node: Node) -> tuple[list[Value], list[Value]]:
    """The graph's own inputs, and the files: the model first, and then its external ones."""
    split = -1 - len(node.payload.external_files)
    return node.inputs[:split], node.inputs[split:]


def _check_files(node: Node) -> None:
    _, files = split_inputs(node)
    count = 1 + len(node.payload.external_files)
    require(
        len(files) == count
        and all(x.data is not None and x.dtype == "uint8" and x.data.ndim == 1 for x in files),
        f"the {count} inputs before the payload must be the model's files, as constant uint8 vectors",
    )


ONNX_MODEL = register(
    Operator(
        name="onnx.model",
        code=0,
        extension="nnhal.onnx",
        payload=OnnxOperation,
        signatures=[Signature("*inputs: any -> *outputs: any")],
        shape=declared_shapes,
        check=_check_files,
        pure=False,
    )
)
