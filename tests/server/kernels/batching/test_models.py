"""Whole models, and what a caller sees."""

import numpy as np
import onnx
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.loading import load_model
from nnhal.hal.onnx.importer import import_onnx
from tests.data import data_file
from tests.networks import accumulator
from tests.onnx_models import saved
from tests.programs import compiled
from tests.server.kernels.batching.oracle import Stacking, try_stacking
from tests.tflite_files import random_inputs


def onnx_graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}')


@pytest.mark.parametrize(
    "name",
    [
        "tflm_hello_world_f32",
        "tiny_anomaly_int8",
        "tiny_kws_dscnn_int8",
        "tiny_resnet8_cifar_f32",
        "tiny_vww96_f32",
    ],
)
def test_ordinary_networks_stack(name):
    program = compiled(load_model(data_file(f"models/{name}.tflite")))
    assert program.batching_obstacle == ""
    assert try_stacking(program, random_inputs(program.inputs, np.random.default_rng(0), 4)) is Stacking.RIGHT


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tiny_kws_dscnn_hybrid.tflite", "(CONV_2D) quantizes dynamically"),
        ("oww_melspectrogram.tflite", "(REDUCE_MAX) works across the rows"),
        ("silero_vad.onnx", "input 'state' is float32[2, ?, 128], with no open first axis"),
    ],
)
def test_other_networks_say_why_not(name, cause):
    assert cause in compiled(load_model(data_file(f"models/{name}"))).batching_obstacle


def test_state_an_open_rank_and_control_flow_are_obstacles():
    assert compiled(accumulator()).batching_obstacle == "the model has state"
    b = ModelBuilder()
    assert "no open first axis" in compiled(b.build(b.abs(b.input("x", None)))).batching_obstacle
    b = ModelBuilder()
    branching = b.build(b.if_(b.constant([True]), b.abs, b.softmax, b.input("x", (None, 4))))
    assert "(IF) is not known to keep the rows" in compiled(branching).batching_obstacle


@pytest.mark.parametrize(("perm", "verdict"), [((0, 1), Stacking.RIGHT), ((1, 0), Stacking.WRONG)])
def test_rows_are_followed_into_an_onnx_model_and_out_again(perm, verdict):
    inner = onnx_graph("g (float[a, b] x) => (float[a, b] y) { y = Softmax<axis=1>(x) }")
    b = ModelBuilder()
    x = b.transpose(b.input("x", (None, 4)), perm)
    program = compiled(
        b.build(b.transpose(b.inline(import_onnx(inner.SerializeToString(), path=None), x), perm))
    )
    assert bool(program.batching_obstacle) == (verdict is Stacking.WRONG)
    assert try_stacking(program, random_inputs(program.inputs, np.random.default_rng(0), 4)) is verdict


def test_each_caller_gets_its_own_detections(device, tmp_path):
    detector = onnx_graph("""g (float[batch, 2] x) => (int64[found, 2] y) {
        at = NonZero(x) y = Transpose(at) }""")
    model = device.prepare(saved(detector, tmp_path), max_batch=8)
    assert "(NonZero)" in model.batching_obstacle
    # Two detections and then none, so that a stack has as many as it has rows.
    frames = [np.float32([[1, 1]]) * (number % 2) for number in range(200)]
    for frame, [found] in zip(frames, model.map(frames), strict=True):
        np.testing.assert_array_equal(found, np.argwhere(frame))
