"""Counts and times, kept as plain numbers so that recording one costs almost nothing."""

import collections
import time

from nnhal.hal import ErrorStatus

_MOST_LABELS = 64


class Durations:
    """A histogram whose bucket n counts durations below 2**n microseconds."""

    __slots__ = ("buckets", "seconds")

    def __init__(self) -> None:
        self.buckets = [0] * 64
        self.seconds = 0.0


class ModelStatistics:
    def __init__(self) -> None:
        self.failures: collections.Counter[ErrorStatus] = collections.Counter()
        self.queue = Durations()  # these two are of executions that succeeded
        self.run = Durations()
        self.crashes = 0
        self.last_finished = 0.0  # on time.monotonic

    def succeeded(self, received: float, started: float, finished: float) -> None:
        queue, run = self.queue, self.run
        queue.buckets[int((started - received) * 1e6).bit_length()] += 1
        queue.seconds += started - received
        run.buckets[int((finished - started) * 1e6).bit_length()] += 1
        run.seconds += finished - started
        self.last_finished = finished

    @property
    def successes(self) -> int:
        return sum(self.run.buckets)

    @property
    def last_finished_unix(self) -> float:
        return self.last_finished and self.last_finished + time.time() - time.monotonic()


class Statistics:
    def __init__(self) -> None:
        self.models: dict[str, ModelStatistics] = {}
        self.compiles = 0
        self.uploaded_bytes = 0
        self.cache_lookups: collections.Counter[str] = collections.Counter(memory=0, disk=0, miss=0)

    def of_model(self, label: str, *, named: bool) -> ModelStatistics:
        """Past a bound, callers' own models share one label."""
        kept = named or label in self.models or len(self.models) < _MOST_LABELS
        return self.models.setdefault(label if kept else "other", ModelStatistics())
