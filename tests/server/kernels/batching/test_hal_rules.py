"""The vendor suite's cases, with their first axis opened."""

import itertools

import numpy as np
import pytest

from nnhal.client.conformance.cases import load_cases
from nnhal.hal import HalError
from nnhal.hal.graph.export import to_model
from nnhal.hal.graph.validation import resolve
from nnhal.hal.ops import all_operators
from nnhal.hal.tflite.builtins import BUILTINS
from nnhal.server.kernels.batching.hal_rules import RULES
from tests.data import data_file
from tests.programs import compiled
from tests.server.kernels.batching.oracle import Stacking, runner, try_stacking


def test_every_rule_is_for_an_operator_that_exists():
    assert set(RULES) <= {operator.name for operator in all_operators().values()} | set(BUILTINS)


def opened(case, batched):
    """The case's model, with an open first axis on the `batched` inputs and constants for the others."""
    graph = resolve(case.model)
    for position, (value, array) in enumerate(zip(graph.inputs, case.inputs, strict=True)):
        if position in batched:
            value.shape = (None, *array.shape[1:])
        else:
            value.shape, value.data = array.shape, array
    graph.inputs = [graph.inputs[position] for position in batched]
    for value in (value for node in graph.nodes for value in node.outputs):
        value.shape = value.shape and None
    return to_model(graph)


def stack_cases(cases):
    stacked = set()
    for case in cases:
        arrays = case.inputs
        if case.expect_failure or not arrays or any(x is None for x in arrays) or not arrays[0].ndim:
            continue
        alike = tuple(n for n, array in enumerate(arrays) if array.shape[:1] == arrays[0].shape[:1])
        for batched in {(0,), alike}:
            try:
                program = compiled(opened(case, batched), tuned=False)
            except HalError:
                continue
            if not program.batching_obstacle and runner(program)([arrays[n] for n in batched]):
                inputs = [np.concatenate([arrays[n], np.flip(arrays[n])]) for n in batched]
                assert try_stacking(program, inputs, [(1, len(inputs[0]) - 1)]) is Stacking.RIGHT, case.name
                stacked |= case.operations
    print(len(stacked), "operators were stacked")
    return stacked


def test_a_sample_of_the_vendor_cases():
    cases = load_cases(data_file("conformance/AIDL_V2.jsonl.xz"))
    assert {"BATCH_MATMUL", "PACK"} <= stack_cases(itertools.islice(cases, 200))


@pytest.mark.slow
def test_all_the_vendor_cases():
    assert len(stack_cases(load_cases(data_file("conformance")))) > 70
