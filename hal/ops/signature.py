"""The operand lists that an operator accepts, written as text so that the docs can print them.

    Signature("x: T[1-4], beta: S | axis: int = -1 -> T", T=(F32, F16), S=(FLOAT32, FLOAT16))

Type variables are columns read across: here (F32, FLOAT32) or (F16, FLOAT16). A type is a variable, an
OperandType's name, `int`, `bool` or `float` for those scalars, or `any`. `|` marks a place where the list
may end. `name?` may be omitted and `*name` is one or more operands. Brackets hold the ranks allowed;
`[nhwc]` is rank 4, in the layout that the operation's `nchw` flag chooses.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Value
from nnhal.hal.tensor import SCALAR_TYPES

F32 = OperandType.TENSOR_FLOAT32
F16 = OperandType.TENSOR_FLOAT16
I32 = OperandType.TENSOR_INT32
BOOL8 = OperandType.TENSOR_BOOL8
Q8 = OperandType.TENSOR_QUANT8_ASYMM
Q8_SIGNED = OperandType.TENSOR_QUANT8_ASYMM_SIGNED
Q8_SYMM = OperandType.TENSOR_QUANT8_SYMM
Q8_PER_CHANNEL = OperandType.TENSOR_QUANT8_SYMM_PER_CHANNEL
Q16 = OperandType.TENSOR_QUANT16_ASYMM
Q16_SYMM = OperandType.TENSOR_QUANT16_SYMM
FLOAT32, FLOAT16, INT32 = OperandType.FLOAT32, OperandType.FLOAT16, OperandType.INT32

FLOATS = (F32, F16)
QUANT8 = (Q8, Q8_SIGNED)

ANY: Literal["any"] = "any"
TypeRow = dict[str, OperandType | Literal["any"]]
_FIXED_TYPES: TypeRow = {
    **OperandType.__members__,
    "int": INT32,
    "float": FLOAT32,
    "bool": OperandType.BOOL,
    "any": ANY,
}
_MOST_OPERANDS_CACHED = 64
_PARAMETER = re.compile(
    r"(?P<variadic>\*)?(?:(?P<name>\w+)(?P<omittable>\?)?: )?(?P<type>\w+)"
    r"(?:\[(?:(?P<image>nhwc)|(?P<low>\d+)(?:-(?P<high>\d+))?)\])?(?: = (?P<default>\S+))?"
)


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    type: str
    ranks: range | None
    is_image: bool
    omittable: bool
    variadic: bool
    default: Any  # stands in when the list ends before this parameter, or it is omitted

    @staticmethod
    def parse(text: str) -> "Parameter":
        match = _PARAMETER.fullmatch(text.strip())
        assert match, f"cannot read the parameter {text!r}"
        low = 4 if match["image"] else match["low"]
        return Parameter(
            name=match["name"] or "output",
            type=match["type"],
            ranks=range(int(low), int(match["high"] or low) + 1) if low else None,
            is_image=bool(match["image"]),
            omittable=bool(match["omittable"]),
            variadic=bool(match["variadic"]),
            default=ast.literal_eval(match["default"] or "None"),
        )

    def check_rank(self, value: Value) -> None:
        if (
            self.ranks
            and value.shape is not None
            and not value.omitted
            and len(value.shape) not in self.ranks
        ):
            low, high = self.ranks[0], self.ranks[-1]
            expected = low if low == high else f"{low} to {high}"
            raise invalid(f"{self.name} must have rank {expected}, got {value.info}")


class ParameterList:
    """One side of a signature."""

    def __init__(self, text: str) -> None:
        self.parameters: list[Parameter] = []
        self.lengths: list[int] = []
        for group in text.split("|"):
            self.parameters += [Parameter.parse(item) for item in group.split(",") if item.strip()]
            self.lengths.append(len(self.parameters))
        self.variadic = any(parameter.variadic for parameter in self.parameters)

    def spread(self, count: int) -> list[Parameter] | None:
        """The parameter of each of `count` operands, or None if the list cannot be that long."""
        if not self.variadic:
            return self.parameters[:count] if count in self.lengths else None
        repeats = count - len(self.parameters) + 1
        if repeats < 1:
            return None
        return [each for each in self.parameters for _ in range(repeats if each.variadic else 1)]


class Signature:
    def __init__(self, text: str, **columns: Sequence[OperandType]) -> None:
        self.text = " ".join(text.split())
        self.inputs, self.outputs = map(ParameterList, self.text.split("->"))
        self.columns = columns
        rows = zip(*columns.values(), strict=True) if columns else [()]
        self.rows: list[TypeRow] = [_FIXED_TYPES | dict(zip(columns, row, strict=True)) for row in rows]


@dataclass(frozen=True, slots=True)
class Binding:
    """How one operation's operands line up with a signature."""

    inputs: list[Parameter]  # one for each operand
    outputs: list[Parameter]
    positions: dict[str, int | slice]
    defaults: dict[str, Any]  # of every parameter in any of the operator's signatures


def match(signatures: Sequence[Signature], inputs: Sequence[Value], outputs: Sequence[Value]) -> Binding:
    """Finds the signature that the operands fit, or says how they differ from the nearest one."""
    operands = [*inputs, *outputs]
    bind = _bind_once if len(operands) <= _MOST_OPERANDS_CACHED else _bind
    binding = bind(tuple(signatures), tuple([value.type for value in operands]), len(inputs))
    for parameter, value in zip(binding.inputs + binding.outputs, operands, strict=True):
        if parameter.ranks:
            parameter.check_rank(value)
    return binding


def allows(expected: OperandType | Literal["any"], actual: OperandType | None) -> bool:
    return actual != OperandType.SUBGRAPH if expected == ANY else actual == expected


def _bind(signatures: Sequence[Signature], types: Sequence[OperandType | None], input_count: int) -> Binding:
    output_count = len(types) - input_count
    nearest: list[str] | None = None
    for ins, outs, row in _candidates(signatures, input_count, output_count):
        wrong = [
            f"{parameter.name} must be {_type_name(row[parameter.type])}, got {_type_name(actual)}"
            for parameter, actual in zip(ins + outs, types, strict=True)
            if not allows(row[parameter.type], actual)
        ]
        if not wrong:
            defaults = {
                parameter.name: parameter.default
                for signature in signatures
                for parameter in signature.inputs.parameters
            }
            return Binding(ins, outs, _positions(ins), defaults)
        if nearest is None or len(wrong) < len(nearest):
            nearest = wrong
    forms = " or ".join(dict.fromkeys(f"({signature.text})" for signature in signatures))
    require(nearest, f"expected {forms}, got {input_count} inputs and {output_count} outputs")
    raise invalid("; ".join(dict.fromkeys(nearest or ())))


_bind_once = functools.lru_cache(maxsize=1024)(_bind)


def is_attribute(value: Value) -> bool:
    """Scalar operands reach rules and kernels as Python numbers."""
    return value.type in SCALAR_TYPES


def _candidates(
    signatures: Sequence[Signature], input_count: int, output_count: int
) -> Iterator[tuple[list[Parameter], list[Parameter], TypeRow]]:
    for signature in signatures:
        ins, outs = signature.inputs.spread(input_count), signature.outputs.spread(output_count)
        if ins is not None and outs is not None:
            yield from ((ins, outs, row) for row in signature.rows)


def _positions(parameters: list[Parameter]) -> dict[str, int | slice]:
    positions: dict[str, int | slice] = {}
    for index, parameter in enumerate(parameters):
        if parameter.name not in positions:
            count = parameters.count(parameter) if parameter.variadic else None
            positions[parameter.name] = index if count is None else slice(index, index + count)
    return positions


def _type_name(kind: OperandType | str | None) -> str:
    if isinstance(kind, OperandType):
        return kind.name
    return "an extension tensor" if kind is None else "a tensor or scalar"
