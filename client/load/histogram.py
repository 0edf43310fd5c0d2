"""Durations in bounded memory, and how many it takes to know a percentile of them."""

import collections
import math

import numpy as np

from nnhal.hal.tensor import Array

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999, "max": 1.0}
RISK = 0.01  # of taking luck for evidence
_STEPS = 2048  # buckets are then at most 0.1% wide


class Histogram:
    """Takes seconds and gives milliseconds. A duration is rounded up, never down."""

    def __init__(self) -> None:
        self._counts: collections.Counter[float] = collections.Counter()

    def __len__(self) -> int:
        return self._counts.total()

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram()
        both._counts = self._counts + other._counts
        return both

    def add(self, seconds: Array) -> None:
        fraction, exponent = np.frexp(np.ceil(seconds * 1e6))
        microseconds = np.ldexp(np.ceil(fraction * _STEPS) / _STEPS, exponent)
        values, counts = np.unique(microseconds / 1e3, return_counts=True)
        self._counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def percentiles(self) -> dict[str, float]:
        if not self._counts:
            return {}
        values, counts = zip(*self._counts.items(), strict=True)
        found = np.quantile(values, list(PERCENTILES.values()), weights=counts, method="inverted_cdf")
        return dict(zip(PERCENTILES, found.tolist(), strict=True))

    def count_over(self, ms: float) -> int:
        return sum(count for value, count in self._counts.items() if value > ms)

    def time_over(self, ms: float) -> float:
        """The sum of what each duration has beyond `ms`."""
        return sum(count * (value - ms) for value, count in self._counts.items() if value > ms)


def fewest_for(percentile: str) -> int:
    """The smallest sample that is all but sure to reach the percentile."""
    share = PERCENTILES[percentile]
    return math.ceil(math.log(RISK, share)) if share < 1 else 1


def binomial_cdf(most: int, trials: int, chance: float) -> float:
    """The probability of `most` events or fewer. Logarithms keep millions of trials from underflowing."""
    events = np.arange(1, most + 1)
    ratios = np.log((trials - events + 1) / events * chance / (1 - chance))
    terms = trials * math.log1p(-chance) + np.cumulative_sum(ratios, include_initial=True)
    return float(np.exp(terms).sum())
