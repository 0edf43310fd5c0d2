"""Turns a Python call into an operation: the operator's signatures say what each argument must become."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import HalError, invalid, require
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.graph.open_shapes import provable_shapes
from nnhal.hal.ops.definition import Operator
from nnhal.hal.ops.signature import ANY, I32, Q8_SIGNED, Q8_SYMM, Parameter, Signature, TypeRow, allows, match
from nnhal.hal.tensor import OPERAND_DTYPES, SCALAR_TYPES, Array, Quantization, merge

_PADDING_SCHEMES = {"same": 1, "valid": 2}
_MOST_OUTPUTS = 2**16


class _Argument(NamedTuple):
    parameter: Parameter
    given: Value | Array | None
    positional: bool = False


def make_node(
    operator: Operator, operands: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Node, list[Value]]:
    """The operation, its outputs still without shapes, and what each of `operands` became."""
    keywords, payload = dict(keywords), None
    names = {each.name for signature in operator.signatures for each in signature.inputs.parameters}
    if operator.payload:
        payload = _payload(operator, {key: keywords.pop(key) for key in list(keywords) if key not in names})
    dtype, quantization, count = (
        None if key in names else keywords.pop(key, None) for key in ("dtype", "quantization", "outputs")
    )
    if isinstance(keywords.get("padding"), str):
        require(keywords["padding"].lower() in _PADDING_SCHEMES, 'padding is "same" or "valid"')
        keywords["padding"] = _PADDING_SCHEMES[keywords["padding"].lower()]

    forms = list(_forms(operator, operands, keywords))
    signature, arguments, row = min(forms, key=lambda form: _misfit(dtype, *form))
    inputs = [_operand(argument, row[argument.parameter.type]) for argument in arguments]
    _scale_bias(arguments, inputs)
    if operator.outputs:
        outputs = [Value.of(info) for info in operator.outputs(inputs, payload)]
    else:
        outputs = _outputs(signature, row, arguments, inputs, count)
        require(dtype is None or outputs[0].dtype == dtype, f"the output cannot be {dtype} for these inputs")
        binding = match(operator.signatures, inputs, outputs)
        draft = Node(operator=operator, binding=binding, inputs=inputs, outputs=outputs, payload=payload)
        _quantize_outputs(draft, quantization)
    positional = [value for argument, value in zip(arguments, inputs, strict=True) if argument.positional]
    return operator.node(inputs, outputs, payload), positional


def infer_shapes(node: Node) -> None:
    """Gives the outputs what can be known of their shapes, even if some input extents are open."""
    try:
        shapes = node.operator.infer(node)
    except NotKnownYet:
        shapes = provable_shapes(node)
    for value, shape in zip(node.outputs, shapes, strict=True):
        value.shape = merge(value.shape, shape)
        if shape == () and value.type not in SCALAR_TYPES:
            value.type = None


def _payload(operator: Operator, fields: dict[str, Any]) -> Any:
    assert operator.payload
    try:
        # By way of its bytes, so that rules see here what they will see on the server.
        return operator.decode_payload(operator.encode_payload(operator.payload(**fields)))
    except TypeError as error:
        raise invalid(str(error)) from error


def _forms(
    operator: Operator, operands: Sequence[Any], keywords: Mapping[str, Any]
) -> Iterator[tuple[Signature, list[_Argument], TypeRow]]:
    if any(signature.inputs.variadic for signature in operator.signatures):
        operands = [each for given in operands for each in (given if _is_tensor_list(given) else [given])]
    positional = [_as_array(operand) for operand in operands]
    named = {name: _as_array(given) for name, given in keywords.items()}
    problems = []
    for signature in operator.signatures:
        try:
            arguments = _line_up(signature, deque(positional), dict(named))
        except HalError as error:
            problems.append(f"{error.message} in ({signature.text})")
        else:
            yield from ((signature, arguments, row) for row in signature.rows)
    require(len(problems) < len(operator.signatures), "; ".join(problems))


def _is_tensor_list(given: Any) -> bool:
    """As numpy's concatenate takes its operands."""
    return isinstance(given, list | tuple) and any(isinstance(each, Value | np.ndarray) for each in given)


def _as_array(given: Any) -> Value | Array | None:
    if given is None or isinstance(given, Value):
        return given
    array = np.frombuffer(given, np.uint8) if isinstance(given, bytes | bytearray) else np.asarray(given)
    require(array.dtype.kind in "biufcV", f"expected a tensor, an array or a number, got {given!r:.80}")
    return array


def _is_scalar(given: Value | Array | None) -> bool:
    return given.type in SCALAR_TYPES if isinstance(given, Value) else given is not None and given.ndim == 0


def _line_up(
    signature: Signature, positional: deque[Value | Array | None], named: dict[str, Value | Array | None]
) -> list[_Argument]:
    """A tensor given by position passes over scalar parameters. The list is as short as it can be."""
    arguments: list[_Argument] = []
    needed = 0
    for parameter in signature.inputs.parameters:
        kind = signature.rows[0][parameter.type]
        if parameter.name in named:
            arguments.append(_Argument(parameter, named.pop(parameter.name)))
        elif positional and (kind not in SCALAR_TYPES or _is_scalar(positional[0])):
            arguments.append(_Argument(parameter, positional.popleft(), positional=True))
            while parameter.variadic and positional and (kind == ANY or not _is_scalar(positional[0])):
                arguments.append(_Argument(parameter, positional.popleft(), positional=True))
        else:
            arguments.append(_Argument(parameter, _as_array(parameter.default)))
            continue
        needed = len(arguments)
    require(not named, f"there is no {', '.join(named)}")
    require(not positional, "there are too many operands")
    if not signature.inputs.variadic:
        del arguments[min(length for length in signature.inputs.lengths if length >= needed) :]
    missing = [each.name for each, given, _ in arguments if given is None and not each.omittable]
    require(not missing, f"{', '.join(missing)} must be given")
    return arguments


def _misfit(dtype: Any, signature: Signature, arguments: list[_Argument], row: TypeRow) -> tuple[int, int]:
    """How many arguments cannot have this row's types, and how many would be converted."""
    wrong = converted = 0
    for parameter, given, _ in arguments:
        kind = row[parameter.type]
        if isinstance(given, Value):
            wrong += not allows(kind, given.type)
        elif given is not None and kind != ANY:
            wrong += not _converts(given, kind)
            # Signatures that differ only in their outputs are told apart by a flag's default.
            converted += isinstance(parameter.default, bool) and bool((given != parameter.default).any())
            converted += (given.dtype != OPERAND_DTYPES[kind]) + (
                given.dtype.kind != OPERAND_DTYPES[kind].kind
            )
    output = row[signature.outputs.parameters[0].type]
    return wrong + (dtype is not None and output != ANY and OPERAND_DTYPES[output] != dtype), converted


def _converts(array: Array, kind: OperandType) -> bool:
    target = OPERAND_DTYPES[kind]
    if "QUANT" in kind.name or kind == OperandType.SUBGRAPH or (kind in SCALAR_TYPES and array.ndim):
        return False
    if target.kind == "f" or not array.size:
        return array.dtype.kind in "iuf"
    return array.dtype.kind in "biu" and (
        array.dtype == target or bool((array.astype(target) == array).all())
    )


def _operand(argument: _Argument, kind: Any) -> Value:
    parameter, given, _ = argument
    if isinstance(given, Value):
        unshifted = given.type == Q8_SIGNED and given.quantization and not given.quantization.zero_point
        symmetric = kind == Q8_SYMM and unshifted and given.data is not None
        return dataclasses.replace(given, type=kind) if symmetric else given
    if kind == ANY:
        if given is None:
            return Value(type=None, dtype=np.dtype(np.uint8), shape=None, omitted=True)
        return Value.constant(given.copy())
    scalar, dtype = kind in SCALAR_TYPES, OPERAND_DTYPES[kind]
    if given is None:
        unit = Quantization(1.0) if "QUANT" in kind.name else None
        return Value(type=kind, dtype=dtype, shape=() if scalar else None, quantization=unit, omitted=True)
    if not _converts(given, kind):
        hint = "; give it a quantization with ModelBuilder.constant" if "QUANT" in kind.name else ""
        raise invalid(f"{parameter.name} must be {kind.name}, got {Value.constant(given).info}{hint}")
    data = np.array(given, dtype, ndmin=0 if scalar else 1)
    return Value(type=kind, dtype=dtype, shape=data.shape, data=data)


def _scale_bias(arguments: Sequence[_Argument], inputs: list[Value]) -> None:
    for (parameter, given, _), value in zip(arguments, inputs, strict=True):
        if parameter.name == "bias" and value.type == I32 and not isinstance(given, Value):
            x, weights = (each.quantization for each in inputs[:2])
            if x and weights and weights.axis is None:
                value.quantization = Quantization(np.multiply(x.scale, weights.scale).item()).in_float32()


def _outputs(
    signature: Signature, row: TypeRow, arguments: Sequence[_Argument], inputs: list[Value], count: int | None
) -> list[Value]:
    """An output starts out quantized as the first input of its type variable is."""
    pairs = list(zip((argument.parameter for argument in arguments), inputs, strict=True))
    if count is None:
        counts = [x.data.item() for each, x in pairs if each.name == "count" and x.data is not None]
        count = counts[0] if signature.outputs.variadic and counts else signature.outputs.lengths[0]
    parameters = signature.outputs.spread(count) if count <= _MOST_OUTPUTS else None
    if parameters is None:
        raise invalid(f"there cannot be {count} outputs in ({signature.text})")
    outputs = []
    for parameter in parameters:
        kind = row[parameter.type]
        like = next((value for each, value in pairs if each.type == parameter.type), None)
        if kind == ANY:
            like = like or inputs[0]
            output = Value(type=like.type, dtype=like.dtype, shape=None, quantization=like.quantization)
        else:
            output = Value(type=kind, dtype=OPERAND_DTYPES[kind], shape=() if kind in SCALAR_TYPES else None)
            if "QUANT" in kind.name:
                output.quantization = like.quantization if like else Quantization(1.0)
        outputs.append(output)
    return outputs


def _quantize_outputs(node: Node, given: Quantization | Sequence[Quantization | None] | None) -> None:
    operator, first = node.operator, node.outputs[0]
    if given is not None:
        for value, each in zip(
            node.outputs, [given] if isinstance(given, Quantization) else given, strict=False
        ):
            value.quantization = each and each.in_float32()
    elif first.quantization:
        dictated = operator.quantization and operator.quantization(node)
        require(dictated or not operator.real, "the output's range must be given, as quantization=")
        first.quantization = dictated or first.quantization
