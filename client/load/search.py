"""Finds the highest rate that a server sustains within bounds."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from nnhal.client.load.plan import MOST_RATE, Load
from nnhal.client.load.results import Bounds, Result

_PRECISION = 1.05
_MOST_TRIALS = 12


def search_rate(run: Callable[[Load], Result], first: Load, bounds: Bounds) -> Result | None:
    """Doubles or halves the first rate until it has one that passes and one that fails, then bisects."""
    rate, passed, failed = first.rate, 0.0, math.inf
    results = []
    for _ in range(_MOST_TRIALS):
        results.append(result := run(dataclasses.replace(first, rate=rate)))
        if _sustained(result, bounds):
            passed = rate
        else:
            failed = rate
        if (
            result.interrupted
            or failed <= passed * _PRECISION
            or passed == MOST_RATE
            or failed * first.duration < 2
        ):
            break
        rate = min(2 * passed, MOST_RATE) if failed == math.inf else math.sqrt(passed * failed) or failed / 2
    return best_result(results, bounds)


def best_result(results: Iterable[Result], bounds: Bounds) -> Result | None:
    sustained = [result for result in results if result.load.rate and _sustained(result, bounds)]
    return max(sustained, key=lambda result: result.load.rate, default=None)


def _sustained(result: Result, bounds: Bounds) -> bool:
    """A generous bound on latency can hide a queue that is still growing when a short run ends."""
    kept_up = result.throughput * result.seconds + 1 >= 0.95 * (result.requests - result.failed)
    return kept_up and not result.interrupted and not bounds.missed_by(result)
