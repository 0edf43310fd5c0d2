import numpy as np
import pytest

from nnhal.hal.enums import OperationType
from nnhal.hal.ops import find_operator
from tests.hal.ops.harness import assert_outputs, operation, run, run_node
from tests.hal.ops.worked_cases import CASES


def each(cases):
    return pytest.mark.parametrize(("name", "arguments", "expected"), cases, ids=[case[0] for case in cases])


def check(name, arguments, expected, *, tuned=False, late=False):
    """The numpy kernels round exactly as the HAL does. LiteRT rounds halves to even, which the HAL allows."""
    outputs = run(name, arguments, like=expected, tuned=tuned, late=late)
    assert_outputs(outputs, expected, steps=1 if tuned else 0)


def convert(item, function):
    if isinstance(item, list):
        return [convert(each, function) for each in item]
    return function(item) if isinstance(item, np.ndarray) else item


def is_float(item):
    return isinstance(item, np.ndarray) and item.dtype == np.float32


def has_layout(name):
    return "nchw" in find_operator(name).signatures[0].text


@each(CASES)
@pytest.mark.parametrize("tuned", [False, True], ids=["numpy", "tuned"])
def test_worked_case(name, arguments, expected, tuned):
    check(name, arguments, expected, tuned=tuned)


@each(CASES)
def test_every_operand_may_arrive_at_run_time(name, arguments, expected):
    check(name, arguments, expected, late=True)


@each(CASES)
def test_every_operand_may_be_a_constant(name, arguments, expected):
    assert_outputs(run_node(operation(name, arguments, expected), fed=[], tuned=False), expected)


@each([case for case in CASES if is_float(case[1].get("x")) and is_float(case[2])])
def test_float16(name, arguments, expected):
    def halve(array):
        return array.astype(np.float16) if is_float(array) else array

    check(name, {key: convert(value, halve) for key, value in arguments.items()}, halve(expected))


@each([case for case in CASES if has_layout(case[0]) and is_float(case[2])])
def test_nchw(name, arguments, expected):
    arguments = arguments | {"x": arguments["x"].transpose(0, 3, 1, 2), "nchw": True}
    if shape := arguments.get("output_shape"):
        arguments["output_shape"] = [shape[0], shape[3], *shape[1:3]]
    check(name, arguments, expected.transpose(0, 3, 1, 2))


def test_every_operation_has_a_worked_case():
    elsewhere = ("LSTM", "RNN", "SVDF", "ROI_", "BOX", "DETECTION", "PROPOSALS", "KEYPOINT", "LSH", "RANDOM")
    here = {kind.name for kind in OperationType if not any(word in kind.name for word in elsewhere)}
    assert {case[0] for case in CASES} == here - {"IF", "WHILE"}
