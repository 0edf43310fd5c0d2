"""A damaged file gives a clear error or a valid model: no other exception, crash, hang or huge allocation."""

import random
import struct

import numpy as np
import pytest

from nnhal.hal import ErrorStatus, HalError
from nnhal.hal.graph.validation import resolve
from nnhal.hal.tflite.flatbuffer import write
from nnhal.hal.tflite.importer import import_tflite
from nnhal.hal.tflite.reader import File
from nnhal.server.kernels.contract import Run
from tests.data import data_file
from tests.hal.tflite.test_control_flow import accumulate, initialize, loop
from tests.hal.tflite.test_operators import dense
from tests.programs import compiled, fails
from tests.tflite_files import TfliteFile, random_inputs, sparse

FILES = [
    "generated",
    "packed",
    "mww_okay_nabu_stateful_int8",
    "tflm_audio_preprocessor_customops",
    "tflm_hello_world_f32",
    "tflm_keyword_svdf_scrambled",
    "tflm_mnist_lstm_f32",
    "tflm_mnist_lstm_int8",
    "tiny_kws_dscnn_hybrid",
    "tiny_kws_dscnn_int8",
]
WORDS = [0, 1, 2, 3, 4, 17, 255, 65536, 2**24, 2**30, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1]


def contents(name):
    if name == "packed":
        file = dense(lambda main: main.constant(np.arange(16, dtype=np.uint8), "int4", [4, 8], scale=0.1))
        weights = sparse(file.main, np.eye(4, dtype=np.float32))
        file.main.returns(
            file.main.op(
                "FULLY_CONNECTED", [2, weights, -1], file.main.tensor("float32", [2, 4]), "FullyConnected"
            )
        )
        return bytes(file)
    if name != "generated":
        return data_file(f"models/{name}.tflite").read_bytes()
    file = TfliteFile()
    initialize(file, [10, 20])
    return bytes(loop(file, accumulate, handles=1))


def structure_of(data):
    """The offsets of words that are not weights, where damage would change only numbers."""
    whole = np.frombuffer(data, np.uint8)
    keep = np.ones(len(data), bool)
    for buffer in File(data).buffers:
        if len(view := np.frombuffer(buffer.view(0), np.uint8)) > 32:
            start = view.ctypes.data - whole.ctypes.data
            keep[start : start + len(view)] = False
    return np.flatnonzero(keep[: len(data) - 3 : 4]) * 4


def corrupted(data, places, random):
    damaged = bytearray(data)
    for place in random.choices(places, k=random.choice([1, 1, 1, 2, 8])):
        if random.random() < 0.5:
            struct.pack_into("<I", damaged, place, random.choice(WORDS))
        else:
            damaged[place + random.randrange(4)] ^= 1 << random.randrange(8)
    return bytes(damaged[: random.randrange(len(data))] if random.random() < 0.03 else damaged)


def check(data):
    try:
        model = import_tflite(data)
    except HalError:
        return False
    resolve(model)
    try:
        program = compiled(model, max_instance_bytes=2**24, max_tensor_bytes=2**22)
        run = Run()
        run.loop_timeout = 0.01
        if all(each.shape is not None for each in program.inputs):
            program.instantiate()(random_inputs(program.inputs, np.random.default_rng(0)), run)
    except HalError as error:
        if error.status == ErrorStatus.GENERAL_FAILURE:
            raise
    return True


@pytest.mark.parametrize("count", [40, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_refused_or_runs(name, count):
    data = contents(name)
    places = structure_of(data)
    outcomes = {check(corrupted(data, places, random.Random(f"{name} {seed}"))) for seed in range(count)}
    assert outcomes == ({False} if "customops" in name else {False, True})


@pytest.mark.parametrize("data", [b"", b"TFL3", b"\0" * 64, b"\xff" * 64, b"not a model at all, but text"])
def test_what_is_no_flatbuffer_is_refused(data):
    with fails("INVALID_ARGUMENT", "not a .tflite file"):
        import_tflite(data)


def test_a_small_file_cannot_ask_for_vast_state():
    file = TfliteFile()
    for _ in range(100):
        file.main.tensor("float32", [2**28], isVariable=True)
    with fails("INVALID_ARGUMENT", "times the file's size"):
        import_tflite(bytes(file))


def test_tables_shared_many_times_over_are_refused():
    count = 2000
    subgraphs = [{}] * (count - 1) + [{1: ("[i", range(count))}]
    data = bytearray(write({0: ("I", 3), 2: ("tables", subgraphs)}, b"TFL3"))
    first = data.index(struct.pack("<I", count)) + 4
    last = first + 4 * (count - 1)
    target = last + struct.unpack_from("<I", data, last)[0]
    for entry in range(first, last, 4):
        struct.pack_into("<I", data, entry, target - entry)
    with fails("INVALID_ARGUMENT", "more than its size can hold"):
        import_tflite(data)
