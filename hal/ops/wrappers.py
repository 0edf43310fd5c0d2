"""What kernels leave to their surroundings: quantization, float16, NCHW layout and fused activation.

A signature opts in by naming its operands: `fused` is a FusedActivationFunc for the first output, `nchw`
is the layout of the `[nhwc]` tensors, and an int32 `bias` has the scale of input 0 times that of input 1.
"""

# Otherwise each closure of each operation would evaluate its annotations, and keep them.
from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.enums import FusedActivationFunc
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.ops.signature import I32
from nnhal.hal.tensor import Array, DType, Shape

Compute: TypeAlias = Callable[[Sequence[Array | None]], list[Array]]

ACTIVATION_RANGES: dict[int, tuple[float, float]] = {
    FusedActivationFunc.NONE: (-np.inf, np.inf),
    FusedActivationFunc.RELU: (0, np.inf),
    FusedActivationFunc.RELU1: (-1, 1),
    FusedActivationFunc.RELU6: (0, 6),
}
_FLOAT16 = np.dtype(np.float16)
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def wrap(node: Node, compute: Compute, *, real: bool) -> Compute:
    if _may_be_set(node, "fused"):
        compute = _with_activation(node, compute)
    if _may_be_set(node, "nchw"):
        compute = _with_layout(node, compute)
    return _with_reals(node, compute) if real else _with_dtypes(node, compute)


def tabulated(dtype: DType, compute: Compute) -> Compute:
    """A pointwise function of 8-bit numbers, worked out once for all 256."""
    with np.errstate(all="ignore"):
        [table] = compute([np.arange(256, dtype=np.uint8).view(dtype)])

    def look_up(inputs: Sequence[Array | None]) -> list[Array]:
        x = np.ascontiguousarray(inputs[0])
        # `take` would first widen every index to 64 bits.
        return [np.ndarray(x.shape, table.dtype, bytearray(x.data).translate(table.data))]

    return look_up


def check_activation(node: Node) -> None:
    if "fused" in node.binding.positions:
        code = node["fused"].array.item()
        require(code in ACTIVATION_RANGES, f"the fused activation must be 0 to 3, got {code}")
        require(code == 0 or node.outputs[0].type != I32, "int32 arithmetic takes no fused activation")


def is_nchw(node: Node, read: Callable[[Value], Any]) -> bool:
    return "nchw" in node.binding.positions and bool(read(node["nchw"]))


def values_as_nhwc(node: Node) -> list[Value]:
    return [
        dataclasses.replace(value, shape=_permute(value.shape, _TO_NHWC), data=None)
        if parameter.is_image
        else value
        for parameter, value in zip(node.binding.inputs, node.inputs, strict=True)
    ]


def shapes_as_nchw(node: Node, shapes: list[Shape | None]) -> list[Shape | None]:
    return [
        _permute(shape, _TO_NCHW) if parameter.is_image else shape
        for parameter, shape in zip(node.binding.outputs, shapes, strict=True)
    ]


def _permute(shape: Shape | None, axes: tuple[int, ...]) -> Shape | None:
    return None if shape is None else tuple(shape[axis] for axis in axes)


def _may_be_set(node: Node, name: str) -> bool:
    return name in node.binding.positions and (node[name].data is None or bool(node[name].data))


def _flag(node: Node, name: str, inputs: Sequence[Array | None]) -> int:
    position = node.binding.positions[name]
    assert isinstance(position, int)
    array = inputs[position]
    return 0 if array is None else int(array.item())


def _with_activation(node: Node, compute: Compute) -> Compute:
    def activated(inputs: Sequence[Array | None]) -> list[Array]:
        first, *rest = compute(inputs)
        code = _flag(node, "fused", inputs)
        return [first.clip(*ACTIVATION_RANGES[code]) if code else first, *rest]

    return activated


def _with_layout(node: Node, compute: Compute) -> Compute:
    def in_layout(inputs: Sequence[Array | None]) -> list[Array]:
        if not _flag(node, "nchw", inputs):
            return compute(inputs)
        inputs = [
            array.transpose(_TO_NHWC) if parameter.is_image and array is not None else array
            for parameter, array in zip(node.binding.inputs, inputs, strict=True)
        ]
        return [
            array.transpose(_TO_NCHW) if parameter.is_image else array
            for parameter, array in zip(node.binding.outputs, compute(inputs), strict=True)
        ]

    return in_layout


def _with_dtypes(node: Node, compute: Compute) -> Compute:
    dtypes = [value.dtype for value in node.outputs]
    return lambda inputs: [
        np.asarray(array, dtype) for array, dtype in zip(compute(inputs), dtypes, strict=True)
    ]


def _with_reals(node: Node, compute: Compute) -> Compute:
    """Dequantize, compute, requantize. Constants are converted once."""
    if not any(value.quantization or value.dtype == _FLOAT16 for value in node.inputs + node.outputs):
        return _with_dtypes(node, compute)
    constants = {
        position: _to_real(node, position, value.data)
        for position, value in enumerate(node.inputs)
        if value.data is not None
    }

    def on_reals(inputs: Sequence[Array | None]) -> list[Array]:
        reals = [
            constants[position] if position in constants else _to_real(node, position, array)
            for position, array in enumerate(inputs)
        ]
        return [_from_real(value, array) for value, array in zip(node.outputs, compute(reals), strict=True)]

    return on_reals


def _to_real(node: Node, position: int, array: Array | None) -> Array | None:
    value = node.inputs[position]
    if array is None:
        return None
    if value.type == I32:
        if node.binding.inputs[position].name != "bias":
            return array
        data, weights = (each.quantization for each in node.inputs[:2])
        assert data
        assert weights
        return np.asarray(array * np.multiply(data.scale, weights.scale), np.float32)
    if value.quantization:
        return value.quantization.dequantize(array)
    return array.astype(np.float32) if array.dtype == _FLOAT16 else array


def _from_real(value: Value, array: Array) -> Array:
    if value.quantization and value.type != I32:
        return value.quantization.quantize(np.asarray(array), value.dtype)
    return np.asarray(array, value.dtype)
