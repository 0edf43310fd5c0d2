"""SiMa.ai's EV tensor ABI, version 1: its enums and its packed structs."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from nnhal.hal.errors import concerning, invalid, require
from nnhal.hal.model import Bytes

ABI_VERSION_V1 = 1
MAX_RANK = 6
MAX_TENSORS = 32

_HEADER = struct.Struct("<HHIII")
_DESCRIPTOR = struct.Struct("<IIQQI6B6q6qII")


class EvOpType(IntEnum):
    INVALID = 0
    TESSELLATE = 1
    DETESSELLATE = 2
    CAST = 3
    CASTTESSELLATE = 4
    DETESSELLATECAST = 5
    QUANTIZE = 6
    QUANTIZETESSELLATE = 7
    DEQUANTIZE = 8
    QUANTTESS = 9
    DETESSDEQUANT = 10


class EvDType(IntEnum):
    """UINT8 travels as INT8, and BF16 as INT16: a stage's dtype strings tell them apart."""

    INT8 = 0
    INT16 = 1
    BF16 = 1
    INT32 = 2
    FP32 = 3
    FP16 = 4


class EvLayoutKind(IntEnum):
    STRIDED = 0
    TILED = 1
    OPAQUE = 2


class EvRunTarget(IntEnum):
    AUTO = 0
    EV74 = 1
    A65 = 2


class EvTiledFlags(IntEnum):
    """How a tile holds its channels. At most one bit may be set."""

    NONE = 0
    COMPACT_CHANNELS = 1
    PADDED_HWC_C16 = 2
    CBLOCK16 = 4


class EvAxis(IntEnum):
    UNKNOWN = 0
    N = 1
    D = 2
    H = 3
    W = 4
    C = 5


class EvDenseFormat(IntEnum):
    UNKNOWN = 0
    NDHWC = 1
    NDCHW = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class EvHeader:
    abi_version: int = ABI_VERSION_V1
    op_type: int
    flags: int = 0
    tensor_count: int
    run_target: int = EvRunTarget.AUTO

    def pack(self) -> bytes:
        return _HEADER.pack(self.abi_version, self.op_type, self.flags, self.tensor_count, self.run_target)

    @staticmethod
    def unpack(data: Bytes) -> "EvHeader":
        require(len(data) == _HEADER.size, f"a header has {_HEADER.size} bytes, got {len(data)}")
        version, op_type, flags, count, target = _HEADER.unpack(data)
        return EvHeader(
            abi_version=version, op_type=op_type, flags=flags, tensor_count=count, run_target=target
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class EvTensorDesc:
    """Where one frame of a tensor lies in a buffer. protos/v1/ev.proto describes each field."""

    dtype: EvDType = EvDType.INT8
    layout_kind: EvLayoutKind = EvLayoutKind.STRIDED
    addr: int = 0
    nbytes: int = 0
    sizes: Sequence[int]
    axis_semantics: Sequence[int] = ()
    strides_bytes: Sequence[int] = ()
    tile_sizes: Sequence[int] = ()
    tile_align_bytes: int = 0
    flags: int = EvTiledFlags.NONE

    @staticmethod
    def dense(dtype: EvDType, sizes: Sequence[int], *, layout: str = "", addr: int = 0) -> "EvTensorDesc":
        """Describes a contiguous tensor."""
        return EvTensorDesc(
            dtype=dtype,
            addr=addr,
            nbytes=math.prod(sizes) * elem_size_bytes(dtype),
            sizes=tuple(sizes),
            axis_semantics=label_axes(len(sizes), layout),
            strides_bytes=contiguous_strides(sizes, elem_size_bytes(dtype)),
        )

    def pack(self) -> bytes:
        rank = len(self.sizes)
        require(rank <= MAX_RANK, f"rank must be at most {MAX_RANK}, got {rank}")
        is_tiled = self.layout_kind == EvLayoutKind.TILED
        union = fit_tile(self.tile_sizes, rank) if is_tiled else self.strides_bytes
        if self.layout_kind == EvLayoutKind.STRIDED and not union:
            union = contiguous_strides(self.sizes, elem_size_bytes(self.dtype))
        lists = [[*each, *[0] * (MAX_RANK - len(each))] for each in (self.axis_semantics, self.sizes, union)]
        tail = (self.tile_align_bytes, self.flags) if is_tiled else (0, 0)
        head = (self.dtype, self.layout_kind, self.addr, self.nbytes, rank)
        try:
            return _DESCRIPTOR.pack(*head, *lists[0], *lists[1], *lists[2], *tail)
        except struct.error as error:
            raise invalid(f"the descriptor does not fit its struct: {error}") from error

    @staticmethod
    def unpack(data: Bytes) -> "EvTensorDesc":
        require(len(data) == _DESCRIPTOR.size, f"a descriptor has {_DESCRIPTOR.size} bytes, got {len(data)}")
        dtype, kind, addr, nbytes, rank, *lists, align, flags = _DESCRIPTOR.unpack(data)
        require(rank <= MAX_RANK, f"rank must be at most {MAX_RANK}, got {rank}")
        axes, sizes, union = (tuple(lists[start : start + rank]) for start in (0, MAX_RANK, 2 * MAX_RANK))
        is_tiled = kind == EvLayoutKind.TILED
        return EvTensorDesc(
            dtype=dtype,
            layout_kind=kind,
            addr=addr,
            nbytes=nbytes,
            sizes=sizes,
            axis_semantics=axes,
            strides_bytes=union if kind == EvLayoutKind.STRIDED else (),
            tile_sizes=union if is_tiled else (),
            tile_align_bytes=align if is_tiled else 0,
            flags=flags if is_tiled else 0,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class EvCommand:
    """Packed, it is a header, the input descriptors, and as many output descriptors."""

    op_type: EvOpType
    inputs: Sequence[EvTensorDesc]
    outputs: Sequence[EvTensorDesc]
    run_target: EvRunTarget = EvRunTarget.AUTO

    def pack(self) -> bytes:
        header = EvHeader(op_type=self.op_type, tensor_count=len(self.inputs), run_target=self.run_target)
        return b"".join([header.pack(), *(each.pack() for each in (*self.inputs, *self.outputs))])

    @staticmethod
    def unpack(data: Bytes) -> "EvCommand":
        header = EvHeader.unpack(data[: _HEADER.size])
        count = header.tensor_count
        require(header.abi_version == ABI_VERSION_V1, f"abi_version must be 1, got {header.abi_version}")
        require(1 <= header.op_type <= max(EvOpType), f"op_type must be 1 to 10, got {header.op_type}")
        require(header.flags == 0, f"the header's flags must be 0, got {header.flags:#x}")
        require(1 <= count <= MAX_TENSORS, f"tensor_count must be 1 to {MAX_TENSORS}, got {count}")
        size = _HEADER.size + 2 * count * _DESCRIPTOR.size
        require(len(data) == size, f"a tensor_count of {count} takes {size} bytes, got {len(data)}")
        tensors = []
        for index, start in enumerate(range(_HEADER.size, size, _DESCRIPTOR.size)):
            with concerning(f"descriptor {index}"):
                tensors.append(EvTensorDesc.unpack(data[start : start + _DESCRIPTOR.size]))
        return EvCommand(
            op_type=EvOpType(header.op_type),
            inputs=tuple(tensors[:count]),
            outputs=tuple(tensors[count:]),
            run_target=requested_run_target(header),
        )


def label_axes(rank: int, layout: str = "") -> tuple[EvAxis, ...]:
    """The axes that a name such as "HWC" or "CHW" stands for. Without one they end in N, D, H, W, C."""
    if not layout:
        return ((EvAxis.UNKNOWN,) * rank + (EvAxis.N, EvAxis.D, EvAxis.H, EvAxis.W, EvAxis.C))[-rank:][:rank]
    names = layout.upper()
    if rank == len(names) + 1 and "N" not in names:
        names = "N" + names
    require(
        len(names) == len(set(names) & set("NDHWC")) == rank,
        f"layout must name each of {rank} axes once, out of N, D, H, W and C, got {layout!r}",
    )
    return tuple(EvAxis[name] for name in names)


def fit_tile(tile_sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    """A tile shape of that rank, by adding or dropping leading 1s."""
    padded = (1,) * rank + tuple(tile_sizes)
    cut = len(padded) - rank
    require(set(padded[:cut]) <= {1}, f"tile_sizes {list(tile_sizes)} has more than the tensor's {rank} axes")
    return padded[cut:]


def contiguous_strides(sizes: Sequence[int], element_size: int) -> tuple[int, ...]:
    """A size that is not positive, or that would overflow int64, is left out of the product."""
    strides, stride = [], element_size
    for size in reversed(sizes):
        strides.append(stride)
        if size > 0 and stride * size < 2**63:
            stride *= size
    return tuple(reversed(strides))


# Those of the header's inline helpers that the kernels use; `abi` has them all. None is a null pointer.


def requested_run_target(header: EvHeader | None) -> EvRunTarget:
    return EvRunTarget(header.run_target if header and 0 <= header.run_target <= 2 else 0)


def elem_size_bytes(dtype: int) -> int:
    return 4 if dtype in (EvDType.INT32, EvDType.FP32) else 2 if dtype in (EvDType.INT16, EvDType.FP16) else 1


def axis_index(desc: EvTensorDesc | None, axis: EvAxis) -> int:
    axes = list(desc.axis_semantics[: min(len(desc.sizes), MAX_RANK)]) if desc else []
    return axes.index(axis) if axis in axes else -1


def axis_size(desc: EvTensorDesc | None, axis: EvAxis, fallback: int) -> int:
    return along_axis(desc, axis, desc.sizes if desc else None, fallback)


def axis_stride_bytes(
    desc: EvTensorDesc | None, strides_bytes: Sequence[int] | None, axis: EvAxis, fallback: int
) -> int:
    return along_axis(desc, axis, strides_bytes, fallback)


def tensor_axis_stride_bytes(desc: EvTensorDesc | None, axis: EvAxis, fallback: int) -> int:
    strides = desc.strides_bytes if desc and desc.layout_kind == EvLayoutKind.STRIDED else None
    return axis_stride_bytes(desc, strides, axis, fallback)


def tensor_is_contiguous(desc: EvTensorDesc | None) -> bool:
    if desc is None or desc.layout_kind != EvLayoutKind.STRIDED:
        return False
    return tuple(desc.strides_bytes) == contiguous_strides(desc.sizes, elem_size_bytes(desc.dtype))


def along_axis(desc: EvTensorDesc | None, axis: EvAxis, values: Sequence[int] | None, fallback: int) -> int:
    position = axis_index(desc, axis)
    return values[position] if values and position >= 0 else fallback
