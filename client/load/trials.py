"""Runs a load for as long as its verdict needs."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence

from nnhal.client.load.bounds import FEWEST_REQUESTS, TAIL, Bounds, Outcome
from nnhal.client.load.histogram import RISK
from nnhal.client.load.plan import Load
from nnhal.client.load.results import Result

MAX_DURATION = 60.0
_SPARE = 1.5  # since the next sample will not be just like the last


def run_trial(
    run: Callable[[Load], Result], load: Load, bounds: Bounds, max_duration: float = MAX_DURATION
) -> Result:
    """Runs the load for its duration, or for as much longer as a bound on p99 needs."""
    count = load.rate * load.traffic_seconds
    if bounds.p99_ms is not None and 0 < count < FEWEST_REQUESTS and _can_suffice(count, load, max_duration):
        load = _longer(load, _SPARE * FEWEST_REQUESTS / count, max_duration)
    return run_until_settled(run, load, bounds, max_duration)


def run_until_settled(
    run: Callable[[Load], Result], load: Load, bounds: Bounds, max_duration: float
) -> Result:
    """Runs the load again, for longer, while its sample is too small to settle the bound on p99."""
    while True:
        result = run(load)
        if result.interrupted or not _unproven(result, bounds):
            return result
        late, count = bounds.tail_of(result)
        if not _can_suffice(count, load, max_duration):
            return result
        # The share that is late says little until there are enough requests.
        wanted = _SPARE * _sample_for(late / count if count >= FEWEST_REQUESTS else 0)
        load = _longer(load, max(wanted / count, 2), max_duration)


def without_superseded(runs: Sequence[Result], bounds: Bounds) -> list[Result]:
    """Each trial's last run."""
    return [
        result
        for result, after in itertools.zip_longest(runs, runs[1:])
        if not (after and _unproven(result, bounds) and _prolongs(after.load, result.load))
    ]


def most_traffic_seconds(load: Load, max_duration: float) -> float:
    """For how long traffic is on in the longest run allowed."""
    return dataclasses.replace(load, duration=max(load.duration, max_duration)).traffic_seconds


def _unproven(result: Result, bounds: Bounds) -> bool:
    verdict = bounds.judge(result)
    return verdict is not None and verdict.outcome is Outcome.UNPROVEN


def _can_suffice(count: float, load: Load, max_duration: float) -> bool:
    """Whether a longer run is allowed, and at this pace could have enough requests."""
    growth = most_traffic_seconds(load, max_duration) / load.traffic_seconds
    return load.duration < max_duration and (count + 1) * growth >= FEWEST_REQUESTS


def _longer(load: Load, factor: float, max_duration: float) -> Load:
    return dataclasses.replace(load, duration=min(factor * load.duration, max_duration))


def _prolongs(later: Load, load: Load) -> bool:
    return later.duration > load.duration and dataclasses.replace(later, duration=load.duration) == load


def _sample_for(late_share: float) -> float:
    """About how many requests tell this share from 1%, by the normal approximation."""
    deviations = statistics.NormalDist().inv_cdf(RISK)
    return TAIL * (1 - TAIL) * (deviations / (TAIL - late_share)) ** 2 if late_share < TAIL else math.inf
