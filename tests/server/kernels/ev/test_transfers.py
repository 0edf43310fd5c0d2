import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from nnhal.hal import ErrorStatus, HalError, ModelBuilder
from nnhal.hal.ev import EvCommand, EvDType, EvLayoutKind, EvOpType, EvRunTarget, EvTensorDesc, EvTiledFlags
from nnhal.hal.ev.descriptors import label_axes
from tests.server.kernels.ev.running import instantiate, raw, run_op

ENCODINGS = ["COMPACT_CHANNELS", "PADDED_HWC_C16", "CBLOCK16"]
INTEGERS = ["int8", "uint8", "int16", "int32"]


def on_both(name, x, **attributes):
    """The result, which must be the same bytes on both run targets."""
    [ev74], [a65] = (run_op(name, [x], requested_run_target=each, **attributes) for each in ("EV74", "A65"))
    assert (ev74.dtype, ev74.shape) == (a65.dtype, a65.shape)
    np.testing.assert_array_equal(raw(ev74), raw(a65))
    return ev74


def tessellated(x, tile_sizes, encoding, tile_align_bytes):
    """One tile at a time, from the definition of the encodings."""
    x = x.reshape((1,) * (5 - x.ndim) + x.shape)
    tile = (1,) * (5 - len(tile_sizes)) + tile_sizes
    result = b""
    starts = [range(0, x.shape[axis], tile[axis]) for axis in (0, 4, 1, 2, 3)]
    for n, c, d, h, w in itertools.product(*starts):
        part = x[n, d : d + tile[1], h : h + tile[2], w : w + tile[3], c : c + tile[4]]
        planes = raw(part).reshape(-1, part.shape[-1], x.itemsize).transpose(0, 2, 1)
        if encoding != "COMPACT_CHANNELS":
            planes = np.pad(planes, [(0, 0), (0, 0), (0, -part.shape[-1] % 16)])
        if encoding == "CBLOCK16":
            planes = planes.reshape(len(planes), x.itemsize, -1, 16).transpose(2, 0, 1, 3)
        result += planes.tobytes() + bytes(-planes.size % (tile_align_bytes or 1))
    return result


@st.composite
def tilings(draw):
    shape = (*draw(st.lists(st.integers(1, 6), max_size=4)), draw(st.sampled_from([1, 2, 3, 16, 17, 33, 40])))
    tile = [draw(st.just(size) | st.integers(1, size)) for size in shape][-4:]
    return shape, {
        "tile_sizes": tuple(tile),
        "encoding": draw(st.sampled_from(ENCODINGS)),
        "tile_align_bytes": draw(st.sampled_from([0, 16, 7, 64])),
    }


def random_bits(shape, dtype):
    dtype = np.dtype(dtype)
    return np.frombuffer(
        np.random.default_rng(shape).bytes(math.prod(shape) * dtype.itemsize), dtype
    ).reshape(shape)


def awkward_floats(shape):
    """Any bits at all, exact halves, and ordinary values."""
    rng = np.random.default_rng(shape)
    kinds = [random_bits(shape, "float32"), rng.integers(-600, 600, shape) / 4, rng.normal(0, 50, shape)]
    return np.choose(rng.integers(0, 3, shape), [each.astype(np.float32) for each in kinds])


def test_compact_int8_example(device):
    x = np.arange(1, 13, dtype=np.int8).reshape(2, 3, 2)
    [tiled] = device.run_op(
        "ev.tessellate", [x], tile_sizes=(2, 2, 2), encoding="COMPACT_CHANNELS", tile_align_bytes=16
    )
    assert tiled.dtype == np.uint8
    assert tiled.tolist() == [1, 2, 3, 4, 7, 8, 9, 10] + [0] * 8 + [5, 6, 11, 12] + [0] * 12


def test_compact_bf16_example():
    x = np.array([[[0x3F80, 0x4049]]], np.uint16).view(bfloat16)
    tiled = on_both("ev.tessellate", x, tile_sizes=(1, 1, 2), byte_align=1)
    assert tiled.tobytes() == bytes.fromhex("80493F40") + bytes(12)


def test_cblock_601_example():
    x = random_bits((601, 601), "int8")
    tiled = on_both("ev.tessellate", x, tile_sizes=(67, 601), encoding="CBLOCK16", tile_align_bytes=16)
    assert tiled.size == 365408
    assert tiled.tobytes() == tessellated(x, (67, 601), "CBLOCK16", 16)


@pytest.mark.parametrize(
    ("encoding", "dtype", "size", "unaligned", "offsets"),
    [
        ("COMPACT_CHANNELS", np.int8, 208, 198, [116]),
        ("COMPACT_CHANNELS", bfloat16, 400, 396, [215, 248]),
        ("PADDED_HWC_C16", np.int8, 288, 288, [161]),
        ("PADDED_HWC_C16", bfloat16, 576, 576, [305, 353]),
        ("CBLOCK16", np.int8, 288, 288, [145]),
        ("CBLOCK16", bfloat16, 576, 576, [289, 305]),
        ("NONE", np.int8, 288, 288, [145]),
        ("NONE", bfloat16, 576, 576, [289, 305]),
    ],
)
def test_offsets_of_one_element(encoding, dtype, size, unaligned, offsets):
    x = np.zeros((2, 3, 33), dtype)
    x[1, 0, 17:18].view(np.uint8)[:] = [1, 2][: x.itemsize]
    tiled = on_both("ev.tessellate", x, tile_sizes=x.shape, encoding=encoding, tile_align_bytes=16)
    assert (tiled.size, np.flatnonzero(tiled).tolist()) == (size, offsets)
    assert tiled[offsets].tolist() == [1, 2][: x.itemsize]
    assert on_both("ev.tessellate", x, tile_sizes=x.shape, encoding=encoding).size == unaligned


def test_dequantize_example():
    assert on_both("ev.dequantize", np.int8([3]), q_scale=0.25, q_zp=-7).tolist() == [40]


@pytest.mark.parametrize(
    ("round_off", "expected"),
    [(0, [2, 3, -2, 0]), (1, [2, 4, -2, -1]), (2, [3, 4, -2, 0]), (3, [2, 3, -3, -1])],
)
def test_rounding_comes_before_the_zero_point(round_off, expected):
    x = np.float32([1.25, 1.75, -1.25, -0.375, np.nan, np.inf, -1e30])
    q = on_both("ev.quantize", x, q_scale=2, q_zp=1, round_off=round_off)
    assert q.tolist() == [*np.add(expected, 1), 1, 127, -128]


def test_int32_saturates_exactly():
    q = on_both("ev.quantize", np.float32([3e9, -3e9, 2**24]), q_scale=1, q_zp=1, output_dtype="INT32")
    assert q.tolist() == [2**31 - 1, -(2**31), 2**24 + 1]


@pytest.mark.parametrize("q_scale", [2.0**26, 0.25, 3.3])
def test_float16_rounding_from_subnormals_to_infinity(q_scale):
    q = np.arange(-(2**15), 2**15, dtype=np.int16)
    on_both("ev.dequantize", q, q_scale=q_scale, q_zp=0, output_dtype="FP16")


def test_cast_rounds_to_even_and_keeps_nan():
    x = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0x7F800001, 0x7F7FFFFF, 0x00018000]).view(np.float32)
    short = on_both("ev.cast", x)
    assert short.view(np.uint16).tolist() == [0x3F80, 0x3F82, 0x3F81, 0x7FC0, 0x7F80, 0x0002]
    assert (on_both("ev.cast", short).view(np.uint32) == short.view(np.uint16).astype(np.uint32) << 16).all()


@settings(max_examples=150)
@given(tilings(), st.sampled_from([*INTEGERS, "bfloat16", "float16", "float32"]))
def test_tiles_follow_their_definition_and_round_trip(tiling, dtype):
    shape, tile = tiling
    x = random_bits(shape, dtype)
    tiled = on_both("ev.tessellate", x, **tile)
    assert tiled.tobytes() == tessellated(x, **tile)
    back = on_both("ev.detessellate", tiled, shape=shape, input_dtype=dtype, **tile)
    assert (back.dtype, back.shape, back.tobytes()) == (x.dtype, shape, x.tobytes())


@given(tilings())
def test_fused_casts_equal_their_parts(tiling):
    shape, tile = tiling
    short = on_both("ev.cast", x := awkward_floats(shape))
    tiled = on_both("ev.casttessellate", x, **tile)
    assert tiled.tobytes() == tessellated(short, **tile)
    back = on_both("ev.detessellatecast", tiled, shape=shape, **tile)
    assert back.tobytes() == on_both("ev.cast", short).tobytes()


@settings(max_examples=80)
@given(
    tilings(),
    st.sampled_from(INTEGERS),
    st.sampled_from(["FP32", "FP16"]),
    st.integers(0, 3),
    st.sampled_from([2.0, 0.013, 127.5, 3e6]),
    st.integers(-128, 255),
)
def test_fused_quantization_equals_its_parts(tiling, integer, real, round_off, q_scale, q_zp):
    shape, tile = tiling
    x, scale = awkward_floats(shape), {"q_scale": q_scale, "q_zp": q_zp}
    forward = {"output_dtype": integer, "round_off": round_off, **scale}
    q = on_both("ev.quantize", x, **forward)
    for name in ("ev.quanttess", "ev.quantizetessellate"):
        tiled = on_both(name, x, **forward, **tile)
        assert tiled.tobytes() == tessellated(q, **tile)
    back = on_both(
        "ev.detessdequant", tiled, shape=shape, input_dtype=integer, output_dtype=real, **scale, **tile
    )
    assert back.tobytes() == on_both("ev.dequantize", q, output_dtype=real, **scale).tobytes()
    with np.errstate(over="ignore"):
        expected = (q.astype(np.int64) - q_zp).astype(np.float32) * (1 / np.float32(q_scale))
        np.testing.assert_array_equal(back, expected.astype(back.dtype))


@given(tilings(), st.randoms(use_true_random=False))
def test_strided_tensors_are_read_and_written_in_place(tiling, random):
    shape, tile = tiling
    order = random.sample(range(len(shape)), len(shape))
    steps = [random.randint(1, 2) for _ in shape]
    storage = random_bits(tuple(shape[axis] * steps[axis] for axis in order), "int16")
    view = storage.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    desc = EvTensorDesc(dtype=EvDType.INT16, sizes=shape, strides_bytes=view.strides, nbytes=storage.nbytes)

    tiled = on_both("ev.tessellate", storage, input_tensors=[desc], **tile)
    assert tiled.tobytes() == tessellated(view, **tile)
    written = on_both("ev.detessellate", tiled, output_tensors=[desc], **tile)
    expected = np.zeros(storage.nbytes, np.uint8)
    np.ndarray(shape, np.int16, expected, 0, view.strides)[...] = view
    assert written.tobytes() == expected.tobytes()
    real = on_both("ev.dequantize", storage, input_tensors=[desc], q_scale=1, q_zp=0)
    np.testing.assert_array_equal(real, view)


def test_axes_are_matched_by_name():
    chw = random_bits((5, 4, 6), "int8")
    expected = tessellated(chw.transpose(1, 2, 0), (3, 4, 5), "COMPACT_CHANNELS", 0)
    assert on_both("ev.tessellate", chw, layout="CHW", tile_sizes=(5, 3, 4)).tobytes() == expected
    source = EvTensorDesc.dense(EvDType.INT8, chw.shape, layout="CHW")
    target = tiled_desc(sizes=(4, 6, 5), axis_semantics=label_axes(3), tile_sizes=(3, 4, 5))
    assert (
        on_both("ev.tessellate", chw, input_tensors=[source], output_tensors=[target]).tobytes() == expected
    )


def test_legacy_flags():
    x = random_bits((4, 5), "int8")
    flat = on_both("ev.tessellate", x, layout="HW", tile_sizes=(2, 3), encoding="NONE")
    assert flat.tobytes() == tessellated(x[..., None], (2, 3, 1), "COMPACT_CHANNELS", 0)
    blocks = on_both("ev.tessellate", x, layout="HW", tile_sizes=(2, 3), encoding="CBLOCK16")
    tile = {"shape": x.shape, "layout": "HW", "tile_sizes": (2, 3)}
    assert (on_both("ev.detessdequant", blocks, encoding="NONE", q_scale=1, q_zp=0, **tile) == x).all()
    blocks = on_both("ev.casttessellate", np.float32(x), encoding="CBLOCK16", **tile)
    assert (on_both("ev.detessellatecast", blocks, opt_flags=0x7E, **tile) == x).all()


def test_frames_of_a_batch_lie_nbytes_apart():
    x = random_bits((3, 2, 3, 2), "int8")
    desc = tiled_desc(nbytes=40)
    tiled = on_both("ev.tessellate", x, batch_size=3, output_tensors=[desc])
    frames = [tessellated(frame, (2, 2, 2), "COMPACT_CHANNELS", 0).ljust(40, b"\0") for frame in x]
    assert tiled.tobytes() == b"".join(frames)
    assert (on_both("ev.detessellate", tiled, batch_size=3, input_tensors=[desc]) == x).all()


def test_32_tensors_each_with_its_own_scale(device):
    xs = [np.full(size, 1.0, np.float32) for size in range(1, 33)]
    qs = device.run_op("ev.quantize", xs, q_scale_array=range(1, 33), q_zp_array=[-3])
    assert [q.tolist() for q in qs] == [[size - 3] * size for size in range(1, 33)]


def test_heads_share_one_buffer_and_come_back_by_slot():
    heads = [tiled_desc(sizes=(2,), tile_sizes=(2,)), tiled_desc(sizes=(3,), tile_sizes=(3,), addr=2)]
    attributes = {"input_tensors": heads, "dq_scale_array": [1, 0.5], "q_zp": 0}
    outputs = run_op(
        "ev.detessdequant", [bytes(range(5))], runtime_output_output_slot_array=[1, 0], **attributes
    )
    assert [each.tolist() for each in outputs] == [[4, 6, 8], [0, 1]]
    packed = {"runtime_output_transport_kind_array": [2], "runtime_output_semantic_kind_array": [5]}
    assert len(run_op("ev.detessdequant", [bytes(range(5))], **packed, **attributes)) == 2


def test_open_shapes_are_planned_as_they_come():
    builder = ModelBuilder()
    tiled = builder.op("ev.tessellate", builder.input("x", (None, None, 2), "int8"), tile_sizes=(2, 2, 2))
    run = instantiate(builder.build(tiled))
    for shape in [(2, 3, 2), (5, 4, 2), (2, 3, 2)]:
        x = random_bits(shape, "int8")
        assert run(x)[0].tobytes() == tessellated(x, (2, 2, 2), "COMPACT_CHANNELS", 0)
        with pytest.raises(HalError, match="tile_sizes"):
            run(random_bits((1, 3, 2), "int8"))


def tiled_desc(**fields):
    defaults = {"sizes": (2, 3, 2), "tile_sizes": (2, 2, 2), "flags": EvTiledFlags.COMPACT_CHANNELS}
    return EvTensorDesc(layout_kind=EvLayoutKind.TILED, **defaults | fields)


SOURCE = EvTensorDesc.dense(EvDType.FP32, (2, 3, 2), addr=1)
TARGET = tiled_desc(addr=50, tile_align_bytes=16)


def command(source=SOURCE, target=TARGET, op_type=EvOpType.QUANTTESS, **fields):
    return EvCommand(op_type=op_type, inputs=[source], outputs=[target], **fields).pack()


@pytest.mark.parametrize("run_target", EvRunTarget)
def test_a_packed_command_runs_as_it_is(device, run_target):
    before = b"\xaa" + np.arange(1, 13, dtype=np.float32).tobytes() + b"\xaa" * 35
    [after] = device.run_op("ev.command", [before], command=command(run_target=run_target), q_scale=1, q_zp=0)
    tiles = bytes([1, 2, 3, 4, 7, 8, 9, 10] + [0] * 8 + [5, 6, 11, 12] + [0] * 12)
    assert after.tobytes() == before[:50] + tiles + b"\xaa\xaa"


def patched(offset, value):
    packed = bytearray(command())
    packed[offset] = value
    return bytes(packed)


@pytest.mark.parametrize(
    ("packed", "named"),
    [
        (patched(0, 2), "abi_version"),
        (patched(2, 0), "op_type"),
        (patched(2, 11), "op_type"),
        (patched(4, 1), "flags"),
        (patched(8, 33), "tensor_count"),
        (patched(8, 2), "tensor_count"),
        (patched(16, 9), "dtype"),
        (patched(16 + 4, 2), "layout_kind"),
        (patched(16 + 24, 7), "rank"),
        (patched(16 + 24, 0), "rank"),
        (patched(16 + 28, 5), "axis_semantics"),
        (command()[:10], "header"),
        (command(replace(SOURCE, addr=2**63)), "addr"),
        (command(replace(SOURCE, addr=40)), "reaches outside"),
        (command(replace(SOURCE, nbytes=47)), "nbytes"),
        (command(replace(SOURCE, strides_bytes=(2**62, 8, 4), nbytes=0)), "nbytes"),
        (command(replace(SOURCE, strides_bytes=(-24, 8, 4))), "strides_bytes"),
        (command(replace(SOURCE, sizes=(2, 0, 2))), "sizes"),
        (command(replace(SOURCE, sizes=(2, 2, 2))), "same sizes"),
        (command(target=replace(TARGET, addr=60)), "reaches outside"),
        (command(target=replace(TARGET, tile_sizes=(2, 4, 2))), "tile_sizes"),
        (command(target=replace(TARGET, tile_sizes=(2, 0, 2))), "tile_sizes"),
        (command(target=replace(TARGET, flags=3)), "flags"),
        (command(target=replace(TARGET, flags=8)), "flags"),
        (
            command(target=EvTensorDesc(sizes=(2, 3, 2), strides_bytes=(4, 2, 1)), op_type=6),
            "strides_bytes.*overlap",
        ),
        (
            EvCommand(op_type=9, inputs=[SOURCE] * 2, outputs=[TARGET, replace(TARGET, addr=20)]).pack(),
            "overlaps",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_command_is_refused_by_field(packed, named):
    with pytest.raises(HalError, match=named) as refusal:
        run_op("ev.command", [bytes(84)], command=packed, q_scale=1, q_zp=0)
    assert refusal.value.status == ErrorStatus.INVALID_ARGUMENT


def test_a_corrupted_command_is_refused_or_means_the_same_on_both_targets():
    rng, buffer, ran = np.random.default_rng(0), random_bits((200,), "uint8"), 0
    for _ in range(400):
        packed = patched(rng.integers(len(command())), rng.choice([0, 1, 2, 3, 4, 5, 16, 128, 255]))
        try:
            on_both("ev.command", buffer, command=packed, q_scale=1, q_zp=0)
            ran += 1
        except HalError as error:
            assert error.status == ErrorStatus.INVALID_ARGUMENT, error  # noqa: PT017
    assert 100 < ran < 400
