import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.data import data_file

MODELS = [
    "coral_mobilenet_v2_224_int8_ptq",
    "coral_mobilenet_v2_224_uint8",
    "tiny_anomaly_int8",
    "tiny_kws_dscnn_int8",
    "tiny_resnet8_cifar_f32",
    "tiny_vww96_f32",
]


@pytest.mark.parametrize("name", MODELS)
def test_the_server_gives_what_litert_gives(device, name):
    path = data_file(f"models/{name}.tflite")
    litert = Interpreter(str(path))
    litert.allocate_tensors()
    [given], [taken] = litert.get_input_details(), litert.get_output_details()
    rng = np.random.default_rng(0)
    floating = given["dtype"] == np.float32
    draw = rng.random if floating else lambda shape: rng.integers(0, 256, shape)
    inputs = [draw(given["shape"]).astype(given["dtype"]) for _ in range(12)]
    expected = []
    for array in inputs:
        litert.set_tensor(given["index"], array)
        litert.invoke()
        expected.append([litert.get_tensor(taken["index"])])

    with device.prepare(path) as model, model.burst() as burst:
        for results in (map(model.run, inputs), map(burst.run, inputs), burst.map(inputs)):
            np.testing.assert_allclose(list(results), expected, rtol=0, atol=1e-5 * floating, strict=True)
