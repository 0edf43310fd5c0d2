import socket
import subprocess

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from nnhal.cli.main import main
from nnhal.cli.options import ServerOptions
from nnhal.hal import ModelBuilder
from tests.data import data_file
from tests.networks import adder, row, sum_and_product
from tests.servers import NNHAL


@pytest.fixture
def nnhal(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adder().save("adder.nnhal")
    np.save("row.npy", np.float32([[1, 4, 3, 2]]))

    def invoke(*words):
        return CliRunner(env={"NNHAL_TARGET": device.target}).invoke(
            main, list(map(str, words)), catch_exceptions=False
        )

    return invoke


def test_the_demo_starts_its_own_server():
    output = subprocess.run([NNHAL, "demo"], capture_output=True, text=True, check=True)
    assert "349 of 360" in output.stdout
    assert "cache hit" in output.stdout
    assert not output.stderr


@pytest.mark.parametrize("transport", ["shm", "tcp", "grpc"])
def test_a_private_server_is_reached_by_the_transport_that_is_named(transport, monkeypatch):
    monkeypatch.setenv("NNHAL_TRANSPORT", "tcp")  # which the option overrides
    with ServerOptions(None, transport=transport).open() as device:
        assert device.run_op("NEG", [np.float32([1])])[0] == -1
        assert device.transport == transport


def test_a_photo_is_classified(nnhal):
    files = ["coral_mobilenet_v2_224_int8_ptq.tflite", "photo_grace_hopper.bmp", "labels_imagenet.txt"]
    model, photo, labels = (data_file(f"models/{name}") for name in files)
    result = nnhal("run", model, photo, "--labels", labels)
    assert result.stdout.splitlines()[0].endswith("military uniform")
    assert "resized to 224x224 RGB" in result.stderr
    assert "cache token" in nnhal("convert", model, "mobilenet.nnhal").stdout
    assert nnhal("run", "mobilenet.nnhal", photo, "--labels", labels).stdout == result.stdout


def test_arrays_in_and_out(nnhal):
    sum_and_product().save("two.nnhal")
    np.savez("in.npz", y=row(3).astype(">f4"), x=np.asfortranarray(row(2)))
    assert nnhal("run", "two.nnhal", "in.npz", "-o", "out.npz").exit_code == 0
    assert {name: array[0, 0] for name, array in np.load("out.npz").items()} == {"sum": 5, "product": 6}
    nnhal("run", "adder.nnhal", "row.npy", "--output", "out.npy")
    assert np.load("out.npy").tolist() == [[2, 5, 4, 3]]


@pytest.mark.parametrize(
    "text",
    ["a\nbé\nc\nd", "\ufeffa\r\nbé\r\nc\r\nd\r\n\r\n", "a \rbé\t\rc\rd\r", "0 a\n2 c\n1  bé\n3: d\n"],
)
def test_labels_however_they_were_saved(nnhal, tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    lines = nnhal("run", "adder.nnhal", "row.npy", "--labels", "labels.txt").stdout.splitlines()
    assert [line.split() for line in lines] == [
        ["5.0000", "bé"],
        ["4.0000", "c"],
        ["3.0000", "d"],
        ["2.0000", "a"],
    ]


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [((1, 2, 2, 3), [], [1, 0.2, 0]), ((1, 3, 2, 2), ["--pixel-range", -1, 1], [1, -0.6, -1])],
)
def test_images_are_scaled_as_stated(nnhal, shape, options, expected):
    adder(0, shape).save("image.nnhal")
    cv2.imwrite("deep.png", np.full((5, 7, 4), [0, 51 * 257, 65_535, 65_535], np.uint16))
    assert "7x5 resized to 2x2" in nnhal("run", "image.nnhal", "deep.png", "-o", "out.npy", *options).stderr
    image = np.load("out.npy")[0]
    np.testing.assert_allclose(image[0, 0] if shape[-1] == 3 else image[:, 0, 0], expected, atol=1e-6)


def test_info(nnhal):
    b = ModelBuilder()
    b.build(b.relu(b.input("evil\x1b[2J", (None, 4)))).save("named.nnhal")
    described = nnhal("info", "named.nnhal").stdout
    assert "evil\\x1b[2J: float32[?, 4]" in described
    assert "litert: RELU" in described
    assert "batching    yes" in described
    assert "batching    no: input 'x' is float32[1, 4]" in nnhal("info", "adder.nnhal").stdout
    assert "nnhal.tensor" in nnhal("info").stdout


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("run missing.tflite row.npy", "No such file"),
        ("run cut.nnhal row.npy", "truncated"),
        ("info row.npy", "not a .tflite file"),
        ("run adder.nnhal", "expected 1 inputs"),
        ("run adder.nnhal doubles.npy", "must be float32[1, 4], got float64[2]"),
        ("run adder.nnhal cut.npy", "truncated"),
        ("run adder.nnhal three.txt", "no image"),
        ("run adder.nnhal row.npy --labels three.txt", "3 labels"),
        ("run adder.nnhal row.npy --labels wide.txt", "UTF-8"),
        ("run adder.nnhal row.npy -o nowhere/out.npy", "No such file"),
        ("convert adder.nnhal", "the source itself"),
    ],
)
def test_bad_input_gives_one_line(nnhal, tmp_path, command, cause):
    for whole in ("adder.nnhal", "row.npy"):
        (tmp_path / whole).with_stem("cut").write_bytes((tmp_path / whole).read_bytes()[:-3])
    np.save("doubles.npy", np.zeros(2))
    (tmp_path / "three.txt").write_text("a\nb\nc\n")
    (tmp_path / "wide.txt").write_text("a\nb\nc\nd\n", encoding="utf-16")
    result = nnhal(*command.split())
    assert result.exit_code == 1
    [line] = result.stderr.splitlines()
    assert cause in line


def test_a_port_in_use_and_an_unreachable_server():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        serve = subprocess.run(
            [NNHAL, "serve", "--listen", address, "--cache-dir="], capture_output=True, text=True
        )
    info = subprocess.run([NNHAL, "info", "--target", address], capture_output=True, text=True)
    for result, cause in ((serve, "already in use"), (info, "Connection refused")):
        assert result.returncode == 1
        [line] = result.stderr.splitlines()
        assert address in line
        assert cause in line
