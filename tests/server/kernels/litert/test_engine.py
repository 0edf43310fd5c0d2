import random
import subprocess
import sys

import numpy as np
import pytest

from nnhal.hal import ErrorStatus, HalError, ModelBuilder, Quantization
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.ir import Graph
from nnhal.hal.ops.litert import LiteRtOption
from nnhal.hal.tflite.builtins import BUILTINS
from nnhal.hal.tflite.calls import call, constant, like
from nnhal.server.kernels.contract import Run
from tests.data import ROOT
from tests.programs import compiled, execute, fails
from tests.server.kernels.litert.random_calls import random_call, run_call

LOWEST = -(2**31)
ROWS = constant(np.ones((2, 3)), np.float32)


def generic(name, inputs, dtype=None, **options):
    return call(name, inputs, like(inputs[0] if dtype is None else constant([0], dtype), None), **options)


def rectifier():
    builder = ModelBuilder()
    return builder.build(builder.relu(builder.input("x", (2,), np.float32)))


COARSE = constant([1], np.uint8, Quantization(2.0, 0))
HAZARDS = [
    (generic("FLOOR_MOD", [constant([LOWEST]), constant([-1])]), "overflows"),
    (generic("FLOOR_DIV", [constant([LOWEST]), constant([-1])]), "overflows"),
    (generic("DIV", [constant([1, LOWEST]), constant([-1])]), "overflows"),
    (generic("FLOOR_MOD", [constant([-(2**63)], np.int64), constant([-1], np.int64)]), "overflows"),
    (generic("DIV", [constant([1]), constant([0])]), "division by zero"),
    (generic("LESS", [COARSE, COARSE], np.bool_), "scales must be below 1"),
    (generic("GATHER", [ROWS, constant([2])]), "out of bounds"),
    (generic("SLICE", [ROWS, constant([-9999, 0]), constant([1, 1])]), "must be 0 to"),
    (
        generic("STRIDED_SLICE", [ROWS, constant([9999]), constant([0]), constant([1])], shrink_axis_mask=1),
        "outside",
    ),
    (generic("TRANSPOSE", [ROWS, constant([1, 1])]), "not a permutation"),
    (generic("SPARSE_TO_DENSE", [constant([10**9]), constant([4]), constant([1]), constant(0)]), "outside"),
    (generic("BROADCAST_ARGS", [constant([2]), constant([3])]), "do not broadcast"),
    (generic("MAX_POOL_2D", [constant(np.ones((1, 2, 2, 1)), np.float32)]), "stride_w must be 1 to"),
]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("use", "message"), HAZARDS, ids=[use.builtin.name for use, _ in HAZARDS])
def test_what_a_kernel_takes_on_trust_is_an_error_with_a_cause(use, message, late):
    with fails("INVALID_ARGUMENT", message):
        run_call(use, range(len(use.inputs) * late))


def test_a_guard_sees_what_earlier_operators_make(device):
    x = like(constant([0]), (1,))
    negated, remainder = like(x, x.shape), like(x, x.shape)
    calls = [call("NEG", [x], negated), call("FLOOR_MOD", [constant([LOWEST]), negated], remainder)]
    graph = Graph(nodes=[each.as_generic() for each in calls], inputs=[x], outputs=[remainder])
    with device.prepare(to_model(graph)) as model:
        with fails("INVALID_ARGUMENT", "FLOOR_MOD: -2147483648 divided by -1 overflows"):
            model.run(np.int32([1]))
        assert model.run(np.int32([-3]))[0] == LOWEST % 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"builtin_code": 32, "custom_name": "/usr/lib/libm.so"}, "is not allowed"),
        ({"builtin_code": 119}, "is not allowed"),
        ({"builtin_code": 0}, "expected 2 inputs, got 1"),
        ({"builtin_code": 87}, "input 0 must be bool"),
        ({"options": [LiteRtOption(name="path", values=[1])]}, "has no option 'path'"),
        ({"options": [LiteRtOption(name="alpha", values=[1, 2])]}, "alpha of LEAKY_RELU cannot be"),
    ],
)
def test_a_payload_is_held_to_the_allow_list(device, change, message):
    x = like(ROWS, ROWS.shape)
    node = call("LEAKY_RELU", [x], like(x, x.shape)).as_generic()
    for name, value in change.items():
        setattr(node.payload, name, value)
    with fails("INVALID_ARGUMENT", message):
        device.prepare(to_model(Graph(nodes=[node], inputs=[x], outputs=node.outputs)))


def test_a_declared_shape_is_held_to_litert():
    with fails("INVALID_ARGUMENT", r"declared float32\[1\], and LiteRT gives float32\[2, 3\]"):
        run_call(call("COS", [ROWS], like(ROWS, (1,))), [0])


@pytest.mark.parametrize("count", [8, pytest.param(300, marks=pytest.mark.slow)])
def test_random_operands_give_a_result_or_a_refusal(count):
    statuses = set()
    for name, builtin in BUILTINS.items():
        for seed in range(count):
            draw = random.Random(f"{name} {seed}")
            use = random_call(draw, builtin)
            try:
                run_call(use, [position for position in range(len(use.inputs)) if draw.random() < 0.5])
                statuses.add(ErrorStatus.NONE)
            except HalError as error:
                statuses.add(error.status)
    assert statuses - {ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT} == {
        ErrorStatus.NONE,
        ErrorStatus.INVALID_ARGUMENT,
    }


@pytest.mark.parametrize(
    ("name", "seed"),
    [("STRIDED_SLICE", 139), ("STRIDED_SLICE", 171), ("REVERSE_SEQUENCE", 189), ("MATRIX_DIAG", 255)],
)
def test_rare_operands_that_would_crash_litert_are_refused(name, seed):
    with fails("INVALID_ARGUMENT"):
        run_call(
            random_call(random.Random(f"{name} {seed}"), BUILTINS[name]), [0, 2] if "SLICE" in name else [0]
        )


@pytest.mark.parametrize("threads", [1, 2])
def test_results_are_never_written_again_and_inputs_may_be_unaligned(threads):
    instance = compiled(rectifier()).instantiate(threads)
    unaligned = np.frombuffer(b"\0" + np.float32([3, -1]).tobytes(), np.float32, offset=1)
    [first], [second] = instance([unaligned], Run()), instance([np.float32([-5, 7])], Run())
    assert (first.tolist(), second.tolist()) == ([3, 0], [0, 7])
    with fails("INVALID_ARGUMENT", "omitted"):
        instance([None], Run())


@pytest.mark.parametrize("outputs", [1, 2])
def test_an_error_carries_only_its_own_text(outputs):
    b = ModelBuilder()
    rows = b.gather(np.ones((3, 2), np.float32), b.input("index", (1,), "int32"))
    program = compiled(b.build(*[rows, b.neg(rows)][:outputs]))

    def message(instance, index):
        with pytest.raises(HalError) as raised:
            instance([np.int32([index])], Run())
        return raised.value.message

    used = program.instantiate()
    for index in (-1, 7, 7, -1):
        assert message(used, index) == message(program.instantiate(), index)
    assert message(used, 7).count("out of bounds") == 1


@pytest.mark.parametrize("shape", [(2,), (None,)])
def test_a_model_says_whether_it_is_random(shape):
    x = like(constant([0]), shape)
    for name, dtype in [("RANDOM_UNIFORM", np.float32), ("NEG", np.int32)]:
        node = generic(name, [x], dtype).as_generic()
        program = compiled(to_model(Graph(nodes=[node], inputs=[x], outputs=node.outputs)))
        assert program.random == (name != "NEG")


FORKS = """
import os
from tests.server.kernels.litert.test_engine import *

node = generic("RANDOM_UNIFORM", [constant([2, 4])], np.float32).as_generic()
program = compiled(to_model(Graph(nodes=[node], outputs=node.outputs)))
assert program.outputs[0].shape == (2, 4)
instance = program.instantiate()
for _ in range(2):
    if not os.fork():
        for _ in range(2):
            print(instance([], Run())[0].tolist(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_forks_draw_their_own_numbers():
    lines = subprocess.check_output([sys.executable, "-c", FORKS], cwd=ROOT).splitlines()
    assert len(set(lines)) == 4


def test_the_runtime_loads_on_first_use_and_says_nothing():
    script = """if True:
        import sys
        from tests.server.kernels.litert.test_engine import compiled, rectifier
        program = compiled(rectifier())
        assert "ai_edge_litert" not in sys.modules
        program.instantiate()
        assert "ai_edge_litert" in sys.modules
    """
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (finished.returncode, finished.stderr) == (0, "")


def generic_model(name, x, **options):
    use = generic(name, [x], **options)
    return to_model(Graph(nodes=[use.as_generic()], inputs=[x], outputs=use.outputs))


TALL_WINDOW = {"filter_height": 7, "filter_width": 1, "stride_h": 2, "stride_w": 1}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(1, 5, 1, 1), (1, None, 1, 1), None])
def test_a_generic_average_pool_taller_than_its_image_keeps_every_cell(dtype, shape):
    model = generic_model("AVERAGE_POOL_2D", like(constant([0], dtype), shape), **TALL_WINDOW)
    [means] = execute(model, np.array([20, 0, 0, 0, 40], dtype).reshape(1, 5, 1, 1))
    np.testing.assert_allclose(means, np.array([5, 12, 10], dtype).reshape(1, 3, 1, 1), 1e-6, strict=True)


def test_an_average_pool_of_an_image_shaped_by_data_keeps_every_cell():
    x, shape = like(ROWS, (5,)), like(constant([0]), (4,))
    reshape = generic("RESHAPE", [x, shape])
    pool = generic("AVERAGE_POOL_2D", reshape.outputs, **TALL_WINDOW)
    graph = Graph(nodes=[reshape.as_generic(), pool.as_generic()], inputs=[x, shape], outputs=pool.outputs)
    [means] = execute(to_model(graph), np.float32([20, 0, 0, 0, 40]), np.int32([1, 5, 1, 1]))
    np.testing.assert_allclose(means.ravel(), [5, 12, 10], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(3,), None])
def test_a_generic_reciprocal_root_takes_zero_and_infinity(dtype, shape):
    model = generic_model("RSQRT", like(constant([0], dtype), shape))
    assert execute(model, np.array([0, 4, np.inf], dtype))[0].tolist() == [np.inf, 0.5, 0]
