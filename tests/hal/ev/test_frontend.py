import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from nnhal.client import Preprocess
from nnhal.hal import ErrorStatus, HalError, ModelBuilder, Quantization
from nnhal.hal.ev.frontend import with_preprocess

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)


def echo(shape, dtype="uint8", quantization=None):
    """A model that returns its inputs."""
    builder = ModelBuilder()
    other, image = builder.input("other", (2,)), builder.input("image", shape, dtype, quantization)
    return builder.build(seen=builder.op("tensor.identity", image), same=builder.abs(other))


def encoded(suffix, image=IMAGE):
    return cv2.imencode(suffix, image[..., ::-1])[1].tobytes()


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("uint8", Quantization(1 / 100, 120)), ("int8", Quantization(1 / 60, -5)), ("float32", None)],
)
def test_the_model_sees_normalized_pixels_in_its_own_type(device, dtype, quantization):
    mean, stddev = (0.4, 0.5, 0.6), 0.6
    preprocess = Preprocess("BGR", size=(60, 40), mean=mean, stddev=stddev, input="image")
    model = device.prepare(echo((1, 16, 20, 3), dtype, quantization), preprocess=preprocess)
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["other", "image", "seen", "same"]
    seen, same = model.run(other=[1, 2], image=IMAGE)
    real = (cv2.resize(IMAGE, (20, 16))[None, ..., ::-1] / 255 - mean) / stddev
    if quantization:
        np.testing.assert_allclose(quantization.dequantize(seen), real, atol=quantization.scale / 2 + 1e-6)
    else:
        np.testing.assert_allclose(seen, real, atol=1e-6)
    assert (seen.dtype, same.tolist()) == (dtype, [1, 2])


def test_encoded_images_of_any_length_and_size(device):
    model = device.prepare(echo((None, 3, 16, 20)), preprocess=Preprocess("PNG", input=1))
    assert not any("first use" in partition.note for partition in model.partitions)
    files = [encoded(suffix, IMAGE[:height]) for suffix in (".png", ".jpg") for height in (40, 7, 33)]
    for file, (seen, _) in zip(files, model.map(([0, 0], file) for file in files), strict=True):
        image = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
        np.testing.assert_array_equal(seen[0], cv2.resize(image, (20, 16)).transpose(2, 0, 1))


def test_results_map_back_to_the_frame(device):
    preprocess = Preprocess("GRAY", letterbox=True, input=1)
    model = device.prepare(echo((1, 64, 64, 1)), preprocess=preprocess)
    frame = np.zeros((720, 1280), np.uint8)
    frame[200:400, 100:700] = 255
    rows, columns = np.nonzero(model.run([0, 0], frame)[0][0, ..., 0])
    box = np.array([rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]) / 64
    mapping = model.frame_mapping(frame)
    assert mapping.boxes([box, (0, 0, 1, 1)]).tolist() == [[100, 200, 700, 400], [0, 0, 1280, 720]]
    assert mapping.points([(32, 32), (0, 0)]).tolist() == [[640, 360], [0, -280]]
    assert mapping.boxes(np.empty((0, 4))).shape == (0, 4)
    with pytest.raises(HalError, match="preprocess"):
        device.prepare(echo((1, 64, 64, 1))).frame_mapping(frame)


@pytest.mark.parametrize(
    ("model", "fields", "named"),
    [
        (echo((1, 8, 8, 3), "float32"), {}, "mean and stddev"),
        (echo((1, 8, 8, 3)), {"mean": 0.5}, "no single scale"),
        (echo((1, 8, 8, 3), "int32"), {}, "uint8, int8"),
        (echo((1, None, None, 3)), {}, "known size"),
        (echo((1, 8, 8, 3)), {"input": 0}, "HWC or CHW"),
        (echo((1, 8, 8, 3)), {"input": "picture"}, "no input 'picture'"),
        (echo((1, 8, 8, 3)), {"format": "TIFF"}, "format"),
        (echo((1, 8, 8, 3)), {"size": (7, 4)}, "even"),
        (echo((1, 8, 8, 3)), {"size": (8, 5)}, "even"),
        (echo((1, 8, 8, 3)), {"size": (8, 7)}, "even"),
    ],
)
def test_what_cannot_be_preprocessed_is_refused(model, fields, named):
    with pytest.raises(HalError, match=named):
        with_preprocess(model, Preprocess(**{"format": "NV12", "input": 1} | fields))


def png_claiming(width, height):
    file = encoded(".png")
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_bad_images_are_refused(device):
    builder = ModelBuilder()
    model = device.prepare(builder.build(builder.op("image.decode", builder.input("file", (None,), "uint8"))))
    jpeg = encoded(".jpg")
    size = jpeg.index(b"\xff\xc0") + 5
    for file, named in [
        (encoded(".bmp"), "JPEG or PNG"),
        (b"\xff", "JPEG or PNG"),
        (jpeg[:100], "JPEG or PNG"),
        (jpeg[:-600], "truncated"),
        (encoded(".png")[:-600], "truncated"),
        (png_claiming(16000, 16000), "got 16000x16000"),
        (jpeg[:size] + b"\xf0\x00\xf0\x00" + jpeg[size + 4 :], "got 61440x61440"),
    ]:
        with pytest.raises(HalError, match=named) as refusal:
            model.run(file)
        assert refusal.value.status == ErrorStatus.INVALID_ARGUMENT
    deep_gray = cv2.imencode(".png", IMAGE[..., 0].astype(np.uint16) * 257)[1].tobytes()
    np.testing.assert_array_equal(model.run(deep_gray)[0], IMAGE[..., [0, 0, 0]])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(device, kind, orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(IMAGE[..., 0]).save(file, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(file))
    [decoded] = device.run_op("image.decode", [file.getvalue()])
    np.testing.assert_allclose(decoded[..., 0], upright, atol=1)
    _, mapper = with_preprocess(echo((1, 8, 8, 3)), Preprocess(kind, input="image"))
    assert mapper(file.getvalue()).frame == upright.size
