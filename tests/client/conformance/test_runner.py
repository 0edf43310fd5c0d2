import pytest

from nnhal.client import PreparedModel, embedded
from nnhal.client.conformance import MODES, Case, load_cases, run_cases, select_cases
from nnhal.hal import ExecutionResult, HalError
from tests.client.conformance.records import addition
from tests.data import data_file

QUANTIZED = "TENSOR_QUANT8_ASYMM"


def failures(device, records, *modes):
    return [outcome.failure for outcome in run_cases(device, map(Case.from_record, records), *modes)]


def test_right_expectations_pass_in_every_mode(device):
    records = [
        addition("float"),
        addition("uint8", kind=QUANTIZED),
        addition("illegal", activation=9, expectFailure=True),
    ]
    assert failures(device, records, list(MODES)) == [None] * 3


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode not in ("supported", "short-output")])
def test_a_wrong_expectation_fails_in_each_mode(device, mode):
    [failure] = failures(device, [addition("wrong", (11, 24), QUANTIZED)], [mode])
    assert failure.startswith(mode)
    assert "1 of 2 elements differ" in failure


def test_constant_inputs_are_tried_together_and_apart(device, monkeypatch):
    record, given, run = addition("add"), [], PreparedModel.run
    record["main"]["operands"][1]["lifetime"], record["main"]["inputIndexes"] = "SUBGRAPH_INPUT", [0, 1]
    monkeypatch.setattr(
        PreparedModel, "run", lambda model, *inputs: given.append(inputs) or run(model, *inputs)
    )
    assert failures(device, [record], ["constant-inputs"]) == [None]
    assert [[array.tolist() for array in inputs] for inputs in given] == [[], [[10, 20]], [[1, 2]]]


def test_a_short_output_must_be_reported_as_short(device, monkeypatch):
    monkeypatch.setattr(ExecutionResult, "output_sufficient_size", property(lambda _: True, lambda *_: None))
    [failure] = failures(device, [addition("add")], ["short-output"])
    assert "expected a short output 0" in failure


def test_a_refusal_fails_and_so_does_a_missing_error(device):
    refused, accepted = failures(device, [addition("a", activation=9), addition("b", expectFailure=True)])
    assert refused.startswith("preparation: INVALID_ARGUMENT")
    assert accepted == "run: expected an error, got a result"


def test_the_run_ends_when_the_server_has_gone():
    with embedded() as device:
        pass
    with pytest.raises(HalError):
        failures(device, [addition("add", expectFailure=True)])


@pytest.mark.parametrize(
    ("fraction", "modes", "reference_kernels"),
    [(0.02, ["run"], True), (0.02, ["run"], False), (0.003, list(MODES), False)],
)
def test_a_sample_of_the_suite(device, suite, fraction, modes, reference_kernels):
    outcomes = list(
        run_cases(device, select_cases(suite, "", fraction), modes, reference_kernels=reference_kernels)
    )
    assert {each.case.name: each.failure for each in outcomes if each.failure} == {}
    engines = {partition.engine for each in outcomes for partition in each.partitions}
    assert ("litert" in engines) != reference_kernels


@pytest.fixture(scope="module")
def suite():
    return list(load_cases(data_file("conformance")))
