"""Operands that an operator must refuse, whether they are constants or arrive with the request."""

import numpy as np
import pytest

from nnhal.hal import ErrorStatus, HalError
from tests.hal.ops.harness import bools, floats, ints, run, s8, u8
from tests.hal.ops.worked_cases import CASES, DIGITS, MATRIX, NINE, STAMP, WINDOW

POOL = WINDOW | {"x": NINE}
CUT = {"x": MATRIX, "begin": [0, 0], "end": [2, 3], "strides": [1, 1]}
DENSE = {"x": u8([[1]], 0.5), "weights": u8([[1]], 0.5), "bias": ints([1], 0.25)}

ILLEGAL = [
    ("ADD", {"x": MATRIX, "y": floats([1, 2])}, r"\[2, 3\] and \[2\] do not broadcast"),
    ("ADD", {"x": MATRIX, "y": MATRIX, "fused": 4}, "fused activation"),
    ("SELECT", {"condition": bools([1]), "x": MATRIX, "y": MATRIX}, "x must have shape"),
    ("CONV_2D", DIGITS | {"stride_w": 0}, "stride_w must be at least 1, got 0"),
    ("CONV_2D", DIGITS | {"dilation_h": -1}, "dilation_h must be at least 1"),
    ("CONV_2D", DIGITS | {"dilation_h": 3}, "window of 4 cells does not fit"),
    ("CONV_2D", DIGITS | {"pad_top": -1}, "pad_top must be at least 0"),
    ("CONV_2D", DIGITS | {"padding": 0}, "padding must be 1"),
    ("CONV_2D", DIGITS | {"bias": floats([0, 0])}, r"bias must have shape \[1\]"),
    ("CONV_2D", DIGITS | {"filter": floats([[[[1, 2]]]])}, "filter must have shape"),
    ("DEPTHWISE_CONV_2D", DIGITS | {"multiplier": 2}, "filter must have shape"),
    ("GROUPED_CONV_2D", DIGITS | {"groups": 0}, "groups must be at least 1"),
    ("GROUPED_CONV_2D", DIGITS | {"groups": 2}, "2 groups must divide"),
    ("TRANSPOSE_CONV_2D", STAMP | {"pad_left": 4}, "leave no output"),
    ("TRANSPOSE_CONV_2D", STAMP | {"output_shape": [1, 1, 9, 1], "padding": 1}, "needs an input of 1x9"),
    ("MAX_POOL_2D", POOL | {"filter_w": 0}, "filter_w must be at least 1"),
    ("AVERAGE_POOL_2D", POOL | {"pad_right": 2}, "padding must be less than"),
    ("FULLY_CONNECTED", {"x": MATRIX, "weights": floats([[1] * 4]), "bias": floats([0])}, "rows of 4"),
    ("BATCH_MATMUL", {"x": MATRIX, "y": MATRIX}, "cannot multiply 2x3 by 2x3"),
    ("SOFTMAX", {"x": MATRIX, "beta": np.nan}, "beta must be positive"),
    ("SOFTMAX", {"x": MATRIX, "axis": 2}, "axis 2 is outside"),
    ("LOCAL_RESPONSE_NORMALIZATION", {"x": MATRIX, "radius": -1}, "radius must be at least 0"),
    ("MEAN", {"x": MATRIX, "axes": [0, -3]}, "axis -3 is outside"),
    ("TOPK_V2", {"x": MATRIX, "k": 4}, "k must be 1 to 3"),
    ("RESHAPE", {"x": MATRIX, "shape": [-1, -1]}, "one -1"),
    ("RESHAPE", {"x": MATRIX, "shape": [0, -1]}, "cannot reshape"),
    ("RESHAPE", {"x": MATRIX, "shape": [-2, -3]}, "at least -1"),
    ("RESHAPE", {"x": MATRIX, "shape": [6] + [1] * 99}, "1 to 32 extents"),
    ("SQUEEZE", {"x": MATRIX, "axes": [0]}, "do not have extent 1"),
    ("EXPAND_DIMS", {"x": MATRIX, "axis": 3}, "axis 3 is outside"),
    ("TRANSPOSE", {"x": MATRIX, "perm": [0, 0]}, "permutation"),
    ("REVERSE", {"x": MATRIX, "axis": [0, 1]}, r"axis must have shape \[1\]"),
    ("CHANNEL_SHUFFLE", {"x": MATRIX, "groups": 2}, "do not divide 3"),
    ("TILE", {"x": MATRIX, "multiples": [1, -1]}, "multiples must be at least 0"),
    ("FILL", {"shape": ints([-1]), "value": 1.0}, "shape must be at least 0"),
    ("CONCATENATION", {"tensors": [MATRIX, floats([[1]])], "axis": 0}, "differ only along axis 0"),
    ("PACK", {"axis": -1, "tensors": [MATRIX]}, "axis must be 0 to 2"),
    ("PACK", {"axis": 0, "tensors": [u8([1], 1), u8([1], 2)]}, "every tensor must have"),
    ("SPLIT", {"x": MATRIX, "axis": 1, "count": 2}, "2 equal parts"),
    ("SLICE", {"x": MATRIX, "begin": [1, 0], "size": [2, 1]}, "does not fit"),
    ("STRIDED_SLICE", CUT | {"strides": [1, 0]}, "may not hold 0"),
    ("STRIDED_SLICE", CUT | {"shrink_mask": 1}, "needs one element"),
    ("GATHER", {"x": MATRIX, "indices": ints([0, -1])}, "0 to 1, got -1"),
    ("EMBEDDING_LOOKUP", {"indices": ints([2]), "table": MATRIX}, "0 to 1, got 2"),
    ("HASHTABLE_LOOKUP", {"lookups": ints([1]), "keys": ints([2, 1]), "values": MATRIX}, "ascending"),
    ("PAD", {"x": MATRIX, "paddings": [[0, 1]]}, r"paddings must have shape \[2, 2\]"),
    ("PAD_V2", {"x": s8([1], 1), "paddings": [[0, 1]], "value": 128}, "-128 to 127"),
    ("MIRROR_PAD", {"x": MATRIX, "paddings": [[2, 0], [0, 0]]}, "at most 1 cells"),
    ("MIRROR_PAD", {"x": MATRIX, "paddings": [[0, 0], [0, 0]], "mode": 2}, "mode must be"),
    ("DEPTH_TO_SPACE", {"x": NINE, "block": 2}, "multiple of 4"),
    ("SPACE_TO_DEPTH", {"x": NINE, "block": 0}, "block must be at least 1"),
    ("BATCH_TO_SPACE_ND", {"x": NINE, "block": [1, 0]}, "block must be at least 1"),
    ("SPACE_TO_BATCH_ND", {"x": NINE, "block": [2, 1], "paddings": [[1, 1], [0, 0]]}, "multiple of 2, got 5"),
    ("RESIZE_BILINEAR", {"x": NINE, "scale_w": np.inf, "scale_h": 1}, "cannot resize"),
    (
        "RESIZE_BILINEAR",
        {"x": NINE, "width": 1, "height": 1, "align_corners": True, "half_pixel": True},
        "exclude",
    ),
    ("RESIZE_NEAREST_NEIGHBOR", {"x": NINE, "width": 0, "height": 1}, "cannot resize"),
]
late_or_not = pytest.mark.parametrize("late", [False, True], ids=["constant", "late"])


@late_or_not
@pytest.mark.parametrize(("name", "arguments", "message"), ILLEGAL, ids=[case[0] for case in ILLEGAL])
def test_illegal_value(name, arguments, message, late):
    with pytest.raises(HalError, match=message) as caught:
        run(name, arguments, late=late)
    assert caught.value.status == ErrorStatus.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("name", "arguments", "like", "message"),
    [
        ("MUL", {"x": u8([1], 2), "y": u8([1], 2)}, u8([1], 4), "output scale must exceed"),
        ("RESHAPE", {"x": u8([1], 2), "shape": [1]}, u8([1], 4), "output must have"),
        ("TANH", {"x": u8([1], 2)}, u8([1], 1 / 128), "output must have"),
        ("FULLY_CONNECTED", DENSE | {"bias": ints([1], 0.5)}, u8([[1]], 1), "bias scale"),
        (
            "CONV_2D",
            {"x": s8([[[[1]]]], 1), "filter": s8([[[[1]]]], (1,), axis=3), "bias": ints([0])},
            s8([[[[1]]]], 1),
            "along axis 0",
        ),
    ],
)
def test_illegal_quantization(name, arguments, like, message):
    with pytest.raises(HalError, match=message):
        run(name, arguments, like=like)


@late_or_not
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("TILE", {"x": MATRIX, "multiples": [2**30, 2**30]}),
        ("FILL", {"shape": ints([2**30] * 3), "value": 1.0}),
        ("PAD", {"x": MATRIX, "paddings": [[2**30, 2**30], [0, 2**30]]}),
        ("RESIZE_BILINEAR", {"x": NINE, "width": 2**30, "height": 2**30}),
    ],
)
def test_a_result_too_large_is_refused(name, arguments, late):
    with pytest.raises(HalError) as caught:
        run(name, arguments, late=late)
    assert caught.value.status in (ErrorStatus.INVALID_ARGUMENT, ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT)


def disturbed(arguments, rng):
    """The arguments with one whole number, or one tensor's extent, changed."""
    name = rng.choice(sorted(arguments.keys() - {"tensors"}))
    given = arguments[name]
    if isinstance(given, np.ndarray):
        shape = list(given.shape)
        shape[rng.integers(given.ndim)] = rng.integers(0, 4)
        return arguments | {name: np.resize(given, shape)}
    numbers = np.array(given)
    if numbers.dtype.kind != "i":
        return arguments
    numbers.flat[rng.integers(numbers.size)] = rng.choice([-(2**31), -5, -1, 0, 1, 2, 3, 2**31 - 1])
    return arguments | {name: numbers.tolist()}


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES, ids=[case[0] for case in CASES])
def test_whatever_a_shape_rule_accepts_its_kernel_computes(name, arguments, expected):
    """The plan holds each result to the rule's shape, and reports a kernel's exception as GENERAL_FAILURE."""
    rng = np.random.default_rng(0)
    failures = []
    for _ in range(20):
        try:
            run(name, disturbed(disturbed(arguments, rng), rng), like=expected, late=True)
        except HalError as error:
            if error.status == ErrorStatus.GENERAL_FAILURE:
                failures.append(error.message)
    assert not failures
