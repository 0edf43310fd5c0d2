"""Locality-sensitive hashing."""

import farmhash
import numpy as np

from nnhal.hal.enums import OperationType
from nnhal.hal.errors import require
from nnhal.hal.graph.ir import Value
from nnhal.hal.ops.definition import operator
from nnhal.hal.ops.rules import every_pair, require_shape
from nnhal.hal.ops.signature import FLOATS, I32, Q8, Signature
from nnhal.hal.tensor import Array, Shape

_SPARSE_WITHOUT_OFFSET, _DENSE, _SPARSE = 1, 2, 3


def _projection_shape(seeds: Value, x: Value, weights: Value | None, kind: int) -> Shape:
    functions, bits = seeds.dims
    require(_SPARSE_WITHOUT_OFFSET <= kind <= _SPARSE, f"kind must be 1, 2 (dense) or 3 (sparse), got {kind}")
    require(all(x.dims), f"x may not be empty, got {x.info}")
    if weights:
        require_shape("weights", weights, x.dims[0])
    signatures = (functions if kind == _SPARSE else 1) << min(bits, 33)
    require(signatures <= 2**32, f"signatures must fit in 32 bits, got {functions} functions of {bits} bits")
    return (functions * bits if kind == _DENSE else functions,)


@operator(
    OperationType.LSH_PROJECTION,
    Signature(
        "seeds: F[2], x: T, weights?: F, kind: int = 3 -> TENSOR_INT32",
        **every_pair(F=FLOATS, T=(*FLOATS, I32, Q8)),
    ),
    shape=_projection_shape,
)
def lsh_projection(seeds: Array, x: Array, weights: Array | None, kind: int) -> Array:
    """A seed's bit is the sign of a weighted sum of fingerprints: of the seed followed by each row of x."""
    rows = np.frombuffer(x.tobytes(), f"V{x[0].nbytes}")
    keys = np.empty((seeds.shape[1], len(rows)), [("seed", np.float32), ("row", rows.dtype)])
    keys["row"] = rows
    weights = np.ones(len(x)) if weights is None else weights.astype(np.float64)
    bits = np.empty(seeds.shape, np.int64)
    for index, function in enumerate(seeds):
        keys["seed"] = function[:, None]
        strings = keys.view(f"V{keys.itemsize}").ravel().tolist()
        fingerprints = np.fromiter(map(farmhash.Fingerprint64, strings), np.uint64, keys.size).view(np.int64)
        bits[index] = fingerprints.reshape(-1, len(rows)) @ weights > 0
    if kind == _DENSE:
        return bits.ravel()
    functions, width = seeds.shape
    signatures = bits @ (1 << np.arange(width)[::-1])
    return signatures + (np.arange(functions) << width if kind == _SPARSE else 0)
