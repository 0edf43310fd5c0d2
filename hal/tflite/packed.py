"""Weights that a file stores in a packed form, unpacked."""

import math

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.tensor import Array, DType
from nnhal.hal.tflite.flatbuffer import Table

_INDEX_DTYPES: dict[int, DType] = {1: np.dtype("<i4"), 2: np.dtype("<u2"), 3: np.dtype("u1")}


def widen(packed: Array, bits: int, count: int) -> Array:
    """int8 elements from signed 4-bit or 2-bit ones, which fill each byte from its low end."""
    fields = [(packed << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    return np.stack(fields, axis=1).ravel()[:count]


def densify(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Each level of `sparsity` walks one axis, or one axis of a block, either whole or by listed indexes."""
    order, blocked, levels = sparsity.numbers(0, "i"), sparsity.numbers(1, "i"), sparsity.tables(2)
    rank = len(shape)
    require(
        sorted(order) == list(range(rank + len(blocked)))
        and len(levels) == len(order)
        and len(set(blocked) & set(range(rank))) == len(blocked),
        f"its sparsity does not describe a tensor of rank {rank}",
    )
    extents = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for block, axis in enumerate(blocked):
        size = levels[order.index(rank + block)].number(1, "i")
        require(size > 0 and shape[axis] % size == 0, f"blocks of {size} do not divide {shape[axis]}")
        extents.append(size)
        strides.append(strides[axis])
        extents[axis] //= size
        strides[axis] *= size

    positions = np.zeros(1, np.int32)
    for axis, level in zip(order, levels, strict=True):
        if level.number(0, "b") == 0:
            steps = np.arange(extents[axis], dtype=np.int32) * strides[axis]
            positions = (positions[:, None] + steps).ravel()
            continue
        counts, indexes = np.diff(_indexes(level, 2)), _indexes(level, 4)
        require(
            len(counts) == len(positions)
            and counts.min(initial=0) >= 0
            and counts.sum() == len(indexes) <= len(positions) * extents[axis]
            and 0 <= indexes.min(initial=0) <= indexes.max(initial=0) < extents[axis],
            f"the sparse indexes of axis {axis} are out of range",
        )
        positions = np.repeat(positions, counts) + indexes * strides[axis]
    require(len(positions) == len(values), f"it has {len(values)} values for {len(positions)} sparse indexes")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[positions] = values
    return dense


def _indexes(level: Table, slot: int) -> Array:
    dtype, vector = _INDEX_DTYPES.get(level.number(slot, "B")), level.table(slot + 1)
    if dtype is None or vector is None:
        return np.zeros(0, np.int32)
    return np.frombuffer(vector.view(0, dtype.itemsize), dtype).astype(np.int32)
