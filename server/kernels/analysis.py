"""What preparation can learn of an operation: its shapes, its size, and perhaps its result."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nnhal.hal.enums import ErrorStatus
from nnhal.hal.errors import HalError, invalid
from nnhal.hal.graph.ir import Node, NotKnownYet, Value
from nnhal.hal.graph.operands import OPAQUE
from nnhal.hal.ops.context import OpContext
from nnhal.hal.ops.rules import MAX_RANK
from nnhal.hal.tensor import DType, Shape, fits, format_shape, known, merge

# Folding may read and write this much in one graph, and may grow no operation's data beyond the floor.
_FOLDING_BYTES = 2**28
_FOLDING_FLOOR = 2**16


def too_large(what: object, nbytes: int, limit: int) -> HalError:
    message = f"{what} needs {nbytes:,} bytes, and the limit is {limit:,}"
    return HalError(ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT, message)


def check_tensor(dtype: DType, shape: Shape | None, max_tensor_bytes: int) -> None:
    """An open extent counts as 1."""
    nbytes = math.prod([extent for extent in shape or () if extent is not None]) * dtype.itemsize
    if nbytes > max_tensor_bytes:
        raise too_large(f"a tensor {dtype}{format_shape(shape)}", nbytes, max_tensor_bytes)


def check_values(values: Sequence[Value], max_tensor_bytes: int) -> None:
    """Constants are exempt: they count as part of the model."""
    for value in values:
        if value.dtype is OPAQUE:
            raise invalid("an operand's type belongs to an extension that this device does not have")
        if value.data is None:
            check_tensor(value.dtype, value.shape, max_tensor_bytes)


def output_shapes(node: Node, inferred: Sequence[Shape | None]) -> list[Shape | None]:
    """The shapes that a rule gave, together with those that the model declares."""
    shapes = []
    for index, (value, shape) in enumerate(zip(node.outputs, inferred, strict=True)):
        if shape != value.shape and shape is not None:
            shape = tuple([None if extent is None else int(extent) for extent in shape])
            if not fits(value.shape, shape) or any(extent < 0 for extent in shape if extent):
                raise invalid(f"output {index} is declared {value.info}, and would be {format_shape(shape)}")
            # Even an empty array has strides, which must fit in 64 bits.
            if len(shape) > MAX_RANK or (0 in shape and math.prod(filter(None, shape)) >= 2**60):
                raise invalid(f"output {index} would be {format_shape(shape)}, which no array can be")
            shapes.append(merge(value.shape, shape))
        else:
            shapes.append(value.shape)
    return shapes


def infer(node: Node) -> bool:
    """Gives the outputs their shapes. True if that leaves nothing for an execution to check."""
    try:
        inferred = node.operator.infer(node)
    except NotKnownYet:
        return False
    for value, shape in zip(node.outputs, output_shapes(node, inferred), strict=True):
        value.shape = shape
    return not any(map(is_open, node.inputs)) and all(known(shape) is not None for shape in inferred)


def is_open(value: Value) -> bool:
    return (value.shape is None or None in value.shape) and not value.omitted


def lacks_operand(node: Node) -> bool:
    pairs = zip(node.binding.inputs, node.inputs, strict=True)
    return any(value.omitted and not parameter.omittable for parameter, value in pairs)


class Folder:
    """Turns operations on constants into constants, within a budget."""

    def __init__(self) -> None:
        self.budget = _FOLDING_BYTES

    def fold(self, node: Node) -> bool:
        """`node` has had all its shapes inferred."""
        if not (node.operator.function and node.operator.pure):
            return False
        if any(value.data is None and not value.omitted for value in node.inputs):
            return False
        read = sum(value.data.nbytes for value in node.inputs if value.data is not None)
        written = sum(value.nbytes or 0 for value in node.outputs)
        if written > max(4 * read, _FOLDING_FLOOR) or read + written > self.budget:
            return False
        self.budget -= read + written
        if written:
            context = OpContext(node=node, inputs=[value.data for value in node.inputs], outputs=[])
            with np.errstate(all="ignore"):
                node.operator.kernel(node)(context)
            arrays = context.outputs
        else:
            arrays = [np.empty(value.dims, value.dtype) for value in node.outputs]
        for value, array in zip(node.outputs, arrays, strict=True):
            value.data = np.asarray(array, order="C").reshape(value.dims)
            value.data.flags.writeable = False
        return True


def constant_bytes(values: Sequence[Value]) -> int:
    return sum({id(value.data): value.data.nbytes for value in values if value.data is not None}.values())


class _Wired(Protocol):
    @property
    def inputs(self) -> Sequence[Value]: ...
    @property
    def outputs(self) -> Sequence[Value]: ...


def peak_bytes(nodes: Sequence[_Wired], outputs: Sequence[Value]) -> int:
    """The most that is alive at once of what `nodes` make."""
    alive = {value: _least_bytes(value) for value in outputs}
    peak = total = sum(alive.values())
    for node in reversed(nodes):
        for value in (*node.inputs, *node.outputs):
            if value.data is None and value not in alive:
                alive[value] = _least_bytes(value)
                total += alive[value]
        peak = max(peak, total)
        for value in node.outputs:
            total -= alive.pop(value, 0)
    return peak


def _least_bytes(value: Value) -> int:
    """An open extent counts as 1, the least that holds anything."""
    return math.prod([extent for extent in value.shape or () if extent is not None]) * value.dtype.itemsize
