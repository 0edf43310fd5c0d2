"""Sums the generators' rows, in bulk and in constant memory."""

import collections
import math
import time
from collections.abc import Sequence

import numpy as np

from nnhal.client.load.histogram import Histogram, fewest_for
from nnhal.client.load.plan import Load
from nnhal.client.load.records import NOT_SENT, ROW, STATUS_NAMES, Finished
from nnhal.client.load.results import Errors, Moment, Result, Split
from nnhal.client.load.senders import ServerTimes
from nnhal.hal import ErrorStatus
from nnhal.hal.tensor import Array

_MOST_MOMENTS = 200
_SHORTEST_MOMENT = 0.1
_BUSY = 0.85
_FEWEST_FOR_A_TREND = 10
_MESSAGES = {
    "NOT_SENT": "too many earlier requests were unanswered, or the generator fell behind",
    "NO_REPLY": "no reply had come when the test ended",
    "MISSED_DEADLINE_TRANSIENT": "the reply came after the deadline",
}


class _Interval:
    def __init__(self) -> None:
        self.latency = Histogram()
        self.answered = self.failed = 0


class _Quickest:
    """The least latency among the successes that were due in a stretch of time."""

    def __init__(self, start: float, end: float) -> None:
        self._start, self._end = start, end
        self.count, self.latency = 0, math.inf

    def add(self, good: Array) -> None:
        within = good[(good["due"] >= self._start) & (good["due"] < self._end)]
        self.count += len(within)
        self.latency = float((within["ended"] - within["due"]).min(initial=self.latency))


class Tally:
    """A request counts unless it ended in the warm-up; for throughput, if it ended in the measured time."""

    def __init__(self, load: Load, begin: float, timeout: float | None) -> None:
        self.load = load
        self.begin = begin
        self.start = begin + load.warmup
        self.end = self.start + load.duration
        self.statuses: collections.Counter[int] = collections.Counter()
        self._timeout = timeout
        self._successes, self._failures, self._given_up = Histogram(), Histogram(), Histogram()
        # A queue may build while traffic is on, so each stretch holds a whole cycle.
        stretch = max(load.duration / 4, sum(load.on_off or ()))
        self._opening = _Quickest(self.start, self.start + stretch)
        self._closing = _Quickest(self.end - stretch, self.end)
        self._step = max(load.duration / _MOST_MOMENTS, _SHORTEST_MOMENT)
        self._intervals: dict[int, _Interval] = collections.defaultdict(_Interval)
        self._offered = self._answered = self._warmup_failures = self._retries = self._timed = 0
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
        self._warmup_failures += int(np.count_nonzero(rows["status"][rows["ended"] < self.start]))
        rows = rows[rows["ended"] >= self.start]
        self._add_to_timeline(rows[rows["ended"] < self.end])
        self._offered += int(np.count_nonzero((rows["due"] >= self.start) & (rows["status"] != NOT_SENT)))
        status, latency = rows["status"].astype(int), rows["ended"] - rows["due"]
        codes, counts = np.unique(status, return_counts=True)
        self.statuses.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        self._retries += int(rows["resent"].sum())
        self._successes.add(latency[status == 0])
        self._failures.add(latency[status != 0])
        self._given_up.add(latency[status < 0])
        good = rows[status == 0]
        self._opening.add(good)
        self._closing.add(good)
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
        # With no deadline, what was given up on counts for the time that it had waited by then.
        latency = self._successes if self._timeout else self._successes + self._given_up
        percentiles, seconds = latency.percentiles(), max(self.end - self.start, 0.0)
        return Result(
            load=self.load,
            seconds=seconds,
            requests=self.statuses.total(),
            offered_rate=self._offered / max(seconds, 1e-3),
            throughput=self.throughput,
            latency_ms=percentiles,
            unsupported=[name for name in percentiles if len(latency) < fewest_for(name)],
            failure_ms=self._failures.percentiles(),
            errors={name: Errors(count, messages[name]) for name, count in errors.items()},
            warmup_failures=self._warmup_failures,
            retries=self._retries,
            queue_growth_ms=self._queue_growth_ms(),
            split_ms=self._split(
                generators[0].server_times or ServerTimes(self._timed, self._queued, self._on_device)
            ),
            generator_limit=self._generator_limit(generators),
            interrupted=interrupted,
            timeline=self._timeline(),
            successes=self._successes,
            failures=self._failures,
        )

    def _queue_growth_ms(self) -> float:
        """A queue that empties now and then lets some request through at once."""
        if not self.load.rate or min(self._opening.count, self._closing.count) < _FEWEST_FOR_A_TREND:
            return 0.0
        return 1e3 * max(self._closing.latency - self._opening.latency, 0.0)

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
        kept_up = self.load.rate and self._answered >= 0.95 * self.load.rate * self.load.traffic_seconds
        if busy >= _BUSY and not kept_up:
            return f"a client process used {busy:.0%} of a core"
        if lateness > max(1e-3, 0.25 * mean_latency):
            return f"requests were sent {lateness * 1e3:.1f} ms late on average"
        return None
