"""A deadline is an instant on `time.monotonic`, or infinity for none."""

import math
import time

from nnhal.hal.errors import invalid

_ENDLESS = 365 * 86_400.0


def deadline_in(timeout: float | None) -> float:
    if timeout is None or timeout > _ENDLESS:
        return math.inf
    if math.isnan(timeout):
        raise invalid("the timeout is NaN")
    return time.monotonic() + timeout


def deadline_in_ns(remaining_ns: int) -> float:
    if remaining_ns < -1:
        raise invalid(f"the deadline must be -1 or more nanoseconds, got {remaining_ns}")
    return deadline_in(None if remaining_ns == -1 else remaining_ns / 1e9)


def time_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - time.monotonic(), 0.0)
