"""When requests are due."""

import bisect
import math

import numpy as np

from nnhal.client.load.plan import Load

_CHUNK = 1024


class Arrivals:
    """One process's part of a rate. Times are made as they are taken, so a backlog needs no memory."""

    def __init__(self, load: Load, begin: float, index: int = 0, parts: int = 1) -> None:
        self._load = load
        self._begin = begin
        self._gap = parts / load.rate
        self._rng = np.random.default_rng(index)
        # Counts only the time for which traffic is on. Evenly spaced processes take turns.
        self._elapsed = 0.0 if load.poisson else (index - parts) / load.rate
        self._position = 0
        self._refill()

    @property
    def next(self) -> float:
        return self._times[self._position]

    def take(self, until: float, most: int = _CHUNK) -> list[float]:
        """Some of the times before `until`; none only if there are none."""
        start = self._position
        self._position = bisect.bisect_left(self._times, until, start, min(start + most, _CHUNK))
        taken = self._times[start : self._position]
        if self._position == _CHUNK:
            self._refill()
        return taken

    def _refill(self) -> None:
        gaps = self._rng.exponential(size=_CHUNK) if self._load.poisson else np.ones(_CHUNK)
        times = self._elapsed + gaps.cumsum() * self._gap
        self._elapsed = times[-1]
        if self._load.on_off:
            on, off = self._load.on_off
            times += (times + 1e-9) // on * off
        self._times: list[float] = (self._begin + times).tolist()
        self._position = 0


def next_on(load: Load, begin: float, now: float) -> float:
    """`now` if traffic is on, and otherwise when it will be."""
    on, off = load.on_off or (math.inf, 0.0)
    phase = (now - begin) % (on + off)
    return now if phase < on else now - phase + on + off
