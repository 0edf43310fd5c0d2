"""Checks of an operation with several outputs, in each form that its operands can take."""

import numpy as np
import pytest

from nnhal.hal import ErrorStatus, HalError
from tests.hal.ops.harness import run


def assert_close(actual, expected, tolerance=1e-5):
    for array, wanted in zip(actual, expected, strict=True):
        assert array.shape == np.shape(wanted)
        np.testing.assert_allclose(array, wanted, tolerance, tolerance)


def check(name, arguments, *expected):
    """With constant parameters, with everything arriving at run time, and in float16."""
    assert_close(run(name, arguments), expected)
    assert_close(run(name, arguments, late=True), expected)
    halved = {
        key: value.astype(np.float16) if getattr(value, "dtype", None) == np.float32 else value
        for key, value in arguments.items()
    }
    assert_close(run(name, halved), expected, 2e-2)


def refused(name, arguments, message):
    for late in (False, True):
        with pytest.raises(HalError, match=message) as caught:
            run(name, arguments, late=late)
        assert caught.value.status == ErrorStatus.INVALID_ARGUMENT
