"""Shrinks a YUV frame while converting only the pixels that are sampled.

The fixed-point steps are those of OpenCV's cvtColor and resize, so the result is theirs bit for bit.
"""

import numpy as np
from numba import types

from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.jit import inline, kernel, reads, writes

_ONE = 2048  # the sum of two taps' weights
_i32, _u64 = np.int32, np.uint64


def taps(size: int, scaled: int, *, nearest: bool) -> tuple[Array, Array]:
    """For each position along an axis that shrinks, its one or two source positions and their weights."""
    step = 1 / (scaled / size)
    if nearest:
        position = np.floor(np.arange(scaled) * step).astype(np.float32)
    else:
        position = ((np.arange(scaled) + 0.5) * step - 0.5).astype(np.float32)
    first = np.floor(position)
    weights = np.rint(np.stack([1 - (position - first), position - first]) * _ONE).astype(np.int32)
    count = 2 if weights[1].any() else 1
    return np.stack([first, first + 1]).clip(0, size - 1).astype(np.uint32)[:count], weights[:count]


@inline
def _byte(fixed: int) -> np.int32:
    return min(max(_i32(_i32(fixed) >> 20), _i32(0)), _i32(255))


@inline
def _gather(luma: Array, blue: Array, red: Array, chroma_step: int, columns: Array, samples: Array) -> None:
    for x in range(len(samples)):
        column = _u64(columns[x])
        pair = (column >> _u64(1)) * _u64(chroma_step)
        samples[x] = luma[column] | blue[pair] << 8 | red[pair] << 16


@inline
def _add_converted(samples: Array, weights: Array, red: Array, green: Array, blue: Array) -> None:
    """BT.601, limited range, with 20 fractional bits."""
    for x in range(len(samples)):
        y = max(_i32((samples[x] & 255) - 16), _i32(0)) * 1220542 + (1 << 19)
        u, v = (samples[x] >> 8 & 255) - 128, (samples[x] >> 16) - 128
        red[x] += weights[x] * _byte(y + 1673527 * v)
        green[x] += weights[x] * _byte(y - 852492 * v - 409993 * u)
        blue[x] += weights[x] * _byte(y + 2116026 * u)


@kernel(
    reads("uint8"),
    types.UniTuple(types.int64, 6),
    *(reads("uint32", 2), reads("int32", 2)) * 2,
    writes("uint8", 2),
    *(types.int64, types.int64, types.boolean),
    writes("int32", 2),
)
def shrink_yuv(
    frame: Array,
    planes: tuple[int, ...],
    columns: Array,
    column_weights: Array,
    rows: Array,
    row_weights: Array,
    canvas: Array,
    left: int,
    top: int,
    is_bgr: bool,
    scratch: Array,
) -> None:
    """`canvas` has rows of RGB or BGR bytes, and `scratch` seven rows as wide as the scaled image."""
    pitch, u_start, v_start, chroma_pitch, chroma_step, chroma_shift = planes
    samples, across, down = scratch[0], scratch[1:4].reshape(-1), scratch[4:7].reshape(-1)
    width = len(samples)
    red, green, blue = scratch[1], scratch[2], scratch[3]
    first, second, third = scratch[6 if is_bgr else 4], scratch[5], scratch[4 if is_bgr else 6]
    for y in range(rows.shape[1]):
        for tap in range(len(rows)):
            row = np.int64(rows[tap, y])
            chroma = (row >> chroma_shift) * chroma_pitch
            luma, u, v = frame[row * pitch :], frame[u_start + chroma :], frame[v_start + chroma :]
            for side in range(len(columns)):
                _gather(luma, u, v, chroma_step, columns[side], samples)
                _add_converted(samples, column_weights[side], red, green, blue)
            weight = row_weights[tap, y]
            for x in range(len(down)):
                down[x] = (down[x] if tap else 2) + (_i32(weight * (across[x] >> 4)) >> 16)
                across[x] = 0
        pixels = canvas[top + y, 3 * left :]
        for x in range(width):
            pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2] = first[x] >> 2, second[x] >> 2, third[x] >> 2
