"""Finds the highest rate that a server sustains within bounds."""

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

from nnhal.client.load.bounds import FEWEST_REQUESTS, Bounds
from nnhal.client.load.plan import MOST_RATE, Load
from nnhal.client.load.results import Result
from nnhal.client.load.trials import MAX_DURATION, most_traffic_seconds, run_trial, run_until_settled
from nnhal.hal.errors import require

_PRECISION = 1.05
_MOST_TRIALS = 24
_KEPT_FOR_CONFIRMING = 4


def search_rate(
    run: Callable[[Load], Result], first: Load, bounds: Bounds, max_duration: float = MAX_DURATION
) -> Result | None:
    """Doubles or halves the first rate until one passes and one fails, bisects, and repeats those two."""
    require(bounds.p99_ms is not None, "a search needs a bound on p99")
    lowest = lowest_rate(first, max_duration)
    rate: float | None = max(first.rate, lowest)
    passes: dict[float, list[bool]] = collections.defaultdict(list)
    loads: dict[float, Load] = {}  # a repeat lasts as long as the trial before it had to
    trials: list[Result] = []
    while rate and len(trials) < _MOST_TRIALS:
        load = loads.get(rate) or dataclasses.replace(first, rate=rate)
        # Until some rate passes, the bound may be out of reach, and a short run is enough to show that.
        trial = run_trial if any(map(any, passes.values())) else run_until_settled
        trials.append(result := trial(run, load, bounds, max_duration))
        if result.interrupted:
            break
        loads[rate] = result.load
        passes[rate].append(not bounds.missed_by(result))
        rate = _next_rate(passes, lowest, narrow=len(trials) < _MOST_TRIALS - _KEPT_FOR_CONFIRMING)
    return best_result(trials, bounds)


def lowest_rate(load: Load, max_duration: float) -> float:
    """Below it, no trial could have enough requests to pass."""
    return min((FEWEST_REQUESTS + 1) / most_traffic_seconds(load, max_duration), MOST_RATE)


def best_result(trials: Sequence[Result], bounds: Bounds) -> Result | None:
    """The slower trial at the highest rate that passed twice and never failed."""
    by_rate = collections.defaultdict(list)
    for result in trials:
        by_rate[result.load.rate].append(result)
    for rate, results in sorted(by_rate.items(), reverse=True):
        if rate and len(results) > 1 and not any(map(bounds.missed_by, results)):
            return max(results, key=lambda result: result.latency_ms["p99"])
    return None


def _next_rate(passes: dict[float, list[bool]], lowest: float, *, narrow: bool) -> float | None:
    """None ends the search. Without `narrow`, trials are left only for confirming what has passed."""
    high = min((rate for rate, each in passes.items() if not each[-1]), default=math.inf)
    while True:
        low = max((rate for rate in passes if rate < high), default=0.0)
        if narrow and high > max(low * _PRECISION, lowest) and low < MOST_RATE:
            if high == math.inf:
                return min(2 * low, MOST_RATE)
            return math.sqrt(low * high) if low else max(high / 2, lowest)
        if narrow and len(passes.get(high, ())) == 1:
            return high
        if not low:
            return None
        if all(passes[low]):
            return low if len(passes[low]) == 1 else None
        high = low  # passing its repeat let the search look higher, but it cannot be promised
