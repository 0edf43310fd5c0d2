"""Checks for what LiteRT's kernels take on trust, where a wrong option or datum would kill the process.

A guard reads Values. One that needs data or a shape which only an execution has raises NotKnownYet at
preparation, and then runs before each execution of its operator.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.graph import NotKnownYet, Value
from nnhal.hal.importers.tflite.calls import (
    MAX_RANK,
    TENSOR_TYPES,
    Call,
    check_quantization,
    check_size,
    name_of,
    with_ones,
)
from nnhal.hal.tensor import Array, known

Guard: TypeAlias = Callable[[Call], None]

_GUARDS: dict[str, list[Guard]] = {}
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
    waits = False
    for guard in _GUARDS.get(call.builtin.name, ()):
        try:
            guard(call)
        except NotKnownYet:
            waits = True
    return waits


def check_data(call: Call, arrays: Mapping[Value, Array]) -> None:
    inputs = [
        dataclasses.replace(value, shape=arrays[value].shape, data=arrays[value])
        if value in arrays
        else value
        for value in call.inputs
    ]
    with concerning(call.builtin.name):
        supplied = dataclasses.replace(call, inputs=inputs)
        supplied.check_operands()
        waits_for_data(supplied)


def _guard(names: str) -> Callable[[Guard], Guard]:
    def define(guard: Guard) -> Guard:
        for name in names.split():
            _GUARDS.setdefault(name, []).append(guard)
        return guard

    return define


def _require_within(name: str, array: Array, low: int, high: int) -> None:
    if array.size and not low <= array.min() <= array.max() <= high:
        raise invalid(f"{name} must be {low} to {high}, got {array.min()} to {array.max()}")


@_guard("DIV FLOOR_DIV FLOOR_MOD")
def _division(call: Call) -> None:
    """The processor traps on both of these."""
    if call[1].dtype.kind == "i" and call[1].dtype.itemsize >= 4:
        divisor, lowest = call[1].array, np.iinfo(call[1].dtype).min
        require(divisor.all(), "division by zero")
        if (divisor == -1).any() and (call[0].array == lowest).any():
            require(
                not ((divisor == -1) & (call[0].array == lowest)).any(), f"{lowest} divided by -1 overflows"
            )


def _extents(value: Value) -> tuple[int, ...]:
    """An open extent counts as 1 here. The runtime bounds what input shapes lead to."""
    if value.shape is None:
        raise NotKnownYet
    return with_ones(value.shape)


def _numbers(value: Value, count: int | None = None, lowest: int = 0) -> list[int]:
    """The elements of a parameter tensor."""
    array = value.array
    if array.size > 2 * MAX_RANK or count not in (None, array.size):
        raise invalid(f"expected a parameter of {count or 'a few'} elements, got {value.info}")
    _require_within("a parameter", array, lowest, 2**31 - 1)
    return array.ravel().tolist()


def _padded_extents(call: Call, position: int) -> list[int]:
    pads = _numbers(call[position])
    return [
        sum(each)
        for each in zip_longest(_extents(call[0])[position - 1 :], pads[::2], pads[1::2], fillvalue=0)
    ]


def _range_length(call: Call) -> list[int]:
    start, limit, delta = (call[position].array.item() for position in range(3))
    require(
        delta and math.isfinite((limit - start) / delta), f"cannot count from {start} to {limit} by {delta}"
    )
    return [math.ceil(abs((limit - start) / delta))]


# For each operator whose operands say how large its result is: factors whose product is that size.
_SIZES: dict[str, Callable[[Call], Iterable[int]]] = {
    "FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": lambda call: _numbers(call[0]),
    "TRANSPOSE_CONV CONV_3D_TRANSPOSE": lambda call: _numbers(call[0], lowest=1),
    "BROADCAST_TO SPARSE_TO_DENSE": lambda call: _numbers(call[1]),
    "SCATTER_ND": lambda call: _numbers(call[2]),
    "TILE": lambda call: (*_extents(call[0]), *_numbers(call[1])),
    "DILATE": lambda call: (*_extents(call[0]), *_numbers(call[1], lowest=1)),
    "PAD PADV2 MIRROR_PAD": lambda call: _padded_extents(call, 1),
    "SPACE_TO_BATCH_ND": lambda call: (_extents(call[0])[0], *_padded_extents(call, 2)),
    "RANGE": _range_length,
    "ONE_HOT": lambda call: (*_extents(call[0]), *_numbers(call[1], 1)),
    "MULTINOMIAL": lambda call: (_extents(call[0])[0], *_numbers(call[1], 1)),
    "RFFT2D": lambda call: (*_extents(call[0])[:-2], *_numbers(call[1], 2, lowest=1)),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda call: (
        *_extents(call[0])[::3],
        *_numbers(call[1], 2, 1),
    ),
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5": lambda call: _numbers(call[2], 1),
    "EMBEDDING_LOOKUP_SPARSE": lambda call: (*_numbers(call[2])[:-1], *_extents(call[4])[1:]),
    "UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_MIN": lambda call: (
        *_numbers(call[2], 1),
        *_extents(call[0])[len(_extents(call[1])) :],
    ),
}


def _bounded(size: Callable[[Call], Iterable[int]], call: Call) -> None:
    """A result may be as large as the model declares, since that much is reserved, or else modest."""
    elements = math.prod(max(factor, 1) for factor in size(call))
    declared = known(call.outputs[0].shape)
    limit = 2**26 if declared is None else max(2**20, 4 * math.prod(declared))
    require(elements <= limit, f"its result would have {elements:,} elements, and the limit is {limit:,}")


for _names, _size in _SIZES.items():
    _guard(_names)(functools.partial(_bounded, _size))
