"""Whether a result passes, at the vendor suite's tolerances."""

from collections.abc import Sequence

import numpy as np

from nnhal.client.conformance.cases import Case
from nnhal.hal.enums import ErrorStatus, OperandType
from nnhal.hal.errors import HalError
from nnhal.hal.tensor import Array, DType

_MISSED_DEADLINE = (ErrorStatus.MISSED_DEADLINE_TRANSIENT, ErrorStatus.MISSED_DEADLINE_PERSISTENT)


class Mismatch(Exception):
    """The device did something other than what a case expects."""


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def check_outputs(case: Case, outputs: Sequence[Array]) -> None:
    """Raises Mismatch unless these are the case's results."""
    expect(not case.expect_failure, "expected an error, got a result")
    expect(len(outputs) == len(case.expected), f"expected {len(case.expected)} outputs, got {len(outputs)}")
    for index, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        wanted, came = (f"{array.dtype}{list(array.shape)}" for array in (expected, actual))
        expect(came == wanted, f"output {index}: expected {wanted}, got {came}")
        if case.multinomial_tolerance:
            _check_frequencies(case, actual)
        elif not case.ignored[index]:
            _check_close(f"output {index}", actual, expected, *_tolerance(case, expected.dtype))


def check_failure(case: Case, error: HalError) -> None:
    """Raises Mismatch unless the case is meant to end in this error."""
    if case.loops_forever:
        expect(error.status in _MISSED_DEADLINE, f"expected MISSED_DEADLINE, got {error}")
    # A device that has gone away has not refused anything.
    expect(case.expect_failure and error.status != ErrorStatus.DEVICE_UNAVAILABLE, str(error))


def _tolerance(case: Case, dtype: DType) -> tuple[float, float]:
    """Absolute and relative."""
    if dtype.kind == "b":
        return 0, 0
    if dtype.kind != "f":  # Rounding adds up in a deep network, for which the suite allows.
        return (3 if dtype.itemsize == 1 and "mobilenet" in case.name else 1), 0
    half_precision = case.model.relax_computation_float32to_float16 or any(
        operand.type == OperandType.TENSOR_FLOAT16 for graph in case.subgraphs for operand in graph.operands
    )
    return (5 * 2**-10, 5 * 2**-10) if half_precision else (1e-5, 5 * 2**-23)


def _check_close(subject: str, actual: Array, expected: Array, atol: float, rtol: float) -> None:
    wrong = ~np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)
    if wrong.any():
        first = wrong.argmax()
        raise Mismatch(
            f"{subject}: {wrong.sum()} of {wrong.size} elements differ;"
            f" at {first} expected {expected.flat[first]}, got {actual.flat[first]}"
        )


def _check_frequencies(case: Case, samples: Array) -> None:
    logits = np.asarray(case.inputs[0], np.float64)
    classes = logits.shape[1]
    expect(((samples >= 0) & (samples < classes)).all(), f"expected samples of {classes} classes")
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    frequencies = np.array([np.bincount(row, minlength=classes) / row.size for row in samples])
    softmax = weights / weights.sum(axis=1, keepdims=True)
    _check_close("class frequencies", frequencies, softmax, case.multinomial_tolerance, 0)
