import numpy as np
import pytest

from nnhal.hal.graph.single_op import single_op_model
from nnhal.server.kernels.compiler import compile_model
from nnhal.server.kernels.contract import CompileOptions, Run
from tests.hal.ops.forms import assert_close, check, refused
from tests.hal.ops.harness import floats
from tests.hal.ops.lstm_cells import BATCH, FEATURES, SIZE, UNITS, each_variant, random_cell, step, uniform

X, STEPS = uniform(1, BATCH, SIZE), uniform(2, 3, BATCH, SIZE)


def unroll(steps, cell):
    outputs = []
    for x in steps:
        output, state = step(x, cell)
        cell = cell | {"output_state": output, "cell_state": state}
        outputs.append(output)
    return np.stack(outputs), output, state


def both(forward, backward):
    cells = {"fw": forward, "bw": backward}
    return {f"{side}_{name}": value for side, cell in cells.items() for name, value in cell.items()}


def test_half_open_gates():
    zeros = {name: np.zeros_like(value) for name, value in random_cell(()).items()}
    ones = np.ones((BATCH, UNITS), np.float32)
    cell = zeros | {"x": X, "cell_bias": 2 * ones[0], "cell_state": 4 * ones, "activation": 0}
    check("LSTM", cell, np.zeros((BATCH, 4 * UNITS)), 1.5 * ones, 3 * ones, 1.5 * ones)


@each_variant
def test_one_step_with_clipping(variant):
    cell = random_cell(variant)
    output, state = step(X, cell, clip=0.5)
    scratch = np.zeros((BATCH, UNITS * (3 if "coupled" in variant else 4)))
    check("LSTM", cell | {"x": X, "cell_clip": 0.5, "projection_clip": 0.5}, scratch, output, state, output)


@pytest.mark.parametrize("variant", [(), FEATURES])
def test_sequence_in_either_layout(variant):
    cell, name = random_cell(variant), "UNIDIRECTIONAL_SEQUENCE_LSTM"
    outputs, *states = unroll(STEPS, cell)
    check(name, cell | {"x": STEPS, "time_major": True, "outputs": 3}, outputs, *states)
    check(name, cell | {"x": STEPS.swapaxes(0, 1)}, outputs.swapaxes(0, 1))


def test_bidirectional_cells_may_differ():
    cells, name = (random_cell(()), random_cell(FEATURES, 1)), "BIDIRECTIONAL_SEQUENCE_LSTM"
    arguments = both(*cells) | {"x": STEPS, "time_major": True}
    (forward, *fw_states), (backward, *bw_states) = unroll(STEPS, cells[0]), unroll(STEPS[::-1], cells[1])
    check(name, arguments, forward, backward[::-1])
    merged = np.dstack([forward, backward[::-1]])
    check(name, arguments | {"merge_outputs": True, "outputs": 5}, merged, *fw_states, *bw_states)


def test_a_cross_linked_input_acts_as_more_columns_of_x():
    cell = random_cell(())
    split = dict(cell)
    for name in filter(lambda name: name.startswith("input_to"), cell):
        split[name], split[name.replace("input", "aux", 1)] = np.hsplit(cell[name], [2])
    arguments = both(split, split) | {"x": STEPS[..., :2], "aux_input": STEPS[..., 2:], "time_major": True}
    expected = unroll(STEPS, cell)[0], unroll(STEPS[::-1], cell)[0][::-1]
    check("BIDIRECTIONAL_SEQUENCE_LSTM", arguments, *expected)


def test_each_request_chooses_the_variant_by_what_it_omits():
    cell = random_cell(())
    gates = ("input", "forget", "cell", "output")
    names = [f"{source}_to_{gate}" for source in ("input", "recurrent") for gate in gates]
    model, arrays = single_op_model(
        "LSTM",
        [X, *(cell.pop(name) for name in names), None, None, None, cell.pop("input_bias")],
        **cell,
    )
    instance = compile_model(model, CompileOptions()).instantiate()
    assert_close(instance(arrays, Run())[1:3], step(X, random_cell(())))
    arrays[1] = arrays[5] = arrays[12] = None
    coupled = {name: value for name, value in random_cell(()).items() if name != "input_bias"}
    assert_close(instance(arrays, Run())[1:3], step(X, coupled))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_bias": None}, "got no input_bias"),
        ({"cell_to_output": None}, "got no cell_to_output"),
        ({"cell_norm": None}, "got no cell_norm"),
        ({"projection": None}, "projection_bias needs a projection"),
        ({"projection": None, "projection_bias": None}, "must be the 8 units, got 4"),
        ({"forget_bias": floats([0])}, r"forget_bias must have shape \[8\]"),
        ({"cell_clip": -1.0}, "cell_clip may not be negative"),
    ],
)
def test_refusals(change, message):
    refused("LSTM", random_cell(FEATURES[1:]) | {"x": X} | change, message)
