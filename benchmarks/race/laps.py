"""How contestants are timed: in short laps, taking turns, each judged by its median."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

LATENCY, THROUGHPUT = "latency", "throughput"  # in seconds, and in inferences a second


class Lap:
    """Yields one input again and again until its time is up. A client hands each output to `done`."""

    def __init__(self, x: np.ndarray, in_flight: int, seconds: float) -> None:
        self.in_flight = in_flight
        self.output: np.ndarray | None = None
        self._x = x
        self._seconds = seconds
        self._times: list[float] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> np.ndarray:
        now = time.perf_counter()
        if not self._times:
            self._times.append(now)
        elif now - self._times[0] > self._seconds:
            raise StopIteration
        return self._x

    def done(self, output: np.ndarray) -> None:
        self.output = output
        self._times.append(time.perf_counter())

    def figure(self) -> float:
        """With one in flight the median latency; otherwise the throughput, first input to last output."""
        if self.in_flight == 1:
            return float(np.median(np.diff(self._times)))
        return (len(self._times) - 1) / (max(self._times) - self._times[0])


@dataclass
class Entry:
    """One way to do an event's work, and its figures so far."""

    server: str
    interface: str
    client: str = ""
    configuration: str = ""
    samples: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass
class Event:
    workload: str
    figure: str
    entries: list[Entry]

    def ranked(self, **traits: str) -> list[Entry]:
        """The entries that have these traits, best first."""
        matching = [x for x in self.entries if all(getattr(x, key) == value for key, value in traits.items())]
        return sorted(matching, key=lambda entry: entry.median, reverse=self.figure == THROUGHPUT)


@dataclass(frozen=True)
class Pace:
    rounds: int
    seconds: float  # of a lap in a final


# With a function that runs for about so many seconds and gives the figure.
Contestant = tuple[Entry, Callable[[float], float]]


def compete(workload: str, figure: str, contestants: Sequence[Contestant], pace: Pace) -> Event:
    """Triton's many configurations and client styles run heats. Its best two, and the best on each
    interface, then take turns with everyone else; only those laps count."""
    for entry, run in contestants:
        run(pace.seconds / 10)  # warms caches, connections and thread pools
        if entry.server == "Triton":
            entry.samples.append(run(pace.seconds / 2))
    heats = Event(workload, figure, [entry for entry, _ in contestants]).ranked(server="Triton")
    through = [*heats[:2], *{entry.interface: entry for entry in reversed(heats)}.values()]
    finalists = [(entry, run) for entry, run in contestants if entry.server != "Triton" or entry in through]
    for entry, _ in finalists:
        entry.samples.clear()
    for _ in range(pace.rounds):
        for entry, run in finalists:
            entry.samples.append(run(pace.seconds))
        finalists.reverse()
    return Event(workload, figure, [entry for entry, _ in finalists])
