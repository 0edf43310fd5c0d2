"""A file's normalization and labels, from the importer to `Preprocess` and the command line."""

import io
import math
import random
import zipfile

import cv2
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from click.testing import CliRunner

from nnhal.cli.main import main
from nnhal.client import Preprocess, embedded
from nnhal.hal import Model, TensorMetadata
from nnhal.hal.ev.frontend import with_preprocess
from nnhal.hal.graph.validation import resolve
from nnhal.hal.tflite.flatbuffer import write
from nnhal.hal.tflite.importer import import_tflite
from tests.data import data_file
from tests.hal.tflite.test_corruption import corrupted
from tests.networks import adder
from tests.programs import fails
from tests.tflite_files import TfliteFile, fill

COLOUR = np.array([255, 102, 0])
MEAN, STDDEV = [120, 110, 100], [60, 50, 40]
NORMALIZED = [2.25, -0.16, -2.5]
AXIS, VALUES = 2, 3


def normalization(mean, stddev):
    threshold = {0: ("B", 3), 1: ("table", {0: ("f", 0.5)})}
    return {4: ("tables", [threshold, {0: ("B", 1), 1: ("table", {0: ("[f", mean), 1: ("[f", stddev)})}])}


def labels(kind=AXIS):
    files = [(b"readme.txt", 1), (b"labels.txt", kind), (b"french.txt", kind)]
    return {6: ("tables", [{0: ("[B", name), 2: ("b", each)} for name, each in files])}


def described(inputs=(), outputs=()):
    return write({3: ("tables", [{2: ("tables", inputs), 3: ("tables", outputs)}])}, b"M001")


def image_file(metadata, text=b"red\ngreen\nblue\n", dtype="float32", shape=(1, 1, 1, 3), **quantization):
    """A model that gives back its image as a row."""
    file = TfliteFile()
    main = file.main
    inputs = [main.input(dtype, shape, name="image", **quantization), main.constant([1, -1])]
    main.returns(
        main.op("RESHAPE", inputs, main.tensor(dtype, [1, math.prod(shape)], name="seen", **quantization))
    )
    file.model.metadata = [fill(schema.MetadataT(), name="TFLITE_METADATA", buffer=len(file.model.buffers))]
    file.model.buffers.append(fill(schema.BufferT(), data=np.frombuffer(metadata, np.uint8)))
    whole = io.BytesIO(bytes(file))
    if text is not None:
        with zipfile.ZipFile(whole, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("french.txt", "rouge\nvert\nbleu")
            archive.writestr("labels.txt", text)
    return whole.getvalue()


CLASSIFIER = image_file(described([normalization(MEAN, STDDEV)], [labels()]))


@pytest.fixture
def nnhal(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("photo.png", np.full((4, 4, 3), COLOUR[::-1], np.uint8))

    def invoke(command, file=None, target=device.target):
        if file:
            (tmp_path / "model.tflite").write_bytes(file)
        return CliRunner(env={"NNHAL_TARGET": target}).invoke(main, command.split(), catch_exceptions=False)

    return invoke


def seen_by(nnhal, file, options=""):
    result = nnhal(f"run model.tflite photo.png -o seen.npy {options}", file)
    assert result.exit_code == 0, result.stderr
    return np.load("seen.npy")[0]


def frame():
    return np.full((4, 4, 3), COLOUR, np.uint8)


@pytest.mark.parametrize(
    ("mean", "stddev", "tensor", "expected"),
    [
        ([127.5], [127.5], {}, [1, -0.2, -1]),
        (MEAN, STDDEV, {}, NORMALIZED),
        (MEAN, STDDEV, {"shape": (1, 3, 1, 2)}, np.repeat(NORMALIZED, 2)),
        (MEAN, [10], {}, [13.5, -0.8, -10]),
        (MEAN, STDDEV, {"dtype": "int8", "scale": 0.025}, [90, -6, -100]),
        (MEAN, STDDEV, {"dtype": "uint8", "scale": 0.025, "zero_point": 110}, [200, 104, 10]),
        (MEAN, STDDEV, {"dtype": "int16", "scale": 0.001}, [2250, -160, -2500]),
        ([127.5], [127.5], {"dtype": "uint8", "scale": 1 / 128, "zero_point": 127}, COLOUR),
        ([0], [1], {"dtype": "uint8", "scale": 1 / 127, "zero_point": 128}, COLOUR),  # as AutoML writes
        ([127.5], [127.5], {"dtype": "uint8", "scale": 1 / 255}, COLOUR),  # half would be clipped
        ([127.5], [127.5], {"dtype": "uint8", "scale": 1}, COLOUR),  # all would be 0 or 1
        ([0], [255], {"dtype": "int8", "scale": 1 / 127}, [127, 51, 0]),  # quantized symmetrically
        ([127.5], [127.5], {"dtype": "uint8"}, COLOUR),
    ],
)
def test_run_and_preprocess_normalize_as_the_file_asks(nnhal, prepare, mean, stddev, tensor, expected):
    file = image_file(described([normalization(mean, stddev)]), **tensor)
    np.testing.assert_allclose(seen_by(nnhal, file), expected, atol=1e-5)
    with prepare(file, preprocess=Preprocess("RGB")) as model:
        np.testing.assert_allclose(model.run(frame())[0][0], expected, atol=1e-5)


def test_the_callers_own_numbers_come_first(nnhal, prepare, tmp_path):
    np.testing.assert_allclose(seen_by(nnhal, CLASSIFIER, "--pixel-range 0 10"), [10, 4, 0], atol=1e-5)
    with prepare(CLASSIFIER, preprocess=Preprocess("RGB", stddev=0.1)) as model:
        np.testing.assert_allclose(model.run(frame())[0][0], [10, 4, 0], atol=1e-5)
    (tmp_path / "mine.txt").write_text("a\nb\nc")
    assert nnhal("run model.tflite photo.png --labels mine.txt --top 1").stdout.split() == ["2.2500", "a"]


def test_metadata_follows_a_model_that_is_converted_served_by_name_or_preprocessed(nnhal):
    expected = "seen: float32[1, 3]\n  2.2500  red\n -0.1600  green\n"
    assert nnhal("run model.tflite photo.png --top 2", CLASSIFIER).stdout == expected
    nnhal("convert model.tflite")
    assert nnhal("run model.nnhal photo.png --top 2").stdout == expected
    with_preprocess(Model.load("model.nnhal"), Preprocess("JPEG"))[0].save("photos.nnhal")
    assert nnhal("run photos.nnhal photo.png --top 2").stdout == expected
    assert "normalized" not in nnhal("info photos.nnhal").stdout
    with embedded(model=["colours=model.tflite"]) as device:
        assert nnhal("run colours photo.png --top 2", target=device.target).stdout == expected
        shown = nnhal("info colours", target=device.target).stdout
        assert "no signature 'other'" in nnhal("info colours --signature other", target=device.target).stderr
    assert "normalized by mean 120 110 100, stddev 60 50 40" in shown
    assert "3 labels for an axis: 'red', 'green', 'blue'\n" in shown


def test_value_labels_name_the_elements_and_stay_text(nnhal):
    file = image_file(described([normalization([0], [102])], [labels(VALUES)]), b"no\x1b[2J\nyes")
    assert nnhal("run model.tflite photo.png", file).stdout.splitlines()[1] == "2.5, yes, no\\x1b[2J"
    assert "\x1b" not in nnhal("info model.tflite").stdout


@pytest.mark.parametrize("text", ["a\n\nbé\n \n\n", "\ufeffa\r\n\r\nbé", "a \r\t\rbé\r"])
def test_labels_however_they_were_saved(text):
    [metadata] = import_tflite(image_file(described([], [labels()]), text.encode())).interface.output_metadata
    assert metadata == TensorMetadata(axis_labels=["a", "", "bé"])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "'labels.txt' is not packed"),
        ("é".encode("utf-16"), "not UTF-8"),
        (b"\n" * 2**23, "over 4 MiB"),
    ],
    ids=["absent", "wide", "vast"],
)
def test_a_model_runs_without_labels_that_cannot_be_read(nnhal, text, problem):
    result = nnhal("run model.tflite photo.png", image_file(described([], [labels()]), text))
    assert result.exit_code == 0
    assert result.stdout.startswith("seen: float32[1, 3]\n[[1. ")
    assert problem in result.stderr
    assert problem in nnhal("info model.tflite").stdout


@pytest.mark.parametrize(
    ("metadata", "problem"),
    [
        (b"\0\0\0\0M002", "later format"),
        (described([normalization(MEAN, STDDEV)] * 2), "2 tensors in place of 1"),
        (described([normalization([0], [0])]), "cannot normalize 3 channels"),
        (described([normalization([np.nan], [1])]), "cannot normalize 3 channels"),
        (described([normalization([1, 2], [1, 2])]), "cannot normalize 3 channels"),
    ],
    ids=["format", "count", "zero", "nan", "channels"],
)
def test_pixels_are_never_guessed_where_the_metadata_is_at_fault(nnhal, prepare, metadata, problem):
    file = image_file(metadata)
    result = nnhal("run model.tflite photo.png", file)
    assert result.exit_code == 1
    assert problem in result.stderr
    with fails("INVALID_ARGUMENT", problem):
        prepare(file, preprocess=Preprocess("RGB"))
    np.testing.assert_allclose(seen_by(nnhal, file, "--pixel-range 0 255"), COLOUR)


@pytest.mark.parametrize(
    "metadata", [b"\0\0\0\0M002", described([normalization([0], [0])])], ids=["format", "zero"]
)
def test_plain_integers_take_bare_pixels_whatever_the_metadata(nnhal, prepare, metadata):
    file = image_file(metadata, dtype="uint8")
    np.testing.assert_array_equal(seen_by(nnhal, file), COLOUR)
    with prepare(file, preprocess=Preprocess("RGB")) as model:
        np.testing.assert_array_equal(model.run(frame())[0][0], COLOUR)


def test_damage_to_metadata_or_its_archive_never_stops_an_import():
    metadata = described([normalization(MEAN, STDDEV)], [labels()])
    start, archive = CLASSIFIER.index(metadata), CLASSIFIER.index(b"PK\3\4")
    places = [*range(start, start + len(metadata) - 3, 4), *range(archive, len(CLASSIFIER) - 3)]
    problems = set()
    for seed in range(600):
        data = corrupted(CLASSIFIER, places, random.Random(seed))
        if len(data) >= archive:
            resolve(model := import_tflite(data))
            problems |= {each.problem for each in model.interface.output_metadata}
    assert len(problems) > 2


def test_the_server_holds_metadata_to_the_model_and_to_a_size(device):
    model = adder()
    model.interface.input_metadata = [TensorMetadata()] * 2
    with fails("INVALID_ARGUMENT", "1 inputs have metadata for 2"):
        device.prepare(model)
    model.interface.input_metadata = [TensorMetadata(axis_labels=["x" * 2**22])]
    with fails("INVALID_ARGUMENT", "over 4 MiB of metadata"):
        device.prepare(model)


def test_a_signature_that_a_saved_model_lacks_is_an_error(device, tmp_path):
    adder().save(path := tmp_path / "adder.nnhal")
    for model in (path, adder()):
        with fails("INVALID_ARGUMENT", "there is no signature 'decode'"):
            device.prepare(model, signature="decode")


def test_real_files(nnhal, device):
    model, photo = (
        data_file("models/coral_mobilenet_v2_224_uint8.tflite"),
        data_file("models/photo_grace_hopper.bmp"),
    )
    assert "military uniform" in nnhal(f"run {model} {photo} --top 1").stdout
    with device.prepare(data_file("models/cartoon_gan_fp16.tflite")) as cartoon:
        assert cartoon.inputs[0].metadata == TensorMetadata(mean=[127.5], stddev=[127.5])
