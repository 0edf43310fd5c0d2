"""Where each byte of a tensor lies, and the plan for moving a tensor from one layout to another.

Every layout is a few regular blocks, each a nest of loops around a run of channels. Within a run, byte b of
channel c lies at

    (c // 16) * group + (c % 16) * step + b * plane

A dense tensor has whole elements (plane 1); a tile splits them into byte planes (step 1). The numpy and the
compiled kernels both follow these blocks, and know nothing else about layouts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nnhal.hal.errors import require
from nnhal.hal.ev.descriptors import (
    MAX_RANK,
    EvAxis,
    EvDType,
    EvLayoutKind,
    EvTensorDesc,
    EvTiledFlags,
    contiguous_strides,
    elem_size_bytes,
    fit_tile,
    label_axes,
)

LANES = 16
MAX_BUFFER_BYTES = 2**31 - 1

_TILE_ORDER = (EvAxis.C, EvAxis.D, EvAxis.H, EvAxis.W)


class Side(NamedTuple):
    """One end of a block, in bytes."""

    offset: int
    strides: tuple[int, ...]
    group: int
    step: int
    plane: int


class Block(NamedTuple):
    counts: tuple[int, ...]  # of the loops, outermost first
    channels: int
    source: Side
    target: Side


@dataclass(frozen=True, slots=True)
class Layout:
    """A descriptor that has been checked and completed, and how many frames follow each other."""

    desc: EvTensorDesc
    batch: int

    @property
    def end(self) -> int:
        """The size of the smallest buffer that holds it."""
        return self.desc.addr + self.batch * self.desc.nbytes

    @property
    def is_tiled(self) -> bool:
        return self.desc.layout_kind == EvLayoutKind.TILED

    @property
    def has_gaps(self) -> bool:
        return self.desc.nbytes > math.prod(self.desc.sizes) * elem_size_bytes(self.desc.dtype)

    def require_inside(self, size: int) -> None:
        require(
            self.end <= size,
            f"addr {self.desc.addr} plus {self.batch} x nbytes {self.desc.nbytes} reaches outside "
            f"a buffer of {size} bytes",
        )


def checked(desc: EvTensorDesc, batch: int = 1, *, written: bool = False) -> Layout:
    """Refuses what a kernel could not follow safely, and fills in strides, tile, axes and size."""
    sizes, rank = tuple(desc.sizes), len(desc.sizes)
    require(0 <= desc.dtype <= max(EvDType), f"dtype must be 0 to 4, got {desc.dtype}")
    require(1 <= rank <= MAX_RANK, f"rank must be 1 to {MAX_RANK}, got {rank}")
    require(min(sizes) >= 1, f"sizes must be positive, got {list(sizes)}")
    require(desc.addr >= 0, f"addr may not be negative, got {desc.addr}")
    desc = replace(desc, sizes=sizes, axis_semantics=_checked_axes(desc))
    if desc.layout_kind == EvLayoutKind.TILED:
        desc = _checked_tiling(desc)
        needed = _Tiling(desc).frame_bytes
    else:
        require(
            desc.layout_kind == EvLayoutKind.STRIDED,
            f"layout_kind must be 0 (STRIDED) or 1 (TILED) here, got {desc.layout_kind}",
        )
        desc, needed = _checked_strides(desc, written)
    require(
        desc.nbytes == 0 or desc.nbytes >= needed,
        f"the layout reaches {needed} bytes, outside its nbytes of {desc.nbytes}",
    )
    layout = Layout(replace(desc, nbytes=desc.nbytes or needed), batch)
    require(layout.end <= MAX_BUFFER_BYTES, f"addr and nbytes may reach 2 GiB, got {layout.end} bytes")
    return layout


def _checked_axes(desc: EvTensorDesc) -> tuple[int, ...]:
    axes = tuple(desc.axis_semantics)
    named = [axis for axis in axes if axis != EvAxis.UNKNOWN]
    require(
        len(axes) in (0, len(desc.sizes)) and len(named) == len(set(named) & set(EvAxis)),
        f"axis_semantics must give each axis one of 0 to 5, repeating only 0, got {list(map(int, axes))}",
    )
    return axes if named else label_axes(len(desc.sizes))


def _checked_strides(desc: EvTensorDesc, written: bool) -> tuple[EvTensorDesc, int]:
    reach = elem_size_bytes(desc.dtype)
    strides = tuple(desc.strides_bytes) or contiguous_strides(desc.sizes, reach)
    require(
        len(strides) == len(desc.sizes) and min(strides) >= 0,
        f"strides_bytes must hold {len(desc.sizes)} strides, none negative, got {list(strides)}",
    )
    for stride, size in sorted(zip(strides, desc.sizes, strict=True)):
        require(
            not written or size == 1 or stride >= reach,
            f"strides_bytes {list(strides)} overlap: a stride of {stride} steps into {reach} bytes of output",
        )
        reach += (size - 1) * stride
    return replace(desc, strides_bytes=strides), reach


def _checked_tiling(desc: EvTensorDesc) -> EvTensorDesc:
    require(desc.tile_sizes, "tile_sizes is required")
    tile = fit_tile(desc.tile_sizes, len(desc.sizes))
    for axis, size, extent in zip(desc.axis_semantics, desc.sizes, tile, strict=True):
        most = size if axis in _TILE_ORDER else 1
        require(
            1 <= extent <= most, f"tile_sizes must be 1 to {most} on axis {EvAxis(axis).name}, got {extent}"
        )
    require(desc.flags in set(EvTiledFlags), f"flags must be 0, 1, 2 or 4, got {desc.flags}")
    require(desc.tile_align_bytes >= 0, f"tile_align_bytes may not be negative, got {desc.tile_align_bytes}")
    legacy = EvTiledFlags.CBLOCK16 if EvAxis.C in desc.axis_semantics else EvTiledFlags.COMPACT_CHANNELS
    return replace(desc, tile_sizes=tile, flags=desc.flags or legacy)


def plan(source: Layout, target: Layout) -> list[Block]:
    """The blocks that between them move every element once. One layout at most is tiled."""
    dense, other = (target, source) if source.is_tiled else (source, target)
    strides = _strides_along(other.desc, dense.desc)
    blocks = _tiled_blocks(dense, strides, other) if other.is_tiled else _dense_blocks(dense, strides, other)
    if source.is_tiled:
        blocks = (block._replace(source=block.target, target=block.source) for block in blocks)
    return list(map(_simplified, blocks))


def _strides_along(desc: EvTensorDesc, dense: EvTensorDesc) -> list[int]:
    """The strides of `dense`, in the order of the axes of `desc`."""
    axes, order = list(dense.axis_semantics), range(len(dense.sizes))
    by_name = sorted(axes) == sorted(desc.axis_semantics) and axes.count(EvAxis.UNKNOWN) < 2
    positions = [axes.index(axis) for axis in desc.axis_semantics] if by_name else order
    require(
        tuple(dense.sizes[position] for position in positions) == desc.sizes,
        f"input and output must have the same sizes, got {list(dense.sizes)} and {list(desc.sizes)}",
    )
    return [dense.strides_bytes[position] if dense.sizes[position] > 1 else 0 for position in positions]


def _dense_side(offset: int, strides: Sequence[int], step: int) -> Side:
    return Side(offset, tuple(strides), LANES * step, step, 1)


def _dense_blocks(dense: Layout, strides: list[int], other: Layout) -> Iterator[Block]:
    # The target's finest axis serves as the channels.
    axes = zip(other.desc.strides_bytes, strides, other.desc.sizes, strict=True)
    loops = [(other.desc.nbytes, dense.desc.nbytes, dense.batch), *sorted(axes, reverse=True)]
    single = (elem_size_bytes(other.desc.dtype), elem_size_bytes(dense.desc.dtype), 1)
    there, here, counts = zip(*([loop for loop in loops if loop[2] > 1] or [single]), strict=True)
    yield Block(
        counts[:-1],
        counts[-1],
        _dense_side(dense.desc.addr, here[:-1], here[-1]),
        _dense_side(other.desc.addr, there[:-1], there[-1]),
    )


class _Span(NamedTuple):
    """Neighbouring tiles of one extent along an axis."""

    start: int
    tiles: int
    extent: int


class _Tiling:
    """The arithmetic of one tiled frame. Axes are taken in tile order: C, D, H, W."""

    def __init__(self, desc: EvTensorDesc) -> None:
        self.desc = desc
        self.element = elem_size_bytes(desc.dtype)
        axes = list(desc.axis_semantics)
        self.positions = [axes.index(axis) if axis in axes else None for axis in _TILE_ORDER]
        self.outer = [position for position in range(len(axes)) if position not in self.positions]
        self.spans = [self._spans(position) for position in self.positions]
        self.frame_bytes = self.bytes_of(()) * math.prod(desc.sizes[position] for position in self.outer)

    def _spans(self, position: int | None) -> list[_Span]:
        if position is None:
            return [_Span(0, 1, 1)]
        extent = self.desc.tile_sizes[position]
        whole, clipped = divmod(self.desc.sizes[position], extent)
        return [_Span(0, whole, extent), _Span(whole * extent, 1, clipped)][: 2 if clipped else 1]

    def stored_channels(self, channels: int) -> int:
        return channels if self.desc.flags == EvTiledFlags.COMPACT_CHANNELS else _up(channels, LANES)

    def bytes_of(self, extents: Sequence[int]) -> int:
        """The size of one tile with these extents on the first axes, and all tiles along the rest."""
        if len(extents) < len(_TILE_ORDER):
            return sum(
                span.tiles * self.bytes_of((*extents, span.extent)) for span in self.spans[len(extents)]
            )
        size = self.stored_channels(extents[0]) * math.prod(extents[1:]) * self.element
        return _up(size, self.desc.tile_align_bytes)

    def start_of(self, spans: Sequence[_Span]) -> int:
        """Where the first tile of these spans lies: a clipped span comes after the axis's whole tiles."""
        extents = [span.extent for span in spans]
        return sum(
            whole.tiles * self.bytes_of((*extents[:axis], whole.extent))
            for axis, (whole, *_) in enumerate(self.spans)
            if spans[axis].start
        )


def _tiled_blocks(dense: Layout, strides: list[int], tiled: Layout) -> Iterator[Block]:
    """One block for each combination of whole and clipped tiles."""
    tiling = _Tiling(tiled.desc)
    element = tiling.element
    steps = [0 if position is None else strides[position] for position in tiling.positions]
    outer_sizes = [tiled.desc.sizes[position] for position in tiling.outer]
    frames = [
        (tiled.batch, dense.desc.nbytes, tiled.desc.nbytes),
        *zip(
            outer_sizes,
            [strides[position] for position in tiling.outer],
            contiguous_strides(outer_sizes, tiling.bytes_of(())),
            strict=True,
        ),
    ]
    for spans in itertools.product(*tiling.spans):
        channels, *pixels = extents = [span.extent for span in spans]
        if tiled.desc.flags == EvTiledFlags.CBLOCK16:
            lanes, group = LANES, math.prod(pixels) * LANES * element
        else:
            lanes, group = tiling.stored_channels(channels), LANES
        between_tiles = [
            (span.tiles, span.extent * steps[axis], tiling.bytes_of(extents[: axis + 1]))
            for axis, span in enumerate(spans)
        ]
        within_tile = zip(pixels, steps[1:], contiguous_strides(pixels, lanes * element), strict=True)
        counts, here, there = zip(*frames, *between_tiles, *within_tile, strict=True)
        corner = sum(span.start * step for span, step in zip(spans, steps, strict=True))
        step = steps[0] if channels > 1 else elem_size_bytes(dense.desc.dtype)
        whole_elements = 1 in (element, lanes)
        yield Block(
            counts,
            channels,
            _dense_side(dense.desc.addr + corner, here, step),
            Side(
                tiled.desc.addr + tiling.start_of(spans),
                there,
                group,
                step=element if whole_elements else 1,
                plane=1 if whole_elements else lanes,
            ),
        )


def _simplified(block: Block) -> Block:
    """The same block in as few loops as possible, ordered to stream through its source."""
    channels, here, there = block.channels, block.source, block.target
    loops = sorted(
        loop for loop in zip(here.strides, there.strides, block.counts, strict=True) if loop[2] > 1
    )
    if channels <= LANES:
        here, there = (side._replace(group=LANES * side.step) for side in (here, there))
    if all(side.group == LANES * side.step for side in (here, there)):
        while loops and loops[0][:2] == (channels * here.step, channels * there.step):
            channels *= loops.pop(0)[2]
    merged: list[tuple[int, int, int]] = []
    for loop in loops:
        if merged and loop[:2] == (merged[0][0] * merged[0][2], merged[0][1] * merged[0][2]):
            merged[0] = (*merged[0][:2], merged[0][2] * loop[2])
        else:
            merged.insert(0, loop)
    near, far, counts = zip(*merged, strict=True) if merged else ((), (), ())
    return Block(counts, channels, here._replace(strides=near), there._replace(strides=far))


def _up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple if multiple else number
