import pickle
import tracemalloc
import warnings

import numpy as np
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.ops import find_operator
from nnhal.server.kernels import planner
from nnhal.server.kernels.compiler import supported_extensions, supported_operations
from nnhal.server.kernels.contract import CompileOptions, Run
from tests.programs import Budget, compiled, engines, execute, fails


def ones(*shape):
    return np.ones(shape, np.float32)


def dense(batch, width=4):
    b = ModelBuilder()
    return b.build(
        b.softmax(b.fully_connected(b.input("x", (batch, width)), ones(width, width), ones(width)))
    )


def of_one_input(shape, make):
    b = ModelBuilder()
    return b.build(make(b, b.input("x", shape)))


def test_a_model_of_one_segment_runs_unwrapped():
    program, budget = compiled(dense(1)), Budget()
    instance = program.instantiate(1, budget)
    assert engines(program) == [("litert", "FULLY_CONNECTED", "SOFTMAX")]
    assert program.steady
    assert instance.__module__.startswith("nnhal.server.kernels.litert")
    assert budget.used > 0
    del instance
    assert budget.used == 0


@pytest.mark.parametrize(("batch", "tuned"), [(1, True), (1, False), (None, False)])
def test_weights_are_pickled_once(batch, tuned):
    program, buffers = compiled(dense(batch, 512), tuned=tuned), []
    in_band = len(pickle.dumps(program, 5, buffer_callback=buffers.append))
    assert 2**20 < in_band + sum(buffer.raw().nbytes for buffer in buffers) < 1.1 * 2**20
    assert program.nbytes > 2**20
    if not tuned:  # LiteRT loads only `bytes`, which cannot go out of band
        assert in_band < 2**14


def test_numpy_takes_what_an_engine_will_not():
    b = ModelBuilder()
    x, perm = b.input("x", (2, 2)), b.input("perm", (2,), "int32")
    model = b.build(b.relu(b.transpose(b.logistic(b.relu(x)), perm)))
    assert engines(compiled(model))[:2] == [("litert", "RELU", "LOGISTIC"), ("numpy", "TRANSPOSE")]
    assert {each.engine for each in compiled(model, tuned=False).partitions} <= {"numpy", "deferred"}
    [y] = execute(model, np.float32([[-1, 99], [-1, -1]]), np.int32([1, 0]))
    np.testing.assert_allclose(y, [[0.5, 0.5], [1, 0.5]])


def test_constants_are_folded_without_splitting_a_segment():
    model = of_one_input((2,), lambda b, x: b.mul(b.relu(x), b.neg(b.constant([1.0, 2.0]))))
    assert engines(compiled(model)) == [("litert", "RELU", "MUL"), ("folded", "NEG")]
    assert execute(model, ones(2))[0].tolist() == [-1, -2]


def test_folding_does_not_inflate_a_model():
    program = compiled(of_one_input((1,), lambda b, x: b.add(x, b.fill([2**26], 1.0))), tuned=False)
    assert engines(program) == [("numpy", "FILL", "ADD")]
    assert program.nbytes < 2**16


def test_open_shapes_reach_litert_and_are_kept_within_bounds():
    program, budget = compiled(dense(None)), Budget()
    assert engines(program) == [("litert", "FULLY_CONNECTED", "SOFTMAX")]
    assert program.steady
    instance = program.instantiate(1, budget)
    for batch in range(3 * planner.MAX_SPECIALIZATIONS):
        np.testing.assert_allclose(instance([ones(batch, 4)], Run())[0], ones(batch, 4) / 4)
    assert len(budget.claims) == 1 + planner.MAX_SPECIALIZATIONS


def test_a_batch_of_one_is_compiled_at_preparation_and_other_shapes_once(monkeypatch):
    program, placed, place = compiled(dense(None)), [], planner.place
    monkeypatch.setattr(
        planner, "place", lambda *a, **k: placed.append(a[0].inputs[0].shape) or place(*a, **k)
    )
    instances = [program.instantiate(1, Budget()) for _ in range(2)]
    for instance in instances:
        for batch in (1, 5):
            instance([ones(batch, 4)], Run())
    assert placed == [(5, 4)]


def test_old_shapes_make_room_for_a_new_one():
    budget = Budget()
    instance = compiled(dense(None)).instantiate(1, budget)
    budget.limit = budget.used * 3 // 2
    assert instance([ones(2, 4)], Run())[0].shape == (2, 4)
    with fails("RESOURCE_EXHAUSTED_TRANSIENT"):
        instance([ones(2**16, 4)], Run())
    assert instance([ones(3, 4)], Run())[0].shape == (3, 4)


def test_open_rank_and_shapes_that_depend_on_data(device):
    b = ModelBuilder()
    tiled = b.tile(b.input("x", None), b.input("multiples", (None,), "int32"))
    model = device.prepare(b.build(b.add(tiled, 1)))
    np.testing.assert_array_equal(model.run(ones(2), np.int32([3]))[0], 2 * ones(6))
    np.testing.assert_array_equal(model.run(ones(1, 2), np.int32([2, 2]))[0], 2 * ones(2, 4))
    with fails("INVALID_ARGUMENT", r"operation 0 \(TILE\)"):
        model.run(ones(2), np.int32([1, 1]))


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize("tuned", [True, False])
def test_omitting_a_required_input_fails_the_execution(batch, tuned):
    with fails("INVALID_ARGUMENT", "omitted"):
        execute(dense(batch), None, tuned=tuned)


def test_illegal_constants_and_shapes_are_refusals(device):
    b = ModelBuilder()
    model = b.build(b.exp(b.softmax(b.relu(b.input("x", (2, 3))), axis=1)))
    model.operand_values = model.operand_values[:4] + np.int32(5).tobytes()
    model.main.operands[model.main.operations[0].outputs[0]].dimensions = [3, 2]
    assert device.get_supported_operations(model) == [False, False, True]
    with fails("INVALID_ARGUMENT", r"0 \(RELU\).*would be \[2, 3\].*1 \(SOFTMAX\): axis 5"):
        device.prepare(model)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"max_tensor_bytes": 2**20}, r"operation 0 \(TILE\): a tensor float32\[268435456\]"),
        ({"max_instance_bytes": 2**30}, "the model needs"),
    ],
)
def test_a_model_over_a_limit_is_refused(limit, message):
    model = of_one_input((1,), lambda b, x: b.exp(b.tile(x, [2**28])))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", message):
        compiled(model, **limit)
    assert all(supported_operations(model, CompileOptions(**limit)))


def test_too_many_operations_are_refused_unread():
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "2 operations"):
        compiled(dense(1), max_operations=1)


def test_limits_hold_for_shapes_that_come_at_run_time():
    b = ModelBuilder()
    fill = b.build(b.fill(b.input("shape", (2,), "int32"), 1.0))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "FILL"):
        execute(fill, np.int32([2**30, 2**30]))
    with fails("RESOURCE_EXHAUSTED_PERSISTENT", "TILE"):
        execute(of_one_input((None,), lambda b, x: b.tile(x, [2**20])), ones(2**20))

    budget = Budget(2**24)
    instance = compiled(fill).instantiate(1, budget)
    [held] = instance([np.int32([3, 2**20])], Run())
    with fails("RESOURCE_EXHAUSTED_TRANSIENT", "FILL"):
        instance([np.int32([3, 2**20])], Run())
    del held
    assert instance([np.int32([3, 2**20])], Run())[0].shape == (3, 2**20)


def test_intermediates_are_freed_after_their_last_use():
    b = ModelBuilder()
    y = b.input("x", (2**18,))
    for _ in range(40):
        y = b.neg(y)
    instance, x = compiled(b.build(y), tuned=False).instantiate(1, Budget()), ones(2**18)
    tracemalloc.start()
    instance([x], Run())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * x.nbytes


def test_outputs_share_no_memory_with_inputs():
    b = ModelBuilder()
    x, data = b.input("x", (2, 3)), ones(2, 3)
    for output in execute(b.build(x, b.reshape(x, [6]), b.transpose(x, [1, 0])), data, tuned=False):
        assert output.flags.c_contiguous
        assert not np.shares_memory(output, data)


def test_a_kernel_neither_warns_nor_leaks_an_exception(monkeypatch):
    model = of_one_input((1,), lambda b, x: b.log(x))
    with warnings.catch_warnings(action="error"):
        assert np.isnan(execute(model, -ones(1), tuned=False)[0])
    monkeypatch.setitem(vars(find_operator("LOG")), "function", lambda x: x[5])
    with fails("GENERAL_FAILURE", r"operation 0 \(LOG\): IndexError"):
        execute(model, ones(1), tuned=False)


@pytest.mark.parametrize("state", [{"aborted": True}, {"deadline": 0}])
def test_a_plan_stops_when_it_is_no_longer_wanted(state):
    vars(run := Run()).update(state)
    with fails("MISSED_DEADLINE_TRANSIENT"):
        compiled(dense(1), tuned=False).instantiate(1, Budget())([ones(1, 4)], run)


def test_extensions_are_listed():
    extensions = {each.name: each for each in supported_extensions()}
    assert {"nnhal.litert", "nnhal.onnx"} < extensions.keys()
    assert [each.type for each in extensions["nnhal.tensor"].operand_types] == [0]
