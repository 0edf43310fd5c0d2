"""What an operator is: signatures, a shape rule and a kernel.

Rules and kernels are plain functions whose parameter names pick operands from the signature:

    def _softmax_shape(x: Value, axis: int) -> Shape: ...

    @operator(SOFTMAX, Signature("x: T, beta: S | axis: int = -1 -> T", ...), shape=_softmax_shape)
    def softmax(x: Array, beta: float, axis: int) -> Array: ...

A scalar operand arrives as a Python number, and an omitted or absent one as its default, else None. A
tensor reaches a rule as a Value and a kernel as an array. `node` and `payload` may be asked for too, and
`**rest` takes every other operand. Several outputs are returned as a list.
"""

# Otherwise each closure of each operation would evaluate its annotations, and keep them.
from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nnhal.hal import serde
from nnhal.hal.enums import OperationType
from nnhal.hal.errors import invalid
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.model import Bytes
from nnhal.hal.ops import wrappers
from nnhal.hal.ops.context import Kernel, OpContext
from nnhal.hal.ops.signature import QUANT8, Signature, is_attribute, match
from nnhal.hal.tensor import Array, Quantization, Shape, TensorInfo

Function = TypeVar("Function", bound=Callable[..., Any])

OPERATORS: dict[str, Operator] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Operator:
    name: str  # "CONV_2D", "ev.tessellate"
    code: int  # the OperationType, or the 16-bit id within `extension`
    extension: str | None = None
    payload: type | None = None  # the dataclass of an extension operation's attributes
    signatures: Sequence[Signature]
    # The output shapes. It also checks shapes and parameter values, so that kernels need not.
    shape: Callable[..., Any]
    # Checks what no signature can say and needs no shapes, such as how scales relate.
    check: Callable[[Node], None] | None = None
    # The quantization that the operator dictates for its first output.
    quantization: Callable[[Node], Quantization | None] | None = None
    # For the builder, where a signature says `any`: the dtype and quantization of each output, given the
    # inputs and the payload. A shape may be None, since the rule supplies it.
    outputs: Callable[[list[Value], Any], Sequence[TensorInfo]] | None = None
    # The numpy kernel. None if only an engine or the plan itself runs the operator.
    function: Callable[..., Any] | None = None
    # Whether `function` works on real numbers: float32 in and out, whatever the operands' types.
    real: bool = False
    # Whether each output element depends only on that element of the one input.
    pointwise: bool = False
    # Whether equal inputs give equal outputs, so that constants may be folded.
    pure: bool = True

    def encode_payload(self, payload: Any) -> bytes:
        return serde.to_bytes(payload)

    def decode_payload(self, data: Bytes) -> Any:
        assert self.payload
        return serde.from_bytes(self.payload, data)

    def node(self, inputs: list[Value], outputs: list[Value], payload: Any = None, index: int = 0) -> Node:
        """An operation of this operator, if the operands' types allow one."""
        binding = match(self.signatures, inputs, outputs)
        node = Node(
            operator=self, binding=binding, inputs=inputs, outputs=outputs, payload=payload, index=index
        )
        if self.quantization and (expected := self.quantization(node)):
            actual = outputs[0].quantization
            if actual != expected:
                raise invalid(f"the output must have {expected}, got {actual}")
        if self.check:
            self.check(node)
        return node

    def infer(self, node: Node) -> list[Shape | None]:
        """The output shapes. Raises NotKnownYet if they, or the checks, must wait for an execution."""
        for parameter, value in zip(node.binding.inputs, node.inputs, strict=True):
            if value.omitted and not parameter.omittable:
                raise invalid(f"{parameter.name} may not be omitted")
            parameter.check_rank(value)
        wrappers.check_activation(node)
        nchw = wrappers.is_nchw(node, _rule_argument)
        operands = wrappers.values_as_nhwc(node) if nchw else node.inputs
        result = self.shape(**_pick(self.shape, node, lambda position: _rule_argument(operands[position])))
        shapes = list(result[: len(node.outputs)]) if isinstance(result, list) else [result]
        return wrappers.shapes_as_nchw(node, shapes) if nchw else shapes

    def infer_from(self, node: Node, arrays: Sequence[Array | None]) -> list[Shape | None]:
        """`infer`, once an execution has supplied every input."""
        inputs = [
            dataclasses.replace(value, omitted=True, data=None)
            if array is None
            else dataclasses.replace(value, shape=array.shape, data=array)
            for value, array in zip(node.inputs, arrays, strict=True)
        ]
        return self.infer(dataclasses.replace(node, inputs=inputs))

    def kernel(self, node: Node) -> Kernel:
        """The numpy kernel for one operation, inside the wrappers that it needs."""
        function = self.function
        assert function, f"{self.name} has no numpy kernel"
        numbers = [x.data.item() if x.data is not None and is_attribute(x) else None for x in node.inputs]
        settled = _pick(function, node, numbers.__getitem__)  # constant scalars, and defaults
        fed = [
            (name, position, isinstance(position, int) and is_attribute(node.inputs[position]))
            for name, position in node.binding.positions.items()
            if name in settled and (isinstance(position, slice) or numbers[position] is None)
        ]

        def call(inputs: Sequence[Any]) -> list[Array]:
            arguments = settled.copy()
            for name, position, is_scalar in fed:
                given: Any = inputs[position]
                if given is not None:
                    arguments[name] = given.item() if is_scalar else given
            result = function(**arguments)
            return result[: len(node.outputs)] if isinstance(result, list) else [result]

        compute = wrappers.wrap(node, call, real=self.real)
        # For a constant, `compute` reads the constant and not the table's codes that it is given.
        x = node.inputs[0]
        if self.pointwise and x.data is None and x.type in QUANT8 and node.outputs[0].type in QUANT8:
            compute = wrappers.tabulated(x.dtype, compute)

        def kernel(context: OpContext) -> None:
            context.outputs = compute(context.inputs)

        return kernel


def declared_shapes(node: Node) -> list[Shape | None]:
    """The rule of an operator that only its engine understands, which holds the model to what it declares."""
    return [value.shape for value in node.outputs]


def register(definition: Operator) -> Operator:
    if definition.name in OPERATORS:
        raise invalid(f"two operators are called {definition.name!r}")
    OPERATORS[definition.name] = definition
    return definition


def operator(
    kind: OperationType,
    *signatures: Signature,
    shape: Callable[..., Any],
    check: Callable[[Node], None] | None = None,
    quantization: Callable[[Node], Quantization | None] | None = None,
    real: bool = False,
    pointwise: bool = False,
    pure: bool = True,
) -> Callable[[Function], Function]:
    """Defines a HAL operator whose kernel is the decorated function."""

    def define(function: Function) -> Function:
        register(
            Operator(
                name=kind.name,
                code=kind,
                signatures=signatures,
                shape=shape,
                check=check,
                quantization=quantization,
                function=function,
                real=real,
                pointwise=pointwise,
                pure=pure,
            )
        )
        return function

    return define


def _rule_argument(value: Value) -> Any:
    if value.omitted:
        return None
    return value.array.item() if is_attribute(value) else value


def _pick(function: Callable[..., Any], node: Node, argument: Callable[[int], Any]) -> dict[str, Any]:
    """The keyword arguments that `function` asks for."""
    names, takes_rest = _parameters_of(function)
    binding = node.binding
    picked: dict[str, Any] = {}
    for name in (*names, *binding.defaults) if takes_rest else names:
        position = binding.positions.get(name)
        if isinstance(position, slice):
            picked[name] = [argument(each) for each in range(position.start, position.stop)]
        elif position is not None and (given := argument(position)) is not None:
            picked[name] = given
        elif name in ("node", "payload"):
            picked[name] = node if name == "node" else node.payload
        else:
            picked[name] = binding.defaults[name]
    return picked


@functools.cache
def _parameters_of(function: Callable[..., Any]) -> tuple[list[str], bool]:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    return names, len(names) < len(parameters)
