"""A LiteRT operator as the HAL operation that it is paired with, or else as the generic one."""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import HalError, require
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.signature import F16, FLOAT32, I32, INT32, Parameter
from nnhal.hal.tensor import OPERAND_DTYPES, Shape, fits
from nnhal.hal.tflite.builtins import BUILTINS
from nnhal.hal.tflite.calls import Call, absent, check_size, constant, with_ones
from nnhal.hal.tflite.table import PAIRINGS, Arguments, Pairing

_Scalars: TypeAlias = dict[tuple[OperandType, str], Value]

_SCALAR_TYPES = {"int": INT32, "bool": OperandType.BOOL, "float": FLOAT32, "S": FLOAT32}
_MAY_DROP_AXES = frozenset(
    {
        "MEAN",
        "SUM",
        "REDUCE_PROD",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "REDUCE_ANY",
        "REDUCE_ALL",
        "ARG_MAX",
        "ARG_MIN",
    }
    | {"RESHAPE", "SQUEEZE", "STRIDED_SLICE", "GATHER", "GATHER_ND", "UNPACK", "RANK"}
)
_BY_BUILTIN: dict[str, list[Pairing]] = defaultdict(list)
for _pairing in PAIRINGS.values():
    _BY_BUILTIN[_pairing.builtin.name].append(_pairing)


class Matcher:
    def __init__(self, *, marks_scalars: bool) -> None:
        """`marks_scalars` is whether the file tells a scalar from a tensor of unknown rank."""
        self._marks_scalars = marks_scalars
        self._scalars: _Scalars = {}

    def node(self, call: Call) -> Node:
        call.check_operands()
        if call.builtin.name == "DEQUANTIZE" and call[0].type == F16:
            call = dataclasses.replace(call, builtin=BUILTINS["CAST"])  # which preparation folds, for weights
        node = self._as_hal(call) or self._as_generic(call)
        for value in node.outputs:
            check_size(value)
        return node

    def _as_hal(self, call: Call) -> Node | None:
        """The HAL's own validation decides. On success the outputs have the shapes that it inferred."""
        if any(value.shape is None for value in call.inputs if value):
            return None
        if call.builtin.name != "CAST" and any(value.type == F16 for value in call.inputs if value):
            return None  # The engine computes the HAL's float16 in float32, and LiteRT does not.
        for pairing in _BY_BUILTIN.get(call.builtin.name, ()):
            with contextlib.suppress(HalError, NotKnownYet):
                return self._paired(pairing, call)
        return None

    def _paired(self, pairing: Pairing, call: Call) -> Node:
        arguments = pairing.arguments_of(call)
        # The HAL's RNN gives its state first. Its LSTM has a scratch output too, so it never matches.
        outputs = call.outputs[::-1] if pairing.operator == "RNN" else call.outputs
        node = find_operator(pairing.operator).node(hal_inputs(pairing, arguments, self._scalars), outputs)
        require(pairing.holds(arguments, call.outputs[0]), "LiteRT computes something else")
        for output, shape in zip(node.outputs, _shapes(node), strict=True):
            output.shape = shape
        return node

    def _as_generic(self, call: Call) -> Node:
        ranks = {None if value.shape is None else len(value.shape) for value in call.inputs if value}
        may_be_scalar = None not in ranks and (ranks == {0} or call.builtin.name in _MAY_DROP_AXES)
        for value in call.outputs:
            if value.shape is None:
                value.type, value.shape = None, () if may_be_scalar and not self._marks_scalars else None
        return call.as_generic()


def hal_inputs(pairing: Pairing, arguments: Arguments, scalars: _Scalars | None = None) -> list[Value]:
    """The operands of the operator's first signature. Equal scalars share an operand."""
    parameters, surplus = _parameters(pairing.operator)
    for name in surplus.keys() & arguments.keys():
        require(arguments[name] == surplus[name], f"{name} is not supported")
    scalars = {} if scalars is None else scalars
    inputs: list[Value] = []
    for parameter in parameters:
        given = arguments.get(parameter.name, parameter.default)
        if parameter.variadic:
            inputs += given
        elif parameter.type in _SCALAR_TYPES:
            inputs.append(_scalar(_SCALAR_TYPES[parameter.type], given, scalars))
        elif isinstance(given, tuple):
            inputs.append(constant(given) if given else absent(I32))
        else:
            require(given or parameter.omittable, "a tensor is absent")
            inputs.append(given or absent())
    return inputs


def _shapes(node: Node) -> list[Shape | None]:
    """With open extents the operation is tried at 1 for each, and its outputs stay as the file has them."""
    declared = [value.shape for value in node.outputs]
    is_open = any(None in value.shape for value in node.inputs if value.shape)
    if is_open:
        inputs = [
            dataclasses.replace(value, shape=with_ones(value.shape))
            if value.shape and None in value.shape
            else value
            for value in node.inputs
        ]
        node = dataclasses.replace(node, inputs=inputs)
    inferred = node.operator.infer(node)
    for stated, shape in zip(declared, inferred, strict=True):
        assert shape is not None
        # Where the HAL says [1], LiteRT may mean a scalar.
        require(len(stated) == len(shape) if stated is not None else shape != (1,), "the ranks differ")
        require(0 not in shape and (not is_open or fits(stated, shape)), "the shapes differ")
    return declared if is_open else inferred


@functools.cache
def _parameters(name: str) -> tuple[list[Parameter], Arguments]:
    """The operator's first signature, and the options of its builtin that must be left at their defaults."""
    parameters = find_operator(name).signatures[0].inputs.parameters
    names = {parameter.name for parameter in parameters}
    return parameters, {key: value for key, value in PAIRINGS[name].defaults().items() if key not in names}


def _scalar(kind: OperandType, given: Any, scalars: _Scalars) -> Value:
    if isinstance(given, Value):
        require(
            given.array.size == 1 and given.dtype.name in ("float32", "int32", "int8", "uint8"),
            "not a number",
        )
        kind, given = FLOAT32 if given.dtype.kind == "f" else INT32, given.array.item()
    key = kind, repr(given)  # -0.0 equals 0.0
    if key not in scalars:
        scalars[key] = Value(
            type=kind, dtype=OPERAND_DTYPES[kind], shape=(), data=np.array(given, OPERAND_DTYPES[kind])
        )
    return scalars[key]
