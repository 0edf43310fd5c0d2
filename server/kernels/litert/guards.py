"""Checks for what LiteRT's kernels take on trust, where a wrong option or datum would kill the process.

A guard reads Values. One that needs data or a shape which only an execution has raises NotKnownYet at
preparation, and then runs before each execution of its operator. The guards are in `hazards` and `sizes`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

from nnhal.hal.errors import concerning, invalid
from nnhal.hal.graph.ir import NotKnownYet, Value
from nnhal.hal.tensor import Array
from nnhal.hal.tflite.calls import (
    MAX_RANK,
    TENSOR_TYPES,
    Call,
    check_quantization,
    check_size,
    name_of,
)

Guard: TypeAlias = Callable[[Call], None]

_GUARDS: dict[str, list[Guard]] = {}
_LEAST_NORMAL = 2.0**-126
_POSITIVE = range(1, 2**15)
_OPTION_RANGES = {
    "padding": range(2),
    "fused_activation_function": range(6),
    "weights_format": range(1),
    "kernel_type": range(1),
    "mode": range(2),
    "radius": range(2**20),
    "num_bits": range(2, 17),
    "num_classes": range(1, 2**20),
    "detections_per_class": _POSITIVE,
    **dict.fromkeys(
        ("block_size", "num_splits", "rank", "max_detections", "max_classes_per_detection"), _POSITIVE
    ),
    **dict.fromkeys(("stride_w", "stride_h", "stride_d", "filter_width", "filter_height"), _POSITIVE),
    **dict.fromkeys(("dilation_w_factor", "dilation_h_factor", "dilation_d_factor"), _POSITIVE),
}
_DTYPE_OPTIONS = ("output_type", "out_type", "idx_out_type")


def check_call(call: Call) -> None:
    """Everything that can be checked at preparation."""
    with concerning(call.builtin.name):
        call.check_operands()
        for value in filter(None, (*call.inputs, *call.outputs)):
            check_size(value)
            scale = value.quantization and value.quantization.scale
            if isinstance(scale, float) and scale < _LEAST_NORMAL:  # XNNPACK crashes as it loads
                raise invalid(f"a scale must be a normal float32, got {scale:g}")
        for info in call.intermediates:
            check_quantization(info)
        for name, number in call.options.items():
            if name in _OPTION_RANGES and number not in (allowed := _OPTION_RANGES[name]):
                raise invalid(f"{name} must be {allowed[0]} to {allowed[-1]}, got {number}")
            if name in _DTYPE_OPTIONS and number != TENSOR_TYPES[name_of(call.outputs[-1].dtype)]:
                raise invalid(f"{name} contradicts the output {call.outputs[-1].info}")
        waits_for_data(call)


def waits_for_data(call: Call) -> bool:
    """Runs the guards that can run now, and says whether any is left."""
    waits = any(value.shape is None for value in call.inputs if value)  # for the ranks to be checked
    for check in _GUARDS.get(call.builtin.name, ()):
        try:
            check(call)
        except NotKnownYet:
            waits = True
    return waits


def check_data(call: Call, arrays: Mapping[Value, Array]) -> None:
    inputs = [
        dataclasses.replace(value, shape=arrays[value].shape, data=arrays[value])
        if value and value in arrays
        else value
        for value in call.inputs
    ]
    with concerning(call.builtin.name):
        supplied = dataclasses.replace(call, inputs=inputs)
        supplied.check_operands()
        waits_for_data(supplied)


def guard(names: str) -> Callable[[Guard], Guard]:
    def define(check: Guard) -> Guard:
        for name in names.split():
            _GUARDS.setdefault(name, []).append(check)
        return check

    return define


def require_within(name: str, array: Array, low: int, high: int) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        raise invalid(f"{name} must be {low} to {high}, got {array.min()} to {array.max()}")


def numbers(value: Value, count: int | None = None, lowest: int = 0) -> list[int]:
    """The elements of a parameter tensor."""
    array = value.array
    if array.size > 2 * MAX_RANK or count not in (None, array.size):
        raise invalid(f"expected a parameter of {count or 'a few'} elements, got {value.info}")
    require_within("a parameter", array, lowest, 2**31 - 1)
    return array.ravel().tolist()
