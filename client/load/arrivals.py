"""When requests are due."""

import bisect
import itertools
import math
from collections.abc import Iterator

import numpy as np

from nnhal.client.load.plan import Load
from nnhal.hal.tensor import Array

_CHUNK = 1024


class Arrivals:
    """One process's part of a rate. Times are made as they are taken, so a backlog needs no memory."""

    def __init__(
        self, load: Load, begin: float, index: int = 0, parts: int = 1, seed: int | None = None
    ) -> None:
        self._load = load
        self._begin = begin
        self._chunks = _traffic_times(load, index, parts, np.random.default_rng(seed))
        self._times: list[float] = []
        self._position = 0
        self._refill()

    @property
    def next(self) -> float:
        """Infinite after the last."""
        return self._times[self._position]

    def take(self, until: float, most: int = _CHUNK) -> list[float]:
        """Some of the times before `until`; none only if there are none."""
        start, stop = self._position, len(self._times)
        self._position = bisect.bisect_left(self._times, until, start, min(start + most, stop))
        taken = self._times[start : self._position]
        if self._position == stop:
            self._refill()
        return taken

    def _refill(self) -> None:
        self._times, self._position = [math.inf], 0
        if (times := next(self._chunks, None)) is not None:
            if self._load.on_off:
                on, off = self._load.on_off
                times += (times + 1e-9) // on * off
            self._times = (self._begin + times).tolist()


def _traffic_times(load: Load, index: int, parts: int, rng: np.random.Generator) -> Iterator[Array]:
    """On a clock that stops while traffic is off. The warm-up and the measured time each get their due."""
    edges = [load.traffic_until(each) for each in (0, load.warmup, load.warmup + load.duration)]
    for start, end in itertools.pairwise(edges):
        first, last = (math.ceil(each * load.rate - 1e-6) for each in (start, end))
        numbers = range(first, last)[index::parts]  # processes take turns
        if load.poisson:
            yield from _at_random(len(numbers), start, end, rng)
        else:
            for done in range(0, len(numbers), _CHUNK):
                yield np.array(numbers[done : done + _CHUNK]) / load.rate


def _at_random(count: int, start: float, end: float, rng: np.random.Generator) -> Iterator[Array]:
    """A Poisson process, given its count: chance must not offer a lighter load than was asked for."""
    while count:
        sums = rng.exponential(size=min(count, _CHUNK)).cumsum()
        count -= len(sums)
        rest = rng.gamma(count + 1)  # the sum of the gaps that are still to come
        times = start + (end - start) * sums / (sums[-1] + rest)
        start = times[-1]
        yield times


def next_on(load: Load, begin: float, now: float) -> float:
    """`now` if traffic is on, and otherwise when it will be."""
    on, off = load.on_off or (math.inf, 0.0)
    phase = (now - begin) % (on + off)
    return now if phase < on else now - phase + on + off
