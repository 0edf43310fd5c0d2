"""An operation as LiteRT operators. A HalError says why it cannot be.

The importer's table pairs most HAL operators with one of LiteRT's. What lies between the two is peeled
off in turn: float16 and the NCHW layout here, then whatever the operator's recipe deals with.
"""

from collections.abc import Sequence

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.control import IDENTITY
from nnhal.hal.ops.litert import GENERIC
from nnhal.hal.ops.signature import is_attribute
from nnhal.hal.tflite.calls import Call, call
from nnhal.hal.tflite.table import PAIRINGS, Arguments
from nnhal.server.kernels.litert.recipes import RECIPES, may_lose_cells
from nnhal.server.kernels.litert.tape import Tape, permuted, real

# XNNPACK's. Beyond it LiteRT falls back on kernels that fail, or that wrap where they should saturate.
MAX_RANK = 6
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
# The int32 tensors that are data. Any other that a signature spells out by name is a parameter.
_INDEXES = ("indices",)


def lower(node: Node) -> list[Call]:
    if node.operator is GENERIC:
        return _lower_generic(Call.from_generic(node))
    if node.operator is IDENTITY:
        return [call("BITCAST", node.inputs, *node.outputs)]
    name = node.operator.name
    require(name in PAIRINGS or name in RECIPES, "LiteRT has no such operator")
    return _calls(name, _arguments(node), node.inputs, node.outputs)


def _lower_generic(generic: Call) -> list[Call]:
    """It stays as it is, unless a recipe steers around a fault that it would meet too."""
    name = generic.builtin.name
    if name in ("AVERAGE_POOL_2D", "RSQRT"):
        generic.check_operands()
        arguments = PAIRINGS[name].arguments_of(generic)
        if generic[0].dtype == np.float32 if name == "RSQRT" else may_lose_cells(arguments):
            return _calls(name, arguments, [generic[0]], generic.outputs)
    return [generic]


def _calls(name: str, arguments: Arguments, inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Call]:
    tape = Tape()
    if name == "CAST" or all(value.dtype != np.float16 for value in (*inputs, *outputs)):
        _in_layout(tape, name, arguments, outputs)
    else:
        _in_float32(tape, name, arguments, outputs)
    return tape.calls


def _arguments(node: Node) -> Arguments:
    arguments = dict(node.binding.defaults)
    if "tensors" in arguments:
        arguments["tensors"] = []
    for parameter, value in zip(node.binding.inputs, node.inputs, strict=True):
        if value.omitted:
            continue
        require(value.shape is not None, "its ranks must be known at preparation")
        is_parameter = is_attribute(value) or (
            parameter.type == "TENSOR_INT32" and parameter.name not in _INDEXES
        )
        if value.data is None and (is_parameter or parameter.omittable):  # an execution may yet omit it
            raise invalid(f"{parameter.name} must be a constant")
        if parameter.variadic:
            arguments["tensors"].append(value)
        else:
            arguments[parameter.name] = value.array.item() if is_attribute(value) else value
    require(all(value.shape is not None for value in node.outputs), "its ranks must be known at preparation")
    highest = max(len(value.shape or ()) for value in (*node.inputs, *node.outputs) if not value.omitted)
    require(highest <= MAX_RANK, f"its ranks must be at most {MAX_RANK}")
    return arguments


def _in_float32(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    require(name != "LSH_PROJECTION", "it hashes the stored bytes")
    results = [real(each.shape) if each.dtype == np.float16 else each for each in outputs]
    _in_layout(tape, name, {key: tape.widened(each) for key, each in arguments.items()}, results)
    for result, output in zip(results, outputs, strict=True):
        if result is not output:
            tape.put("CAST", [result], output)


def _in_layout(tape: Tape, name: str, arguments: Arguments, outputs: Sequence[Value]) -> None:
    recipe = RECIPES.get(name, Tape.paired)
    if arguments.get("nchw"):
        result = permuted(outputs[0], _TO_NHWC)
        recipe(tape, name, arguments | {"x": tape.transpose(arguments["x"], _TO_NHWC)}, [result])
        tape.transpose(result, _TO_NCHW, outputs[0])
    else:
        recipe(tape, name, arguments, outputs)
