"""A LiteRT operator as the HAL operation that it is paired with, or else as the generic one."""

import dataclasses
import functools
from collections import defaultdict
from typing import Any

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import HalError, require
from nnhal.hal.graph import Graph, Node, NotKnownYet, Value
from nnhal.hal.importers.tflite.builtins import BUILTINS
from nnhal.hal.importers.tflite.calls import Call, absent, check_size, constant, with_ones
from nnhal.hal.importers.tflite.table import PAIRINGS, Arguments, Pairing
from nnhal.hal.ops import find_operator
from nnhal.hal.ops.signature import F16, I32, Parameter
from nnhal.hal.tensor import OPERAND_DTYPES, Shape, fits

_SCALARS = {"int": OperandType.INT32, "bool": OperandType.BOOL, "float": OperandType.FLOAT32}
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


def add_call(graph: Graph, call: Call, *, marks_scalars: bool) -> None:
    """`marks_scalars` is whether the file tells a scalar from a tensor of unknown rank."""
    call.check_operands()
    if call.builtin.name == "DEQUANTIZE" and call[0].type == F16:
        call = dataclasses.replace(call, builtin=BUILTINS["CAST"])  # which preparation folds, for weights
    node = _as_hal(call)
    if node is None:
        ranks = {None if value.shape is None else len(value.shape) for value in call.inputs if value}
        scalar = (
            not marks_scalars and None not in ranks and (ranks == {0} or call.builtin.name in _MAY_DROP_AXES)
        )
        for value in call.outputs:
            if value.shape is None:
                value.type, value.shape = None, () if scalar else None
        node = call.as_generic()
    for value in node.outputs:
        check_size(value)
    graph.nodes.append(node)


def _as_hal(call: Call) -> Node | None:
    """The HAL's own validation decides. On success the outputs have the shapes that it inferred."""
    if any(value.shape is None for value in call.inputs if value):
        return None
    if call.builtin.name != "CAST" and any(value.type == F16 for value in call.inputs if value):
        return None  # The engine computes the HAL's float16 in float32, and LiteRT does not.
    for pairing in _BY_BUILTIN.get(call.builtin.name, ()):
        try:
            return _paired(pairing, call)
        except (HalError, NotKnownYet):
            continue
    return None


def _paired(pairing: Pairing, call: Call) -> Node:
    arguments = pairing.arguments_of(call)
    operator = find_operator(pairing.operator)
    parameters, surplus = _parameters(pairing.operator)
    for name in surplus.keys() & arguments.keys():
        require(arguments[name] == surplus[name], "the HAL has no such option")
    inputs: list[Value] = []
    for parameter in parameters:
        inputs += arguments[parameter.name] if parameter.variadic else [_operand(parameter, arguments)]
    # The HAL's RNN gives its state first. Its LSTM has a scratch output too, so it never matches.
    node = operator.node(inputs, call.outputs[::-1] if operator.name == "RNN" else call.outputs)
    require(pairing.holds(arguments, call.outputs[0]), "LiteRT computes something else")
    for output, shape in zip(node.outputs, _shapes(node), strict=True):
        output.shape = shape
    return node


def _shapes(node: Node) -> list[Shape | None]:
    """With open extents the operation is tried at 1 for each, and its outputs stay as the file has them."""
    declared = [value.shape for value in node.outputs]
    is_open = any(None in value.shape for value in node.inputs if value.shape)
    if is_open:
        inputs = [
            dataclasses.replace(value, shape=with_ones(value.shape)) if None in (value.shape or ()) else value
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


def _operand(parameter: Parameter, arguments: Arguments) -> Value:
    given = arguments.get(parameter.name, parameter.default)
    if isinstance(given, tuple):
        return constant(given) if given else absent(I32)
    if parameter.type not in (*_SCALARS, "S"):
        require(given or parameter.omittable, "a tensor is absent")
        return given or absent()
    if isinstance(given, Value):
        require(given.array.size == 1 and given.dtype.kind in "iuf", f"{parameter.name} is one number")
        given = given.array.item()
    kind = _SCALARS.get(parameter.type, OperandType.INT32 if isinstance(given, int) else OperandType.FLOAT32)
    require(kind != OperandType.INT32 or -(2**31) <= given < 2**31, f"{parameter.name} is an int32")
    return _scalar(kind, given)


def _scalar(kind: OperandType, number: Any) -> Value:
    dtype = OPERAND_DTYPES[kind]
    return Value(type=kind, dtype=dtype, shape=(), data=np.array(number, dtype))
