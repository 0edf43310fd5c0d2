import struct
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnhal.hal import HalError
from nnhal.hal.ev import abi, descriptors
from nnhal.hal.ev.descriptors import (
    EvAxis,
    EvCommand,
    EvDenseFormat,
    EvDType,
    EvHeader,
    EvLayoutKind,
    EvTensorDesc,
)

N, D, H, W, C = list(EvAxis)[1:]
DENSE = EvTensorDesc.dense(EvDType.FP32, (2, 3, 5), addr=64)
TILED = replace(
    DENSE,
    layout_kind=EvLayoutKind.TILED,
    strides_bytes=(),
    tile_sizes=(1, 2, 4),
    tile_align_bytes=16,
    flags=1,
)


def test_header_bytes():
    header = EvHeader(op_type=9, tensor_count=32, run_target=2)
    assert header.pack() == bytes.fromhex("0100 0900 00000000 20000000 02000000")
    assert EvHeader.unpack(header.pack()) == header


def test_descriptor_offsets():
    fields = {0: "I", 4: "I", 8: "Q", 16: "Q", 24: "I", 28: "6B", 34: "6q", 82: "6q", 130: "I", 134: "I"}
    shared = [(64,), (120,), (3,), (3, 4, 5, 0, 0, 0), (2, 3, 5, 0, 0, 0)]
    for desc, expected in [
        (DENSE, [(3,), (0,), *shared, (60, 20, 4, 0, 0, 0), (0,), (0,)]),
        (TILED, [(3,), (1,), *shared, (1, 2, 4, 0, 0, 0), (16,), (1,)]),
    ]:
        packed = desc.pack()
        assert len(packed) == 138
        assert [struct.unpack_from(f"<{code}", packed, offset) for offset, code in fields.items()] == expected


@given(st.lists(st.integers(1, 1000), max_size=6), st.sampled_from(EvDType), st.integers(1, 32))
def test_commands_round_trip(sizes, dtype, count):
    dense = EvTensorDesc.dense(dtype, sizes)
    opaque = replace(dense, layout_kind=EvLayoutKind.OPAQUE, strides_bytes=())
    tiled = replace(opaque, layout_kind=EvLayoutKind.TILED, tile_sizes=tuple(sizes), flags=4)
    for output in (opaque, tiled):
        command = EvCommand(op_type=1, inputs=(dense,) * count, outputs=(output,) * count, run_target=1)
        assert EvCommand.unpack(command.pack()) == command


def test_packing_fills_in_contiguous_strides_and_refuses_what_does_not_fit():
    assert replace(DENSE, strides_bytes=()).pack() == DENSE.pack()
    for bad, named in [(replace(DENSE, addr=-1), "descriptor"), (replace(DENSE, sizes=(1,) * 7), "rank")]:
        with pytest.raises(HalError, match=named):
            bad.pack()


def test_header_helpers():
    assert [abi.tensor_count(each) for each in (EvHeader(op_type=1, tensor_count=99), None)] == [99, 0]
    headers = [EvHeader(op_type=1, tensor_count=1, run_target=target) for target in range(4)]
    assert [abi.requested_run_target(each) for each in (*headers, None)] == [0, 1, 2, 0, 0]
    assert [abi.run_target_name(target) for target in range(4)] == ["AUTO", "EV74", "A65", "AUTO"]
    assert [abi.elem_size_bytes(dtype) for dtype in range(6)] == [1, 2, 4, 4, 2, 1]


def test_axis_helpers():
    descs = (DENSE, TILED, None)
    assert [abi.axis_index(DENSE, axis) for axis in (H, C, N)] + [abi.axis_index(None, H)] == [0, 2, -1, -1]
    assert [abi.axis_size(desc, W, 7) for desc in descs] + [abi.axis_size(DENSE, D, 7)] == [3, 3, 7, 7]
    assert [abi.tensor_axis_stride_bytes(desc, W, 7) for desc in descs] == [20, 7, 7]
    assert [abi.tensor_tile_axis_size(desc, W, 7) for desc in descs] == [7, 2, 7]
    assert (abi.axis_stride_bytes(TILED, (9, 8, 6), W, 7), abi.axis_stride_bytes(DENSE, None, W, 7)) == (8, 7)
    assert (abi.tile_axis_size(DENSE, (9, 8, 6), C, 7), abi.tile_axis_size(None, (9,), C, 7)) == (6, 7)
    for helper in (abi.tile_is_aligned, abi.tiled_uses_compact_channels):
        assert [helper(desc) for desc in descs] == [False, True, False]
        assert not helper(replace(TILED, tile_align_bytes=0, flags=4))


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguous"),
    [
        ((), (), True),
        ((1, 3), (99, 4), False),
        ((2, 0, 3), (12, 12, 4), True),
        ((2, 2**62, 3), (12, 12, 4), True),
    ],
)
def test_contiguity(sizes, strides, contiguous):
    assert abi.tensor_is_contiguous(replace(DENSE, sizes=sizes, strides_bytes=strides)) == contiguous
    assert not abi.tensor_is_contiguous(TILED)
    assert not abi.tensor_is_contiguous(None)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("HWC", "NDHWC"),
        ("NDHWC", "NDHWC"),
        ("CHW", "NDCHW"),
        ("DCHW", "NDCHW"),
        ("CDHW", "UNKNOWN"),
        ("WC", "UNKNOWN"),
    ],
)
def test_dense_formats(layout, expected):
    desc = EvTensorDesc.dense(EvDType.FP16, range(2, 2 + len(layout)), layout=layout)
    assert abi.infer_dense_tensor_format(desc) == EvDenseFormat[expected]
    assert (
        abi.infer_dense_tensor_format(TILED) == abi.infer_dense_tensor_format(None) == EvDenseFormat.UNKNOWN
    )


def test_axis_labels_and_tile_ranks():
    assert [descriptors.label_axes(rank) for rank in (2, 4, 6)] == [(W, C), (D, H, W, C), (0, N, D, H, W, C)]
    assert (descriptors.label_axes(4, "CHW"), descriptors.label_axes(2, "HW")) == ((N, C, H, W), (H, W))
    assert (descriptors.fit_tile((4,), 3), descriptors.fit_tile((1, 1, 4, 5), 2)) == ((1, 1, 4), (4, 5))
    with pytest.raises(HalError, match="tile_sizes"):
        descriptors.fit_tile((2, 4, 5), 2)
