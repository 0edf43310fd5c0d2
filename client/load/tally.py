"""Sums the generators' rows, in bulk and in constant memory."""

import collections
import math
import time
from collections.abc import Sequence

import numpy as np
from hdrh.histogram import HdrHistogram

from nnhal.client.load.plan import LONGEST_RUN, Load
from nnhal.client.load.records import ROW, STATUS_NAMES, Finished
from nnhal.client.load.results import Errors, Moment, Result, Split
from nnhal.client.load.senders import ServerTimes
from nnhal.hal import ErrorStatus
from nnhal.hal.tensor import Array

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}
_MOST_MOMENTS = 200
_SHORTEST_MOMENT = 0.1
_BUSY = 0.85
_MESSAGES = {
    "NOT_SENT": "too many earlier requests were unanswered, or the generator fell behind",
    "NO_REPLY": "no reply had come when the test ended",
    "MISSED_DEADLINE_TRANSIENT": "the reply came after the deadline",
}


class _Histogram:
    """Takes seconds and gives milliseconds."""

    def __init__(self, digits: int) -> None:
        self._counts = HdrHistogram(1, 4 * LONGEST_RUN * 10**6, digits)
        self._steps = 2 ** math.ceil(math.log2(2 * 10**digits))

    def add(self, seconds: Array) -> None:
        # Values that will share a bucket are recorded together.
        fraction, exponent = np.frexp(np.ceil(seconds * 1e6))
        values, counts = np.unique(
            np.ldexp(np.floor(fraction * self._steps) / self._steps, exponent), return_counts=True
        )
        for value, count in zip(values.astype(int).tolist(), counts.tolist(), strict=True):
            self._counts.record_value(value, count)

    def percentiles(self) -> dict[str, float]:
        if not self._counts.get_total_count():
            return {}
        found = self._counts.get_percentile_to_value_dict(_PERCENTILES.values())
        return {name: found[percentile] / 1e3 for name, percentile in _PERCENTILES.items()}


class _Interval:
    def __init__(self) -> None:
        self.latency = _Histogram(digits=2)
        self.answered = self.failed = 0


class Tally:
    """A request counts if it was due in the measured time, and towards throughput if it ended in it."""

    def __init__(self, load: Load, begin: float, timeout: float | None) -> None:
        self.load = load
        self.begin = begin
        self.start = begin + load.warmup
        self.end = self.start + load.duration
        self.statuses: collections.Counter[int] = collections.Counter()
        self._timeout = timeout
        self._latency, self._failures = _Histogram(digits=3), _Histogram(digits=3)
        self._step = max(load.duration / _MOST_MOMENTS, _SHORTEST_MOMENT)
        self._intervals: dict[int, _Interval] = collections.defaultdict(_Interval)
        self._answered = self._retries = self._timed = 0
        self._waited = self._round_trips = self._queued = self._on_device = 0.0

    @property
    def throughput(self) -> float:
        """So far."""
        return self._answered / max(min(time.monotonic(), self.end) - self.start, 1e-3)

    @property
    def failed(self) -> int:
        return self.statuses.total() - self.statuses[0]

    def add(self, data: bytes) -> None:
        rows = np.frombuffer(data, ROW).copy()
        if self._timeout:
            late = (rows["status"] == 0) & (rows["ended"] - rows["due"] > self._timeout)
            rows["status"][late] = ErrorStatus.MISSED_DEADLINE_TRANSIENT
        self._add_to_timeline(rows[(rows["ended"] >= self.start) & (rows["ended"] < self.end)])
        rows = rows[rows["due"] >= self.start]
        status, latency = rows["status"].astype(int), rows["ended"] - rows["due"]
        codes, counts = np.unique(status, return_counts=True)
        self.statuses.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        self._retries += int(rows["resent"].sum())
        # With no deadline, what was given up on counts for the time that it had waited by then.
        self._latency.add(latency[status == 0 if self._timeout else status <= 0])
        self._failures.add(latency[status != 0])
        good = rows[status == 0]
        self._waited += float((good["sent"] - good["due"]).sum())
        self._round_trips += float((good["ended"] - good["sent"]).sum())
        timed = good[good["device_ns"] >= 0]
        self._timed += len(timed)
        self._queued += float((timed["driver_ns"] - timed["device_ns"]).sum()) / 1e9
        self._on_device += float(timed["device_ns"].sum()) / 1e9

    def result(self, generators: Sequence[Finished], interrupted: bool) -> Result:
        messages = _MESSAGES | {
            STATUS_NAMES[code]: text for each in generators for code, text in each.messages.items()
        }
        errors = {STATUS_NAMES[code]: count for code, count in self.statuses.most_common() if code}
        return Result(
            load=self.load,
            seconds=max(self.end - self.start, 0.0),
            requests=self.statuses.total(),
            throughput=self.throughput,
            latency_ms=self._latency.percentiles(),
            failure_ms=self._failures.percentiles(),
            errors={name: Errors(count, messages[name]) for name, count in errors.items()},
            retries=self._retries,
            split_ms=self._split(
                generators[0].server_times or ServerTimes(self._timed, self._queued, self._on_device)
            ),
            generator_limit=self._generator_limit(generators),
            interrupted=interrupted,
            timeline=self._timeline(),
        )

    def _add_to_timeline(self, rows: Array) -> None:
        numbers = ((rows["ended"] - self.start) // self._step).astype(int)
        for number in np.unique(numbers).tolist():
            interval, ended = self._intervals[number], rows[numbers == number]
            good = ended[ended["status"] == 0]
            interval.latency.add(good["ended"] - good["due"])
            interval.answered += len(good)
            interval.failed += len(ended) - len(good)
            self._answered += len(good)

    def _timeline(self) -> list[Moment]:
        moments = []
        for number in range(int((self.end - self.start) / self._step + 1e-6)):
            interval = self._intervals[number]
            latency = interval.latency.percentiles()
            rates = interval.answered / self._step, interval.failed / self._step
            moments.append(
                Moment(round((number + 1) * self._step, 6), *rates, latency.get("p50"), latency.get("p99"))
            )
        return moments

    def _split(self, server: ServerTimes) -> Split | None:
        if not (server.executions and self.statuses[0]):
            return None
        waited, round_trip = (1e3 * total / self.statuses[0] for total in (self._waited, self._round_trips))
        queue, device = (1e3 * total / server.executions for total in (server.queue, server.device))
        return Split(waited, max(round_trip - queue - device, 0.0), queue, device)

    def _generator_limit(self, generators: Sequence[Finished]) -> str | None:
        busy, lateness = max(each.busy for each in generators), max(each.lateness for each in generators)
        mean_latency = (self._waited + self._round_trips) / max(self.statuses[0], 1)
        kept_up = self.load.rate and self._answered >= 0.95 * self.statuses.total()
        if busy >= _BUSY and not kept_up:
            return f"a client process used {busy:.0%} of a core"
        if lateness > max(1e-3, 0.25 * mean_latency):
            return f"requests were sent {lateness * 1e3:.1f} ms late on average"
        return None
