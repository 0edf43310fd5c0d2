"""IF and WHILE, which the plan runs itself, and the copy that lets one tensor play two parts."""

from collections.abc import Sequence

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Graph, Node, Value
from nnhal.hal.ops.definition import Operator, register
from nnhal.hal.ops.rules import same_shape
from nnhal.hal.ops.signature import BOOL8, Signature
from nnhal.hal.tensor import TENSOR_EXTENSION, Array, Shape, common_shape, fits


def subgraphs(node: Node) -> list[Graph]:
    """IF's two branches, or WHILE's condition and body."""
    return [value.subgraph for value in node.inputs[:3] if value.subgraph]


def _check_pairs(what: str, given: Sequence[Value], expected: Sequence[Value]) -> None:
    require(len(given) == len(expected), f"expected {len(expected)} {what}s, got {len(given)}")
    for index, (a, b) in enumerate(zip(given, expected, strict=True)):
        # An extension tensor pairs with the HAL type of the same dtype and quantization.
        same_type = a.type == b.type or a.type is None or b.type is None
        if not (
            same_type and (a.dtype, a.quantization) == (b.dtype, b.quantization) and fits(a.shape, b.shape)
        ):
            raise invalid(f"{what} {index} must be {_describe(b)}, got {_describe(a)}")


def _describe(value: Value) -> str:
    parts = (value.info, None if value.type is None else value.type.name, value.quantization)
    return " ".join(str(part) for part in parts if part)


def _check_condition(value: Value) -> None:
    if (value.type, value.shape) != (BOOL8, (1,)):
        raise invalid(f"the condition must be TENSOR_BOOL8 of shape [1], got {_describe(value)}")


def _check_if(node: Node) -> None:
    _check_condition(node["condition"])
    for name, branch in zip(("then", "else"), subgraphs(node), strict=True):
        _check_pairs(f"{name}-branch input", node.inputs[3:], branch.inputs)
        _check_pairs(f"{name}-branch output", node.outputs, branch.outputs)


def _check_while(node: Node) -> None:
    condition, body = subgraphs(node)
    _check_pairs("condition input", node.inputs[2:], condition.inputs)
    require(len(condition.outputs) == 1, f"the condition must have 1 output, got {len(condition.outputs)}")
    _check_condition(condition.outputs[0])
    _check_pairs("body input", node.inputs[2:], body.inputs)
    _check_pairs("body output", body.outputs, body.inputs[: len(body.outputs)])
    _check_pairs("output", node.outputs, body.outputs[: len(node.outputs)])


def _if_shapes(node: Node) -> list[Shape | None]:
    then, otherwise = subgraphs(node)
    return [common_shape(a.shape, b.shape) for a, b in zip(then.outputs, otherwise.outputs, strict=True)]


def _while_shapes(node: Node) -> list[Shape | None]:
    _, body = subgraphs(node)
    return [common_shape(a.shape, b.shape) for a, b in zip(node.inputs[2:], body.outputs, strict=False)]


def _check_copy(node: Node) -> None:
    """Only the stored numbers are copied, so the quantization may change."""
    [x], [copy] = node.inputs, node.outputs
    require(x.dtype == copy.dtype, f"the output must be {x.dtype}, got {copy.dtype}")


def _copy(x: Array) -> Array:
    return x


_BRANCHES = "condition: TENSOR_BOOL8, then: SUBGRAPH, otherwise: SUBGRAPH"

IF = register(
    Operator(
        name="IF",
        code=OperationType.IF,
        signatures=[Signature(f"{_BRANCHES}, *arguments?: any -> *any"), Signature(f"{_BRANCHES} -> *any")],
        shape=_if_shapes,
        check=_check_if,
    )
)
WHILE = register(
    Operator(
        name="WHILE",
        code=OperationType.WHILE,
        signatures=[Signature("condition: SUBGRAPH, body: SUBGRAPH, *arguments?: any -> *any")],
        shape=_while_shapes,
        check=_check_while,
    )
)
IDENTITY = register(
    Operator(
        name="tensor.identity",
        code=0,
        extension=TENSOR_EXTENSION,
        signatures=[Signature("x: any -> any")],
        shape=same_shape,
        check=_check_copy,
        function=_copy,
    )
)
