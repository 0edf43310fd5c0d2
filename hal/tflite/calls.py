"""One use of a LiteRT operator, as the importer reads it and the engine writes it."""

import functools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.litert import GENERIC, LiteRtOperation, LiteRtOption
from nnhal.hal.tensor import OPERAND_DTYPES, DType, Quantization, Shape, TensorInfo, format_shape
from nnhal.hal.tflite.builtins import (
    BUILTINS,
    CUSTOM,
    DTYPES,
    Builtin,
    Operand,
    find_builtin,
    spread,
)

MAX_RANK = 8
# The schema's TensorType.
TENSOR_TYPES = {
    "float32": 0,
    "float16": 1,
    "int32": 2,
    "uint8": 3,
    "int64": 4,
    "bool": 6,
    "int16": 7,
    "complex64": 8,
    "int8": 9,
    "float64": 10,
    "complex128": 11,
    "uint64": 12,
    "uint32": 15,
    "uint16": 16,
    "bfloat16": 18,
}


@functools.cache
def name_of(dtype: DType) -> str:
    """numpy works out `dtype.name` afresh each time, in Python."""
    return dtype.name


@dataclass(eq=False, slots=True)
class Call:
    builtin: Builtin
    inputs: list[Value | None]
    outputs: list[Value]  # the operator's own, then the new contents of each state input
    options: dict[str, Any]  # all of them
    intermediates: Sequence[TensorInfo] = field(default=())

    def __getitem__(self, position: int) -> Value:
        value = self.inputs[position]
        assert value, f"input {position} of {self.builtin.name} is optional"
        return value

    @property
    def results(self) -> list[Value]:
        return self.outputs[: len(self.outputs) - len(self.builtin.states)]

    def check_operands(self) -> None:
        """Many of LiteRT's kernels take the count, dtypes and ranks of their operands on trust."""
        shared: set[str] = set()
        _check_side("input", self.builtin, self.builtin.inputs, self.inputs, shared)
        _check_side("output", self.builtin, self.builtin.outputs, self.results, shared)
        require(len(shared) <= 1, f"expected operands of one dtype, got {' and '.join(sorted(shared))}")
        for position, after in zip(self.builtin.states, self.outputs[len(self.results) :], strict=True):
            before = self[position]
            if (before.dtype, before.shape) != (after.dtype, after.shape):
                raise invalid(f"state {before.info} cannot become {after.info}")

    def as_generic(self) -> Node:
        builtin = self.builtin
        payload = LiteRtOperation(
            builtin_code=builtin.code,
            custom_name=builtin.name if builtin.code == CUSTOM else "",
            options=[
                LiteRtOption(name=name, values=value if isinstance(value, tuple) else [value])
                for name, value in self.options.items()
                if value != builtin.options[name].default
            ],
            intermediates=[info.to_spec() for info in self.intermediates],
        )
        return GENERIC.node([value or absent() for value in self.inputs], self.outputs, payload)

    @staticmethod
    def from_generic(node: Node) -> "Call":
        payload: LiteRtOperation = node.payload
        builtin = find_builtin(payload.builtin_code, payload.custom_name)
        if builtin is None:
            raise invalid(f"LiteRT operator {payload.custom_name or payload.builtin_code!r} is not allowed")
        options = builtin.defaults
        for option in payload.options:
            require(option.name in options, f"{builtin.name} has no option {option.name!r}")
            options[option.name] = option_value(builtin, option.name, option.values)
        inputs = [None if value.omitted else value for value in node.inputs]
        require(len(payload.intermediates) <= 12, "no operator has over 12 intermediates")
        intermediates = [TensorInfo.from_spec(spec) for spec in payload.intermediates]
        return Call(builtin, inputs, node.outputs, options, intermediates)


def call(name: str, inputs: Sequence[Value | None], *outputs: Value, **options: Any) -> Call:
    return Call(BUILTINS[name], list(inputs), list(outputs), BUILTINS[name].defaults | options)


def option_value(builtin: Builtin, name: str, values: Sequence[Any]) -> Any:
    """The numbers as the option's field holds them."""
    kind = builtin.options[name].kind
    layout = f"<{len(values)}{kind[1]}" if kind[0] == "[" else f"<{kind}"
    try:
        stored = struct.unpack(layout, struct.pack(layout, *map(float if "f" in kind else int, values)))
    except (struct.error, ValueError, OverflowError, TypeError):
        raise invalid(f"option {name} of {builtin.name} cannot be {list(values[:8])}") from None
    return stored if kind[0] == "[" else stored[0]


def constant(
    data: npt.ArrayLike, dtype: npt.DTypeLike = np.int32, quantization: Quantization | None = None
) -> Value:
    return Value.constant(np.asarray(data, dtype), quantization)


def like(value: Value, shape: Shape | None) -> Value:
    """A new temporary with the dtype and quantization of `value`."""
    return Value.of(TensorInfo(shape=shape, dtype=value.dtype, quantization=value.quantization))


def with_ones(shape: Shape) -> tuple[int, ...]:
    """A shape as the file stores it, with 1 standing in for each open extent."""
    return tuple([1 if extent is None else extent for extent in shape])


def absent(kind: OperandType = OperandType.TENSOR_FLOAT32) -> Value:
    return Value(type=kind, dtype=OPERAND_DTYPES[kind], shape=None, omitted=True)


def check_size(value: Value) -> None:
    """LiteRT counts elements in an int32."""
    if math.prod(filter(None, value.shape or ())) * value.dtype.itemsize >= 2**31:
        raise invalid(f"{value.info} takes 2 GiB or more")


def check_quantization(info: Value | TensorInfo) -> None:
    quantization = info.quantization
    if quantization is None:
        return
    require(info.dtype.kind in "iu", "only integers can be quantized")
    scales, zero_points = (
        each if isinstance(each, tuple) else (each,) for each in (quantization.scale, quantization.zero_point)
    )
    require(min(scales) > 0 and math.isfinite(sum(scales)), "scales must be positive and finite")
    bits = min(8 * info.dtype.itemsize, 31)
    low = -(1 << bits - 1) if info.dtype.kind == "i" else 0
    require(low <= min(zero_points) <= max(zero_points) < low + (1 << bits), "a zero point is out of range")
    if (axis := quantization.axis) is not None:
        shape = info.shape or ()
        if (
            not 0 <= axis < len(shape)
            or shape[axis] != len(scales)
            or len(zero_points) not in (1, len(scales))
        ):
            raise invalid(f"{len(scales)} scales do not fit axis {axis} of shape {format_shape(shape)}")


def _check_side(
    side: str, builtin: Builtin, operands: list[Operand], values: Sequence[Value | None], shared: set[str]
) -> None:
    patterns = spread(operands, len(values))
    require(len(patterns) == len(values), f"expected {len(patterns)} {side}s, got {len(values)}")
    for position, (pattern, value) in enumerate(zip(patterns, values, strict=True)):
        if value is None:
            require(pattern.mark == "?", f"{side} {position} may not be absent")
            continue
        allowed = DTYPES.get(pattern.letter, builtin.dtypes)
        if name_of(value.dtype) not in allowed:
            raise invalid(f"{side} {position} must be {', '.join(sorted(allowed))}, got {value.info}")
        rank = pattern.rank if value.shape is None else len(value.shape)
        if pattern.rank not in (None, rank) or (rank or 0) > MAX_RANK:
            expected = f"at most {MAX_RANK}" if pattern.rank is None else pattern.rank
            raise invalid(f"{side} {position} must have rank {expected}, got {value.info}")
        if pattern.letter == "T":
            shared.add(name_of(value.dtype))
