"""Where the rows go when an operator rearranges a tensor, in terms that no model format owns."""

from collections.abc import Sequence

import numpy as np

from nnhal.server.kernels.batching.sizes import (
    Element,
    Obstacle,
    add,
    divide,
    multiply,
    product,
    quotient,
    require_batch_free,
    unknown_size,
)
from nnhal.server.kernels.batching.tensors import (
    Extent,
    Parameter,
    Rows,
    Tensor,
    broadcast,
    derived,
    elements_of,
    extent_of,
    integer,
    integers,
    matched,
    off_batch,
    opaque,
    size_of,
)

_TO_THE_END = 2**31 - 1


def shape_of(x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [size_of(extent) for extent in x.shape[start:end]]
    return Tensor([len(sizes)], sizes)


def with_shape(x: Tensor, shape: Sequence[Extent]) -> Tensor:
    """The same elements in the same order."""
    return derived(shape, lambda elements: elements.reshape(shape), x)


def reshape(x: Tensor, shape: Parameter) -> Tensor:
    return reshape_to(x, elements_of(shape))


def reshape_to(x: Tensor, wanted: Sequence[Element]) -> Tensor:
    """One of `wanted` may be -1, for whatever is left."""
    shape = [extent_of(element) for element in wanted]
    if -1 in wanted:
        rest = wanted.index(-1)
        left = quotient(size_of(*x.shape), size_of(*shape[:rest], *shape[rest + 1 :]))
        shape[rest] = unknown_size() if left is None else extent_of(left)
    before, after = _batch_axis(x.shape), _batch_axis(shape)
    if before is None and after is None:
        return with_shape(x, shape)
    if before and after:
        # Read as [repeats, rows, the rest], the tensor must have as many repeats as it had.
        repeats = size_of(*x.shape[: before[0]], before[1].outer)
        outer = quotient(repeats, size_of(*shape[: after[0]]))
        if outer and (inner := quotient(after[1].inner, outer)):
            shape[after[0]] = Rows(outer, inner)
            return Tensor(shape)
    raise Obstacle("reshapes across the rows of the batch")


def _batch_axis(shape: Sequence[Extent]) -> tuple[int, Rows] | None:
    return next(((axis, extent) for axis, extent in enumerate(shape) if isinstance(extent, Rows)), None)


def squeeze(x: Tensor, axes: Parameter | None = None) -> Tensor:
    if axes is not None:
        if not (chosen := {x.axis(axis) for axis in integers(axes)}):
            raise Obstacle("has an empty list of axes, which runtimes read differently")
        off_batch(*[x.shape[axis] for axis in chosen])
        return with_shape(x, [extent for axis, extent in enumerate(x.shape) if axis not in chosen])
    if not all(isinstance(extent, int) for extent in x.shape):
        raise Obstacle("drops whichever axes have an extent of 1")
    return with_shape(x, [extent for extent in x.shape if extent != 1])


def unsqueeze(x: Tensor, axes: Parameter) -> Tensor:
    added, shape = integers(axes), list(x.shape)
    for axis in sorted(range(x.rank + len(added))[axis] for axis in added):
        shape.insert(axis, 1)
    return with_shape(x, shape)


def transpose(x: Tensor, perm: Parameter | None = None) -> Tensor:
    order = list(range(x.rank))[::-1] if perm is None else [x.axis(axis) for axis in integers(perm)]
    if sorted(order) != list(range(x.rank)):
        raise ValueError("not a permutation")
    return derived([x.shape[axis] for axis in order], lambda elements: elements.transpose(order), x)


def concatenate(tensors: Sequence[Tensor], axis: Parameter) -> Tensor:
    along = tensors[0].axis(integer(axis))
    columns = list(zip(*[x.shape for x in tensors], strict=True))
    lengths = off_batch(*columns[along])
    fixed = [length for length in lengths if isinstance(length, int)]
    columns[along] = (sum(fixed) if len(fixed) == len(lengths) else unknown_size(),)
    shape = [matched(*column) for column in columns]
    return derived(shape, lambda *pieces: np.concatenate(pieces, along), *tensors)


def split(x: Tensor, axis: Parameter, count: int, lengths: Parameter | None = None) -> list[Tensor]:
    """Into `count` parts, which are equal unless there are `lengths`."""
    along = x.axis(integer(axis))
    [whole] = off_batch(x.shape[along])
    parts = []
    start: Element = 0
    for length in [divide(whole, count)] * count if lengths is None else elements_of(lengths):
        extent = size_of(extent_of(length))
        stop = add(start, extent)
        part = cut(x, {along: slice(start, stop, 1)})
        parts.append(with_shape(part, replaced(part, along, extent)))
        start = stop
    return parts


def cut(x: Tensor, slices: dict[int, slice]) -> Tensor:
    """Python's slices, by axis. Their bounds are elements, or None."""
    shape, index = list(x.shape), [slice(None)] * x.rank
    for axis, piece in slices.items():
        to_the_end = piece.stop in (None, size_of(x.shape[axis])) or (
            isinstance(piece.stop, int) and piece.stop >= _TO_THE_END
        )
        if piece.start in (None, 0) and to_the_end and piece.step == 1:
            continue
        [whole] = off_batch(x.shape[axis])
        bounds = (piece.start, piece.stop, piece.step)
        require_batch_free(*bounds)
        if isinstance(whole, int) and all(isinstance(bound, int | None) for bound in bounds):
            shape[axis], index[axis] = len(range(whole)[piece]), piece
        else:
            shape[axis] = unknown_size()
    return derived(shape, lambda elements: elements[tuple(index)], x)


def gather(x: Tensor, indices: Tensor, axis: Parameter = 0) -> Tensor:
    along = x.axis(integer(axis))
    off_batch(x.shape[along])
    shape = replaced(x, along, *indices.shape)
    if indices.elements is None or not all(isinstance(index, int) for index in indices.elements.flat):
        return opaque(shape, x)
    return derived(shape, lambda elements, at: elements.take(at.astype(int), along), x, indices)


def fill(shape: Parameter, value: Tensor) -> Tensor:
    return expand(with_shape(value, ()), shape)


def expand(x: Tensor, shape: Parameter) -> Tensor:
    result = broadcast(x.shape, [extent_of(element) for element in elements_of(shape)])
    return derived(result, lambda elements: elements, x)


def tile(x: Tensor, multiples: Parameter) -> Tensor:
    shape: list[Extent] = []
    for extent, times in zip(x.shape, elements_of(multiples), strict=True):
        if isinstance(extent, Rows):
            require_batch_free(times)
            shape.append(Rows(product(size_of(extent_of(times)), extent.outer), extent.inner))
        else:
            shape.append(extent_of(multiply(extent, times)))
    return Tensor(shape)


def pad(x: Tensor, amounts: dict[int, tuple[Element, Element]]) -> Tensor:
    """`amounts` has what goes before and after, by axis."""
    shape = list(x.shape)
    for axis, (before, after) in amounts.items():
        if (before, after) != (0, 0):
            [whole] = off_batch(x.shape[axis])
            shape[axis] = extent_of(add(whole, add(before, after)))
    return Tensor(shape)


def replaced(x: Tensor, axis: int, *extents: Extent) -> list[Extent]:
    """The shape of `x`, with `extents` in place of one axis."""
    axis = x.axis(axis)
    return [*x.shape[:axis], *extents, *x.shape[axis + 1 :]]
