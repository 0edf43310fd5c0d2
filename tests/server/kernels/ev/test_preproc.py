import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.ev import EvAxis, EvLayoutKind, EvTensorDesc
from tests.server.kernels.ev.running import run_op
from tests.server.kernels.ev.test_transfers import random_bits, tessellated

INTERPOLATIONS = {
    "BILINEAR": cv2.INTER_LINEAR,
    "NEAREST_NEIGHBOUR": cv2.INTER_NEAREST,
    "BICUBIC": cv2.INTER_CUBIC,
    "INTERAREA": cv2.INTER_AREA,
}
RAW = {"normalize": 0, "output_dtype": "INT8"}


def random_frame(kind, width, height):
    """A frame, and OpenCV's RGB of it."""
    rows = {"NV12": height * 3 // 2, "I420": height * 3 // 2, "NV16": height * 2}.get(kind, height)
    frame = random_bits((rows, width, 3) if kind in ("RGB", "BGR") else (rows, width), "uint8")
    if kind == "NV16":
        return frame, cv2.cvtColor(np.dstack(np.split(frame, 2)), cv2.COLOR_YUV2RGB_YUY2)
    code = f"COLOR_YUV2RGB_{kind}" if rows > height else f"COLOR_{kind}2RGB"
    return frame, frame if kind == "RGB" else cv2.cvtColor(frame, getattr(cv2, code))


def preproc(frame, kind="RGB", **attributes):
    return run_op("cvu.preproc", [frame], input_img_type=kind, **attributes)[0]


@settings(max_examples=300)
@given(
    st.sampled_from(["NV12", "I420", "NV16", "RGB", "BGR", "GRAY"]),
    st.sampled_from(["RGB", "BGR", "GRAY"]),
    st.sampled_from([*INTERPOLATIONS, "NO_SCALING"]),
    st.sampled_from(["CENTER", "TOPLEFT", "TOP_RIGHT", "BOTTOMLEFT", "BOTTOMRIGHT"]),
    st.tuples(*[st.integers(1, 90)] * 2, *[st.integers(1, 40)] * 2),
    st.booleans(),
)
def test_pixels_are_those_of_opencv_step_by_step(kind, colours, scaling, corner, sizes, letterbox):
    sw, sh, width, height = 2 * sizes[0], 2 * sizes[1], *sizes[2:]
    frame, image = random_frame(kind, sw, sh)
    image = image if colours == "RGB" else cv2.cvtColor(image, getattr(cv2, f"COLOR_RGB2{colours}"))
    if scaling == "NO_SCALING":
        image = image[:height, :width]
    else:
        size = min(width, -(-sw * height // sh)), min(height, -(-sh * width // sw))
        image = cv2.resize(
            image, size if letterbox else (width, height), interpolation=INTERPOLATIONS[scaling]
        )
    image = np.atleast_3d(image)
    spare_y, spare_x = height - image.shape[0], width - image.shape[1]
    x = spare_x // 2 if corner == "CENTER" else spare_x * ("RIGHT" in corner)
    y = spare_y // 2 if corner == "CENTER" else spare_y * ("BOTTOM" in corner)
    expected = np.pad(image, [(y, spare_y - y), (x, spare_x - x), (0, 0)], constant_values=114)

    attributes = {
        "output_img_type": colours,
        "scaling_type": scaling,
        "padding_type": corner,
        "pad_value": 114,
    }
    attributes |= {"shape": expected.shape, "aspect_ratio": int(letterbox)}
    np.testing.assert_array_equal(preproc(frame, kind, **attributes, **RAW), expected, strict=True)
    shifted = preproc(frame, kind, **attributes, output_dtype="INT8", q_scale=255, q_zp=-128)
    np.testing.assert_array_equal(shifted, expected.astype(int) - 128)


@pytest.mark.parametrize("size", [(224, 224), (640, 360), (301, 170)])
def test_sampling_a_1080p_frame_changes_no_bit(size):
    frame, image = random_frame("NV12", 1920, 1080)
    result = preproc(frame, "NV12", shape=(*size[::-1], 3), aspect_ratio=0, **RAW)
    np.testing.assert_array_equal(result, cv2.resize(image, size))


def test_letterbox_example(device):
    white = np.full((720, 1280, 3), 255, np.uint8)
    [canvas] = device.run_op("cvu.preproc", [white], input_img_type="RGB", shape=(640, 640, 3), **RAW)
    assert (canvas[140:500] == 255).all()
    assert canvas.sum() == canvas[140:500].sum()


def test_scaled_size_applies_without_aspect_ratio():
    white = np.full((4, 4), 255, np.uint8)
    attributes = {"output_img_type": "GRAY8", "aspect_ratio": 0, "scaled_width": 2, "scaled_height": 1}
    assert preproc(white, "GRAY", shape=(3, 4), **attributes, **RAW).tolist() == [
        [0] * 4,
        [0, 255, 255, 0],
        [0] * 4,
    ]


@pytest.mark.parametrize(
    ("attributes", "dtype"),
    [
        ({"output_dtype": "EVXX_INT8", "q_scale": 57.3, "q_zp": -14}, np.int8),
        ({"output_dtype": "U8", "q_scale": 57.3, "q_zp": -14}, np.int8),
        ({"output_dtype": "INT8", "unsigned_output": True, "q_scale": 57.3, "q_zp": 114}, np.uint8),
        ({"q_scale": 20000, "q_zp": 5}, np.int16),
        ({"q_scale": 20000, "has_q_scale": False}, bfloat16),
        ({"out_dtype": "BF16", "q_scale": 3}, bfloat16),
        ({"output_dtype": "FP32"}, np.float32),
    ],
)
def test_normalization_covers_padding_and_precedes_tiles(attributes, dtype):
    image, mean, stddev = random_bits((20, 30, 3), "uint8"), (0.485, 0.456, 0.406), (0.229, 0.224, 0.125)
    pixels = np.pad(image, [(5, 5), (0, 0), (0, 0)], constant_values=7).astype(np.float32)
    is_integer = np.issubdtype(dtype, np.integer)
    scale = float(np.float32(attributes["q_scale"])) if is_integer else 1
    y = (pixels - np.float32(np.multiply(255, mean))) * np.float32(scale / np.multiply(255, stddev))
    if is_integer:
        y = np.clip(np.rint(y) + attributes["q_zp"], np.iinfo(dtype).min, np.iinfo(dtype).max)
    attributes = attributes | {
        "shape": (30, 30, 3),
        "pad_value": 7,
        "channel_mean": mean,
        "channel_stddev": stddev,
    }
    np.testing.assert_array_equal(preproc(image, **attributes), y.astype(dtype), strict=True)
    tiled = preproc(image, tile_sizes=(7, 16, 3), **attributes)
    assert tiled.tobytes() == tessellated(y.astype(dtype), (7, 16, 3), "COMPACT_CHANNELS", 16)


@pytest.mark.parametrize("size", [3, 30])
@pytest.mark.parametrize("kind", ["NV12", "I420", "GRAY"])
def test_batches_offsets_and_row_pitch(kind, size):
    frames = [random_frame(kind, 24, 16)[0], 255 - random_frame(kind, 24, 16)[0]]
    expected = np.stack([preproc(frame, kind, shape=(size, size, 3), **RAW) for frame in frames])
    attributes = {"shape": (size, size, 3), "batch_size": 2, **RAW}
    np.testing.assert_array_equal(preproc(np.stack(frames), kind, **attributes), expected)

    flat = bytes(5) + np.stack(frames).tobytes()
    opaque = EvTensorDesc(layout_kind=EvLayoutKind.OPAQUE, sizes=(16, 24))
    for size_fields in ({"width": 24, "height": 16}, {"input_tensors": [opaque]}):
        np.testing.assert_array_equal(
            preproc(flat, kind, input_offset=5, **size_fields, **attributes), expected
        )

    def pitched(frame):
        planes = [frame[:16], frame[16:].reshape(-1, 12 if kind == "I420" else 24)]
        return b"".join(np.pad(plane, [(0, 0), (0, plane.shape[1] // 3)]).tobytes() for plane in planes)

    desc = EvTensorDesc(sizes=(16, 24), strides_bytes=(32, 1), nbytes=len(pitched(frames[0])))
    result = preproc(b"".join(map(pitched, frames)), kind, input_tensors=[desc], **attributes)
    np.testing.assert_array_equal(result, expected)


def test_the_canvas_may_be_planar():
    image = random_bits((4, 5, 3), "uint8")
    planar = EvTensorDesc(sizes=(3, 4, 5), axis_semantics=(EvAxis.C, EvAxis.H, EvAxis.W))
    np.testing.assert_array_equal(
        preproc(image, output_tensors=[planar], normalize=0), image.transpose(2, 0, 1)
    )


@pytest.mark.parametrize(
    ("shape", "attributes", "named"),
    [
        ((6, 5), {}, "even width"),
        ((7, 4), {}, "even height"),
        ((100,), {"width": 6, "height": 5}, "even width and height"),
        ((23,), {"width": 4, "height": 4}, "input_image is short"),
        ((6, 4), {"input_offset": 1}, "input_image is short"),
        (
            (6, 4),
            {"input_tensors": [EvTensorDesc(sizes=(4, 4), strides_bytes=(8, 1))]},
            "input_image is short",
        ),
        ((6, 4), {"input_tensors": [EvTensorDesc(sizes=(4, 4), strides_bytes=(2, 1))]}, "strides_bytes"),
        ((6, 4), {"input_tensors": [EvTensorDesc(sizes=(4, 4), nbytes=16)]}, "nbytes"),
        ((24,), {}, "width and height"),
        ((6, 4), {"batch_size": 2}, "2 x"),
        ((6, 4), {"input_img_type": ""}, "input_img_type"),
        ((6, 4), {"output_img_type": "NV12"}, "output_img_type"),
        ((6, 4), {"scaling_type": "LANCZOS"}, "scaling_type"),
        ((6, 4), {"padding_type": "LEFT"}, "padding_type"),
        ((6, 4), {"pad_value": 256}, "pad_value"),
        ((6, 4), {"scaled_width": 9}, "scaled_width"),
        ((6, 4), {"input_stride": 4}, "input_stride"),
        ((6, 4), {"output_stride": 4}, "output_stride"),
        ((6, 4), {"normalize": 2}, "normalize"),
        ((6, 4), {"tessellate": 1}, "tile_sizes is required"),
        ((6, 4), {"shape": ()}, "canvas"),
        ((6, 4), {"shape": (8, 8, 4)}, "3 channels"),
        ((6, 4), {"output_dtype": "INT8"}, "q_scale and q_zp"),
        ((6, 4), {"output_dtype": "INT32"}, "output_dtype"),
        ((6, 4), {"channel_mean": (0, 0)}, "channel_mean"),
        ((6, 4), {"channel_stddev": (1, 0, 1)}, "channel_stddev"),
        ((6, 4), {"channel_stddev": (1, np.nan, 1)}, "channel_stddev"),
        ((6, 4), {"preproc_single_output_handoff": False}, "preproc_single_output_handoff"),
        ((6, 4), {"primary_output_name": "output_tessellated_image"}, "primary_output_name"),
        ((6, 4), {"requested_run_target": "A65"}, "only on EV74"),
    ],
)
def test_bad_input_is_refused_by_field(shape, attributes, named):
    with pytest.raises(HalError, match=named) as refusal:
        run_op(
            "cvu.preproc",
            [np.zeros(shape, np.uint8)],
            **{"input_img_type": "NV12", "shape": (8, 8, 3)} | attributes,
        )
    assert refusal.value.status == ErrorStatus.INVALID_ARGUMENT
