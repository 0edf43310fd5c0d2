"""What to send, and how much of it. Times are in seconds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnhal.hal import Priority, TensorInfo
from nnhal.hal.errors import require
from nnhal.hal.ev.frontend import Preprocess
from nnhal.hal.tensor import Array

PROTOCOLS = ("burst", "single", "kserve", "kserve-stream")
MOST_IN_FLIGHT = 100_000
MOST_RATE = 1_000_000
LONGEST_RUN = 7 * 86_400
_MOST_CONNECTIONS = 4096


@dataclass(frozen=True)
class Workload:
    model: Path | str  # a string names one of the server's models
    protocol: str = "burst"
    inputs: Sequence[Array] = ()  # without these or `read_inputs`, inputs are random
    read_inputs: Callable[[Sequence[TensorInfo]], Sequence[Array]] | None = None  # it must pickle
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by input name; "" is all open ones
    timeout: float | None = None
    priority: Priority = Priority.MEDIUM
    max_batch: int = 0
    signature: str | None = None
    preprocess: Preprocess | None = None
    connections: int = 1  # in all; each process has at least one
    processes: int = 1

    def __post_init__(self) -> None:
        require(self.protocol in PROTOCOLS, f"the protocol must be one of {PROTOCOLS}, got {self.protocol!r}")
        require(not self.kserve or isinstance(self.model, str), "KServe takes the name of a served model")
        require(
            not (isinstance(self.model, str) and (self.signature or self.preprocess)),
            "a signature or preprocessing needs a model file",
        )
        require(not (self.kserve and self.max_batch), "KServe has no way to ask for a batch size")
        require(
            self.timeout is None or 0 < self.timeout <= 3600, "the timeout must be above 0, up to an hour"
        )
        require(
            1 <= self.connections <= _MOST_CONNECTIONS, f"there may be 1 to {_MOST_CONNECTIONS} connections"
        )
        require(1 <= self.processes <= 256, "there may be 1 to 256 processes")
        require(not (self.shapes and (self.inputs or self.read_inputs)), "shapes are for random inputs only")

    @property
    def kserve(self) -> bool:
        return self.protocol.startswith("kserve")


@dataclass(frozen=True, kw_only=True)
class Load:
    """Either a number of requests kept in flight, or a rate at which they arrive whatever the server does."""

    in_flight: int = 0
    rate: float = 0.0
    poisson: bool = False
    on_off: tuple[float, float] | None = None  # traffic for this long, then none for that long, and so on
    duration: float = 5.0
    warmup: float = 1.0
    patience: float = 5.0  # how long to wait for the chance to send a request, and for the last replies

    def __post_init__(self) -> None:
        require(bool(self.in_flight) != bool(self.rate), "a load has either a number in flight or a rate")
        require(0 <= self.in_flight <= MOST_IN_FLIGHT, f"at most {MOST_IN_FLIGHT:,} may be in flight")
        require(0 <= self.rate <= MOST_RATE, f"the rate may be at most {MOST_RATE:,} a second")
        require(self.rate or not self.poisson, "Poisson arrivals need a rate")
        require(self.duration >= 0.001, "the duration must be at least 1 ms")
        require(not self.on_off or self.on_off[0] >= 0.001, "traffic must be on for at least 1 ms")
        times = (self.duration, self.warmup, self.patience, *(self.on_off or ()))
        require(all(0 <= each <= LONGEST_RUN for each in times), "times must be between 0 and a week")
        require(self.traffic_seconds > 1e-9, "traffic would be off for all of the measured time")

    @property
    def traffic_seconds(self) -> float:
        """Of the measured time."""
        return self.traffic_until(self.warmup + self.duration) - self.traffic_until(self.warmup)

    def traffic_until(self, elapsed: float) -> float:
        """For how many of the first `elapsed` seconds traffic is on."""
        on, off = self.on_off or (LONGEST_RUN, 0.0)
        cycles, phase = divmod(elapsed, on + off)
        return cycles * on + min(phase, on)

    def __str__(self) -> str:
        if self.in_flight:
            return f"{self.in_flight:,} in flight"
        return f"{self.rate:,.0f}/s" if self.rate >= 100 else f"{self.rate:.3g}/s"


def share(total: int, index: int, parts: int) -> int:
    """One of several near-equal parts."""
    return len(range(index, total, parts))
