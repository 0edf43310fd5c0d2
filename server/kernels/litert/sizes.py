"""Guards for the operators whose operands say how large a result to allocate."""

import functools
import math
from collections.abc import Callable, Iterable
from itertools import zip_longest

from nnhal.hal.errors import require
from nnhal.hal.tensor import known
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.litert.guards import guard, numbers


def _padded_extents(call: Call, position: int) -> list[int]:
    pads = numbers(call[position])
    return [
        sum(each) for each in zip_longest(call[0].dims[position - 1 :], pads[::2], pads[1::2], fillvalue=0)
    ]


def _range_length(call: Call) -> list[int]:
    start, limit, delta = (call[position].array.item() for position in range(3))
    require(
        delta and math.isfinite((limit - start) / delta), f"cannot count from {start} to {limit} by {delta}"
    )
    return [math.ceil(abs((limit - start) / delta))]


# Factors whose product bounds the number of elements.
_SIZES: dict[str, Callable[[Call], Iterable[int]]] = {
    "FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": lambda call: numbers(call[0]),
    "TRANSPOSE_CONV CONV_3D_TRANSPOSE": lambda call: numbers(call[0], lowest=1),
    "BROADCAST_TO SPARSE_TO_DENSE": lambda call: numbers(call[1]),
    "SCATTER_ND": lambda call: numbers(call[2]),
    "TILE": lambda call: (*call[0].dims, *numbers(call[1])),
    "DILATE": lambda call: (*call[0].dims, *numbers(call[1], lowest=1)),
    "PAD PADV2 MIRROR_PAD": lambda call: _padded_extents(call, 1),
    "SPACE_TO_BATCH_ND": lambda call: (call[0].dims[0], *_padded_extents(call, 2)),
    "RANGE": _range_length,
    "ONE_HOT": lambda call: (*call[0].dims, *numbers(call[1], 1)),
    "MULTINOMIAL": lambda call: (call[0].dims[0], *numbers(call[1], 1)),
    "RFFT2D": lambda call: (*call[0].dims[:-2], *numbers(call[1], 2, lowest=1)),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": lambda call: (
        *call[0].dims[::3],
        *numbers(call[1], 2, 1),
    ),
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5": lambda call: numbers(call[2], 1),
    "EMBEDDING_LOOKUP_SPARSE": lambda call: (*numbers(call[2])[:-1], *call[4].dims[1:]),
    "UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_MIN": lambda call: (
        *numbers(call[2], 1),
        *call[0].dims[len(call[1].dims) :],
    ),
}


def _bounded(size: Callable[[Call], Iterable[int]], call: Call) -> None:
    """A result may be as large as the model declares, since that much is reserved, or else modest."""
    elements = math.prod(max(factor, 1) for factor in size(call))
    declared = known(call.outputs[0].shape)
    limit = 2**26 if declared is None else max(2**20, 4 * math.prod(declared))
    require(elements <= limit, f"its result would have {elements:,} elements, and the limit is {limit:,}")


for _names, _size in _SIZES.items():
    guard(_names)(functools.partial(_bounded, _size))
