"""Applies the guards to a call: at preparation, and before each execution if one waits for data."""

import dataclasses
from collections.abc import Mapping

from nnhal.hal.errors import concerning, invalid
from nnhal.hal.graph.ir import NotKnownYet, Value
from nnhal.hal.tensor import Array
from nnhal.hal.tflite.calls import TENSOR_TYPES, Call, check_quantization, check_size, name_of
from nnhal.server.kernels.analysis import check_values
from nnhal.server.kernels.litert import hazards  # noqa: F401  (it registers the guards)
from nnhal.server.kernels.litert.guards import GUARDS
from nnhal.server.kernels.litert.sizes import check_result_size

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


def check_call(call: Call, max_tensor_bytes: int) -> None:
    """Everything that can be checked at preparation."""
    with concerning(call.builtin.name):
        call.check_operands()
        check_values(call.outputs, max_tensor_bytes)
        for value in filter(None, (*call.inputs, *call.outputs)):
            check_size(value)
            scale = value.quantization and value.quantization.scale
            if isinstance(scale, float) and scale < _LEAST_NORMAL:  # XNNPACK cannot load it
                raise invalid(f"a scale must be a normal float32, got {scale:g}")
        for info in call.intermediates:
            check_quantization(info)
        for name, number in call.options.items():
            if name in _OPTION_RANGES and number not in (allowed := _OPTION_RANGES[name]):
                raise invalid(f"{name} must be {allowed[0]} to {allowed[-1]}, got {number}")
            if name in _DTYPE_OPTIONS and number != TENSOR_TYPES[name_of(call.outputs[-1].dtype)]:
                raise invalid(f"{name} contradicts the output {call.outputs[-1].info}")
        waits_for_data(call, max_tensor_bytes)


def waits_for_data(call: Call, max_tensor_bytes: int) -> bool:
    """Runs the guards that can run now, and says whether any is left."""
    waits = any(value.shape is None for value in call.inputs if value)  # for the ranks to be checked
    for check in GUARDS.get(call.builtin, ()):
        try:
            check(call)
        except NotKnownYet:
            waits = True
    try:
        check_result_size(call, max_tensor_bytes)
    except NotKnownYet:
        waits = True
    return waits


def check_data(call: Call, arrays: Mapping[Value, Array], max_tensor_bytes: int) -> None:
    inputs = [
        dataclasses.replace(value, shape=arrays[value].shape, data=arrays[value])
        if value and value in arrays
        else value
        for value in call.inputs
    ]
    with concerning(call.builtin.name):
        supplied = dataclasses.replace(call, inputs=inputs)
        supplied.check_operands()
        waits_for_data(supplied, max_tensor_bytes)
