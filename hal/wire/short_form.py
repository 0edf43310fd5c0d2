"""The `Shapes` message of the short form, in which executions travel as bare tensor data."""

import functools
from collections.abc import Sequence

from nnhal.hal.errors import invalid

Extents = tuple[int, ...]


@functools.lru_cache(1024)
def flatten_shapes(shapes: tuple[Extents, ...]) -> Extents:
    return tuple(number for shape in shapes for number in (len(shape), *shape))


def split_shapes(numbers: Sequence[int]) -> tuple[Extents, ...]:
    shapes: list[Extents] = []
    start = 0
    while start < len(numbers):
        end = start + 1 + numbers[start]
        if not start < end <= len(numbers):
            raise invalid(f"shape {len(shapes)} has rank {numbers[start]}, which its extents do not match")
        shapes.append(tuple(numbers[start + 1 : end]))
        start = end
    return tuple(shapes)
