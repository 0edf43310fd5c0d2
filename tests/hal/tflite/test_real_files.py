import re

import numpy as np
import pytest

from nnhal.hal import HalError
from nnhal.hal.tflite.importer import import_tflite
from tests.data import data_file
from tests.tflite_files import Litert, assert_same, random_inputs

STATELESS = [
    "coral_deeplabv3_dm05_uint8",
    "coral_mobilenet_v2_224_int8_ptq",
    "coral_mobilenet_v2_224_uint8",
    "coral_movenet_lightning_int8",
    "coral_traffic_detect_uint8",
    "tflm_hello_world_f32",
    "tiny_anomaly_int8",
    "tiny_kws_dscnn_hybrid",
    "tiny_kws_dscnn_int8",
    "tiny_resnet8_cifar_f32",
    "tiny_vww96_f32",
]
STATEFUL = [
    "mww_okay_nabu_stateful_int8",
    "tflm_keyword_svdf_scrambled",
    "tflm_mnist_lstm_f32",
    "tflm_mnist_lstm_int8",
]


def path_of(name):
    return data_file(f"models/{name}.tflite")


@pytest.mark.parametrize("name", STATELESS)
def test_a_file_gives_what_litert_gives(device, name):
    litert, rng = Litert(path_of(name).read_bytes()), np.random.default_rng(0)
    with device.prepare(path_of(name)) as model:
        assert [partition.engine for partition in model.partitions] == ["litert"]
        assert not model.stateful
        assert [each.name for each in model.inputs] == [
            each["name"] for each in litert.interpreter.get_input_details()
        ]
        assert [each.name for each in model.outputs] == [
            each["name"] for each in litert.interpreter.get_output_details()
        ]
        for batch in (1, 3):
            inputs = random_inputs(model.inputs, rng, batch)
            assert_same(model.run(*inputs), litert(*inputs))


@pytest.mark.parametrize("name", STATEFUL)
def test_state_follows_litert_within_a_burst_and_nowhere_else(device, name):
    data, rng = path_of(name).read_bytes(), np.random.default_rng(0)
    with (
        device.prepare(path_of(name)) as model,
        model.burst(stateful=True) as one,
        model.burst(stateful=True) as two,
    ):
        assert model.stateful
        streams = [(one, Litert(data)), (two, Litert(data))]
        for _ in range(12):
            for burst, litert in streams:
                inputs = random_inputs(model.inputs, rng)
                assert_same(burst.run(*inputs), litert(*inputs))
            assert_same(model.run(*inputs), Litert(data)(*inputs))


def test_a_file_with_a_wrong_bias_axis_runs(device):
    import cv2

    with device.prepare(path_of("tflm_person_detect_int8")) as model:
        for photo, person in (("photo_grace_hopper.bmp", 1), ("photo_sunflower.bmp", 0)):
            gray = cv2.imread(str(data_file(f"models/{photo}")), cv2.IMREAD_GRAYSCALE)
            pixels = cv2.resize(gray, (96, 96), interpolation=cv2.INTER_AREA) ^ 0x80
            [scores] = model.run(pixels.view(np.int8)[None, :, :, None])
            assert scores.argmax() == person


def test_custom_operators_are_refused_all_at_once(device):
    with pytest.raises(HalError) as caught:
        device.prepare(path_of("tflm_audio_preprocessor_customops"))
    assert len(set(re.findall(r"Signal\w+", str(caught.value)))) == 9


def test_weights_are_views_of_the_file():
    data = path_of("coral_mobilenet_v2_224_int8_ptq").read_bytes()
    model = import_tflite(data)
    whole = np.frombuffer(data, np.uint8)
    assert all(np.shares_memory(np.frombuffer(pool.data, np.uint8), whole) for pool in model.pools)
    assert len(model.operand_values) < len(data) / 10
