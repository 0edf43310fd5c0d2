"""The geometry of a window that slides over an image, shared by convolutions and pools."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnhal.hal.errors import require
from nnhal.hal.ops.rules import require_at_least
from nnhal.hal.tensor import Array

SAME, VALID = 1, 2
# The two ways in which a signature gives padding.
PADDINGS = ("padding: int", "pad_left: int = 0, pad_right: int = 0, pad_top: int = 0, pad_bottom: int = 0")
STRIDES = "stride_w: int = 1, stride_h: int = 1"
# For the height, then the width: the suffix of an axis's parameters, and its two pads.
AXES = (("h", "pad_top", "pad_bottom"), ("w", "pad_left", "pad_right"))

_MOST_TAPS = 16  # beyond it, two running reductions cost less than a pass for each tap


def overlap(count: int, stride: int, offset: int, size: int) -> tuple[slice, slice]:
    """The `i` below `count` for which `offset + i * stride` is in `range(size)`, and those places."""
    first = max(0, -(offset // stride))
    stop = max(first, min(count, -((offset - size) // stride)))
    return slice(first, stop), slice(offset + first * stride, offset + stop * stride, stride)


@dataclass(frozen=True, slots=True, kw_only=True)
class Slide:
    """A window's travel along one axis of `size` cells, padded `before` and `after`."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """How many places the window stops at."""
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    def cells(self, stops: Array) -> Array:
        """[taps, stops]: the cell under each tap, where -1 and `size` stand for all padding."""
        offsets = np.arange(self.taps) * self.dilation - self.before
        return np.asarray((offsets[:, None] + stops * self.stride).clip(-1, self.size))

    def bounds(self) -> tuple[Array, Array]:
        """The first and last cell that the window covers at each stop."""
        starts = np.arange(self.count) * self.stride - self.before
        return np.maximum(starts, 0), np.minimum(starts + self.span, self.size) - 1

    def reduce(self, ufunc: np.ufunc, identity: float, x: Array, axis: int) -> Array:
        """Combines the cells of each undilated window, in a time that does not depend on its length."""
        x = x.swapaxes(0, axis)
        if self.taps > _MOST_TAPS:
            return self._reduce_long(ufunc, identity, x).swapaxes(0, axis)
        result = np.full_like(x, identity, shape=(self.count, *x.shape[1:]))
        for tap in range(self.taps):
            stops, cells = overlap(self.count, self.stride, tap - self.before, self.size)
            ufunc(result[stops], x[cells], out=result[stops])
        return result.swapaxes(0, axis)

    def _reduce_long(self, ufunc: np.ufunc, identity: float, x: Array) -> Array:
        """Cut into blocks as long as the window, any window is the tail of one and the head of the next."""
        if self.count == 1:
            return np.asarray(ufunc.reduce(x[: self.taps - self.before], keepdims=True))
        length = min(self.taps, self.size)
        filler = np.full((-self.size % length, *x.shape[1:]), identity, x.dtype)
        padded = np.concatenate([x, filler])
        blocks = padded.reshape(len(padded) // length, length, *x.shape[1:])
        first, last = self.bounds()
        heads = ufunc.accumulate(blocks, axis=1)[last // length, last % length]
        tails = ufunc.accumulate(blocks[:, ::-1], axis=1)[first // length, -1 - first % length]
        starts_block = first % length == 0
        tails[starts_block] = identity
        heads[~starts_block & (first // length == last // length)] = identity
        return np.asarray(ufunc(heads, tails))


def slides(sizes: Sequence[int], taps: Sequence[int], parameters: Mapping[str, Any]) -> list[Slide]:
    """How a window moves down and across an image, given an operation's scalar operands by name."""
    padding = parameters["padding"]
    require(padding in (None, SAME, VALID), f"padding must be 1 (SAME) or 2 (VALID), got {padding}")
    result = []
    for size, length, (axis, head, tail) in zip(sizes, taps, AXES, strict=True):
        stride, dilation = parameters[f"stride_{axis}"], parameters.get(f"dilation_{axis}", 1)
        before, after = parameters[head], parameters[tail]
        require_at_least(
            1, **{f"stride_{axis}": stride, f"dilation_{axis}": dilation, f"filter_{axis}": length}
        )
        require_at_least(0, **{head: before, tail: after})
        span = (length - 1) * dilation + 1
        if padding == SAME:
            total = max(0, (size - 1) // stride * stride + span - size)
            before, after = total // 2, total - total // 2
        require(
            size > 0 and span <= before + size + after,
            f"a window of {span} cells does not fit an image extent of {size} padded by {before} and {after}",
        )
        result.append(
            Slide(size=size, taps=length, stride=stride, dilation=dilation, before=before, after=after)
        )
    return result
