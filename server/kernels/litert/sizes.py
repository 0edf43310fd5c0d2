"""The operators whose operands say how large a result to allocate, held to the limit before they do."""

import math
from collections.abc import Callable, Iterable
from itertools import zip_longest

from nnhal.hal.errors import require
from nnhal.hal.tflite.calls import Call
from nnhal.server.kernels.analysis import too_large
from nnhal.server.kernels.litert.guards import builtins_named, numbers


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


def _dilated_extents(call: Call) -> list[int]:
    factors = numbers(call[1], len(call[0].dims), lowest=1)
    return [(extent - 1) * factor + 1 for extent, factor in zip(call[0].dims, factors, strict=True)]


def _spectrum_extents(call: Call) -> list[int]:
    height, width = numbers(call[1], 2, lowest=1)
    return [*call[0].dims[:-2], height, width // 2 + 1]


# Factors whose product is the number of elements.
_SIZES: dict[str, Callable[[Call], Iterable[int]]] = {
    "FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": lambda call: numbers(call[0]),
    "TRANSPOSE_CONV CONV_3D_TRANSPOSE": lambda call: numbers(call[0], lowest=1),
    "BROADCAST_TO SPARSE_TO_DENSE": lambda call: numbers(call[1]),
    "SCATTER_ND": lambda call: numbers(call[2]),
    "TILE": lambda call: (*call[0].dims, *numbers(call[1])),
    "DILATE": _dilated_extents,
    "PAD PADV2 MIRROR_PAD": lambda call: _padded_extents(call, 1),
    "SPACE_TO_BATCH_ND": lambda call: (call[0].dims[0], *_padded_extents(call, 2)),
    "RANGE": _range_length,
    "ONE_HOT": lambda call: (*call[0].dims, *numbers(call[1], 1)),
    "MULTINOMIAL": lambda call: (call[0].dims[0], *numbers(call[1], 1)),
    "RFFT2D": _spectrum_extents,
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
_SIZE_OF = {builtin: size for names, size in _SIZES.items() for builtin in builtins_named(names)}


def result_factors(call: Call) -> Iterable[int]:
    return _SIZE_OF[call.builtin](call)


def check_result_size(call: Call, max_tensor_bytes: int) -> None:
    if call.builtin in _SIZE_OF:
        # LiteRT multiplies extents in an int32, where the others could overflow beside an empty one.
        elements = math.prod(max(factor, 1) for factor in result_factors(call))
        nbytes = elements * call.outputs[0].dtype.itemsize
        if nbytes > max_tensor_bytes:
            raise too_large("its result", nbytes, max_tensor_bytes)
