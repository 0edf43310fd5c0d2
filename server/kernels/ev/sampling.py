"""Shrinks a YUV frame while converting only the pixels that are sampled.

The fixed-point steps are those of OpenCV's cvtColor and resize, so the result is theirs bit for bit.
Neighbouring taps lie within four bytes of each other, so each plane is read a word at a time, and all the
rest is arithmetic that vectorises.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nnhal.hal.ev.preproc import Frame, Placement, Planes
from nnhal.hal.tensor import Array
from nnhal.server.kernels.ev.jit import Intrinsic, NumbaType, inline, kernel, reads, writes

_ONE = 2048  # the sum of two taps' weights
_WORD = 4
# Converting a sampled pixel costs about this many times what OpenCV spends on each pixel of a whole frame.
_COST_OF_A_SAMPLE = 1.25
_i32 = np.int32


class Sampler:
    """Draws frames of one size onto a canvas of RGB or BGR bytes."""

    def __init__(self, frame: Frame, place: Placement, *, nearest: bool, is_bgr: bool) -> None:
        columns, column_weights = _taps(frame.width, place.width, nearest)
        rows, row_weights = _taps(frame.height, place.height, nearest)
        shrinks = place.width <= frame.width >= 2 * _WORD and place.height <= frame.height
        self.pays = shrinks and _COST_OF_A_SAMPLE * columns.size * rows.size < frame.width * frame.height

        planes = frame.planes
        luma = _words(columns, frame.width)
        chroma = _words(columns // 2 * planes.chroma_step, frame.width // 2 * planes.chroma_step)
        across = np.stack([luma[0], chroma[0]]), np.stack([luma[1], chroma[1], column_weights], axis=1)
        self.tables = (tuple(planes), *across, rows, row_weights, place.x, place.y, is_bgr)
        self.scratch_shape = (9, place.width)

    def __call__(self, frame: Array, canvas: Array, scratch: Array) -> None:
        _shrink(frame, canvas.reshape(len(canvas), -1), scratch, *self.tables)


def _taps(size: int, scaled: int, nearest: bool) -> tuple[Array, Array]:
    """For each position along an axis that shrinks, its one or two source positions and their weights."""
    step, positions = 1 / (scaled / size), np.arange(scaled)
    centres = (np.floor(positions * step) if nearest else (positions + 0.5) * step - 0.5).astype(np.float32)
    first = np.floor(centres)
    weights = np.rint(np.stack([1 - (centres - first), centres - first]) * _ONE).astype(np.int32)
    count = 2 if weights[1].any() else 1
    return np.stack([first, first + 1]).clip(0, size - 1).astype(np.int32)[:count], weights[:count]


def _words(offsets: Array, row_bytes: int) -> tuple[Array, Array]:
    """Where in a row to read a word that holds all taps, and each tap's position in it in bits."""
    starts = np.minimum(offsets[0], row_bytes - _WORD)
    return starts, 8 * (offsets - starts)


@intrinsic  # type: ignore[untyped-decorator]
def _word_at(typing: object, address: NumbaType, later: NumbaType) -> Intrinsic:
    """Also asks for the word that is wanted `later`, since the processor cannot foresee skipped rows."""

    def emit(
        context: object, builder: ir.IRBuilder, signature: object, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        word = ir.IntType(32)
        now, later = (builder.inttoptr(each, word.as_pointer()) for each in arguments)
        kind = ir.FunctionType(ir.VoidType(), [later.type, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [later, word(0), word(2), word(1)])
        return builder.load(now, align=1)

    return types.int32(types.int64, types.int64), emit


@inline
def _gather(row: int, ahead: int, starts: Array, words: Array) -> None:
    for x in range(len(words)):
        words[x] = _word_at(row + starts[x], row + ahead + starts[x])


@inline
def _byte_of(word: int, bit: int) -> np.int32:
    return _i32(np.right_shift(np.uint32(word), np.uint32(bit)) & 255)


@inline
def _level(luma: int, chroma: int) -> np.int32:
    return min(max(np.right_shift(np.add(_i32(luma), _i32(chroma)), _i32(20)), _i32(0)), _i32(255))


@inline
def _add_converted(luma: Array, blue: Array, red: Array, red_bit: int, tap: Array, sums: Array) -> None:
    """BT.601, limited range, with 20 fractional bits. Casts and ufuncs keep numba from using 64 bits."""
    luma_bits, chroma_bits, weights = tap[0], tap[1], tap[2]
    r, g, b = sums[0], sums[1], sums[2]
    for x in range(len(luma)):
        y = _i32(max(_i32(_byte_of(luma[x], luma_bits[x]) - 16), _i32(0)) * 1220542 + (1 << 19))
        u = _i32(_byte_of(blue[x], chroma_bits[x]) - 128)
        v = _i32(_byte_of(red[x], chroma_bits[x] + red_bit) - 128)
        weight = weights[x]
        r[x] += weight * _level(y, 1673527 * v)
        g[x] += weight * _level(y, -852492 * v - 409993 * u)
        b[x] += weight * _level(y, 2116026 * u)


@kernel(
    *(reads("uint8"), writes("uint8", 2), writes("int32", 2)),
    types.UniTuple(types.int64, len(Planes._fields)),
    *(reads("int32", 2), reads("int32", 3), reads("int32", 2), reads("int32", 2)),
    *(types.int64, types.int64, types.boolean),
)
def _shrink(
    frame: Array,
    canvas: Array,
    scratch: Array,
    planes: tuple[int, ...],
    starts: Array,
    column_taps: Array,
    rows: Array,
    row_weights: Array,
    left: int,
    top: int,
    is_bgr: bool,
) -> None:
    """`scratch` has three rows each of gathered words, of sums across (left at zero) and of sums down."""
    pitch, u_start, v_start, chroma_pitch, chroma_step, rows_per_chroma = planes
    address, is_interleaved = np.int64(frame.ctypes.data), chroma_step == 2
    luma, blue, red = scratch[0], scratch[1], scratch[1 if is_interleaved else 2]
    across, down = scratch[3:6].reshape(-1), scratch[6:9].reshape(-1)
    first, second, third = scratch[8 if is_bgr else 6], scratch[7], scratch[6 if is_bgr else 8]
    for y in range(rows.shape[1]):
        for tap in range(len(rows)):
            row, later = rows[tap, y], rows[tap, min(y + 1, rows.shape[1] - 1)]
            chroma = address + row // rows_per_chroma * chroma_pitch
            chroma_ahead = (later // rows_per_chroma - row // rows_per_chroma) * chroma_pitch
            _gather(address + row * pitch, (later - row) * pitch, starts[0], luma)
            _gather(chroma + u_start, chroma_ahead, starts[1], blue)
            if not is_interleaved:
                _gather(chroma + v_start, chroma_ahead, starts[1], red)
            for side in range(len(column_taps)):
                _add_converted(luma, blue, red, 8 * is_interleaved, column_taps[side], scratch[3:6])
            weight = row_weights[tap, y]
            for x in range(len(down)):
                down[x] = (down[x] if tap else 2) + (_i32(weight * (across[x] >> 4)) >> 16)
                across[x] = 0
        pixels = canvas[top + y, 3 * left :]
        for x in range(len(luma)):
            pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2] = first[x] >> 2, second[x] >> 2, third[x] >> 2
