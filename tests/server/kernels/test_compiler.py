import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.ops import find_operator
from nnhal.server.kernels.compiler import supported_extensions, supported_operations
from nnhal.server.kernels.contract import CompileOptions, ModelInfo, Run
from nnhal.server.kernels.shape_cache import ShapeCache
from tests.data import ROOT
from tests.programs import compiled, engines, execute, fails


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
    program = compiled(dense(1))
    instance = program.instantiate()
    assert engines(program) == [("litert", "FULLY_CONNECTED", "SOFTMAX")]
    assert program.predictable
    assert instance.__module__.startswith("nnhal.server.kernels.litert")


def test_the_info_is_small_and_can_be_read_without_the_compiler():
    info = compiled(dense(None, 512)).info
    assert type(info) is ModelInfo
    pickled = pickle.dumps(info)
    assert len(pickled) < 2**12
    assert dataclasses.asdict(pickle.loads(pickled)) == dataclasses.asdict(info)
    script = """if True:
        import pickle, sys
        assert pickle.load(sys.stdin.buffer).predictable
        assert not {"nnhal.server.kernels.compiler", "ai_edge_litert", "onnxruntime"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


FORKED = """
import os, sys
import numpy as np
from nnhal.server.kernels.compiler import load_runtimes

load_runtimes()
assert {"ai_edge_litert", "onnxruntime"} <= set(sys.modules) and not {"numba", "cv2"} & set(sys.modules)
assert len(os.listdir("/proc/self/task")) == 1

from tests.server.kernels.test_compiler import Run, compiled, dense, ones
from tests.server.kernels.test_onnx import imported, matmul

instances = [compiled(model).instantiate() for model in (dense(None, 512), imported(matmul()))]
run_all = lambda: [each([ones(3, 512)], Run())[0].tolist() for each in instances]
expected = run_all()
assert len(os.listdir("/proc/self/task")) == 1
if not os.fork():
    os._exit(run_all() != expected)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_loading_starts_no_thread_and_instances_survive_a_fork():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", FORKED], env=environment, cwd=ROOT, check=True)


@pytest.mark.parametrize("batch", [1, None])
def test_a_model_says_whether_it_is_random(batch):
    sampler = of_one_input((batch, 4), lambda b, x: b.random_multinomial(b.relu(x), 2, [0, 0]))
    assert compiled(sampler).random
    assert not compiled(dense(batch)).random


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


class Counted(Run):
    compilations = 0

    @contextlib.contextmanager
    def compiling(self):
        yield
        self.compilations += 1


def compilations(instance, batches):
    run = Counted()
    for batch in batches:
        np.testing.assert_allclose(instance([ones(batch, 4)], run)[0], ones(batch, 4) / 4)
    return run.compilations


def test_a_batch_of_one_is_compiled_at_preparation_and_other_shapes_once():
    program = compiled(dense(None))
    assert engines(program) == [("litert", "FULLY_CONNECTED", "SOFTMAX")]
    assert program.predictable
    instance = program.instantiate()
    assert compilations(instance, [1]) == 0
    assert compilations(instance, [*range(20)] * 2) == 19


def test_models_share_one_cache_of_shapes_and_the_oldest_gives_way():
    cache = ShapeCache(2**30)
    first, second = (compiled(dense(None)).instantiate(shapes=cache) for _ in range(2))
    compilations(first, [2])
    cache.limit_bytes = cache.nbytes * 5 // 2
    assert compilations(second, [2]) == 1
    assert compilations(first, [2, 3, 2, 3]) == 1
    assert compilations(second, [1, 2]) == 1
    assert cache.nbytes <= cache.limit_bytes
    del first, second
    assert cache.nbytes == 0


def test_the_shape_in_use_stays_in_a_cache_that_is_too_small():
    instance = compiled(dense(None)).instantiate(shapes=ShapeCache(0))
    assert compilations(instance, [2, 2, 1, 2, 3, 2]) == 3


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


def test_intermediates_are_freed_after_their_last_use():
    b = ModelBuilder()
    y = b.input("x", (2**18,))
    for _ in range(40):
        y = b.neg(y)
    instance, x = compiled(b.build(y), tuned=False).instantiate(), ones(2**18)
    tracemalloc.start()
    instance([x], Run())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * x.nbytes


def test_outputs_are_contiguous():
    b = ModelBuilder()
    x = b.input("x", (2, 3))
    outputs = execute(b.build(x, b.reshape(x, [6]), b.transpose(x, [1, 0])), ones(2, 3), tuned=False)
    assert all(output.flags.c_contiguous for output in outputs)


def test_a_kernel_neither_warns_nor_leaks_an_exception(monkeypatch):
    model = of_one_input((1,), lambda b, x: b.log(x))
    with warnings.catch_warnings(action="error"):
        assert np.isnan(execute(model, -ones(1), tuned=False)[0])
    monkeypatch.setitem(vars(find_operator("LOG")), "function", lambda x: x[5])
    with fails("GENERAL_FAILURE", r"operation 0 \(LOG\): IndexError"):
        execute(model, ones(1), tuned=False)


def test_a_plan_stops_at_its_deadline():
    run = Run()
    run.deadline = 0
    with fails("MISSED_DEADLINE_TRANSIENT"):
        compiled(dense(1), tuned=False).instantiate()([ones(1, 4)], run)


def test_extensions_are_listed():
    extensions = {each.name: each for each in supported_extensions()}
    assert {"nnhal.litert", "nnhal.onnx"} < extensions.keys()
    assert [each.type for each in extensions["nnhal.tensor"].operand_types] == [0]
