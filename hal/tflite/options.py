"""An operator's options. One that the importer would leave behind is an error that names it."""

import contextlib
import struct
from typing import Any, NamedTuple

from nnhal.hal.errors import invalid, require
from nnhal.hal.tflite.builtins import Builtin
from nnhal.hal.tflite.calls import option_value
from nnhal.hal.tflite.flatbuffer import Table


class OptionsTable(NamedTuple):
    """Which of the schema's tables an operator takes, and how many of its fields are understood."""

    type: int
    width: int
    union: str = "BuiltinOptions"


NO_OPTIONS = OptionsTable(0, 0)
RESHAPE_OPTIONS = OptionsTable(17, 1)
_UNION_SLOTS = {"BuiltinOptions": 3, "BuiltinOptions2": 11}
# Tables that only repeat what the operands say.
_REDUNDANT = {"CAST": OptionsTable(37, 2), "RESHAPE": RESHAPE_OPTIONS}
_QUANT_SPEC = 5
# LiteRT would take a value from a later schema for the first one.
_ENUM_SIZES = {
    "fused_activation_function": 6,
    "padding": 2,
    "mode": 2,
    "weights_format": 2,
    "kernel_type": 2,
    "combiner": 3,
    "type": 3,
}


def options_table(operator: Table, expected: OptionsTable) -> Table | None:
    found = None
    for union, slot in _UNION_SLOTS.items():
        kind = operator.number(slot, "B")
        table = operator.table(slot + 1) if kind else None
        if table and (kind, union) == (expected.type, expected.union):
            table.refuse_fields_past(expected.width, "its options")
            found = table
        elif table and table.width:
            raise invalid(f"its options are in table {kind} of {union}, which it does not take")
    return found


def builtin_options(operator: Table, builtin: Builtin) -> dict[str, Any]:
    has_quant_spec = builtin.name == "FULLY_CONNECTED"
    width = max((option.slot + 1 for option in builtin.options.values()), default=0) + has_quant_spec
    table = options_table(operator, _REDUNDANT.get(builtin.name) or OptionsTable(builtin.options_type, width))
    if table is None:  # LiteRT then takes zeros, whatever the schema's defaults
        return {name: () if option.default == () else 0 for name, option in builtin.options.items()}
    require(not (has_quant_spec and table.view(_QUANT_SPEC)), "the option quant_spec is not supported")
    options = {}
    for name, (slot, kind, default) in builtin.options.items():
        value: Any = table.numbers(slot, kind[1]) if kind[0] == "[" else table.number(slot, kind, default)
        is_unknown = name in _ENUM_SIZES and not 0 <= value < _ENUM_SIZES[name]
        if is_unknown or (kind == "q" and float(value) != value):  # options travel as doubles
            raise invalid(f"the option {name}={value} is not supported")
        options[name] = value
    return options


def flexible_options(data: memoryview, builtin: Builtin) -> dict[str, Any]:
    """A custom operator's. Converters add notes of their own to the map, which LiteRT skips too."""
    from flatbuffers import flexbuffers

    require(len(data) <= 4096, f"its options take {len(data)} bytes")
    options = builtin.defaults
    try:
        entries = flexbuffers.GetRoot(bytes(data)).AsMap
        for name in options:
            with contextlib.suppress(KeyError):
                if not entries[name].IsNull:
                    options[name] = option_value(builtin, name, [entries[name].AsFloat])
    except (ValueError, TypeError, IndexError, OverflowError, struct.error):
        raise invalid("its options are not a FlexBuffer map of numbers") from None
    return options
