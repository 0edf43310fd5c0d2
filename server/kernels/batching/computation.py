"""Where the rows go when an operator computes, in terms that no model format owns."""

import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nnhal.server.kernels.batching.movement import replaced, transpose, unsqueeze
from nnhal.server.kernels.batching.sizes import Element, multiply, unknown_size
from nnhal.server.kernels.batching.tensors import (
    Extent,
    Parameter,
    Tensor,
    broadcast,
    derived,
    elements_of,
    extent_of,
    integer,
    off_batch,
    opaque,
)

DYNAMIC_QUANTIZATION = "quantizes dynamically, with a scale that the other rows can change"


def elementwise(operands: Sequence[Tensor]) -> Tensor:
    return Tensor(broadcast(*[x.shape for x in operands]))


def arithmetic(function: Callable[..., Element], operands: Sequence[Tensor]) -> Tensor:
    """An elementwise operator that models also use on the pieces of a shape."""
    shape = broadcast(*[x.shape for x in operands])
    return derived(shape, np.frompyfunc(function, len(operands), 1), *operands)


def along(x: Tensor, axes: Iterable[int]) -> Tensor:
    """An operator that keeps the shape, and lets elements affect each other along `axes`."""
    off_batch(*[x.shape[axis] for axis in axes])
    return Tensor(x.shape)


def reduce(x: Tensor, axes: Iterable[int], keep_dims: bool, *, multiplies: bool = False) -> Tensor:
    chosen = {x.axis(axis) for axis in axes}
    off_batch(*[x.shape[axis] for axis in chosen])
    kept = [(axis, extent) for axis, extent in enumerate(x.shape) if keep_dims or axis not in chosen]
    shape = [1 if axis in chosen else extent for axis, extent in kept]
    if multiplies and x.rank == len(chosen) == 1:  # as models count the elements of a shape
        return derived(shape, lambda elements: functools.reduce(multiply, [1, *elements]), x)
    return opaque(shape, x)


def top_k(x: Tensor, k: Parameter, axis: int = -1) -> list[Tensor]:
    off_batch(x.shape[axis])
    [count] = elements_of(k)
    return [Tensor(replaced(x, axis, extent_of(count)))] * 2


def one_hot(x: Tensor, depth: Tensor, axis: int) -> Tensor:
    [count] = elements_of(depth)
    return Tensor(replaced(unsqueeze(x, axis), axis, extent_of(count)))


def count_up(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = [element for x in (start, limit, delta) for element in elements_of(x)]
    return Tensor([extent_of(last) if (first, step) == (0, 1) else unknown_size()])


def matmul(x: Tensor, y: Tensor, adj_x: Parameter = 0, adj_y: Parameter = 0) -> Tensor:
    """As numpy's, after `adj_x` and `adj_y` have swapped the last two axes."""
    x, y = _adjoint(x) if integer(adj_x) else x, _adjoint(y) if integer(adj_y) else y
    off_batch(x.shape[-1], y.shape[-min(2, y.rank)])
    columns = y.shape[-1:] if y.rank > 1 else ()
    return Tensor([*broadcast(x.shape[:-2], y.shape[:-2]), *x.shape[-2:-1], *columns])


def _adjoint(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), -1, -2])


def per_sample(x: Tensor, extents: Iterable[Extent]) -> Tensor:
    """An operator that takes each entry of the first axis by itself, and gives it these extents."""
    off_batch(*x.shape[1:])
    return Tensor([x.shape[0], *extents])
