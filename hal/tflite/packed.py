"""Weights that a file stores in a packed form, unpacked."""

import math

import numpy as np

from nnhal.hal.errors import invalid, require
from nnhal.hal.tensor import Array, DType
from nnhal.hal.tflite.calls import Call
from nnhal.hal.tflite.flatbuffer import Table

BITS = {17: 4, 19: 2}  # by TensorType
_DENSE, _SPARSE = 0, 1
_INDEX_DTYPES: dict[int, DType] = {1: np.dtype("<i4"), 2: np.dtype("<u2"), 3: np.dtype("u1")}


def check_unpacking(call: Call, position: int, tensor: Table) -> None:
    """Refuses an input that LiteRT computes with differently when it is packed.

    Mostly it then picks a kernel that quantizes float activations in another way.
    """
    bits, name = BITS.get(tensor.number(1, "b")), call.builtin.name
    if not bits and not tensor.table(6):
        return
    weights = call[position]
    x = call.inputs[0] or weights  # the operands are not checked yet
    symmetric_hybrid = (
        name == "FULLY_CONNECTED"
        and (x.dtype.kind, weights.dtype.kind) == ("f", "i")
        and not call.options["asymmetric_quantize_inputs"]
    )
    if not bits:
        require(not symmetric_hybrid, f"sparse weights with {x.dtype} activations are not supported")
        return
    rows_fill_bytes = math.prod(weights.dims[-1:]) * bits % 8 == 0
    per_channel = weights.quantization is not None and weights.quantization.axis is not None
    is_same = {
        "CAST": True,
        "DEQUANTIZE": True,
        "EMBEDDING_LOOKUP": rows_fill_bytes,
        "GATHER": rows_fill_bytes,
        "CONV_2D": x.dtype.kind == "i",
        "DEPTHWISE_CONV_2D": x.dtype == np.int8,
        "FULLY_CONNECTED": not symmetric_hybrid or (rows_fill_bytes and (bits == 4 or per_channel)),
    }
    if not is_same.get(name):
        partner = f" with {x.dtype} input" if position else ""
        raise invalid(f"{bits}-bit weights of shape {list(weights.dims)} are not supported{partner}")


def widen(packed: Array, bits: int, count: int) -> Array:
    """int8 elements from signed 4-bit or 2-bit ones, which fill each byte from its low end."""
    fields = [(packed << shift) >> (8 - bits) for shift in range(8 - bits, -1, -bits)]
    return np.stack(fields, axis=1).ravel()[:count]


def densify(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Each level of `sparsity` walks one axis, or one axis of a block, either whole or by listed indexes."""
    order, blocked, levels = sparsity.numbers(0, "i"), sparsity.numbers(1, "i"), sparsity.tables(2)
    sparsity.refuse_fields_past(3, "its sparsity")
    for level in levels:
        level.refuse_fields_past(6, "a level of its sparsity")
        require(level.number(0, "b") in (_DENSE, _SPARSE), "a level of its sparsity has an unknown format")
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
        if level.number(0, "b") == _DENSE:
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
