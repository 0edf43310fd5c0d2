"""Shape and quantization rules that several families share."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nnhal.hal.enums import OperandType
from nnhal.hal.errors import invalid, require
from nnhal.hal.graph.ir import Node, Value
from nnhal.hal.graph.open_shapes import is_open_extent
from nnhal.hal.tensor import Quantization, Shape, fits, format_shape

MAX_RANK = 32  # numpy broadcasts no further


def every_pair(**columns: Sequence[OperandType]) -> dict[str, Sequence[OperandType]]:
    """The columns of a signature whose type variables are free of each other."""
    return dict(zip(columns, zip(*itertools.product(*columns.values()), strict=True), strict=True))


def same_shape(x: Value) -> Shape | None:
    return x.shape


def broadcast_dims(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    dims = []
    for a, b in itertools.zip_longest(reversed(first), reversed(second), fillvalue=1):
        if is_open_extent(a) or is_open_extent(b):  # It can only be 1 or the other, unless the other is 1.
            dims.append(next((each for each in (a, b) if not is_open_extent(each) and each != 1), a * b))
        elif a == b or 1 in (a, b):
            dims.append(b if a == 1 else a)
        else:
            raise invalid(f"shapes {format_shape(first)} and {format_shape(second)} do not broadcast")
    return tuple(reversed(dims))


def broadcast_shape(x: Value, y: Value) -> Shape:
    return broadcast_dims(x.dims, y.dims)


def at_least_1d(extents: Iterable[int]) -> tuple[int, ...]:
    """The HAL has no tensors of rank 0: a result that would be one has shape [1]."""
    return tuple(extents) or (1,)


def with_extent(dims: tuple[int, ...], axis: int, *extents: int) -> tuple[int, ...]:
    """`dims` with one axis replaced by any number of others."""
    axis = checked_axis(axis, len(dims))
    return (*dims[:axis], *extents, *dims[axis + 1 :])


def checked_axis(axis: int, rank: int) -> int:
    """The axis counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def checked_axes(axes: Value, rank: int) -> set[int]:
    """The axes counted from the front. They may repeat."""
    for extreme in (axes.array.min(initial=0), axes.array.max(initial=0)):
        checked_axis(int(extreme), rank)
    return {axis for axis in range(rank) if axis in axes.array or axis - rank in axes.array}


def require_shape(name: str, value: Value, *dims: int | None) -> None:
    """None stands for any extent."""
    if not fits(value.dims, dims):
        raise invalid(f"{name} must have shape {format_shape(dims)}, got {format_shape(value.dims)}")


def require_shapes(**operands: tuple[Value | None, Shape]) -> None:
    """`require_shape` for each operand that is not omitted."""
    for name, (value, shape) in operands.items():
        if value is not None:
            require_shape(name, value, *shape)


def require_positive(**parameters: float) -> None:
    for name, number in parameters.items():
        require(number > 0, f"{name} must be positive, got {number}")


def require_at_least(lowest: int, **parameters: int) -> None:
    for name, number in parameters.items():
        require(number >= lowest, f"{name} must be at least {lowest}, got {number}")


def integers(name: str, value: Value, *dims: int, lowest: int | None = None) -> list[int]:
    """The elements of a small parameter tensor of shape `dims`."""
    require_shape(name, value, *dims)
    numbers: list[int] = value.array.ravel().tolist()
    if lowest is not None:
        require_at_least(lowest, **{name: min(numbers, default=lowest)})
    return numbers


def extents(name: str, value: Value, lowest: int) -> list[int]:
    """The elements of a tensor that spells out a shape."""
    [rank] = value.dims
    require(1 <= rank <= MAX_RANK, f"{name} must list 1 to {MAX_RANK} extents, got {rank}")
    return integers(name, value, rank, lowest=lowest)


def quantization_of(name: str) -> Callable[[Node], Quantization | None]:
    """The rule of an operator that moves the stored numbers of input `name` without rescaling them."""
    return lambda node: node[name].quantization if node.outputs[0].dtype.itemsize < 4 else None


same_quantization = quantization_of("x")


def fixed_quantization(scale: float, unsigned_zero_point: int) -> Callable[[Node], Quantization | None]:
    def rule(node: Node) -> Quantization | None:
        zero_points = {"uint8": unsigned_zero_point, "int8": unsigned_zero_point - 128}
        zero_point = zero_points.get(node.outputs[0].dtype.name)
        return None if zero_point is None else Quantization(scale, zero_point)

    return rule


def require_one_quantization(node: Node) -> None:
    """All the 8-bit operands are quantized alike."""
    first, *others = [
        each.quantization for each in node.inputs + node.outputs if each.dtype.itemsize == 1
    ] or [None]
    for other in others:
        require(other == first, f"every tensor must have {first}, got {other}")


def check_bias_scale(node: Node) -> None:
    """An int32 bias counts in steps of input scale times weight scale. It may leave that unsaid, with 0."""
    x, weights, bias = (value.quantization for value in node.inputs[:3])
    if x and weights and bias and bias.scale and weights.axis is None:
        expected = float(np.multiply(x.scale, weights.scale))
        require(
            np.isclose(bias.scale, expected, rtol=2e-6, atol=0),  # the HAL's 1e-6, and float32's rounding
            f"the bias scale must be the input's times the weights', {expected:.7g}, got {bias.scale}",
        )
