"""A mutated model is INVALID_ARGUMENT: never accepted, never an internal error."""

import random

import numpy as np
import pytest

from nnhal.client.conformance import load_cases
from nnhal.hal import ErrorStatus, HalError, ModelBuilder, OperationType, PrepareModelConfig, Quantization
from nnhal.server.kernels.compiler import compile_model, supported_operations
from nnhal.server.kernels.contract import CompileOptions
from tests.data import data_file
from tests.mutations import cycle_of_adds, mutations

OPTIONS = CompileOptions()


def assert_invalid(what, model, *calls):
    for call in calls:
        try:
            call(model)
        except HalError as error:
            assert error.status == ErrorStatus.INVALID_ARGUMENT, f"{what}: {error}"  # noqa: PT017
        else:
            pytest.fail(f"{what}: accepted")


def assert_compiler_rejects_all(name, model):
    assert not any(supported_operations(model, OPTIONS))
    calls = [
        lambda mutant, call=call: call(mutant, OPTIONS) for call in (supported_operations, compile_model)
    ]
    for what, mutant in mutations(model):
        assert_invalid(f"{name}: {what}", mutant, *calls)


def assert_server_rejects(device, what, model):
    assert_invalid(what, model, device.get_supported_operations, device.prepare_model, device.prepare)


@pytest.fixture(scope="module")
def small_model():
    b = ModelBuilder()
    x = b.dequantize(b.input("x", (1, 4, 4, 1), "uint8", Quantization(0.5, 3)))
    x = b.conv_2d(x, np.ones((2, 3, 3, 1), np.float32), np.zeros(2, np.float32))
    return b.build(b.if_(b.input("flag", (1,), "bool"), b.tanh, b.relu, x), b.softmax(x))


@pytest.fixture(scope="module")
def suite():
    """For each operation, the smallest case of every type of first input and every operand count."""
    cases = [case for case in load_cases(data_file("conformance")) if not case.expect_failure]
    chosen = {}
    for case in sorted(cases, key=lambda case: len(case.model.main.operands)):
        main = case.model.main
        for each in main.operations:
            chosen.setdefault(
                (each.type, main.operands[each.inputs[0]].type, len(each.inputs), len(each.outputs)), case
            )
    assert {kind for kind, *_ in chosen} == set(OperationType)
    return {case.name: case.model for case in chosen.values()}


def test_every_mutation_of_a_small_model(small_model):
    assert_compiler_rejects_all("the small model", small_model)


def test_every_mutation_of_every_operation(suite):
    for name, model in suite.items():
        assert_compiler_rejects_all(name, model)


def test_the_server_rejects_a_sample_for_the_small_model(device, small_model):
    for what, mutant in random.Random(0).sample(list(mutations(small_model)), 100):
        assert_server_rejects(device, what, mutant)


def test_the_server_rejects_a_sample_for_every_operation(device, suite):
    choice = random.Random(0).choice
    for name, model in suite.items():
        what, mutant = choice(list(mutations(model)))
        assert_server_rejects(device, f"{name}: {what}", mutant)


@pytest.mark.parametrize("field", ["preference", "priority"])
@pytest.mark.parametrize("number", [-1, 3])
def test_a_preference_or_priority_out_of_range(device, small_model, field, number):
    assert_invalid(
        field,
        small_model,
        lambda model: device.prepare_model(model, **{field: number}),
        lambda model: device.prepare_model_with_config(model, PrepareModelConfig(**{field: number})),
    )


def test_a_cycle(device):
    assert_server_rejects(device, "a cycle", cycle_of_adds())
