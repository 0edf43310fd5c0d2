"""What is known of a tensor without running the model."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nnhal.hal.tensor import Array
from nnhal.server.kernels.batching.sizes import (
    BATCH,
    COUNTS_ROWS,
    UNKNOWN,
    Element,
    Obstacle,
    Product,
    Size,
    counts_batch,
    product,
    quotient,
    require_batch_free,
    unknown_size,
)

_MOST_ELEMENTS = 64  # enough for any shape, list of axes or padding
_MOST_AXES = 32
_FOLLOWED_DTYPES = frozenset(map(np.dtype, ("int32", "int64", "bool", "float32")))


@dataclass(frozen=True, slots=True)
class Rows:
    """The axis that holds the batch. It is three axes flattened into one: [outer, rows, inner]."""

    outer: Size = 1
    inner: Size = 1


Extent: TypeAlias = Size | Rows


class Tensor:
    """A tensor is one of three kinds.

    - One axis is `Rows`. What lies at a row depends on that row of the inputs alone, and neither on its
      position nor on the number of rows.
    - It `counts_batch`: some of its `elements` are multiples of the number of rows, as a shape's are.
    - It is shared: the same for a stack as for each of its requests.
    """

    __slots__ = ("counts_batch", "elements", "has_rows", "shape")

    def __init__(self, shape: Iterable[Extent], elements: Any = UNKNOWN) -> None:
        self.shape = tuple(shape)
        batch_axes = sum([isinstance(extent, Rows) for extent in self.shape])
        if batch_axes > 1:
            raise Obstacle("pairs each row of the batch with the others")
        if len(self.shape) > _MOST_AXES:
            raise Obstacle(f"has over {_MOST_AXES} axes")
        self.has_rows = batch_axes == 1
        self.elements: Array | None = None
        if is_small(self.shape):
            self.elements = np.empty(self.shape, object)  # type: ignore[type-var]
            self.elements[...] = elements
        self.counts_batch = self.elements is not None and any(map(counts_batch, self.elements.flat))

    @staticmethod
    def constant(data: Array) -> "Tensor":
        return Tensor(data.shape, data if data.dtype in _FOLLOWED_DTYPES else UNKNOWN)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """Counted from the front."""
        return range(self.rank)[axis]


# An operator's parameter, which may be an operand or an attribute.
Parameter: TypeAlias = Tensor | Sequence[int] | int


def is_small(shape: Sequence[Any]) -> bool:
    """Whether a tensor of this shape has its elements followed."""
    fixed = all(isinstance(extent, int) for extent in shape)
    return fixed and math.prod([extent or 1 for extent in shape]) <= _MOST_ELEMENTS


def derived(shape: Sequence[Extent], compute: Callable[..., Any], *sources: Tensor) -> Tensor:
    """A result whose elements, if they can be followed, are what `compute` makes of those of `sources`."""
    if is_small(shape) and all(source.elements is not None for source in sources):
        return Tensor(shape, compute(*[source.elements for source in sources]))
    return opaque(shape, *sources)


def opaque(shape: Sequence[Extent], *sources: Tensor) -> Tensor:
    """A result whose elements come from `sources` in a way that is not followed."""
    if any(source.counts_batch for source in sources):
        raise Obstacle(COUNTS_ROWS)
    return Tensor(shape)


def elements_of(parameter: Parameter) -> list[Element]:
    if not isinstance(parameter, Tensor):
        return [parameter] if isinstance(parameter, int) else list(parameter)
    if parameter.elements is None:
        raise Obstacle("has a parameter whose length is not known")
    return list(parameter.elements.flat)


def integers(parameter: Parameter) -> list[int]:
    elements = elements_of(parameter)
    known = [element for element in elements if isinstance(element, int)]
    if len(known) < len(elements):
        raise Obstacle("has a parameter that only an execution will know")
    return known


def integer(parameter: Parameter) -> int:
    [only] = integers(parameter)
    return only


def size_of(*extents: Extent) -> Size:
    """The number of elements that these axes span."""
    return product(*[product(x.outer, BATCH, x.inner) if isinstance(x, Rows) else x for x in extents])


def extent_of(element: Element) -> Extent:
    """An axis of that length, along which all is alike."""
    if isinstance(element, Product) and (inner := quotient(element, BATCH)) is not None:
        require_batch_free(inner)
        return Rows(1, inner)
    if isinstance(element, Product) or (isinstance(element, int) and element >= 0):
        return element
    return unknown_size()


def off_batch(*extents: Extent) -> list[Size]:
    """The extents of axes that an operator works along, which must not hold the batch."""
    sizes = [extent for extent in extents if not isinstance(extent, Rows)]
    if len(sizes) < len(extents):
        raise Obstacle("works across the rows of the batch")
    return sizes


def matched(*extents: Extent) -> Extent:
    """The extent of axes that an execution requires to be equally long."""
    if not isinstance(first := extents[0], Rows):
        return next((size for size in off_batch(*extents) if isinstance(size, int)), first)
    if any(extent != first for extent in extents):
        raise Obstacle("lines the batch up with another axis")
    return first


def broadcast(*shapes: Sequence[Extent]) -> list[Extent]:
    result: list[Extent] = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(extents) <= 1:
            result.append(extents.pop() if extents else 1)
        elif any(isinstance(extent, Rows) for extent in extents):
            raise Obstacle("lines the batch up with another axis")
        else:  # any that is not fixed may turn out to be 1
            result.append(next((x for x in extents if isinstance(x, int)), unknown_size()))
    return result
