from math import tanh

import numpy as np
import pytest

from tests.hal.ops.forms import check, refused
from tests.hal.ops.harness import floats


def cell(prefix=""):
    """Each step gives x + 10 * state + 1."""
    operands = {"weights": [[1]], "recurrent_weights": [[10]], "bias": [1], "state": [[0]]}
    return {prefix + name: floats(value) for name, value in operands.items()}


def sequence(*steps):
    return floats(steps).reshape(1, -1, 1)


STEP = cell() | {"x": floats([[1]]), "state": floats([[-0.25]])}
BOTH = cell("fw_") | cell("bw_") | {"x": sequence(0, 1, 2), "activation": 0}
SVDF = {
    "x": floats([[1, 2]]),
    "feature_weights": floats([[1, 1], [1, -1]]),
    "time_weights": floats([[100, 10, 1], [1, 1, 2]]),
    "state": floats([[1, 2, 9, 4, 5, 9]]),
}


@pytest.mark.parametrize(("activation", "result"), [(0, -0.5), (1, 0), (4, tanh(-0.5)), (6, 0.37754067)])
def test_rnn(activation, result):
    check("RNN", STEP | {"activation": activation}, [[result]], [[result]])


def test_sequence_rnn_in_either_layout():
    arguments = cell() | {"x": sequence(0, 1, 2), "activation": 0}
    check("UNIDIRECTIONAL_SEQUENCE_RNN", arguments | {"outputs": 2}, sequence(1, 12, 123), [[123]])
    time_major = arguments | {"x": floats([[[0]], [[1]]]), "time_major": 1}
    check("UNIDIRECTIONAL_SEQUENCE_RNN", time_major, [[[1]], [[12]]])


def test_bidirectional_rnn():
    forward, backward = sequence(1, 12, 123), sequence(321, 32, 3)
    check("BIDIRECTIONAL_SEQUENCE_RNN", BOTH | {"outputs": 4}, forward, backward, [[123]], [[321]])
    check("BIDIRECTIONAL_SEQUENCE_RNN", BOTH | {"merge_outputs": True}, np.dstack([forward, backward]))


def test_aux_input_feeds_both_cells_or_replaces_the_backward_input():
    parallel = BOTH | {"aux_input": sequence(3, 4, 5)}
    check("BIDIRECTIONAL_SEQUENCE_RNN", parallel, sequence(1, 12, 123), sequence(654, 65, 6))
    crossed = parallel | {"fw_aux_weights": floats([[1]]), "bw_aux_weights": floats([[1]])}
    check("BIDIRECTIONAL_SEQUENCE_RNN", crossed, sequence(4, 46, 468), sequence(864, 86, 8))


def test_svdf_writes_filters_and_then_shifts():
    state = [[2, 3, 0, 5, -1, 0]]
    check("SVDF", SVDF, state, [[123, 7]])
    check("SVDF", SVDF | {"rank": 2, "bias": floats([-125]), "activation": 3}, state, [[5]])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("RNN", STEP | {"activation": 5}, "activation must be"),
        ("RNN", STEP | {"state": floats([[0], [0]])}, r"state must have shape \[1, 1\]"),
        ("UNIDIRECTIONAL_SEQUENCE_RNN", cell() | {"x": sequence(1), "time_major": 2}, "must be 0 or 1"),
        ("BIDIRECTIONAL_SEQUENCE_RNN", BOTH | {"fw_aux_weights": floats([[1]])}, "got no bw_aux_weights"),
        ("BIDIRECTIONAL_SEQUENCE_RNN", BOTH | {"aux_input": sequence(1)}, "aux_input must have shape"),
        ("SVDF", SVDF | {"rank": 0}, "rank must be at least 1"),
        ("SVDF", SVDF | {"rank": 3}, "rank must divide the 2 filters"),
    ],
)
def test_refusals(name, arguments, message):
    refused(name, arguments, message)
