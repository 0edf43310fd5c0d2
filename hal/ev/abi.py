"""The constants and inline helpers of SiMa.ai's EV header, for programs that are ported from it.

None stands for a null pointer.
"""

from collections.abc import Sequence

from nnhal.hal.ev.descriptors import (
    ABI_VERSION_V1,
    MAX_RANK,
    MAX_TENSORS,
    EvAxis,
    EvDenseFormat,
    EvHeader,
    EvLayoutKind,
    EvRunTarget,
    EvTensorDesc,
    EvTiledFlags,
    along_axis,
    axis_index,
    axis_size,
    axis_stride_bytes,
    contiguous_strides,
    elem_size_bytes,
    requested_run_target,
    tensor_axis_stride_bytes,
    tensor_is_contiguous,
)

__all__ = [
    "ABI_VERSION_V1",
    "MAX_RANK",
    "MAX_TENSORS",
    "axis_index",
    "axis_size",
    "axis_stride_bytes",
    "elem_size_bytes",
    "infer_dense_tensor_format",
    "requested_run_target",
    "run_target_name",
    "tensor_axis_stride_bytes",
    "tensor_count",
    "tensor_is_contiguous",
    "tensor_tile_axis_size",
    "tile_axis_size",
    "tile_is_aligned",
    "tiled_uses_compact_channels",
]


def tensor_count(header: EvHeader | None) -> int:
    return header.tensor_count if header else 0


def run_target_name(run_target: int) -> str:
    return EvRunTarget(run_target).name if run_target in (1, 2) else "AUTO"


def tile_axis_size(
    desc: EvTensorDesc | None, tile_sizes: Sequence[int] | None, axis: EvAxis, fallback: int
) -> int:
    return along_axis(desc, axis, tile_sizes, fallback)


def tensor_tile_axis_size(desc: EvTensorDesc | None, axis: EvAxis, fallback: int) -> int:
    tile = desc.tile_sizes if desc and desc.layout_kind == EvLayoutKind.TILED else None
    return tile_axis_size(desc, tile, axis, fallback)


def tile_is_aligned(desc: EvTensorDesc | None) -> bool:
    return bool(desc and desc.layout_kind == EvLayoutKind.TILED and desc.tile_align_bytes)


def tiled_uses_compact_channels(desc: EvTensorDesc | None) -> bool:
    return bool(
        desc and desc.layout_kind == EvLayoutKind.TILED and desc.flags & EvTiledFlags.COMPACT_CHANNELS
    )


def infer_dense_tensor_format(desc: EvTensorDesc | None) -> EvDenseFormat:
    if desc is None or desc.layout_kind != EvLayoutKind.STRIDED:
        return EvDenseFormat.UNKNOWN
    for candidate in (EvDenseFormat.NDHWC, EvDenseFormat.NDCHW):
        positions = [axis_index(desc, EvAxis[name]) for name in candidate.name[1:]]
        if positions[0] < 0:
            del positions[0]  # D may be absent
        if -1 not in positions:
            sizes = [desc.sizes[position] for position in positions]
            strides = tuple(desc.strides_bytes[position] for position in positions)
            if strides == contiguous_strides(sizes, elem_size_bytes(desc.dtype)):
                return candidate
    return EvDenseFormat.UNKNOWN
