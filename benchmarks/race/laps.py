"""How contestants are timed: in short laps, taking turns, each judged by its median."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

NNHAL, TRITON, IN_PROCESS, BARE = "nnhal", "Triton", "in process", "bare handler"
BURST, RUN, STREAM, CALLS = "burst", "model.run", "KServe stream", "KServe calls"
BLOCKING, ASYNCIO, CALLBACK, PERF_ANALYZER = "blocking", "asyncio", "callback", "perf_analyzer"
# The transports other than nnhal's "tcp", "shm" and "grpc".
KSERVE, KSERVE_SHM, IN_PLACE = "KServe", "KServe with system shared memory", "shm with device.empty"
Inputs = tuple[np.ndarray, ...]


class Lap:
    """Yields the same inputs again and again until its time is up. A client hands each output to `done`."""

    def __init__(self, inputs: Inputs, in_flight: int, seconds: float) -> None:
        self.in_flight = in_flight
        self.output: np.ndarray | None = None
        self._inputs = inputs
        self._seconds = seconds
        self._times: list[float] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Inputs:
        now = time.perf_counter()
        if not self._times:
            self._times.append(now)
        elif now - self._times[0] > self._seconds:
            raise StopIteration
        return self._inputs

    def done(self, output: np.ndarray) -> None:
        self.output = output
        self._times.append(time.perf_counter())

    @property
    def answers(self) -> int:
        return len(self._times) - 1

    def seconds_each(self) -> float:
        """With one in flight the median latency; otherwise first input to last output, for each answer."""
        if self.in_flight == 1:
            return float(np.median(np.diff(self._times)))
        return (max(self._times) - self._times[0]) / self.answers


class Way(NamedTuple):
    """How a client runs a lap."""

    interface: str
    client: str
    run: Callable[[Lap], None]
    inputs: Inputs


class Sample(NamedTuple):
    """Less is better in both."""

    cost: float  # seconds for each answer, unless the event measures something else
    cpu: float = 0.0  # seconds for each answer, in all of the server's processes


@dataclass
class Entry:
    """One way to do an event's work, and its samples so far."""

    server: str
    transport: str = ""
    interface: str = ""
    client: str = ""
    configuration: str = ""
    samples: list[Sample] = field(default_factory=list)

    @property
    def cost(self) -> float:
        return statistics.median(cost for cost, _ in self.samples)

    @property
    def cpu(self) -> float:
        return statistics.median(cpu for _, cpu in self.samples)


def ranked(entries: Sequence[Entry], server: str, **traits: str) -> list[Entry]:
    """A server's entries that have these traits, best first."""
    traits["server"] = server
    matching = [x for x in entries if all(getattr(x, key) == value for key, value in traits.items())]
    return sorted(matching, key=lambda entry: entry.cost)


class Contestant(NamedTuple):
    entry: Entry
    run: Callable[[float], Sample]  # for about so many seconds
    apart: bool = False  # from the other clients and configurations of its interface, so it needs no heat

    @property
    def heat(self) -> tuple[str, ...]:
        entry = self.entry
        own = (entry.client, entry.configuration) if self.apart else ()
        return entry.server, entry.transport, entry.interface, *own


@dataclass(frozen=True)
class Pace:
    seconds: float  # of a lap in a final
    fewest_rounds: int = 3
    most_rounds: int = 7
    budget: float = 8.0  # an event that has lasted this long starts no more than its fewest rounds


def compete(contestants: Sequence[Contestant], pace: Pace) -> list[Entry]:
    """The clients and configurations of one interface run a heat. The winners take turns in a final,
    joined by Triton's runner-up and by whichever used the least CPU in each of its heats.
    Only the final's laps count."""
    began = time.monotonic()
    heats: dict[tuple[str, ...], list[Contestant]] = {}
    for contestant in contestants:
        heats.setdefault(contestant.heat, []).append(contestant)
    for heat in heats.values():
        if len(heat) > 1:
            for entry, run, _ in heat:
                entry.samples = [run(pace.seconds / 2)]
            heat.sort(key=lambda contestant: contestant.entry.cost)
    through = [heat[0] for heat in heats.values()]
    if contested := [heat for heat in heats.values() if len(heat) > 1 and heat[0].entry.server == TRITON]:
        through.append(min((heat[1] for heat in contested), key=lambda contestant: contestant.entry.cost))
        through += [min(heat, key=lambda contestant: contestant.entry.cpu) for heat in contested]
    finalists = [each for each in contestants if each in through]

    for entry, _, _ in finalists:
        entry.samples = []
    for rounds in range(pace.most_rounds):
        if rounds >= pace.fewest_rounds and time.monotonic() - began > pace.budget:
            break
        for entry, run, _ in finalists:
            entry.samples.append(run(pace.seconds))
        finalists.reverse()
    return [contestant.entry for contestant in finalists]
