"""numpy and LiteRT agree on random operations, whichever of their tensors are constants."""

import numpy as np
import pytest

from nnhal.hal import ModelBuilder
from nnhal.hal.graph.arguments import infer_shapes
from nnhal.hal.ops.signature import is_attribute
from nnhal.server.kernels import analysis
from nnhal.server.kernels.litert import LiteRtEngine
from nnhal.server.kernels.litert.coverage import LOWERED
from tests.hal.ops.harness import operation, run_node
from tests.hal.ops.random_operations import random_operation
from tests.programs import compiled, engines, execute
from tests.server.kernels.litert.assignment import is_assigned

# The vendor suite's relative and absolute tolerances, except that indexes and int32 sums must be exact.
TOLERANCES = {
    "float32": (5 * 2**-23, 1e-5),
    "float16": (5 * 2**-10,) * 2,
    "int8": (0, 1),
    "uint8": (0, 1),
    "int16": (0, 1),
}


@pytest.fixture
def refusals(monkeypatch):
    """What the engine says of each operation. Nothing is folded, as when a model's budget for it is spent."""
    reasons, refusal = [], LiteRtEngine.refusal
    monkeypatch.setattr(analysis, "_FOLDING_BYTES", 0)
    monkeypatch.setattr(
        LiteRtEngine, "refusal", lambda *given: reasons.append(refusal(*given)) or reasons[-1]
    )
    return reasons


def tensor_places(node):
    """Of the inputs that LiteRT can take at run time."""
    return [
        place
        for place, (parameter, value) in enumerate(zip(node.binding.inputs, node.inputs, strict=True))
        if not (is_attribute(value) or parameter.omittable)
        and (parameter.type != "TENSOR_INT32" or parameter.name == "indices")
        and (node.operator.name != "QUANTIZED_LSTM" or parameter.name in ("x", "output_state", "cell_state"))
    ]


def compare(name, seed):
    """Returns whether the operator reference assigns the operation to LiteRT."""
    draw, arguments, like = random_operation(name, seed)
    node = operation(name, arguments, like)
    infer_shapes(node)
    places = tensor_places(node)
    expected = run_node(node, places, tuned=False)
    fed = draw.choice([places[:1], [place for place in places if draw.flag()]])
    for tuned in (False, True):
        for actual, wanted in zip(run_node(node, fed, tuned=tuned), expected, strict=True):
            rtol, atol = TOLERANCES.get(wanted.dtype.name, (0, 0))
            context = f"seed {seed}, inputs {fed} fed, {tuned=}"
            np.testing.assert_allclose(actual, wanted, rtol, atol, strict=True, err_msg=context)
    return is_assigned(node)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LOWERED)
def test_litert_computes_what_numpy_does(name, count, refusals):
    assigned = [compare(name, seed) for seed in range(count)]
    assert [reason is None for reason in refusals] == assigned, set(refusals)
    assert sum(assigned) >= count / 4


def test_a_fill_too_large_to_fold():
    builder = ModelBuilder()
    model = builder.build(builder.fill([300, 300], 1.5))
    assert engines(compiled(model)) == [("litert", "FILL")]
    np.testing.assert_array_equal(execute(model)[0], np.full((300, 300), 1.5, np.float32), strict=True)
