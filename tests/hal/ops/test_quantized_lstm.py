import numpy as np
import pytest

from nnhal.hal.ops import fixed_point
from tests.hal.ops.forms import assert_close, refused
from tests.hal.ops.harness import run
from tests.hal.ops.lstm_cells import (
    BATCH,
    SIZE,
    each_variant,
    quantize,
    quantized_cell,
    random_cell,
    step,
    uniform,
)

X = uniform(1, BATCH, SIZE)
CODES = np.arange(-(2**15), 2**15)
GATES = ("input", "forget", "cell", "output")


def real(like, codes=None):
    return like.quantization.dequantize(like.data if codes is None else codes)


def signed_cell(variant):
    return quantized_cell(random_cell(variant) | {"x": X})


def unsigned_cell():
    def convert(name, value):
        if name.endswith("_bias"):
            return quantize(value, np.int32, 2**-14)
        if name == "cell_state":
            return quantize(value, np.int16, 2**-11)
        return quantize(value, np.uint8, 2**-7, 128 if name in ("x", "output_state") else 120)

    return {name: convert(name, value) for name, value in (random_cell(()) | {"x": X}).items()}


def test_the_sigmoid_table_follows_the_function():
    assert abs(fixed_point.sigmoid(CODES) - 2**15 / (1 + np.exp(-CODES / 2**12))).max() < 8


@pytest.mark.parametrize("bits", range(7))
def test_the_tanh_tables_follow_the_function(bits):
    assert abs(fixed_point.tanh(CODES, bits) - 2**15 * np.tanh(CODES / 2 ** (15 - bits))).max() < 16


@each_variant
@pytest.mark.parametrize("late", [False, True])
def test_quantized_lstm_follows_the_float_equations(variant, late):
    cell = signed_cell(variant)
    parameters = {"hidden_zero_point": 5, "cell_clip": 0.75, "projection_clip": 0.75}
    output, state, again = run("QUANTIZED_LSTM", cell | parameters, late=late)
    reals = {name: real(value) for name, value in cell.items()}
    expected_output, expected_state = step(reals["x"], reals, clip=0.75)
    assert_close([real(cell["cell_state"], state)], [expected_state], 2e-3)
    assert_close([real(cell["output_state"], output)], [expected_output], 2 / 128)
    assert np.array_equal(output, again)


@pytest.mark.parametrize("late", [False, True])
def test_16bit_lstm_follows_the_float_equations_with_the_reference_order_of_columns(late):
    cell = unsigned_cell()
    state, output = run("QUANTIZED_16BIT_LSTM", cell, late=late)
    reals = {name: real(value) for name, value in cell.items()}
    for gate in GATES:
        joined = np.hstack([reals[f"recurrent_to_{gate}"], reals[f"input_to_{gate}"]])
        reals[f"input_to_{gate}"], reals[f"recurrent_to_{gate}"] = np.hsplit(joined, [SIZE])
    expected_output, expected_state = step(reals["x"], reals)
    assert_close([real(cell["cell_state"], state)], [expected_state], 2e-3)
    assert_close([real(cell["output_state"], output)], [expected_output], 1 / 128)


def test_refusals():
    cell = signed_cell(())
    state = quantize(real(cell["cell_state"]), np.int16, 0.001)
    refused("QUANTIZED_LSTM", cell | {"cell_state": state}, "must be a power of two")
    refused("QUANTIZED_LSTM", cell | {"hidden_scale": 0.0}, "hidden_scale must be above 0")
    refused("QUANTIZED_LSTM", cell | {"hidden_zero_point": 128}, "must be -128 to 127")
    refused("QUANTIZED_16BIT_LSTM", unsigned_cell() | {"x": quantize(X, np.uint8, 0.5)}, "x must have")
