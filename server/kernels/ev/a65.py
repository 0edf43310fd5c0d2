"""The A65 run target: a layout plan followed with numpy views."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nnhal.hal.ev.layout import LANES, Block, Side
from nnhal.hal.ev.tensor_stage import Conversion
from nnhal.hal.tensor import Array, DType, dtype_named

_ROUNDINGS = (np.trunc, np.rint, np.ceil, np.floor)


def mover(conversion: Conversion) -> Callable[[Sequence[Block]], Callable[[Array, Array], None]]:
    source_dtype, target_dtype = dtype_named(conversion.source), dtype_named(conversion.target)

    def follow(blocks: Sequence[Block]) -> Callable[[Array, Array], None]:
        pieces = [piece for block in blocks for piece in _rectangular(block)]

        def move(source: Array, target: Array) -> None:
            for shape, here, there in pieces:
                with np.errstate(over="ignore", invalid="ignore"):
                    values = _convert(_read(source, shape, here, source_dtype), conversion, target_dtype)
                _write(target, there, values)

        return move

    return follow


def _rectangular(block: Block) -> Iterator[tuple[tuple[int, ...], Side, Side]]:
    """A block as arrays: its channels become one axis, or whole groups of 16 and then the rest."""
    sides = block.source, block.target
    grouped = any(side.group != LANES * side.step for side in sides)
    groups, rest = divmod(block.channels, LANES) if grouped else (0, block.channels)
    for first, count, lanes in ((0, groups, LANES), (groups, 1, rest)):
        if count and lanes:
            here, there = (
                side._replace(
                    offset=side.offset + first * side.group, strides=(*side.strides, side.group, side.step)
                )
                for side in sides
            )
            yield (*block.counts, count, lanes), here, there


def _read(buffer: Array, shape: tuple[int, ...], side: Side, dtype: DType) -> Array:
    if side.plane == 1:
        return np.ndarray(shape, dtype, buffer.data, side.offset, side.strides)
    planes = [_plane(buffer, shape, side, byte) for byte in range(dtype.itemsize)]
    return np.stack(planes, axis=-1).view(dtype)[..., 0]


def _write(buffer: Array, side: Side, values: Array) -> None:
    if side.plane == 1:
        np.ndarray(values.shape, values.dtype, buffer.data, side.offset, side.strides)[...] = values
        return
    split = values[..., None].view(np.uint8)
    for byte in range(values.itemsize):
        _plane(buffer, values.shape, side, byte)[...] = split[..., byte]


def _plane(buffer: Array, shape: tuple[int, ...], side: Side, byte: int) -> Array:
    return np.ndarray(shape, np.uint8, buffer.data, side.offset + byte * side.plane, side.strides)


def _convert(values: Array, conversion: Conversion, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    # float32 holds every sum with a zero point exactly, unless the integers have 32 bits.
    exact = np.float64 if "int32" in (conversion.source, conversion.target) else np.float32
    if dtype.kind in "iu":
        steps: Array = _ROUNDINGS[conversion.rounding](values * np.float32(conversion.scale)).astype(
            exact, copy=False
        )
        steps[np.isnan(steps)] = 0
        steps += conversion.zero_point
        limits = np.iinfo(dtype.str)
        return np.asarray(steps.clip(limits.min, limits.max, out=steps), dtype)
    if values.dtype.kind in "iu":
        real = np.subtract(values, conversion.zero_point, dtype=exact).astype(np.float32, copy=False)
        real *= np.float32(1 / conversion.scale)
        values = real
    return values.astype(dtype, copy=False)
