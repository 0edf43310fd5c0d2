"""Shape and quantization rules that several families share."""

from collections.abc import Callable

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.graph import Node, Value
from nnhal.hal.tensor import Quantization, Shape


def same_shape(x: Value) -> Shape | None:
    return x.shape


def broadcast_shape(x: Value, y: Value) -> Shape:
    try:
        return np.broadcast_shapes(x.dims, y.dims)
    except ValueError:
        raise invalid(f"{x.info} and {y.info} do not broadcast") from None


def checked_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def same_quantization(node: Node) -> Quantization | None:
    return node["x"].quantization if node.outputs[0].dtype.itemsize < 4 else None


def fixed_quantization(scale: float, unsigned_zero_point: int) -> Callable[[Node], Quantization | None]:
    def rule(node: Node) -> Quantization | None:
        zero_points = {"uint8": unsigned_zero_point, "int8": unsigned_zero_point - 128}
        zero_point = zero_points.get(node.outputs[0].dtype.name)
        return None if zero_point is None else Quantization(scale, zero_point)

    return rule
